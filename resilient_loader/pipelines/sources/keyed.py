"""Bookmarks for sources that are read by key and have `state_dict` and `load_state_dict`.

The records between an anchor and a position are read through the pipeline, so a source sees the
keys that it saw before, on the same thread. It does not matter whether it uses them.
"""

import collections
import inspect
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from grain._src.python.dataset.transformations import prefetch

from resilient_loader.core.adapter import CutShort
from resilient_loader.core.outages import is_retried
from resilient_loader.pipelines.plan.internals import thread_count
from resilient_loader.pipelines.sources import places
from resilient_loader.pipelines.sources.bookmarks import Bookmarks
from resilient_loader.pipelines.sources.places import Anchor, Mismatch, Place, Progress
from resilient_loader.state import lossless

# Without grain's profiling wrappers, which cost about as much for each record as anchors do.
_next = inspect.unwrap(prefetch.PrefetchDatasetIterator.__next__)
# A resume has to read from its anchor with no error, and one error is often followed by more. So
# for this many intervals after a resume, anchors lie ten times closer.
_WARY_INTERVALS = 20


class SourcePosition:
    """Saves and loads the position of one source, as a JSON value."""

    def __init__(self, source: Any) -> None:
        self.source = source

    def install(self) -> None:
        """Change the source, if that is needed to know its position."""

    def save(self) -> Any:
        return lossless.encode(self.source.state_dict())

    def load(self, saved: Any, progress: Progress) -> None:
        self.source.load_state_dict(lossless.decode(saved))


class AnchoringIterator(prefetch.PrefetchDatasetIterator):  # type: ignore[misc]
    """grain's reader, made with `arguments`. Each of its elements has `batch_size` records."""

    _due: int
    _anchor: Anchor

    def __init__(
        self, arguments: Any, positions: list[SourcePosition], batch_size: int, marks: Bookmarks
    ) -> None:
        super().__init__(*arguments)
        self._positions, self._marks, self._wary_until = positions, marks, 0
        self._interval = max(1, places.INTERVAL_RECORDS // batch_size)
        for position in positions:
            position.install()
        self._begin(Anchor())

    def __next__(self) -> Any:
        if (index := self._next_buffered_index) >= self._due:
            self._due = self._after(index)
            self._ahead_anchors.append((index, self._between_reads(self._save, index)))
        try:
            element = _next(self)
        except BaseException:
            self._stopped = True
            self._anchor = self._newest()._replace(stops=self._anchor.stops + 1)
            raise
        if self._stopped:  # grain does not count a read that raised, so its index is now wrong
            self._marks.give_up("The source was read on after it had raised an exception.")
        return element

    def _begin(self, anchor: Anchor) -> None:
        # Anchors that reading ahead has reached, and this iterator has not passed yet.
        self._ahead_anchors: collections.deque[tuple[int, Future[Anchor]]] = collections.deque()
        # The first one comes early, so that a position that cannot be saved shows at once.
        self._due = self._after(anchor.start) if anchor.entry else anchor.start + 1
        self._anchor, self._stopped = anchor, False

    def _after(self, index: int) -> int:
        return index + (-(-self._interval // 10) if index < self._wary_until else self._interval)

    def _between_reads(self, function: Callable[..., Any], *arguments: Any) -> "Future[Any]":
        """Run `function` where records are read, after the reads that were asked for so far."""
        future: Future[Any] = Future()
        if thread_count(self._read_options):
            future = self._executor.submit(function, *arguments)
        else:
            future.set_result(function(*arguments))
        return future

    def _save(self, index: int) -> Anchor:
        entry = []
        for position in self._positions:
            try:
                entry.append(position.save())
            except Exception as error:
                if is_retried(error, self._marks.recovery):
                    raise  # a new worker goes on from the last bookmark
                name = type(position.source).__name__
                return Anchor(why_not=f"The position of {name} could not be saved: {error!r}.")
        return Anchor(index, entry)

    def _newest(self) -> Anchor:
        # Strictly before the next record, so that a packer can go back by one.
        while self._ahead_anchors and self._ahead_anchors[0][0] < self._next_returned_index:
            self._anchor = self._ahead_anchors.popleft()[1].result()
        return self._anchor

    def get_state(self) -> dict[str, Any]:
        return {"next_index": places.place(self._next_returned_index, self._newest())}

    def set_state(self, state: dict[str, Any]) -> None:
        target = state["next_index"]
        if isinstance(target, Place) and target.progress:
            self._enter(int(target), target.anchor, target.progress)
        else:  # grain moves its index, and leaves the source where it is.
            super().set_state({"next_index": int(target)})
            self._begin(self._between_reads(self._save, int(target)).result())

    def _enter(self, target: int, anchor: Anchor, progress: Progress) -> None:
        if target > self._dataset_length:
            raise CutShort(f"The stream ends at record {self._dataset_length}, before {target}.")
        super().set_state({"next_index": anchor.start})
        if anchor.entry is not None:
            if not isinstance(anchor.entry, list) or len(anchor.entry) != len(self._positions):
                raise Mismatch("The bookmark is of a pipeline with other sources.")
            for position, saved in zip(self._positions, anchor.entry, strict=True):
                self._between_reads(position.load, saved, progress).result()
        self._wary_until = target + _WARY_INTERVALS * self._interval
        self._begin(Anchor(anchor.start, anchor.entry))
        while self._next_returned_index < target and not self._stopped:
            next(self, None)
            progress()
        if (index := self._next_returned_index) < target:
            raise CutShort(f"The stream ended at record {index}, before record {target}.")
        for _ in range(anchor.stops - self._anchor.stops):
            next(self, None)
        if self._next_returned_index != target:
            raise Mismatch(f"The stream no longer pauses or ends at record {target}.")
