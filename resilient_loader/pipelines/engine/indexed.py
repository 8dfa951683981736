"""Reads a compiled `MapDataset` in order, inline or on threads.

Where a record is read never shows in the stream or the state. In particular, what follows a
source's `StopIteration` depends on the user's read options alone, as in grain: without threads the
same record is tried again, and with threads it is passed, and not counted in the state.
"""

import collections
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grain

from resilient_loader.pipelines.engine.grains_reader import GrainsReader
from resilient_loader.pipelines.engine.handout import UNMADE, Handout
from resilient_loader.pipelines.engine.node import Node, State
from resilient_loader.pipelines.engine.readers import Reader
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.fast.compiled import (
    CompiledDataset,
    Ticket,
    compile_dataset,
    through_grain,
)
from resilient_loader.pipelines.fast.read_pool import MOST_THREADS, Read, ReadPool, ThreadCount
from resilient_loader.pipelines.fast.threading_policy import SLOW_SECONDS, ThreadingPolicy
from resilient_loader.pipelines.plan import internals as g
from resilient_loader.pipelines.plan.stages import Stage, sources_of

_FIRST_RUN, _LONGEST_RUN = 64, 4096  # In records. A short first run keeps a restore cheap.
_RUN_SECONDS = 0.004
_DROPPED = object()


def of_stage(stage: Stage, scope: Scope, looks_back: bool) -> Node:
    if not suits(stage, scope):
        return GrainsReader(stage, scope)
    compile_ = compile_dataset if scope.reading.fast else through_grain
    return Indexed(stage, scope, compile_(stage.node.parents[0]))


def suits(stage: Stage, scope: Scope) -> bool:
    """Whether `Indexed` may stand in for grain's own reader."""
    reading, is_watched = scope.reading, scope.observer.is_active or scope.observer.alone
    if _is_indexed(stage, scope):
        return reading.fast or scope.observer.alone
    return reading.fast and not (stage.threads or is_watched)


def _is_indexed(stage: Stage, scope: Scope) -> bool:
    source_kinds = ((s.kind, scope.reading.kind_of_source(s.name)) for s in sources_of(stage))
    return all("indexed" in pair for pair in source_kinds)


