"""The loader starts anywhere, leaves the trainer alone, and goes when the trainer does."""

import importlib
import itertools
import signal
import subprocess
import sys
import textwrap
import threading
import weakref

import grain
import psutil
import pytest
from support.helpers import (
    is_alive,
    run,
    script_command,
    script_env,
    strike,
    take,
    template_pid,
    wait_for,
    worker_pid,
)
from support.parts import Apply, Rows, data_loader, prefetched
from support.shapes import rows

from resilient_loader import ConfigError, LoaderError, Recovery, ResilientLoader

UNGUARDED_SCRIPT = """
    import dataclasses, logging, os, sys, typing
    import grain, jax, numpy as np
    from absl import flags
    from resilient_loader import ResilientLoader

    print("the script ran")
    os.chdir("work")
    sys.path.insert(0, os.path.abspath("modules"))
    import late
    jax.config.update("jax_enable_x64", True)
    logging.getLogger("mine").setLevel(logging.DEBUG)
    SCALE = flags.DEFINE_integer("scale", 1, "")
    flags.FLAGS(["script", "--scale=3", "--offset=5"])
    jax.tree_util.register_dataclass(late.Imported)
    counter = 0

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Example:
        value: np.ndarray
        def seen(self):
            return counter

    class Named(typing.NamedTuple):
        value: np.ndarray

    def look(i):
        return {
            "example": Example(np.int64(i * SCALE.value + late.OFFSET.value)),
            "imported": late.Imported(np.int64(i)),
            "named": Named(np.int64(flags.FLAGS.scale)),
            "directory": os.path.basename(os.getcwd()),
            "level": logging.getLogger("mine").level,
            "dtype": str(jax.numpy.arange(2).dtype),
            "platforms": os.environ["JAX_PLATFORMS"] + os.environ["GIVEN"],
        }

    def surroundings():
        return dict(os.environ), [signal.getsignal(n) for n in range(1, 32)]

    import signal
    before = surroundings()
    dataset = grain.MapDataset.range(99).map(lambda i: look(i)).to_iter_dataset().batch(2)
    held = iter(ResilientLoader(dataset, worker_env={"GIVEN": "!"}))
    batch = next(held)
    counter = 7
    assert type(batch["example"]) is Example and batch["example"].seen() == 7
    assert batch["example"].value.tolist() == [5, 8]
    assert batch["imported"].value.tolist() == [0, 1]
    assert type(batch["named"]) is Named and batch["named"].value.tolist() == [3, 3]
    seen = [batch[name][0] for name in ("directory", "level", "dtype", "platforms")]
    assert seen == ["work", logging.DEBUG, "int64", "cpu!"], seen
    assert surroundings() == before

    for leave in (sys.exit, os._exit):
        sys.stdout.flush()
        import warnings
        with warnings.catch_warnings(action="ignore"):
            if (child := os.fork()) == 0:
                leave(0)
        assert os.waitpid(child, 0)[1] == 0
    assert next(held)["imported"].value.tolist() == [2, 3]
    assert len([next(held) for _ in range(20)]) == 20 and held.stats().restarts == 0
    print(held.stats().supervisor_pid, held.stats().workers[0].pid)
"""
LATE_MODULE = """
    import dataclasses
    from absl import flags

    OFFSET = flags.DEFINE_integer("offset", 0, "")

    @dataclasses.dataclass
    class Imported:
        value: object
"""


def test_an_unguarded_script_keeps_what_it_set_up_and_exits_quietly(tmp_path):
    (tmp_path / "work/modules").mkdir(parents=True)
    (tmp_path / "work/modules/late.py").write_text(textwrap.dedent(LATE_MODULE))
    (tmp_path / "train.py").write_text(textwrap.dedent(UNGUARDED_SCRIPT))
    done = run([sys.executable, "train.py"], cwd=tmp_path)
    greeting, pids = done.stdout.splitlines()
    assert (greeting, done.stderr) == ("the script ran", "")
    assert not any(is_alive(int(pid)) for pid in pids.split())


@pytest.mark.cold
def test_dropping_the_iterator_ends_its_processes():
    for pipeline in (data_loader(Rows(400)), prefetched(rows(400).to_iter_dataset()).batch(2)):
        iterator = iter(ResilientLoader(pipeline))
        next(iterator)
        pids = [iterator.stats().supervisor_pid, template_pid(iterator), worker_pid(iterator)]
        del iterator
        assert not any(map(psutil.pid_exists, pids))


