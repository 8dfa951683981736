"""The template imports only what is known to be safe. A worker imports the rest, as in grain."""

import functools
import importlib
import os
import signal
import sys
import textwrap

import grain
import psutil
import pytest
from support.helpers import (
    is_alive,
    loader_warnings,
    run_script,
    strike,
    take,
    template_pid,
    wait_for,
    worker_pid,
)
from support.parts import INLINE, prefetched

from resilient_loader import Recovery, ResilientLoader

pytestmark = [pytest.mark.cold, pytest.mark.forks]

STARTS_A_THREAD = "threading.Thread(target=threading.Event().wait, daemon=True).start()"


class Module:
    """An installed module that notes each process that has imported it."""

    def __init__(self, folder, name, setup):
        self.name, self._log = name, folder / f"{name}.log"
        text = f"""
            import os, pathlib, threading, time
            with open({str(self._log)!r}, "a") as log:
                print(os.getpid(), file=log)
            del log
            {setup}
            SEED = os.urandom(8)
            def look(key):
                return key, SEED
        """
        (folder / f"{name}.py").write_text(textwrap.dedent(text))

    def importers(self):
        pids = map(int, self._log.read_text().split()) if self._log.exists() else ()
        return [pid for pid in pids if pid != os.getpid()]

    def pipeline(self, *, lazily, length=10**6):
        look = functools.partial(look_lazily, self.name)
        look = look if lazily else importlib.import_module(self.name).look
        return grain.MapDataset.range(length).map(look).to_iter_dataset(INLINE)


def look_lazily(name, key):
    return importlib.import_module(name).look(key)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    def make(setup="", name="of_the_team"):
        (folder := tmp_path / "site-packages").mkdir(exist_ok=True)
        monkeypatch.syspath_prepend(folder)
        return Module(folder, name, setup)

    yield make
    sys.modules.pop("of_the_team", None)


@pytest.mark.sample("False")
@pytest.mark.parametrize("lazily", [False, True])
def test_each_worker_of_each_pass_imports_an_unknown_package_for_itself(installed, lazily):
    module = installed("time.sleep(0.4)")
    loader = ResilientLoader(prefetched(module.pipeline(lazily=lazily, length=2)))
    assert len({seed for _ in range(3) for _, seed in loader}) == 6
    assert len(set(module.importers())) == 6


def test_a_preloaded_module_is_imported_once_and_nothing_stands_by(installed):
    module = installed()
    with iter(ResilientLoader(module.pipeline(lazily=True), preload=[module.name])) as batches:
        seen = take(batches, 1)
        strike(batches, worker_pid(batches), signal.SIGKILL)
        assert [key for key, _ in seen + take(batches, 99)] == list(range(100))
        assert module.importers() == [template_pid(batches)]
        assert len(psutil.Process(batches.stats().supervisor_pid).children(recursive=True)) == 2


@pytest.mark.sample("True")
@pytest.mark.parametrize("lazily", [False, True])
def test_slow_imports_are_told_once_with_what_would_save_them(installed, caplog, lazily):
    module = installed(f"os.getpid() == {os.getpid()} or time.sleep(3.1)")
    assert len(list(ResilientLoader(prefetched(module.pipeline(lazily=lazily, length=4))))) == 4
    (line,) = caplog.messages
    assert "Its imports took" in line and "'of_the_team'] would save that" in line


@pytest.mark.sample(0)
@pytest.mark.parametrize("how", ["os._exit(1)", "1 / 0", STARTS_A_THREAD, "time.sleep(600)"])
def test_a_preload_that_spoils_the_template_is_left_to_the_workers(installed, caplog, how):
    good = installed(name="listed_first")
    bad = installed(f"os.getpid() == os.getpgid(0) or {how}")
    hangs = "sleep" in how
    recovery = Recovery(startup_timeout=30 if hangs else 600)
    pipeline = grain.MapDataset.range(10**6)
    with iter(ResilientLoader(pipeline, preload=[good.name, bad.name], recovery=recovery)) as it:
        assert next(it) == 0 and it.stats().restarts == hangs
        assert (good.importers()[-1], bad.importers()[-1]) == (template_pid(it), worker_pid(it))
    assert sum(repr(bad.name) in line for line in loader_warnings(caplog)) == 1