class Tickets:
    """The tickets of a chain by index, found in runs."""

    __slots__ = ("_compiled", "_length", "_run_records", "run", "start", "stop")

    def __init__(self, compiled: CompiledDataset, length: int) -> None:
        self._compiled = compiled
        self._length = length
        self._run_records = _FIRST_RUN
        self.run: Sequence[Ticket] = ()
        self.start = self.stop = 0

    def get(self, index: int) -> Ticket:
        """The ticket for `index`, which is cheap for the indices that follow."""
        if not self.start <= index < self.stop:
            if index != self.stop:
                self._run_records = _FIRST_RUN
            stop = min(index + max(1, self._run_records // self._compiled.width), self._length)
            began = time.thread_time()
            self.run = self._compiled.locate(range(index, stop))
            self.start, self.stop = index, stop
            if time.thread_time() - began < _RUN_SECONDS:
                self._run_records = min(4 * self._run_records, _LONGEST_RUN)
        return self.run[index - self.start]


class Indexed(Reader):
    """The quick reader. With `bare` data in place of `Record`s, None is a record too."""

    def __init__(
        self, stage: Stage, scope: Scope, compiled: CompiledDataset, *, bare: bool = False
    ):
        super().__init__(stage, scope)
        reading = scope.reading
        options = stage.read_options
        self.can_look_back = not self._entry_points
        self._tickets, self._handles = Tickets(compiled, self.length), scope.engine.handles
        is_deferred = stage is scope.last and not reading.is_map_worker
        self._read = (is_deferred and compiled.read_deferred) or compiled.read
        self._leaves_none: bool = stage.node._allow_nones
        self._check = None
        if not (bare or self._leaves_none):
            self._check = g.filter_check("to_iter_dataset", scope.options)
        # The reads of `position` and the indices after it; None for one that is skipped.
        self._ahead: collections.deque[Read | None] = collections.deque()
        self._is_threaded, self._depth = stage.threads > 0, options.prefetch_buffer_size
        self._threading: ThreadingPolicy | None = None
        read, most_threads = compiled.read, options.num_threads
        if reading.fast and _is_indexed(stage, scope) and options == grain.ReadOptions():
            # Where an element is a whole batch, grain's 500 of them could take gigabytes.
            self._depth = max(self._depth // compiled.width, 2 * options.num_threads)
            self._threading = ThreadingPolicy(
                lanes=reading.count, width=compiled.width, depth=self._depth
            )
            read = functools.partial(self._threading.on_thread, read)
            most_threads = min(MOST_THREADS, self._depth)
        guard = self._guard or (lambda _, read, ticket: read(ticket))
        self._pool = ReadPool(
            lambda task: guard(task[0], read, task[1]),
            ThreadCount(options.num_threads, most_threads),
        )
        self._plain_until = 0  # up to here, records are located, and read inline with no more ado
        self._before = self._uncounted = 0
        self.can_read_elsewhere = reading.fast and _is_indexed(stage, scope)
        self.handout: Handout | None = None
        self._read_now: Callable[[int], Any] = lambda index: guard(
            index, compiled.read, self._tickets.get(index)
        )

    def elements(self) -> Iterator[Any]:
        read, tickets, check, clock = self._read, self._tickets, self._check, time.perf_counter
        unproven, self._before = self._handles.unproven, self.position - self._uncounted
        label, last = self.label, self.last
        self._plain_until *= not self._open_handout
        while (index := self.position) < self.length:
            try:
                if index < self._plain_until and not unproven:
                    began = clock()
                    element = read(tickets.run[index - tickets.start])
                    if clock() - began > SLOW_SECONDS:
                        self._saw_slow_read()
                else:
                    element = self._read_with_care(index)
            except StopIteration:
                self.position, self._uncounted = (
                    n + self._is_threaded for n in (index, self._uncounted)
                )
                if self.handout:
                    self.handout.clear()
                break
            except Exception as error:
                if not self.drops(error, index):
                    raise
                element, self._plain_until = _DROPPED, 0
            self.position = index + 1
            if element is _DROPPED:
                if not self._leaves_none:
                    continue
                element = None
            elif check:
                check(element is not None)
                if element is None:
                    continue
            last.key = label, index
            yield element
            self._before = index + 1 - self._uncounted
        else:
            if self._uncounted:  # grain fails here too
                raise IndexError(f"The data ended after {self._uncounted} reads had raised.")
        if self._entry_points:
            self._entry_points.note_stop()
            self._plain_until = 0

    def each_index(self) -> Iterator[Any]:
        with contextlib.suppress(StopIteration):
            while self.position < self.length:
                element = self._read_with_care(self.position)
                self.position += 1
                yield element

    def _read_with_care(self, index: int) -> Any:
        self._plain_until = 0
        handout = self._open_handout
        if (taken := handout and handout.take(self._next_to_hand_out)) or (
            handout and handout.is_timing
        ):
            self._drop_ahead()
        if self._is_skipped(index):
            if self._ahead:
                self._ahead.popleft()
            self._passed()
            return _DROPPED
        if (entry_points := self._entry_points) and index >= entry_points.due:
            entry_points.drop(index)
        if taken:
            element = self._read_inline(index) if taken[1] is UNMADE else taken[1]
        elif handout and handout.is_timing:
            began, element = time.perf_counter(), self._read_inline(index)
            handout.seconds += time.perf_counter() - began
        else:
            self._submit()
            read = self._ahead.popleft() if self._ahead else None
            element = self._pool.result(read) if read else self._read_inline(index)
        if element is not None:
            self._drops.streak.left_out = 0
        if entry_points:
            entry_points.note_read()
            self._plain_until = min(self._plain_until, entry_points.due)
        return element

    @property
    def _open_handout(self) -> Handout | None:
        return self.handout if self.handout and not self.handout.is_over else None

    def _next_to_hand_out(self) -> tuple[int | None, int, None] | None:
        assert self.handout is not None
        if (index := self.position + self.handout.ahead) >= self.length:
            return None
        return None if self._is_skipped(index) else index, index, None

    def reading(self, indices: list[int], *, is_in_lane: bool) -> Callable[[int], Any]:
        """What reads the indices of a run, in order. A map worker may use threads for that."""
        if is_in_lane or not indices:
            return self._read_now

        def read(index: int) -> Any:
            if index != self.position:
                self._drop_ahead()
            self.position = index
            element, self.position = self._read_with_care(index), index + 1
            return element

        self._drop_ahead()
        self.length = indices[-1] + 1
        self._observer.skipped = set(range(indices[0], self.length)).difference(indices)
        return read

    def _is_skipped(self, index: int) -> bool:
        return bool(self._observer.skipped) and self._observer.drops(index, self.text)

    def _read_inline(self, index: int) -> Any:
        if self._is_threaded:  # It stands in for them, and user code may pick a handle by the name.
            threading.current_thread().name = "grain-prefetch_0"
        ticket = self._tickets.get(index)
        if report := self._observer.report:
            report(index, self.text(index))
        if self._guard and self._handles.unproven:
            return self._guard(index, self._read, ticket)
        if self._threading and self._threading.studying:
            return self._threading.study(self._read, ticket)
        is_inline = not (self._ahead or self._open_handout) and (
            self._threading or not self._is_threaded
        )
        if is_inline and not (self._observer.is_active or self._drops.streak.left_out):
            self._plain_until = self._tickets.stop
        began = time.perf_counter()
        element = self._read(ticket)
        if time.perf_counter() - began > SLOW_SECONDS:
            self._saw_slow_read()
        return element

    def _saw_slow_read(self) -> None:
        if self._threading and self._threading.saw_slow_read():
            self._plain_until = 0

    def _submit(self) -> None:
        """Hand reads to threads, as far as that is allowed and worth it."""
        if self._observer.alone and self._observer.report:
            return
        if not self._is_threaded or (self._guard and self._handles.seeks):
            return
        if self._threading and not self._threading.wants_threads():
            return
        self._observer.blame_none()  # several are being read at once
        stop = min(self.position + 1 + self._depth, self.length)
        for index in range(self.position + len(self._ahead), stop):
            task = index, self._tickets.get(index)
            self._ahead.append(None if self._is_skipped(index) else self._pool.submit(task))

    def _drop_ahead(self) -> None:
        self._plain_until = 0
        while self._ahead:
            if read := self._ahead.pop():
                read.cancelled = True

    def state(self) -> State:
        return (
            self.state_at(self.position - self._uncounted) if self._uncounted else super().state()
        )

    def state_before(self) -> State:
        return self.state_at(self._before)

    def jump(self, index: int) -> None:
        super().jump(index)
        self._drop_ahead()
        if self.handout:
            self.handout.clear()
        self._uncounted = 0

    def close(self) -> None:
        super().close()
        self._drop_ahead()
        self._pool.close()
        if self.handout:
            self.handout.clear()