def test_nothing_outlives_a_killed_trainer(tmp_path):
    code = f"""
        import os, pathlib, time, warnings
        from support.parts import FailsAt, Rows, data_loader
        from support.trapped import StartsChildren
        from resilient_loader import ResilientLoader

        children = StartsChildren(pathlib.Path({str(tmp_path)!r}))
        pipeline = data_loader(Rows(400), children, FailsAt({{4: "hang"}}), workers=1)
        next(batches := iter(ResilientLoader(pipeline)))
        warnings.simplefilter("ignore")
        if os.fork() == 0:  # it holds the trainer's end of the socket open
            input()
            os._exit(0)
        print(batches.stats().supervisor_pid, flush=True)
        next(batches)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(script_command(code), env=script_env(), **pipes) as trainer:
        supervisor = psutil.Process(int(trainer.stdout.readline()))
        family = [supervisor, *supervisor.children(recursive=True)]
        assert len(family) == 5
        supervisor.suspend()
        trainer.kill()
        wait_for(lambda: not any(is_alive(process.pid) for process in family), seconds=10)
        trainer.stdin.write(b"\n")


def test_ctrl_c_gives_one_traceback():
    code = """
        from support.parts import FailsAt, Rows, data_loader
        from resilient_loader import ResilientLoader

        for _ in ResilientLoader(data_loader(Rows(400), FailsAt({8: "hang"}))):
            print(flush=True)
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = ["env", "--default-signal=INT", *script_command(code)]
    with subprocess.Popen(command, env=script_env(), **pipes) as trainer:
        trainer.stdout.readline()
        family = psutil.Process(trainer.pid).children(recursive=True)
        for process in [*family, trainer]:
            process.send_signal(signal.SIGINT)
        _, errors = trainer.communicate(timeout=60)
    assert errors.count("Traceback") == errors.count("KeyboardInterrupt") == 1
    assert not any(is_alive(process.pid) for process in family)


def next_interrupted_at(iterator, point, interruption):
    """Call `next`, and raise at the given one of the points where Python runs signal handlers."""
    points = itertools.count()

    def interrupt(frame, event, _):
        if frame.f_code is next_interrupted_at.__code__ or event not in ("call", "c_return"):
            return
        while frame:
            if frame.f_code.co_name == "__del__" or frame.f_code.co_filename == weakref.__file__:
                return  # Python swallows what a finalizer raises
            frame = frame.f_back
        if next(points) == point:
            raise interruption

    sys.setprofile(interrupt)
    try:
        return iterator.__next__()
    finally:
        sys.setprofile(None)


@pytest.mark.sample("True")
@pytest.mark.cold
@pytest.mark.parametrize("in_the_middle", [False, True])
def test_an_interrupted_next_loses_and_repeats_nothing(in_the_middle):
    lanes = prefetched(rows(4000).to_iter_dataset())
    seen, struck = [], set()
    with iter(ResilientLoader(lanes.batch(2) if in_the_middle else lanes)) as iterator:
        # First a real signal, while `next` waits for the first batch.
        def interrupt(_, frame):
            if frame.f_code.co_name == "wait":
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise KeyboardInterrupt

        previous = signal.signal(signal.SIGALRM, interrupt)
        timeout = signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        with pytest.raises(KeyboardInterrupt):
            next(iterator)
        signal.signal(signal.SIGALRM, previous)
        signal.setitimer(signal.ITIMER_REAL, *timeout)

        for point in itertools.cycle(range(61)):
            interruption = (KeyboardInterrupt, TimeoutError)[len(seen) % 2]
            try:
                seen.append(next_interrupted_at(iterator, point, interruption))
            except interruption:
                struck.add(point)
            except StopIteration:
                break
        assert (iterator.stats().batches, iterator.stats().restarts) == (len(seen), 0)
    assert len(struck) > 10
    assert [int(key) for batch in seen for key in batch[..., 0].flat] == list(range(4000))


def test_a_loader_that_starts_on_import_does_not_recurse(tmp_path):
    source = """
        import grain, resilient_loader

        def double(number):
            return 2 * number

        next(iter(resilient_loader.ResilientLoader(grain.MapDataset.range(9).map(double))))
    """
    (tmp_path / "experiment.py").write_text(textwrap.dedent(source))
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(ConfigError, match="started inside a worker"),
    ):
        patch.syspath_prepend(tmp_path)
        importlib.import_module("experiment")


