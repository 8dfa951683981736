"""Stands in for the iterator of `to_iter_dataset`: reads a chain in order, inline or on threads.

Where a record is read never shows in the stream or the state. In particular, what follows an
exception depends on the user's read options alone, as in grain: without threads the same record is
tried again, and with threads it is passed, and not counted in the state.
"""

import collections
import functools
import operator
import threading
import time
from collections.abc import Sequence
from typing import Any, Protocol

from grain._src.python.dataset.transformations.prefetch import PrefetchDatasetIterator
from grain._src.python.options import ReadOptions

from resilient_loader.core.reading import ReaderOptions, RecordObserver, blame
from resilient_loader.pipelines.fast.compiled import (
    CompiledDataset,
    Ticket,
    compile_dataset,
    through_grain,
)
from resilient_loader.pipelines.fast.handles import Guard, HandleWatch
from resilient_loader.pipelines.fast.read_pool import MOST_THREADS, Read, ReadPool, ThreadCount
from resilient_loader.pipelines.fast.threading_policy import SLOW_SECONDS, ThreadingPolicy
from resilient_loader.pipelines.plan.internals import thread_count

_FIRST_RUN, _LONGEST_RUN = 64, 4096  # In records. A short first run keeps a restore cheap.
_RUN_SECONDS = 0.004
_clock = time.perf_counter


class Names(Protocol):
    handles: HandleWatch
    guard: Guard | None

    def name(self, index: int) -> str:
        """Of the record at an index, or "" if that is not one record."""


def can_read(options: Any, reading: ReaderOptions) -> bool:
    """Whether a `Reader` may stand in. A source that streams needs grain's own use of threads."""
    return reading.indexed or not thread_count(options)


def of_stage(kind: Any, node: Any, reading: ReaderOptions, names: Names, *, last: bool) -> Any:
    """A `Reader`, of the class `kind`, for a `to_iter_dataset`."""
    compiled = (compile_dataset if reading.fast else through_grain)(node._parent)
    options, nones = node._read_options, node._allow_nones
    return kind(node._parent, compiled, options, nones, reading, names, last)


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


class Reader(PrefetchDatasetIterator):  # type: ignore[misc]
    """Yields the elements of `chain`, which stands for the `MapDataset` `parent`.

    Attributes:
        position: The index after the one that was read last.
        skips_leave_none: Whether a skipped record yields None, as a filtered one does with
            `allow_nones`.
    """

    def __init__(
        self,
        parent: Any,
        compiled: CompiledDataset,
        options: Any,
        allow_nones: bool,
        reading: ReaderOptions,
        names: Names,
        last: bool = False,
    ) -> None:
        # The reads of `position` and the indices after it; None for one that is skipped.
        self._ahead: collections.deque[Read | None] = collections.deque()
        self.position = 0
        self.skips_leave_none = allow_nones
        self._uncounted = 0
        self._names, self._handles, self._guard = names.name, names.handles, names.guard
        self._read = (last and compiled.read_deferred) or compiled.read
        self._observer = reading.observer if reading.indexed else RecordObserver()
        self._threaded = thread_count(options) > 0
        self._depth: int = options.prefetch_buffer_size
        self._threading: ThreadingPolicy | None = None
        read, most_threads = compiled.read, options.num_threads
        if reading.fast and reading.indexed and options == ReadOptions():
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
        # Up to here, records are located, and are read inline with no further ado.
        self._plain_until = 0
        super().__init__(parent, options, allow_nones)  # Late: if it raises, `close` still runs.
        self._tickets = Tickets(compiled, self._dataset_length)

    def __next__(self) -> Any:
        observer = self._observer
        while True:
            index = self.position
            plain = index < self._plain_until and not (observer.report or self._handles.unproven)
            if plain and not (observer.skipped and self._is_skipped(index)):
                tickets = self._tickets
                began = _clock()
                try:
                    element = self._read(tickets.run[index - tickets.start])
                except BaseException as error:
                    self._failed(error)
                    raise
                if _clock() - began > SLOW_SECONDS:
                    self._saw_slow_read()
            elif self._skips(index):
                if self.skips_leave_none:
                    return None
                continue
            else:
                element = self._read_with_care(index)
            self.position = index + 1
            if self._allow_nones:
                return element
            self._threshold_checker.check(element is not None)
            if element is not None:
                return element

    def _skips(self, index: int) -> bool:
        """Step over `index` if it is to be left out. Raises at the end of the data."""
        self._assert_not_closed()
        if index == self._dataset_length:
            if self._uncounted:  # grain fails here too.
                raise IndexError(f"The data ended after {self._uncounted} reads had raised.")
            raise StopIteration
        if not self._is_skipped(index):
            return False
        if self._ahead:
            self._ahead.popleft()
        self.position = index + 1
        return True

    def _is_skipped(self, index: int) -> bool:
        return self._observer.drops(index, self._names)

    def _read_with_care(self, index: int) -> Any:
        self._plain_until = 0
        self.start_prefetch()
        read = self._ahead.popleft() if self._ahead else None
        try:
            return self._pool.result(read) if read else self._read_inline(index)
        except BaseException as error:
            self._failed(error)
            raise

    def _read_inline(self, index: int) -> Any:
        if self._threaded:  # It stands in for them, and user code may pick a handle by the name.
            threading.current_thread().name = "grain-prefetch_0"
        ticket = self._tickets.get(index)
        if report := self._observer.report:
            report(index, self._names(index))
        if self._guard and self._handles.unproven:
            return self._guard(index, self._read, ticket)
        if self._threading and self._threading.studying:
            return self._threading.study(self._read, ticket)
        if not self._ahead and (self._threading or not self._threaded):
            self._plain_until = self._tickets.stop
        began = _clock()
        element = self._read(ticket)
        if _clock() - began > SLOW_SECONDS:
            self._saw_slow_read()
        return element

    def _saw_slow_read(self) -> None:
        if self._threading and self._threading.saw_slow_read():
            self._plain_until = 0

    def blame(self, error: BaseException, index: int) -> None:
        blame(error, self._map_parent, index)

    def _failed(self, error: BaseException) -> None:
        self.blame(error, self.position)
        if self._threaded:
            self.position += 1
            self._uncounted += 1

    def start_prefetch(self) -> None:
        """Hand reads to threads, as far as that is allowed and worth it."""
        if self._observer.alone and self._observer.report:
            self._drop_ahead()
            return
        if not self._threaded or (self._guard and self._handles.seeks):
            return
        if self._threading and not self._threading.wants_threads():
            return
        self._plain_until = 0
        if (report := self._observer.report) and not self._observer.alone:
            report(None, "")  # with several being read at once, no one record is to blame
        stop = min(self.position + 1 + self._depth, self._dataset_length)
        for index in range(self.position + len(self._ahead), stop):
            task = index, self._tickets.get(index)
            self._ahead.append(None if self._is_skipped(index) else self._pool.submit(task))

    def _drop_ahead(self) -> None:
        self._plain_until = 0
        while self._ahead:
            if read := self._ahead.pop():
                read.cancelled = True

    def get_state(self) -> dict[str, int]:
        return {"next_index": self._get_next_index()}

    def _get_next_index(self) -> int:
        return self.position - self._uncounted

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)  # It refuses an index that is out of range.
        self._drop_ahead()
        self.position = operator.index(state["next_index"])
        self._uncounted = 0

    def close(self) -> None:
        super().close()
        self._drop_ahead()
        self._pool.close()
