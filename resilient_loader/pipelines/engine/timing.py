"""Times a lane's stages in a sample of its batches. The other batches pay next to nothing.

During a timed batch, each node's generator is timed, and so are the user's functions and sources. A
stage is charged the CPU time that it uses itself, and that of native threads while it waits. Of the
rest of the batch's time, what
the kernel reports as waiting for a core has its own row, and the remainder is shared out by how
long each stage was blocked. So a reader thread that only waits for the GIL is charged nothing.
"""

import collections
import contextlib
import functools
import inspect
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from resilient_loader.core.feed import END
from resilient_loader.pipelines.plan.stages import Plan
from resilient_loader.stats import NO_CORE, OVERHEAD
from resilient_loader.system import kernel

_DUTY = 0.005  # of a worker's time goes on timing
_FIRST_SAMPLES = 24  # in a row, so that a window or a packer refills within them
_SETUP_SECONDS = 300e-6
# They decode on threads that cannot be timed.
_READ_BY_ARROW = ("source (ParquetIterDataset)", "source (HFIterDataset)")


class _Timings:
    def __init__(self) -> None:
        self.computing: dict[str, float] = collections.defaultdict(float)
        self.blocked: dict[str, float] = collections.defaultdict(float)
        self.calls = 0
        self.thread, self.on_other_threads = threading.get_ident(), 0.0


class _Nested(threading.local):
    """The time of the timed calls within the current one."""

    wall = cpu = 0.0


sample: _Timings | None = None
_nested = _Nested()


def call(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    into, nested = sample or _Timings(), _nested
    outer_wall, outer_cpu, nested.wall, nested.cpu = nested.wall, nested.cpu, 0.0, 0.0
    wall, cpu = time.perf_counter(), time.thread_time()
    try:
        return function(*arguments)
    finally:
        cpu, wall = time.thread_time() - cpu, time.perf_counter() - wall
        into.computing[name] += cpu - nested.cpu
        into.blocked[name] += (wall - nested.wall) - (cpu - nested.cpu)
        into.calls += 1
        into.on_other_threads += (cpu - nested.cpu) * (threading.get_ident() != into.thread)
        nested.wall, nested.cpu = outer_wall + wall, outer_cpu + cpu


def maybe_call(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments) if sample is None else call(name, function, *arguments)


def timed(name: str, elements: Iterator[Any]) -> Iterator[Any]:
    while (element := maybe_call(name, next, elements, END)) is not END:
        yield element


def _clocks() -> tuple[float, ...]:
    no_core = kernel.seconds_without_a_core()
    return time.perf_counter(), time.process_time(), time.thread_time(), no_core


class StageTimer:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._undo = contextlib.ExitStack()
        self._began = self._ended = _clocks()
        self._setup_seconds = self._outside_call = self._inside_call = 0.0
        self._batches = self._samples = 0
        self._started = self._spent = 0.0
        self._draw = random.Random().random

    def begin_batch(self) -> dict[str, float]:
        """Return the seconds of each stage in the batch before, if that one was timed."""
        global sample
        seconds = {}
        if sample is not None:  # only now, since reader threads go on between batches
            taken, sample = sample, None
            self._undo.close()
            seconds = self._shares(taken)
            self._spent += self._setup_seconds
            self._spent += taken.calls * (self._outside_call + self._inside_call)
            self._samples += 1
        if self._is_chosen():
            self._calibrate()
            began = time.thread_time()
            self._install()
            self._setup_seconds = _SETUP_SECONDS + 2 * (time.thread_time() - began)
            sample, self._began = _Timings(), _clocks()
        return seconds

    def _is_chosen(self) -> bool:
        """Draw whether to time a batch. The clock would miss the rare one that refills a packer."""
        self._batches += 1
        if self._batches == 1:  # it pays for opening files and filling buffers
            return False
        if not self._samples:
            self._started = time.perf_counter()
        if self._samples < _FIRST_SAMPLES:
            return True
        pace = (time.perf_counter() - self._started) / (self._batches - 2)
        return self._draw() * self._spent / self._samples < _DUTY * pace

    def end_batch(self) -> None:
        if sample is not None:
            self._ended = _clocks()

    def _calibrate(self) -> None:
        global sample
        if not self._outside_call:
            sample, began = (empty := _Timings()), time.thread_time()
            for _ in range(100):
                call("", int)
            self._inside_call = empty.computing[""] / 100
            self._outside_call = (time.thread_time() - began) / 100 - self._inside_call

    def _shares(self, taken: _Timings) -> dict[str, float]:
        wall, cpu, own, no_core = (b - a for a, b in zip(self._began, self._ended, strict=True))
        seconds = {
            name: max(s, 0.0) for name, s in list(taken.computing.items()) if name != OVERHEAD
        }
        blocked = {name: max(taken.blocked[name], 0.0) for name in seconds}
        idle, all_blocked = max(wall - cpu - no_core, 0.0), sum(blocked.values())
        native = max(cpu - own - taken.on_other_threads, 0.0)
        if all_blocked * kernel.cores() > native / 2 > 0:  # stages have waited for those threads
            for name in seconds:
                seconds[name] += native * blocked[name] / all_blocked
        else:
            for name in [name for name in seconds if name in _READ_BY_ARROW][:1]:
                seconds[name] += native
        overhead = max(cpu - sum(seconds.values()) - taken.calls * self._outside_call, 0.0)
        for name in seconds if all_blocked else ():
            seconds[name] += min(idle, all_blocked) * blocked[name] / all_blocked
        return {**seconds, OVERHEAD: overhead, NO_CORE: min(no_core, max(wall - cpu, 0.0))}

    @functools.cached_property
    def _readers(self) -> dict[tuple[type, str], str]:
        names: dict[tuple[type, str], str] = {}
        for stage in self._plan.stages:
            if stage.is_indexed and not stage.kind:
                names[type(stage.node), "__getitem__"] = stage.name
        for source in self._plan.sources:
            for method in ("__getitem__", "__getitems__"):
                names[type(source.reader), method] = f"source ({source.name})"
        return names

    def _install(self) -> None:
        for (cls, method), name in self._readers.items():
            with contextlib.suppress(AttributeError):
                self._time_method(cls, method, name)

    def _time_method(self, cls: type, method: str, name: str) -> None:
        function, own = inspect.getattr_static(cls, method), vars(cls).get(method)
        if not inspect.isfunction(function):  # another kind of method would be bound wrongly
            return

        def timed(*arguments: Any, **named: Any) -> Any:
            return call(
                name, functools.partial(function, **named) if named else function, *arguments
            )

        setattr(cls, method, timed)
        if own is None:
            self._undo.callback(delattr, cls, method)
        else:
            self._undo.callback(setattr, cls, method, own)
