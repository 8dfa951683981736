"""Stand-ins that leave skipped records out of a lane, and say which record is being read.

A record is dropped where it was last handed on by itself: at its source, or as it leaves a window
shuffle. So nothing that has been delivered can change. While the observer reports, no thread
reads ahead, or a failure could not be pinned on one record.
"""

import collections
import concurrent.futures
from collections.abc import Callable
from typing import Any, NamedTuple

import grain
from grain._src.python.dataset.transformations import prefetch

from resilient_loader.core.reading import RecordObserver
from resilient_loader.pipelines.plan.internals import wrap_iterators

Record = tuple[int, str]
"""A place in a stream, and the key there as text."""


class Relay(grain.DatasetIterator):  # type: ignore[misc]
    """Hands on its parent's elements and states, and starts no thread before it is asked."""

    def __next__(self) -> Any:
        return next(self._parents[0])

    def get_state(self) -> Any:
        return self._parents[0].get_state()

    def set_state(self, state: Any) -> None:
        self._parents[0].set_state(state)

    def start_prefetch(self) -> None:
        pass


class WatchedStream(Relay):
    """`last` tells of the record that the parent has just given, and `finish` may add to it."""

    hands_on = True

    def __init__(
        self,
        parent: Any,
        observer: RecordObserver,
        last: Callable[[], Record],
        finish: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(parent)
        self._observer, self._last, self._finish = observer, last, finish

    def __next__(self) -> Any:
        observer = self._observer
        while True:
            if observer.report:
                observer.report(None, "")
            element = next(self._parents[0])
            if observer.report or observer.skipped:
                place, key = self._last()
                if observer.drops(place, lambda _, key=key: key):  # type: ignore[misc]
                    continue
                if observer.report:
                    observer.report(place, key)
            return element if self._finish is None else self._finish(element)


class WatchedIndices(grain.MapDataset):  # type: ignore[misc]
    """Beneath grain's own reader. `pass_over` moves a streaming source past a dropped record."""

    def __init__(
        self,
        parent: Any,
        observer: RecordObserver,
        name: Callable[[int], str],
        pass_over: Callable[[int], None],
        finish: Callable[[Any, int], Any] | None,
    ) -> None:
        super().__init__(parent)
        self._observer, self._name = observer, name
        self._pass_over, self._finish = pass_over, finish

    def __len__(self) -> int:
        return len(self._parent)

    def __getitem__(self, index: int) -> Any:
        if self._observer.drops(index, self._name):
            self._pass_over(index)
            return None
        if report := self._observer.report:
            report(index, self._name(index))
        element = self._parent[index]
        return element if element is None or not self._finish else self._finish(element, index)


def read_on_demand(reader: Any, observer: RecordObserver) -> Any:
    """Keep grain's reader from reading ahead. It keeps its threads, which a source may know."""
    if hasattr(reader, "_executor") and observer.report:
        reader._executor = _OnDemand(reader._executor, observer)
    return reader


class _OnDemand:
    """An executor that, while the observer reports, runs its calls only as results are wanted."""

    def __init__(self, executor: Any, observer: RecordObserver) -> None:
        self._executor, self._observer = executor, observer
        self._waiting: collections.deque[_Call] = collections.deque()
        self.shutdown = executor.shutdown

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._observer.report:
            self._waiting.append(call := _Call(self, function, arguments))
            return call
        self.start(None)
        return self._executor.submit(function, *arguments)

    def start(self, last: "_Call | None") -> None:
        while self._waiting and not (last and last.future):
            if not (call := self._waiting.popleft()).is_cancelled:
                call.future = self._executor.submit(call.function, *call.arguments)


class _Call:
    def __init__(self, owner: _OnDemand, function: Callable[..., Any], arguments: Any) -> None:
        self._owner, self.function, self.arguments = owner, function, arguments
        self.future: concurrent.futures.Future[Any] | None = None
        self.is_cancelled = False

    def result(self) -> Any:
        self._owner.start(self)
        assert self.future is not None
        return self.future.result()

    def done(self) -> bool:
        return self.future is not None and self.future.done()

    def cancel(self) -> None:
        self.is_cancelled = True


def hold_thread(iterator: Any, observer: RecordObserver) -> Any:
    """Have a thread prefetch wait until it is read from, and until the observer has stopped."""
    iterator.__class__ = _HeldThread
    iterator.observer, iterator.ahead = observer, iterator._target_prefetch_buffer_size
    return iterator


class _HeldThread(prefetch.ThreadPrefetchDatasetIterator):  # type: ignore[misc]
    _is_asked = False

    def __next__(self) -> Any:
        self._target_prefetch_buffer_size = 0 if self.observer.report else self.ahead
        self._is_asked = True
        return super().__next__()

    def start_prefetch(self) -> None:
        if self._is_asked and self._target_prefetch_buffer_size:
            super().start_prefetch()


def blame_none_after(node: Any, observer: RecordObserver) -> None:
    """What this stage gives is not the record that was read last."""

    class Regrouped(Relay):
        def __next__(self) -> Any:
            element = next(self._parents[0])
            if observer.report:
                observer.report(None, "")
            return element

    wrap_iterators(node, Regrouped)


class _Held(NamedTuple):
    element: Any
    key: str


def watch_window(node: Any, observer: RecordObserver, lane: RecordObserver) -> None:
    """Each element takes its key through the window, but is dropped by its place after it."""
    node._parents = (node._parent.map(lambda element: _Held(element, lane.last_key)),)
    observer.expect(node._window_size)

    class Shuffled(Relay):
        def __next__(self) -> Any:
            window = self._parents[0]
            while True:
                within = window._pos_in_window if window._window else 0
                place, held = window._window_index * window._window_size + within, next(window)
                if place not in observer.skipped:
                    if observer.report:
                        observer.report(place, held and held.key)
                        observer.before_varying_stage()
                    return held and held.element

    wrap_iterators(node, Shuffled)
