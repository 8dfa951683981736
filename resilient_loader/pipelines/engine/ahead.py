"""Reads ahead on a thread: for `ThreadPrefetchIterDataset`, and for the datasets of interleaves."""

import queue
import threading
import time
from collections.abc import Iterator
from typing import Any

from resilient_loader.core.feed import END
from resilient_loader.pipelines.engine.node import Last, Node, State
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.plan.stages import Stage

# Waking a thread costs more than a quick element does, so it is asked for several at once.
_QUICK_SECONDS, _LONGEST_STEP = 0.001, 64

_SLOW_SECONDS, _WAITING_SECONDS, _TRIAL_READS = 300e-6, 0.008, 1000
_SLOW_SHARE, _TOLERATED_SECONDS, _THREADED_SECONDS = 0.1, 0.05, 60.0
_Read = tuple[Any, State, Any, BaseException | None]


def of_stage(stage: Stage, scope: Scope, looks_back: bool) -> Node:
    size = int(stage.node._prefetch_buffer_size)
    return Ahead(scope.build(stage.inputs[0]), scope, size)


class SlowReads:
    """Decides, as each dataset of an interleave is opened, whether it gets a thread.

    Threads that take turns at the GIL make quick reads several times slower. So one dataset is read
    without, and once that has been quick, so are the next. A dataset never changes its thread,
    since its connection may be tied to one.
    """

    def __init__(self) -> None:
        self.without_threads = self._reads = 0
        self._excess = self._noted_at = self._threads_until = self._last_seconds = 0.0

    def needs_thread(self) -> bool:
        is_on_trial = self.without_threads and self._reads < _TRIAL_READS
        return bool(is_on_trial) or time.perf_counter() < self._threads_until

    def note(self, seconds: float) -> None:
        """A single read of a few milliseconds may only have waited for the GIL."""
        self._reads += 1
        last, self._last_seconds = self._last_seconds, seconds
        if seconds > _SLOW_SECONDS and (last > _SLOW_SECONDS or seconds > _WAITING_SECONDS):
            now, earlier = time.perf_counter(), self._noted_at
            forgiven = (now - seconds - earlier) * _SLOW_SHARE
            self._excess, self._noted_at = max(self._excess - forgiven, 0.0) + seconds, now
            if self._excess > _TOLERATED_SECONDS:
                self._threads_until, self._reads = now + _THREADED_SECONDS, 0


class Ahead(Node):
    """Keeps `size` elements ready, or with `slow_reads` a few milliseconds' worth, if that pays.

    While a failure has to be pinned on one record, it reads on the calling thread.
    """

    can_look_back = True

    def __init__(
        self, source: Node, scope: Scope, size: int, slow_reads: SlowReads | None = None
    ) -> None:
        self.inputs, self._observer, self._size = [source], scope.observer, size
        self._longest, self._slow_reads = _LONGEST_STEP if slow_reads else 1, None
        if slow_reads and not slow_reads.needs_thread():
            self._size, self._slow_reads = 0, slow_reads
            slow_reads.without_threads += 1
        self._thread: threading.Thread | None = None
        self._state: list[State] = []
        self._before: State = None
        self.last = Last()

    def elements(self) -> Iterator[Any]:
        source, slow_reads = iter(self.inputs[0]), self._slow_reads
        while True:
            self._before = self.state()
            if self._thread is None and self._size:
                self.start()
            if self._thread:
                element, state, key, error = self._take()
            else:
                began = time.perf_counter()
                element, state, key, error = self._read(source)
                if slow_reads:
                    slow_reads.note(time.perf_counter() - began)
            if element is END:
                self._stop()
                if error:
                    raise error
                return
            self._state[0], self.last.key = state, key
            yield element

    def _read(self, source: Iterator[Any]) -> _Read:
        try:
            if (element := next(source, END)) is not END:
                return element, self.inputs[0].state(), self.inputs[0].last.key, None
        except BaseException as error:
            return END, None, None, error
        return END, None, None, None

    def _take(self) -> _Read:
        read = self._ready.get()
        self._pending -= 1
        if self._pending < max(self._size, self._step):
            self._pending += self._step
            self._wanted.put(self._step)
        return read

    def start(self) -> None:
        if self._thread or not self._size or self._observer.holds_threads:
            return
        self.state()
        self._wanted: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._ready: queue.SimpleQueue[_Read] = queue.SimpleQueue()
        self._step, self._pending, self._is_wanted = 1, self._size, True
        self._wanted.put(self._size)
        self._thread = threading.Thread(
            target=self._serve, name="grain-thread-prefetch", daemon=True
        )
        self._thread.start()

    def _serve(self) -> None:
        while count := self._wanted.get():
            source, began = iter(self.inputs[0]), time.perf_counter()
            for _ in range(count):
                if not self._is_wanted:
                    return
                self._ready.put(read := self._read(source))
                if read[0] is END:
                    return
            pace = (time.perf_counter() - began) / count
            steps = int(_QUICK_SECONDS / max(pace, 1e-9))
            self._step = max(min(steps, 2 * self._step, self._longest), 1)

    def _stop(self, *, waits: bool = True) -> None:
        if thread := self._thread:
            self._thread, self._is_wanted = None, False
            self._wanted.put(0)
            if waits:
                thread.join()

    def state(self) -> State:
        if not self._state:
            self._state = [super().state()]
        return self._state[0]

    def state_before(self) -> State:
        return self._before

    def enter(self, state: State) -> None:
        self._stop()
        super().enter(state)
        self._state = []

    def close(self) -> None:
        if self._slow_reads:
            self._slow_reads.without_threads -= 1
            self._slow_reads = None
        self._stop(waits=False)
        super().close()
