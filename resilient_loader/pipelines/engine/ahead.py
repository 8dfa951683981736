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

_SLOW_READ_SECONDS, _SLOW_SHARE, _TOLERATED_SECONDS, _THREADED_SECONDS = 300e-6, 0.1, 0.05, 60.0
_Read = tuple[Any, State, Any, BaseException | None]


def of_stage(stage: Stage, scope: Scope, looks_back: bool) -> Node:
    size = int(stage.node._prefetch_buffer_size)
    return Ahead(scope.build(stage.inputs[0]), scope, size)


class SlowReads:
    """Decides whether the datasets of an interleave are read on threads.

    Threads that take turns at the GIL make quick reads several times slower. So they are used only
    for a while after slow reads have taken more than a tenth of the time.
    """

    def __init__(self) -> None:
        self._excess = self._noted_at = self._threads_until = 0.0

    def note(self, seconds: float) -> None:
        now, earlier = time.perf_counter(), self._noted_at
        self._excess = max(self._excess - (now - seconds - earlier) * _SLOW_SHARE, 0.0) + seconds
        self._noted_at = now
        if self._excess > _TOLERATED_SECONDS:
            self._threads_until = now + _THREADED_SECONDS

    @property
    def want_threads(self) -> bool:
        return bool(self._threads_until) and time.perf_counter() < self._threads_until


class Ahead(Node):
    """Keeps `size` elements ready, or with `slow_reads` a few milliseconds' worth, if that pays.

    While a failure has to be pinned on one record, it reads on the calling thread.
    """

    can_look_back = True

    def __init__(
        self, source: Node, scope: Scope, size: int, slow_reads: SlowReads | None = None
    ) -> None:
        self.inputs, self._observer, self._size = [source], scope.observer, size
        self._slow_reads, self._longest = slow_reads, _LONGEST_STEP if slow_reads else 1
        self._thread: threading.Thread | None = None
        self._state: list[State] = []
        self._before: State = None
        self.last = Last()

    def elements(self) -> Iterator[Any]:
        source, slow_reads = iter(self.inputs[0]), self._slow_reads
        while True:
            self._before = self.state()
            if self._thread is None and (slow_reads is None or slow_reads.want_threads):
                self.start()
            if self._thread:
                element, state, key, error = self._take()
            else:
                began = time.perf_counter()
                element, state, key, error = self._read(source)
                if (seconds := time.perf_counter() - began) > _SLOW_READ_SECONDS and slow_reads:
                    slow_reads.note(seconds)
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
        if self._slow_reads and not self._slow_reads.want_threads:
            return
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
        self._stop(waits=False)
        super().close()
