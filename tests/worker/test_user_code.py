"""User code behaves in our workers as it does in grain's."""

import atexit
import functools
import multiprocessing
import os
import signal
import sys
import tempfile
import textwrap
import time

import grain
import numpy as np
import psutil
import pytest
from support.helpers import loader_warnings, run_script, strike, take, wait_for, worker_pid
from support.parts import INLINE, Rows, data_loader, prefetched

from resilient_loader import ConfigError, Recovery, ResilientLoader, StateError, plain_state

pytestmark = pytest.mark.keeps_sockets

SCRIPT = """
    import os, pathlib, signal, sys
    import grain
    from resilient_loader import ConfigError, ResilientLoader

    sys.top_level = "first text"  # stands for an option that a library keeps

    def look(_):
        import sys
        return getattr(sys, "top_level", "unset")

    def seen(workers, **options):
        dataset = grain.MapDataset.range(40).map(look).to_iter_dataset()
        dataset = dataset.mp_prefetch(grain.MultiprocessingOptions(num_workers=workers))
        with iter(ResilientLoader(dataset, **options)) as batches:
            first = next(batches)
            os.kill(batches.stats().workers[0].pid, signal.SIGKILL)
            values = {first, *batches}
            assert batches.stats().restarts == 1
            return values

    if os.environ.get("FAIL"):
        raise ValueError("not in a worker")
    if __name__ == "__main__":
        assert seen(0) == {"unset"}
        assert seen(1, import_main=False) == {"unset"}
        script = pathlib.Path(__file__)
        script.write_text("\\n" * 50 + script.read_text().replace("first", "second"))
        assert seen(1) == seen(0, import_main=True) == {"first text"}
        try:
            seen(1, worker_env={"FAIL": "1"})
        except ConfigError as error:
            print(error)
"""


@pytest.mark.slow
def test_workers_run_the_scripts_top_level_where_grains_would(tmp_path):
    message = run_script(tmp_path, SCRIPT).stdout
    assert "top level raised ValueError (not in a worker)" in message
    assert "import_main=False" in message


def test_a_loader_outside_the_main_guard_never_runs_the_script_again(tmp_path):
    script = """
        import grain
        from resilient_loader import ResilientLoader

        print("ran")
        if __name__ == "__main__":
            options = grain.MultiprocessingOptions(num_workers=1)
        pipeline = grain.MapDataset.range(2).to_iter_dataset().mp_prefetch(options)
        assert list(ResilientLoader(pipeline)) == [0, 1]
    """
    assert run_script(tmp_path, script).stdout == "ran\n"


@pytest.mark.slow
def test_a_script_that_is_run_again_has_its_new_text_and_keeps_its_exit_handlers(tmp_path):
    script = """
        import atexit, sys
        import grain
        from resilient_loader import ResilientLoader

        sys.option = "one"
        atexit.register(print, "an exit handler of", __name__)
        if __name__ == "__main__":
            dataset = grain.MapDataset.range(1).map(lambda _: sys.option).to_iter_dataset()
            print(*ResilientLoader(dataset.mp_prefetch(grain.MultiprocessingOptions(1))))
    """
    shell = f"""
        import pathlib, runpy, textwrap

        for word in ("one", "two"):
            pathlib.Path("again.py").write_text(textwrap.dedent({script!r}).replace("one", word))
            runpy.run_path("again.py", run_name="__main__")
    """
    lines = run_script(tmp_path, shell).stdout.splitlines()
    assert lines == ["one", "two", *["an exit handler of __main__"] * 2]


@pytest.mark.slow
def test_a_spawned_trainer_works_and_passes_on_its_interpreter_options(tmp_path):
    script = """
        import multiprocessing, sys
        import grain
        from resilient_loader import ResilientLoader

        def options(_):
            return sys.flags.optimize, sys.flags.utf8_mode, sys.warnoptions

        def train():
            dataset = grain.MapDataset.range(1).map(options).to_iter_dataset()
            one_worker = grain.MultiprocessingOptions(num_workers=1)
            for pipeline in (dataset, dataset.mp_prefetch(one_worker)):
                print(*ResilientLoader(pipeline))

        if __name__ == "__main__":
            trainer = multiprocessing.get_context("spawn").Process(target=train)
            trainer.start()
            trainer.join()
    """
    done = run_script(tmp_path, script, flags=("-O", "-X", "utf8", "-W", "ignore"))
    assert done.stdout.splitlines() == ["(1, 1, ['ignore'])"] * 2, done.stderr


