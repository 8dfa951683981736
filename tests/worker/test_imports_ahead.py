"""A new worker does not wait for imports, and gets what it would have imported by itself."""

import functools
import importlib
import os
import signal
import sys
import textwrap

import grain
import psutil
import pytest
from absl import flags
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


class Slow:
    """A module that is slow to import, and notes each process that has done so."""

    def __init__(self, folder, name, setup):
        self.name, self._log, self.gate = name, folder / f"{name}.log", folder / f"{name}.gate"
        text = f"""
            import os, pathlib, threading, time
            {setup}
            time.sleep(0.4)
            SETTING = os.environ.get("SETTING")
            with open({str(self._log)!r}, "a") as log:
                print(os.getpid(), file=log)
            del log
            while os.path.exists({str(self.gate)!r}):
                time.sleep(0.01)

            def look(key):
                return key, SETTING
        """
        (folder / f"{name}.py").write_text(textwrap.dedent(text))

    def importers(self):
        pids = map(int, self._log.read_text().split()) if self._log.exists() else ()
        return [pid for pid in pids if pid != os.getpid()]

    def pipeline(self, *, lazily, length=10**6, **options):
        look = functools.partial(look_lazily, self.name)
        look = look if lazily else importlib.import_module(self.name).look
        rows = grain.MapDataset.range(length).map(look).to_iter_dataset(INLINE)
        return rows.mp_prefetch(grain.MultiprocessingOptions(1), **options) if options else rows


def look_lazily(name, key):
    return importlib.import_module(name).look(key)


@pytest.fixture
def slow(tmp_path, monkeypatch):
    def make(*, installed, setup="", name="slow_to_import"):
        folder = tmp_path / ("site-packages" if installed else "own")
        folder.mkdir(exist_ok=True)
        monkeypatch.syspath_prepend(folder)
        return Slow(folder, name, setup)

    yield make
    sys.modules.pop("slow_to_import", None)


def after_a_kill(batches, setting=None):
    """Kill the worker, and read beyond what it had made. Returns its successor."""
    step = batches.stats().batches
    strike(batches, worker_pid(batches), signal.SIGKILL)
    assert take(batches, 100) == [(key, setting) for key in range(step, step + 100)]
    return worker_pid(batches)


def test_an_installed_module_of_the_pipeline_is_imported_once(slow):
    module = slow(installed=True)
    with iter(ResilientLoader(module.pipeline(lazily=False))) as batches:
        next(batches)
        after_a_kill(batches)
        assert module.importers() == [template_pid(batches)]
        assert len(psutil.Process(batches.stats().supervisor_pid).children(recursive=True)) == 2


def test_the_template_learns_what_a_worker_imports_on_first_use(slow, caplog):
    module = slow(installed=True)
    with iter(ResilientLoader(module.pipeline(lazily=True))) as batches:
        next(batches)
        first = worker_pid(batches)
        wait_for(lambda: template_pid(batches) in module.importers(), "the heir to take over")
        after_a_kill(batches)
        assert module.importers() == [first, template_pid(batches)]
    assert ["died of SIGKILL" in line for line in loader_warnings(caplog)] == [True]


@pytest.mark.sample("own", "threaded")
@pytest.mark.parametrize(
    ("installed", "setup", "lazily"),
    [
        pytest.param(False, "", False, id="own"),
        pytest.param(True, STARTS_A_THREAD, False, id="threaded"),
        pytest.param(True, STARTS_A_THREAD, True, id="threaded, on first use"),
    ],
)
def test_a_spare_has_imported_what_cannot_be_forked(slow, installed, setup, lazily):
    module = slow(installed=installed, setup=setup)
    with iter(ResilientLoader(module.pipeline(lazily=lazily))) as batches:
        next(batches)
        for _ in range(3):
            spares = wait_for_spares(module, 2, but={worker_pid(batches)})
            assert after_a_kill(batches) in spares


def wait_for_spares(module, count, but=frozenset()):
    def spares():
        found = {pid for pid in module.importers() if is_alive(pid) and os.getpgid(pid) == pid}
        return found - but if len(found - but) >= count else None

    return wait_for(spares, "the spares to do their imports")


def test_a_later_pass_has_a_spare_for_each_worker(slow):
    module = slow(installed=False)
    loader = ResilientLoader(prefetched(module.pipeline(lazily=False, length=300), 3))
    batches = iter(loader)
    elements, first = take(batches, 3), [worker_pid(batches, number) for number in range(3)]
    elements += batches
    spares = wait_for_spares(module, 3, but=set(first))
    assert list(loader) == elements
    wait_for(lambda: not any(map(is_alive, spares)), "the spares to have done their jobs")
    loader.close()


@pytest.mark.slow
def test_the_death_of_a_spare_is_no_fault(slow):
    module = slow(installed=False)
    with iter(ResilientLoader(module.pipeline(lazily=False))) as batches:
        next(batches)
        spares = wait_for_spares(module, 2, but={worker_pid(batches)})
        for pid in spares:
            os.kill(pid, signal.SIGKILL)
        wait_for(lambda: not any(map(psutil.pid_exists, spares)))
        assert after_a_kill(batches) not in spares
        assert batches.stats().restarts == 1


