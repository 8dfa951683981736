"""What the reader of a lane is told about how it may read."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from resilient_loader.options import Recovery

BLAMED = "_resilient_loader_blamed"


class _Blamed(list[Any]):
    def __reduce__(self) -> tuple[type, tuple[()]]:
        return list, ()  # an exception must not take a dataset to the trainer


def blame(error: BaseException, *place: Any) -> None:
    """Note, from the inside out, where an error struck: rows of batches, then a dataset's index."""
    vars(error)[BLAMED] = _Blamed([*place, *vars(error).get(BLAMED, ())])


@dataclasses.dataclass
class RecordObserver:
    """Leaves records out, and tells which one is being read, so that a bad one can be found.

    An index here is a position in the lane's own slice of its one `MapDataset`: what grain's
    state calls `next_index`.

    Attributes:
        skipped: Indices that are never read. They are dropped as a `Filter` would drop them.
        skipped_keys: Keys that are dropped too, each from the index given here onward.
        report: While it is set, it is called with the index and the source's key just before each
            record that is read on the calling thread, and records are read singly, not in runs.
            It is called with None before records are batched, as a failure is then no one
            record's. Its owner may clear it at any moment, also from within the call.
        alone: While it and `report` are set, nothing is read ahead or on another thread, whatever
            the read options say.
    """

    skipped: frozenset[int] = frozenset()
    skipped_keys: Mapping[str, int] = dataclasses.field(default_factory=dict)
    report: Callable[[int | None, str], None] | None = None
    alone: bool = False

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
        recovery: Which errors are retried, and so must not be taken for anything else.
    """

    index: int
    count: int
    fast: bool
    indexed: bool
    observer: RecordObserver
    traced: bool = False
    recovery: Recovery = dataclasses.field(default_factory=Recovery)

    @property
    def needs_our_reader(self) -> bool:
        """Whether grain's own stages will not do."""
        return self.fast or (self.indexed and bool(self.observer.skipped or self.observer.alone))