def module_on_path(name, text, tmp_path, monkeypatch):
    (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
    monkeypatch.syspath_prepend(tmp_path)


def call_draw(name, _):
    return __import__(name).draw()


@pytest.mark.sample(1, 4)
@pytest.mark.parametrize(
    ("name", "setup", "draw", "alike"),
    [
        ("shares_a_file", "FILE = open(__file__, 'rb', 0)", "FILE.read(9)", True),
        ("holds_a_generator", "RNG = np.random.default_rng()", "RNG.random()", False),
        ("seeds_numpy", "np.random.seed(1)", "np.random.random()", True),
        ("draws_a_seed", "SEED = np.random.random()", "SEED", False),
        ("is_harmless", "", "np.random.random()", False),
    ],
)
def test_a_preloaded_module_gives_each_worker_what_a_fresh_import_would(
    name, setup, draw, alike, tmp_path, monkeypatch, caplog
):
    module_on_path(
        name, f"import numpy as np\n{setup}\ndef draw():\n    return {draw}", tmp_path, monkeypatch
    )
    draws = grain.MapDataset.range(2).map(functools.partial(call_draw, name))
    one, other = ResilientLoader(prefetched(draws.to_iter_dataset(INLINE)), preload=[name])
    assert (one == other) == alike
    assert [name in line for line in loader_warnings(caplog)] == [True] * bool(setup)


def test_the_search_path_is_that_of_iter(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        module_on_path("found_at_first", "def draw():\n    return 7", tmp_path, patch)
        stage = functools.partial(call_draw, "found_at_first")
        iterator = iter(ResilientLoader(grain.MapDataset.range(50).map(stage)))
    with iterator:
        next(iterator)
        strike(iterator, iterator.stats().supervisor_pid, signal.SIGKILL)
        assert list(iterator) == [7] * 49


@pytest.mark.cold
def test_shared_memory_of_the_users_survives_our_workers_and_the_loss_of_its_name(warm):
    source = grain.sources.SharedMemoryDataSource(list(range(400)))
    path = f"/dev/shm/{source.shm.name}"
    try:
        with iter(ResilientLoader(data_loader(source, workers=1))) as iterator:
            next(iterator)
            family = psutil.Process(iterator.stats().supervisor_pid).children(recursive=True)
            assert not [one for one in family if "resource_tracker" in " ".join(one.cmdline())]
        assert os.path.exists(path)
        iterator = warm(data_loader(source, workers=1))
        batches = take(iterator, 2)
    finally:
        source.unlink()  # this test's own segment, by the call that made it
    assert not os.path.exists(path)
    strike(iterator, worker_pid(iterator), signal.SIGKILL)
    assert np.concatenate(batches + take(iterator)).tolist() == list(range(400))


def test_a_managers_proxy_works_in_a_worker(warm):
    with multiprocessing.get_context("spawn").Manager() as manager:
        shared = manager.dict(scale=2)
        assert list(warm(grain.MapDataset.range(3).map(lambda i: i * shared["scale"]))) == [0, 2, 4]


class Untidy(Rows):
    """Has a scratch directory, a buffered log and an exit handler, which may hang."""

    def __init__(self, length, root, hangs=False):
        super().__init__(length)
        self.root, self.hangs, self.scratch = root, hangs, None

    def __getitem__(self, key):
        if self.scratch is None:
            self.scratch = tempfile.TemporaryDirectory(dir=self.root, prefix="scratch")
            sys.test_log = open(self.root / "log", "a")  # noqa: SIM115
            atexit.register(time.sleep if self.hangs else (self.root / "exited").touch, 0o600)
        sys.test_log.write(f"{key}\n")
        return key


@pytest.mark.sample("False")
@pytest.mark.cold
@pytest.mark.parametrize("ends", [True, False])
def test_a_worker_cleans_up_at_the_end_of_its_data_and_at_close(ends, tmp_path):
    pipeline = grain.MapDataset.source(Untidy(8 if ends else 10**6, tmp_path)).to_iter_dataset(
        INLINE
    )
    iterator = iter(ResilientLoader(pipeline))
    assert take(iterator, 8 + ends) == list(range(8))
    if not ends:
        assert list(tmp_path.glob("scratch*"))
        iterator.close()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["exited", "log"]
    assert (tmp_path / "log").read_text().split()[:8] == list("01234567")


@pytest.mark.cold
def test_a_clean_up_that_hangs_holds_up_neither_the_end_nor_close(tmp_path):
    pipeline = grain.MapDataset.source(Untidy(8, tmp_path, hangs=True)).to_iter_dataset(INLINE)
    with iter(ResilientLoader(pipeline)) as iterator:
        start = iterator.get_state()
        assert list(iterator) == list(range(8))
        iterator.set_state(start)
        next(iterator)
        worker = worker_pid(iterator)
    assert not psutil.pid_exists(worker)
    assert iterator.stats().restarts == 0


class Noting(grain.IterDataset):
    def __init__(self, parent, log):
        super().__init__(parent)
        self.log = log

    def __iter__(self):
        with self.log.open("a") as log:
            log.write(f"{os.getpid()}\n")
        return self._parent.__iter__()


def test_set_state_runs_no_iter_of_the_users_in_the_trainer(warm, tmp_path):
    iterator = warm(Noting(grain.MapDataset.range(9).to_iter_dataset(), tmp_path / "pids"))
    next(iterator)
    for state in (iterator.get_state(), plain_state(iterator.get_state())):
        iterator.set_state(state)
        assert next(iterator) == 1
    iterator.set_state({"epoch": 1})
    with pytest.raises(StateError, match="of another pipeline"):
        next(iterator)
    assert str(os.getpid()) not in (tmp_path / "pids").read_text().split()


def test_a_trainer_that_adopts_orphans_keeps_no_zombies(tmp_path):
    script = """
        import ctypes, os, grain, psutil
        from resilient_loader import ResilientLoader

        ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # as the first process of a container does
        with iter(ResilientLoader(grain.MapDataset.range(200), workers=2)) as batches:
            for step in batches:
                if step == 10:
                    os.kill(batches.stats().supervisor_pid, 9)
            print(batches.stats().restarts)
        print(psutil.Process().children(recursive=True))
    """
    assert run_script(tmp_path, script).stdout.split() == ["1", "[]"]


def holds_memory(pid):
    try:
        return psutil.Process(pid).memory_info().rss > 0
    except psutil.NoSuchProcess:
        return False


class Loads(Rows):
    """Notes each process that loads it, and any earlier one that was still there."""

    def __init__(self, root):
        super().__init__(64)
        self.root = root

    def __setstate__(self, state):
        import jax.numpy as jnp

        vars(self).update(state)
        earlier = [int(path.name[3:]) for path in self.root.glob("pid*")]
        (self.root / f"pid{os.getpid()}").write_text(str(sum(map(holds_memory, earlier))))
        self.rows = jnp.arange(64)  # JAX's threads would not survive a fork

    def __getitem__(self, key):
        if (self.root / "down").exists():
            raise OSError("the bucket is unreachable")
        if (self.root / "fatal").exists() and self.log is None:
            self.log = key
            if key:
                os.kill(os.getpid(), signal.SIGKILL)
        return int(self.rows[key])


def test_the_probe_costs_one_load_and_never_two_at_once(warm, tmp_path):
    iterator = warm(grain.MapDataset.source(Loads(tmp_path)).batch(8))
    assert next(iterator).tolist() == list(range(8))
    assert [path.read_text() for path in tmp_path.glob("pid*")] == ["0", "0"]
    assert iterator.get_state()["resilient_loader"]["lanes"][0]["source"] == "indexed"


def test_an_outage_during_the_probe_is_waited_out(warm, tmp_path):
    pipeline = grain.MapDataset.source(Loads(tmp_path)).to_iter_dataset(INLINE)
    iterator = warm(pipeline, recovery=Recovery(max_attempts=2))
    batches = take(iterator, 2)
    wait_for(lambda: iterator.stats().buffer_fill == 1)
    (tmp_path / "down").touch()
    strike(iterator, worker_pid(iterator), signal.SIGKILL)
    wait_for(lambda: any(getattr(event, "attempt", 0) > 3 for event in warm.events))
    (tmp_path / "down").unlink()
    assert batches + take(iterator) == list(range(64))
    assert iterator.get_state()["resilient_loader"]["lanes"][0]["source"] == "indexed"


def test_a_probe_that_fails_is_logged_and_tried_again_at_the_next_replay(warm, tmp_path, caplog):
    (tmp_path / "fatal").touch()  # a process dies if the first key that it reads is not 0
    iterator = warm(
        grain.MapDataset.source(Loads(tmp_path)).to_iter_dataset(grain.ReadOptions(1, 1))
    )
    batches = take(iterator, 2)
    assert sum("could not find out" in line for line in loader_warnings(caplog)) == 1
    (tmp_path / "fatal").unlink()
    strike(iterator, worker_pid(iterator), signal.SIGKILL)
    assert batches + take(iterator) == list(range(64))
    assert iterator.get_state()["resilient_loader"]["lanes"][0]["source"] == "indexed"


def test_import_main_needs_a_script(monkeypatch):
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)
    with pytest.raises(ConfigError, match="needs a main script"):
        iter(ResilientLoader(grain.MapDataset.range(1), import_main=True))


def test_a_traceback_shows_the_line_of_the_script_that_is_running(tmp_path):
    script = """
        import pathlib, traceback
        import grain
        from resilient_loader import ResilientLoader

        def label(_):
            return {}["label"]

        loader = ResilientLoader(grain.MapDataset.range(8).map(label))
        pathlib.Path(__file__).write_text("edited")
        try:
            list(loader)
        except KeyError:
            print(traceback.format_exc())
    """
    shown = run_script(tmp_path, script).stdout
    assert f'{tmp_path}/train.py", line 7, in label\n    return {{}}["label"]' in shown