@pytest.mark.slow
def test_an_heir_that_hangs_leaves_its_imports_to_the_workers(slow):
    hang = f"os.getpid() in ({os.getpid()}, os.getpgid(0)) or time.sleep(600)"
    module = slow(installed=True, setup=hang)
    loader = ResilientLoader(module.pipeline(lazily=False), recovery=Recovery(startup_timeout=30))
    with iter(loader) as batches:
        assert next(batches) == (0, None) and batches.stats().restarts == 0
        assert module.importers()[0] == worker_pid(batches)


@pytest.mark.sample("heir")
@pytest.mark.parametrize("victim", ["heir", "template"])
def test_a_death_while_an_heir_imports_costs_no_batch(slow, victim):
    module = slow(installed=True)
    pipeline = module.pipeline(lazily=False, length=9)
    module.gate.touch()
    with iter(ResilientLoader(pipeline)) as batches:
        batches.start_prefetch()
        (heir,) = wait_for(module.importers, "the heir to import")
        os.kill(heir if victim == "heir" else psutil.Process(heir).ppid(), signal.SIGKILL)
        wait_for(lambda: not is_alive(heir))
        module.gate.unlink()
        assert [element[0] for element in batches] == list(range(9))
        assert batches.stats().restarts == (victim == "template")


def set_setting(*_):
    os.environ["SETTING"] = "of the worker"


@pytest.mark.sample("True")
@pytest.mark.parametrize("installed", [True, False])
def test_nothing_is_imported_before_a_worker_init_fn_that_sets_it_up(slow, installed):
    module = slow(installed=installed)
    pipeline = module.pipeline(lazily=False, worker_init_fn=set_setting)
    with iter(ResilientLoader(pipeline)) as batches:
        assert next(batches) == (0, "of the worker")
        workers = [worker_pid(batches), *(after_a_kill(batches, "of the worker") for _ in range(2))]
    assert module.importers() == workers


def test_a_spare_is_not_used_once_a_file_that_it_read_has_changed(slow, tmp_path):
    (table := tmp_path / "table").write_text("1")
    setup = f"os.environ['SETTING'] = pathlib.Path({str(table)!r}).read_text()"
    module = slow(installed=False, setup=setup)
    loader = ResilientLoader(module.pipeline(lazily=False, length=1))
    del os.environ["SETTING"]
    assert list(loader) == [(0, "1")]
    wait_for_spares(module, 2)
    table.write_text("22")
    assert list(loader) == [(0, "22")]
    loader.close()


@pytest.mark.slow
def test_passes_with_no_pause_go_on_when_a_flag_spoils_every_spare(slow):
    flag = flags.DEFINE_integer("pass_number", 0, "Differs in every pass.")
    loader = ResilientLoader(slow(installed=False).pipeline(lazily=False, length=1))
    try:
        for number in range(4):
            flags.FLAGS[flag.name].value = number
            assert list(loader) == [(0, None)]
    finally:
        loader.close()
        delattr(flags.FLAGS, flag.name)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["os._exit(1)", "1 / 0"])
def test_a_preload_that_fails_in_the_template_is_named(slow, caplog, how):
    good = slow(installed=True, name="listed_first")
    bad = slow(installed=True, setup=f"os.getpid() == os.getpgid(0) or {how}")
    loader = ResilientLoader(grain.MapDataset.range(10**6), preload=[good.name, bad.name])
    with iter(loader) as batches:
        assert next(batches) == 0 and good.importers()[-1] == template_pid(batches)
    assert [repr(bad.name) in line for line in loader_warnings(caplog)] == [True]


def test_only_finished_imports_are_reported_and_nan_is_no_set_up(tmp_path):
    (site := tmp_path / "site-packages").mkdir()
    (site / "unhurried.py").write_text("import time; time.sleep(0.2)")
    (tmp_path / "own.py").write_text("import __main__; __main__.began.set(); __main__.done.wait()")
    script = """
        import sys, threading
        from resilient_loader.worker.import_log import ImportLog

        sys.path += ["site-packages"]
        began, done, reports = threading.Event(), threading.Event(), []
        ImportLog(reports.append).takes_own = False
        threading.Thread(target=__import__, args=["own"]).start()
        began.wait()
        assert "numpy.fft" not in sys.modules
        import numpy.fft, unhurried
        done.set()
        print(*reports[-1].prepare.names)
    """
    assert run_script(tmp_path, script).stdout.split() == ["numpy.fft", "unhurried"]


@pytest.mark.slow
def test_a_spare_that_met_a_passing_error_fails_no_recovery(slow, tmp_path):
    broken, seen = tmp_path / "broken", tmp_path / "seen"
    fail = f"(open({str(seen)!r}, 'ab', 0).write(b'x'), 1 / 0)"
    module = slow(installed=False, setup=f"os.path.exists({str(broken)!r}) and {fail}")
    with iter(ResilientLoader(module.pipeline(lazily=False))) as batches:
        next(batches)
        spares = wait_for_spares(module, 2, but={worker_pid(batches)})
        broken.touch()
        after_a_kill(batches), after_a_kill(batches)
        wait_for(lambda: seen.exists() and len(seen.read_text()) == 2, "both new spares to fail")
        broken.unlink()
        assert after_a_kill(batches) not in spares and batches.stats().restarts == 3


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
