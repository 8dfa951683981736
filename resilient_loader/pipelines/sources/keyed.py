"""Bookmarks for sources that are read by key and have `state_dict` and `load_state_dict`.

The records between an entry point and a position are read through the pipeline, so a source sees
the keys that it saw before, on the same thread. It does not matter whether it uses them.
"""

import collections
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, Protocol

from resilient_loader.core.adapter import CutShort
from resilient_loader.core.outages import is_retried
from resilient_loader.pipelines.sources import places
from resilient_loader.pipelines.sources.bookmarks import Bookmarks
from resilient_loader.pipelines.sources.places import EntryPoint, Mismatch, Place, Progress
from resilient_loader.state import lossless

# A resume has to read from its entry point with no error, and one error is often followed by
# more. So for this many intervals after a resume, entry points lie ten times closer.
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


class Indices(Protocol):
    """A reader of a `MapDataset`. `position` is the index after the last that it has passed."""

    position: int
    length: int

    def elements(self) -> Iterator[Any]: ...

    def jump(self, index: int) -> None:
        """Move the index, and leave the sources where they are."""

    def between_reads(self, function: Callable[..., Any], *arguments: Any) -> "Future[Any]":
        """Run `function` where records are read, after the reads that were asked for so far."""


class EntryPoints:
    """The entry points of one reader, each of whose elements has `batch_size` records.

    The reader calls `drop` before it reads index `due` or a later one, and says how each read went.
    """

    def __init__(
        self, reader: Indices, positions: list[SourcePosition], batch_size: int, marks: Bookmarks
    ) -> None:
        self._reader, self._positions, self._marks = reader, positions, marks
        self._interval, self._wary_until = max(1, places.INTERVAL_RECORDS // batch_size), 0
        for position in positions:
            position.install()
        self._begin(EntryPoint())

    def _begin(self, entry_point: EntryPoint) -> None:
        # Entry points that reading ahead has reached, and the reader has not passed yet.
        self._ahead: collections.deque[tuple[int, Future[EntryPoint]]] = collections.deque()
        # The first one comes early, so that a position that cannot be saved shows at once.
        self.due = self._after(entry_point.start) if entry_point.entry else entry_point.start + 1
        self._entry_point, self.has_stopped = entry_point, False

    def _after(self, index: int) -> int:
        return index + (-(-self._interval // 10) if index < self._wary_until else self._interval)

    def drop(self, index: int) -> None:
        self.due = self._after(index)
        self._ahead.append((index, self._reader.between_reads(self._save, index)))

    def note_stop(self) -> None:
        self.has_stopped = True
        self._entry_point = self._newest()._replace(stops=self._entry_point.stops + 1)

    def note_read(self) -> None:
        if self.has_stopped:  # grain does not count a read that raised, so its index is now wrong
            self._marks.give_up("The source was read on after it had raised an exception.")

    def _save(self, index: int) -> EntryPoint:
        entry = []
        for position in self._positions:
            try:
                entry.append(position.save())
            except Exception as error:
                if is_retried(error, self._marks.recovery):
                    raise  # a new worker goes on from the last bookmark
                name = type(position.source).__name__
                return EntryPoint(why_not=f"The position of {name} could not be saved: {error!r}.")
        return EntryPoint(index, entry)

    def _newest(self) -> EntryPoint:
        # Strictly before the next record, so that a packer can go back by one.
        while self._ahead and self._ahead[0][0] < self._reader.position:
            self._entry_point = self._ahead.popleft()[1].result()
        return self._entry_point

    def place(self) -> Place:
        return places.place(self._reader.position, self._newest())

    def enter(self, target: int) -> None:
        if isinstance(target, Place) and target.progress:
            self._resume(int(target), target.entry_point, target.progress)
        else:
            self._reader.jump(int(target))
            self._begin(self._reader.between_reads(self._save, int(target)).result())

    def _resume(self, target: int, entry_point: EntryPoint, progress: Progress) -> None:
        reader, entry = self._reader, entry_point.entry
        if target > reader.length:
            raise CutShort(f"The stream ends at record {reader.length}, before {target}.")
        reader.jump(entry_point.start)
        if entry is not None:
            if not isinstance(entry, list) or len(entry) != len(self._positions):
                raise Mismatch("The bookmark is of a pipeline with other sources.")
            for position, saved in zip(self._positions, entry, strict=True):
                reader.between_reads(position.load, saved, progress).result()
        self._wary_until = target + _WARY_INTERVALS * self._interval
        self._begin(EntryPoint(entry_point.start, entry))
        elements = reader.elements()
        while reader.position < target and not self.has_stopped:
            next(elements, None)
            progress()
        if reader.position < target:
            raise CutShort(f"The stream ended at record {reader.position}, before record {target}.")
        for _ in range(entry_point.stops - self._entry_point.stops):
            next(reader.elements(), None)
        if reader.position != target:
            raise Mismatch(f"The stream no longer pauses or ends at record {target}.")