def test_a_preloaded_module_may_take_the_signal_machinery(tmp_path, monkeypatch, caplog):
    source = """
        import os, signal
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))  # as asyncio does
    """
    (tmp_path / "signalling.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    loader = ResilientLoader(data_loader(Rows(80), workers=1), preload=["signalling"])
    with iter(loader) as iterator:
        batches = take(iterator, 2)
        strike(iterator, worker_pid(iterator), signal.SIGKILL)
        assert [int(batch[0, 0]) for batch in batches + take(iterator)] == list(range(0, 80, 4))
    assert "died of SIGKILL" in caplog.text


def test_the_supervisor_imports_neither_grain_nor_numpy():
    code = """
        import sys, resilient_loader.supervisor.loop
        print(*{"grain", "jax", "numpy"} & set(sys.modules))
    """
    assert run(script_command(code)).stdout.strip() == ""


@pytest.mark.cold
@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: ResilientLoader([1, 2]), "must be a grain DataLoader.*got list"),
        (lambda: ResilientLoader(iter(rows())), "must be a grain DataLoader"),
        (lambda: ResilientLoader(rows(), workers=0), "workers must be .* at least 1, got 0"),
        (lambda: ResilientLoader(data_loader(Rows(8)), workers=3), "sets 2 workers itself"),
        (lambda: ResilientLoader(rows(), recovery={}), "recovery must be a Recovery"),
        (lambda: ResilientLoader(rows(), on_event=3), "on_event must be callable"),
        (lambda: ResilientLoader(rows(), preload="numpy"), "list of module names"),
        (lambda: ResilientLoader(rows(), worker_env={"A": 1}), "worker_env"),
        (lambda: Recovery(max_attempts=0), "max_attempts"),
        (lambda: Recovery(stall_timeout=float("nan")), "stall_timeout"),
        (lambda: Recovery(retry_on=("OSError",)), "retry_on"),
        (lambda: Recovery(replay="never"), "replay must be one of"),
        (
            lambda: ResilientLoader(prefetched(prefetched(rows().to_iter_dataset()).batch(2))),
            "2 mp_prefetch stages",
        ),
        (
            lambda: iter(ResilientLoader(data_loader(Rows(8), Apply(threading.Lock())))),
            r"operation 0 \(Apply\) cannot be pickled",
        ),
        (
            lambda: iter(ResilientLoader(grain.MapDataset.source([threading.Lock()]).map(abs))),
            r"the stage SourceMapDataset.* cannot be pickled",
        ),
        (
            lambda: next(iter(ResilientLoader(rows().map(Apply(Unloadable())).batch(2)))),
            r"the stage MapMapDataset.*Apply.* cannot be unpickled.*ZeroDivisionError",
        ),
        (
            lambda: next(iter(ResilientLoader(rows().map(lambda _: threading.Lock())))),
            "a batch cannot be pickled",
        ),
        (
            lambda: next(iter(ResilientLoader(rows(), preload=["no_such_module"]))),
            "cannot import 'no_such_module'",
        ),
    ],
)
def test_bad_input_gets_a_clear_error_and_leaves_nothing_running(make, message):
    children = psutil.Process().children()
    with pytest.raises(ConfigError, match=message) as caught:
        make()
    assert isinstance(caught.value, LoaderError)
    assert isinstance(caught.value, ValueError)
    assert psutil.Process().children() == children


class Unloadable:
    def __reduce__(self):
        return divmod, (1, 0)


def test_an_unsupported_platform_is_named(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ConfigError, match=r"and macOS.*win32"):
        patch.setattr(sys, "platform", "win32")
        ResilientLoader(rows())


def test_waits_are_spans_in_the_jax_profiler(tmp_path):
    import jax

    with iter(ResilientLoader(rows())) as iterator, jax.profiler.trace(tmp_path):
        next(iterator)
    (trace,) = tmp_path.rglob("*.xplane.pb")
    assert b"resilient_loader.wait" in trace.read_bytes()


EDITED_SCRIPT = """
    import os, pathlib, grain
    from resilient_loader import ResilientLoader

    dataset = grain.MapDataset.range(400).map(lambda i: i + 1).to_iter_dataset()
    dataset = dataset.map(lambda i: 2 * i).filter(lambda i: i > 0).batch(4)
    loaders = [ResilientLoader(dataset, fast_path=fast) for fast in (True, False)]
    pathlib.Path(__file__).write_text("half(lambda: (written\\n" * 20)
    for loader in loaders:
        assert [i for batch in loader for i in batch] == list(range(2, 802, 2))
"""


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("failure", "place"),
    [
        ("[1 / j for j in [i]]", 'train.py", line 2, in <lambda>'),
        ("ctypes.string_at(0)", "<lambda> (train.py:2)"),
    ],
)
def test_an_error_names_the_script_and_the_line(failure, place, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import ctypes, grain, resilient_loader\n"
        f"dataset = grain.MapDataset.range(4).map(lambda i: {failure})\n"
        "next(iter(resilient_loader.ResilientLoader(dataset)))\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=240)
    assert place in done.stderr


@pytest.mark.slow
def test_the_script_may_be_edited_while_it_runs(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(textwrap.dedent(EDITED_SCRIPT))
    assert run([sys.executable, script]).stderr == ""
