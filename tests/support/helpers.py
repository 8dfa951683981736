"""Helpers of the tests that run in the trainer. What workers load is in `parts`."""

import copy
import dataclasses
import gc
import itertools
import multiprocessing
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

from resilient_loader import ResilientLoader
from resilient_loader.trainer.pool import ProcessPool

TESTS = Path(__file__).parents[1]


def wait_for(condition, what="the condition", seconds=60):
    """Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out: {what() if callable(what) else what}"
        time.sleep(0.005)
    return value


def take(iterator, count=None):
    return list(itertools.islice(iterator, count))


def described(value):
    """A value in a form that compares structure, order of keys, dtype, shape and bytes."""
    if isinstance(value, np.ndarray | np.generic):
        objects = value.dtype.hasobject
        content = described(value.ravel().tolist()) if objects else value.tobytes()
        return isinstance(value, np.ndarray), value.dtype, value.shape, content
    if isinstance(value, dict):
        return type(value), [(key, described(child)) for key, child in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [described(child) for child in value]
    if dataclasses.is_dataclass(value):
        return type(value), described(vars(value))
    return type(value), value


def assert_same(ours, theirs):
    """Two lists of batches are identical."""
    for step, (one, other) in enumerate(zip(ours, theirs, strict=False)):
        assert described(one) == described(other), f"step {step}: {one!r} is not {other!r}"
    assert len(ours) == len(theirs)


def plain_stream(pipeline, count=None, state=None):
    """Run plain grain, and return its batches and its state before each and after the last."""
    with _forked_workers():
        found = _plain_stream(pipeline, count, state)
    collect_grains_iterators()
    return found


def collect_grains_iterators():
    """Their finalizers wait for their own threads, so no later collection on those may run them."""
    if multiprocessing.active_children():
        gc.collect()


def _forked_workers():
    """grain's workers then come from a server that has imported it, which saves seconds each."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["grain", "pytest"])
    return mock.patch.object(multiprocessing, "get_context", lambda _=None: context)


def _plain_stream(pipeline, count, state):
    iterator = iter(pipeline)
    if state is not None:
        iterator.set_state(state)
    batches, states = [], [copy.deepcopy(iterator.get_state())]
    try:
        for batch in itertools.islice(iterator, count):
            batches.append(_detached(batch))
            states.append(copy.deepcopy(iterator.get_state()))
    finally:
        getattr(iterator, "_iterator", iterator).close()
    return batches, states


def _detached(batch):
    """With no array left in grain's named shared memory."""
    import jax

    if not any(type(leaf).__name__ == "SharedMemoryArray" for leaf in jax.tree.leaves(batch)):
        return batch
    return jax.tree.map(lambda x: np.array(x) if isinstance(x, np.ndarray) else x, batch)


def worker_pid(iterator, index=0):
    """Wait until a worker has a live process, and return its id."""

    def live():
        workers = iterator.stats().workers
        pid = workers[index].pid if workers else None
        return pid if pid and is_alive(pid) else None

    return wait_for(live, f"worker {index} to run")


def template_pid(iterator):
    def find():
        for child in psutil.Process(iterator.stats().supervisor_pid).children():
            try:
                if os.getpgid(child.pid) != child.pid and is_alive(child.pid):
                    return child.pid  # workers lead groups of their own
            except ProcessLookupError:
                continue
        return None

    return wait_for(find, "the template to run")


def strike(iterator, pid, number):
    """Send a signal, and wait until the loader has counted a restart."""
    restarts = iterator.stats().restarts
    os.kill(pid, number)
    wait_for(lambda: iterator.stats().restarts > restarts, "the fault to be noticed")


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def loader_warnings(caplog):
    return [
        record.getMessage()
        for record in caplog.records
        if record.name == "resilient_loader" and record.levelname == "WARNING"
        if "Its imports took" not in record.getMessage()  # that depends on the machine's load
    ]


def script_command(code):
    return [sys.executable, "-c", textwrap.dedent(code)]


def script_env():
    """Scripts can import `support`, and the checkpoint tests, which hosts run."""
    path = [str(TESTS), str(TESTS / "state"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path)}


def run(command, **options):
    """Run a program that must succeed, and return the finished process."""
    done = subprocess.run(
        command, env=script_env(), capture_output=True, text=True, timeout=240, **options
    )
    assert done.returncode == 0, f"{done.stdout}\n{done.stderr}"
    return done


class Warm:
    """Runs many loaders on one pool, and so with one list of events and one log."""

    def __init__(self):
        self.events = []
        self._pool = ProcessPool(self.events.append)

    def loader(self, pipeline, **options):
        loader = ResilientLoader(pipeline, **options)
        loader._pool = self._pool
        return loader

    def __call__(self, pipeline, **options):
        return iter(self.loader(pipeline, **options))

    def seen(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def close(self):
        self._pool.disown()


def run_script(directory, text, *arguments, name="train.py", flags=()):
    (directory / name).write_text(textwrap.dedent(text))
    return run([sys.executable, *flags, name, *arguments], cwd=directory)
