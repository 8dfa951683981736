"""What the reader of a lane is told about how it may read."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from resilient_loader.core.map_workers import MapWorkers
from resilient_loader.core.positions import Skip, SourceKind, Start
from resilient_loader.options import Recovery

LOCATION = "_resilient_loader_location"


class ErrorLocation(NamedTuple):
    """Where an exception came from, as far as that is known.

    Attributes:
        source: Its name, if the lane has several or reads a stream.
        record: The key of a record that is read by key, as text.
        is_unreadable: Whether it was the reading of the file that failed.
        has_readable_rows: Whether another record of that file could be read by key.
        has_readable_files: Whether another file of that source could.
        is_from_a_source: Whether a source raised it, as against a transform.
        is_final: Whether too many records have failed for this one to be skipped.
    """

    source: str = ""
    record: str = ""
    path: str = ""
    row: int | None = None
    is_unreadable: bool = False
    has_readable_rows: bool = False
    has_readable_files: bool = False
    is_from_a_source: bool = False
    is_final: bool = False


def note_location(error: BaseException, **known: Any) -> None:
    """Note fields of an `ErrorLocation`, from the inside out."""
    vars(error)[LOCATION] = known | vars(error).get(LOCATION, {})


def note_row(error: BaseException, row: int) -> None:
    """Note which row of a batch of a `MapDataset` raised, for the reader that knows their keys."""
    known = vars(error).setdefault(LOCATION, {})
    known["rows"] = (row, *known.get("rows", ()))


def is_new_bad_record(error: BaseException) -> bool:
    """Whether a replay has met a record that would have been dropped, had it been read before."""
    return "is_met_in_a_replay" in vars(error).get(LOCATION, {})


def location_of(error: BaseException) -> ErrorLocation:
    """All that has been noted. It is taken off the exception."""
    known = vars(error).pop(LOCATION, {})
    return ErrorLocation(**{name: known[name] for name in ErrorLocation._fields if name in known})


@dataclasses.dataclass
class RecordObserver:
    """Leaves records out, and tells which one is being read, so that a bad one can be found.

    An index here is a position in one stream of the lane. For a `to_iter_dataset`, that is what
    grain's state calls `next_index`.

    Attributes:
        skipped: Indices that are never read. They are dropped as a `Filter` would drop them.
        skipped_keys: Keys that are dropped too, each from the index given here onward.
        skipped_files: Paths whose records are dropped, each from the place given here onward.
        is_in_skipped_file: For a reader of several files, what `skipped_files` means for an index.
        report: While it is set, it is called with the index and the source's key just before each
            record that is read on the calling thread, and records are read singly, not in runs.
            It is called with None before records are batched, as a failure is then no one
            record's. Its owner may clear it at any moment, also from within the call.
        alone: While it and `report` are set, nothing is read ahead or on another thread, whatever
            the read options say.
        skips: All of this stream's, as its position listed them.
        is_replaying: Whether the records that are being read have been delivered once.
        new: The lane's skips that no position has yet.
        base: In a dataset of an interleave, the place of index zero.
    """

    skipped: set[int] = dataclasses.field(default_factory=set)
    skipped_keys: dict[str, int] = dataclasses.field(default_factory=dict)
    report: Callable[[int | None, str], None] | None = None
    alone: bool = False
    skipped_files: Mapping[str, int] = dataclasses.field(default_factory=dict)
    is_in_skipped_file: Callable[[int], bool] | None = None
    skips: Sequence[Skip] = ()
    is_replaying: bool = False
    base: int = 0
    new: collections.deque[Skip] = dataclasses.field(default_factory=collections.deque)

    @property
    def is_active(self) -> bool:
        return bool(self.report or self.skipped)

    @property
    def holds_threads(self) -> bool:
        """Whether no stage may read ahead, since a failure would be blamed or dropped wrongly."""
        return bool(self.report) or (self.alone and self.is_replaying)

    def blame_none(self) -> None:
        """A failure from now until the next `report` is no one record's."""
        if report := self.report:  # read once, since another thread may clear it
            report(None, "")

    def skip(self, place: int, key: str, error: Exception, *, lasting: bool) -> None:
        """A record has raised, and is dropped. `place` includes the base."""

    def count_skips(self, *, but: str) -> int:
        """How many distinct records the lane has skipped."""
        return 0

    def of(self, stream: str, base: int = 0) -> "RecordObserver":
        """The observer of one stream, or of its dataset whose places count from `base`."""
        return self

    def drops(self, index: int, key_at: Callable[[int], str]) -> bool:
        keys, in_file = self.skipped_keys, self.is_in_skipped_file
        if keys and index >= keys.get(key_at(index), index + 1):
            return True
        return index in self.skipped or (in_file is not None and in_file(index))

    def reading_file(self, index: int, path: str) -> None:
        """A failure from now until the next `report` is the file's, and no one record's."""

    def passed_skipped_file(self, *, whole: bool) -> None:
        """Note that a skipped file, or a record of it, was passed. Raises if no other is left."""

    def opened_file(self) -> None:
        """A file that is read from its start to its end."""

    def expect(self, records: int) -> None:
        """A stage is to read this many before it gives anything."""

    def before_varying_stage(self) -> None:
        """The record is about to meet a stage whose result depends on more than the record."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReaderOptions:
    """The facts that decide how a lane is run.

    Attributes:
        index: Which lane this is.
        count: How many lanes the pipeline has.
        fast: Whether the fast path is on.
        indexed: Whether every source is known to give the same record for a key at any time.
        observer: The lane's observer.
        lookup_bytes: The most that a source may add to each batch, for `record_keys`.
        source_kinds: The probe's, for each class of source that it read.
        source: The lane's kind of source, which stands for any other class.
        trial: Why an iterator of the user's does not restore exactly, if one does not.
        recovery: Which errors are retried, and so must not be taken for anything else.
        counts: What each source has given, as far as that is known; None at the start.
        start, samples, trails: Those of the position.
        goes_on: Whether the lane goes on from the position with other batches than it had.
        contents: Those of the files from which it has delivered, by the names of their labels.
        notify: Has a text logged, once for each topic.
        map_workers: The lane's, if it has any.
        is_map_worker: Whether this process is one, and so builds only the lane's chains.
    """

    index: int
    count: int
    fast: bool
    indexed: bool
    observer: RecordObserver
    lookup_bytes: float = 4096
    source_kinds: Mapping[str, SourceKind] = dataclasses.field(default_factory=dict)
    source: SourceKind = ""
    trial: str = ""
    recovery: Recovery = dataclasses.field(default_factory=Recovery)
    counts: tuple[int, ...] | None = None
    start: Start = dataclasses.field(default_factory=Start)
    samples: Mapping[str, str] = dataclasses.field(default_factory=dict)
    contents: Mapping[Any, str] = dataclasses.field(default_factory=dict)
    trails: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)
    goes_on: bool = False
    notify: Callable[[str, str], None] = lambda topic, text: None
    map_workers: MapWorkers | None = None
    is_map_worker: bool = False

    def kind_of_source(self, name: str) -> SourceKind:
        return "indexed" if self.indexed else self.source_kinds.get(name, self.source)
