"""What the reader of a lane is told about how it may read."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from resilient_loader.core.positions import SourceKind
from resilient_loader.options import Recovery

BLAMED = "_resilient_loader_blamed"
ORIGIN = "_resilient_loader_origin"


class Origin(NamedTuple):
    """Where an exception came from, as far as that is known.

    Attributes:
        source: Its name, if the lane has several or reads a stream.
        record: The key of a record that is read by key, as text.
        is_unreadable: Whether it was the reading of the file that failed.
        has_readable_rows: Whether another record of that file could be read by key.
        has_readable_files: Whether another file of that source could.
        is_from_a_source: Whether a source raised it, as against a transform.
    """

    source: str = ""
    record: str = ""
    path: str = ""
    row: int | None = None
    is_unreadable: bool = False
    has_readable_rows: bool = False
    has_readable_files: bool = False
    is_hugging_face: bool = False
    is_from_a_source: bool = False


def note_origin(error: BaseException, **known: Any) -> None:
    """Note fields of an `Origin`, from the inside out."""
    vars(error)[ORIGIN] = known | vars(error).get(ORIGIN, {})


class _Blamed(list[Any]):
    def __reduce__(self) -> tuple[type, tuple[()]]:
        return list, ()  # an exception must not take a dataset to the trainer


def blame(error: BaseException, *place: Any) -> None:
    """Note, from the inside out, where an error struck: rows of batches, then a dataset's index."""
    vars(error)[BLAMED] = _Blamed([*place, *vars(error).get(BLAMED, ())])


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
        last_key: What any stream of the lane has reported last.
        base: In a dataset of an interleave, the place of index zero.
    """

    skipped: frozenset[int] = frozenset()
    skipped_keys: Mapping[str, int] = dataclasses.field(default_factory=dict)
    report: Callable[[int | None, str], None] | None = None
    alone: bool = False
    skipped_files: Mapping[str, int] = dataclasses.field(default_factory=dict)
    is_in_skipped_file: Callable[[int], bool] | None = None
    last_key: str = ""
    base: int = 0

    @property
    def is_active(self) -> bool:
        return bool(self.report or self.skipped)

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
        """Or one record of it. Raises if that has gone on for so long that no other can be left."""

    def opened_file(self) -> None:
        """A file that is read from its start to its end."""

    def expect(self, records: int) -> None:
        """A stage is to read this many before it gives anything."""

    def before_varying_stage(self) -> None:
        """The record is about to meet a stage whose result depends on more than the record."""

    def before_batching(self, combine: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """A batch function that does what `combine` does, and tells `report` first."""

        def tell_and_combine(values: Any) -> Any:
            if report := self.report:  # read once, since another thread may clear it
                report(None, "")
            return combine(values)

        return tell_and_combine if self.report else combine


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReaderOptions:
    """The facts that decide how a lane is run.

    Attributes:
        index: Which lane this is.
        count: How many lanes the pipeline has.
        fast: Whether the fast path is on.
        indexed: Whether every source is known to give the same record for a key at any time.
        observer: The lane's observer. It is honoured if `indexed`; with `fast` off, only if it has
            records to skip or asks to read alone.
        traced: Whether the lane is to yield the keys of each batch's records, in its place.
        verdicts: The probe's, for each class of source that was in doubt.
        source: The lane's verdict, which stands for any other class.
        trial: Why an iterator of the user's does not restore exactly, if one does not.
        recovery: Which errors are retried, and so must not be taken for anything else.
        counts: What each source has given, as far as that is known; None at the start.
        lengths: Those that the data had when the position was made.
        notify: Has a text logged, once for each topic.
    """

    index: int
    count: int
    fast: bool
    indexed: bool
    observer: RecordObserver
    traced: bool = False
    verdicts: Mapping[str, SourceKind] = dataclasses.field(default_factory=dict)
    source: SourceKind = ""
    trial: str = ""
    recovery: Recovery = dataclasses.field(default_factory=Recovery)
    counts: tuple[int, ...] | None = None
    lengths: Mapping[str, int] = dataclasses.field(default_factory=dict)
    notify: Callable[[str, str], None] = lambda topic, text: None

    def verdict_on(self, name: str) -> SourceKind:
        return "indexed" if self.indexed else self.verdicts.get(name, self.source)

    @property
    def needs_our_reader(self) -> bool:
        """Whether grain's own stages will not do."""
        return self.fast or (self.indexed and bool(self.observer.skipped or self.observer.alone))