def test_a_known_package_that_has_become_unsafe_is_left_out_and_stops_no_worker(
    installed, monkeypatch
):
    module = installed(f"os.getpid() == {os.getpid()} or {STARTS_A_THREAD}")
    monkeypatch.setattr("resilient_loader.shipping.packages.SAFE_TO_FORK", (module.name,))
    pipeline = module.pipeline(lazily=False)
    with iter(ResilientLoader(grain.MapDataset.range(10**6))) as first:
        assert next(first) == 0
        worker, template = worker_pid(first), template_pid(first)
        with iter(ResilientLoader(pipeline)) as second:
            assert next(second)[0] == 0
            assert module.importers() == [template, worker_pid(second)]
        wait_for(lambda: not is_alive(template))
        assert take(first, 99) == list(range(1, 100))
        assert (worker_pid(first), first.stats().restarts) == (worker, 0)


MODULES = {
    "site-packages/lib/__init__": "SCALE = 1",
    "site-packages/lib/config": "SCALE = 1",
    "site-packages/lib/more": "import time; time.sleep(0.4); from lib.config import SCALE",
    "site-packages/lib/ops": "import lib, time; time.sleep(0.4); SCALE = lib.SCALE",
    "site-packages/threaded": f"import os, threading; {STARTS_A_THREAD}; os.environ['S'] = '2'",
    "site-packages/reads": """
        import os, sys, time, jax
        time.sleep(0.4)
        SCALE = jax.config.jax_enable_x64 + (os.environ.get("S") == "2") + len(sys.argv)

        def scale(_):
            return SCALE
    """,
    "settings": "SCALE = 1",
    "own": "import settings, time; time.sleep(0.4); SCALE = settings.SCALE",
}
PASSES = """
    import sys, time
    import grain, jax
    from resilient_loader import ResilientLoader

    sys.path += ["site-packages"]
    {top}

    def transform(key):
        {body}

    if __name__ == "__main__":
        {guarded}
        rows = grain.MapDataset.range(1).map(transform).to_iter_dataset(grain.ReadOptions(0, 0))
        loader = ResilientLoader(rows.mp_prefetch(grain.MultiprocessingOptions(1)))
        for _ in range(5):
            print(*loader)
            time.sleep(0.5)  # so that there is time to import ahead, rightly or not
"""
IN_THE_PICKLE = "from reads import scale as transform"
SET_UPS = {
    "a package": {"body": "import lib; lib.SCALE = 2; import lib.ops; return lib.ops.SCALE"},
    "top level": {
        "top": "import lib; lib.SCALE = 2; import lib.ops",
        "body": "return lib.ops.SCALE",
    },
    "a submodule": {
        "top": "import lib.config; lib.config.SCALE = 2",
        "body": "import lib.more; return lib.more.SCALE",
    },
    "own": {"body": "import settings; settings.SCALE = 2; import own; return own.SCALE"},
    "unforkable": {"body": "import threaded, reads; return reads.SCALE"},
    "x64": {"top": "jax.config.update('jax_enable_x64', True)", "guarded": IN_THE_PICKLE},
    "arguments": {"guarded": f"sys.argv += ['one more']; {IN_THE_PICKLE}"},
}


@pytest.mark.sample("a package")
@pytest.mark.parametrize("set_up", SET_UPS)
def test_a_module_reads_what_was_set_up_before_it_in_every_pass(tmp_path, set_up):
    for name, text in MODULES.items():
        (path := tmp_path / f"{name}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
    script = PASSES.format(**{"top": "", "body": "pass", "guarded": ""} | SET_UPS[set_up])
    assert run_script(tmp_path, script).stdout.split() == ["2"] * 5
