"""What the trainer and the workers need of a pipeline, whatever its kind.

`pipelines` implements these. The trainer holds an `Adapter`; a worker unpickles a `LaneRecipe`, and
opens a `LaneIterator` with it.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from resilient_loader.core.feed import Feed
from resilient_loader.core.map_workers import MapAnswer, MapRun
from resilient_loader.core.positions import (
    LanePosition,
    LaneSpec,
    PipelinePosition,
    SourceKind,
    UnsavedState,
)
from resilient_loader.core.reading import ReaderOptions
from resilient_loader.errors import WorkerFailedError
from resilient_loader.options import HostOptions

RunLanes = Callable[[PipelinePosition, int], Feed]
"""Gives a feed of the lanes from a position, once they have passed a number of batches."""


class CutShort(Exception):
    """The data ended before the position, as a connection that closes cleanly makes it seem to."""


def data_changed(what: str) -> WorkerFailedError:
    return WorkerFailedError(
        f"the data has changed since it was read: {what}, so to go on could repeat or lose "
        "records. Put the data back as it was, and restore the state. If every record has kept "
        'its place, restore it once with Recovery(replay="state").'
    )


class OtherRecords(Exception):
    """The buffers of a state have filled with other records than it says."""


class LaneIterator(Protocol):
    """An iterator over one lane's batches, in a worker."""

    @property
    def has_bookmarks(self) -> bool: ...

    @property
    def takes_bookmarks(self) -> bool:
        """Whether it can use one. A probe or a trial may have shown that it must not."""

    @property
    def can_reread(self) -> bool:
        """Whether `set_state` takes each of its streams to its place, by reading that one again."""

    @property
    def rereads(self) -> dict[str, str]:
        """The sources for which a bookmark is no help with that, and why."""

    def watch_rereads(self, report: Callable[[str, int, int], None]) -> None:
        """Have `report` called with a source's name, and the records read again and to be read."""

    def new_counts(self) -> list[int]:
        """What each source has given since the last call. What a restore passed is estimated."""

    def progress(self, old: LanePosition, state: Any) -> dict[str, Any]:
        """The fields of a position that say what was read and delivered, after one more batch."""

    def progress_of_seek(self, old: LanePosition) -> dict[str, Any]:
        """The fields of a position that count the records that a seek has passed."""

    @property
    def ran_out(self) -> str:
        """The source that has ended a mixture, or ""."""

    def count_from(self, counted: Mapping[str, int]) -> None:
        """Leave out of the counts what an earlier worker had counted."""

    def delivered(self, chunks: tuple[Any, ...], keys: bytes, state: Any) -> tuple[Any, ...]:
        """The chunks of a position: those of the one before and `keys`, or a new whole."""

    def ask_filters_twice(self, *, is_on: bool) -> None:
        """Call each filter twice, so that one which remembers its records changes the batch."""

    @property
    def can_seek(self) -> bool:
        """Whether each batch takes the same number of indices."""

    @property
    def why_no_bookmark(self) -> str:
        """A sentence, if the last `take` gave none."""

    @property
    def unsaved(self) -> UnsavedState | None:
        """The state that the user's code has been seen to keep so far, and no position holds."""

    def __next__(self) -> Any: ...

    def keys(self) -> bytes:
        """The pickled key of the last batch."""

    def set_state(self, state: Any, *, carries: bool = False) -> None:
        """Go to a state, or raise `OtherRecords`. If it `carries`, the stages may be others."""

    def take(self) -> tuple[Any, str]:
        """grain's state, and the bookmark that goes with it, or ""."""

    def resume(
        self, state: Any, bookmark: str, progress: Callable[..., None], *, carries: bool = False
    ) -> None:
        """Go to where `take` gave these. Raises `CutShort` if the data ends first."""

    def is_regular(self, batches: int, start_state: Any, state: Any) -> bool:
        """Whether it has dropped no record in the `batches` between two states."""

    def seek(self, batches: int, before: Any, state: Any) -> int:
        """Pass up to `batches` without making them, given the states around the last batch.

        Returns how many it has passed.
        """

    def begin_batch(self) -> dict[str, float]:
        """Return the seconds of each stage in the batch before, if that one was timed."""

    def end_batch(self) -> None: ...


class Traits(NamedTuple):
    """What a pipeline's plan says of it, without reading a record.

    Attributes:
        source: The kind of source that the probe found, if no probe is needed for it; otherwise "".
        makes_datasets: Whether some of its sources exist only once user code has made them.
        gains_from_probe: Whether its reader threads could be managed better if it is indexed.
        divides_sources: Whether `workers=` divides a source, so that it must not stream.
        seems_to_stream: Whether a source offers a position, or has a length that is a placeholder.
        has_keyless_source: Whether a source never looks at its key. Reading may use its records up.
        racing_threads: The most threads that read a source that may stream.
        holds_records_back: Whether a legacy operation may buffer records that grain's state omits.
        needs_trial: Whether it may have stages that are not known to restore exactly.
        why_not_restorable: A sentence, if it is clear that grain's state is not enough.
        has_unknown_stage: Whether a stage of the user's reads others, and so hides their places.
        classes_to_probe: How many classes of source there are for a probe to read.
        has_unplaced_source: Whether one of those may have no position of its own.
    """

    source: SourceKind
    makes_datasets: bool
    gains_from_probe: bool
    divides_sources: bool
    seems_to_stream: bool
    has_keyless_source: bool
    racing_threads: int
    holds_records_back: bool
    needs_trial: bool
    why_not_restorable: str
    has_unknown_stage: bool
    classes_to_probe: int
    has_unplaced_source: bool


class LaneRecipe(Protocol):
    """What is sent to workers, from which each builds its own lane."""

    @property
    def traits(self) -> Traits: ...

    def unknown_stages(self) -> list[Any]:
        """The `IterDataset`s for a trial. This may run user code."""

    def check_data(self, known: Mapping[str, str]) -> None:
        """Raise if a source has another length than the pass found, or grain's has other data."""

    def sampled_sources(self, known: Mapping[str, str]) -> list[tuple[str, Any, list[Any]]]:
        """The user's own that have samples: a name, the source, and those."""

    def sources_to_probe(self) -> list[Any]:
        """The sources for the probe to read. This may run user code."""

    def open(self, spec: LaneSpec, options: ReaderOptions) -> LaneIterator:
        """Build one lane. This changes the pipeline, so each process may do it once."""

    def open_chains(self, spec: LaneSpec, reading: ReaderOptions) -> Callable[[MapRun], MapAnswer]:
        """Open the lane's chains in a map worker, which never calls `open`."""

    def as_delivered(self, batch: Any) -> Any:
        """The batch as it would be after a trip from one of grain's workers."""


class Adapter(Protocol):
    """One pipeline, taken apart."""

    @property
    def spec(self) -> LaneSpec:
        """The lanes of a run from the start."""

    @property
    def label(self) -> str:
        """How messages tell it from the other shards of its dataset, or ""."""

    @property
    def state_is_bytes(self) -> bool: ...

    @property
    def buffer_size(self) -> int:
        """Batches that grain would let each worker keep ready."""

    @property
    def has_own_workers(self) -> bool:
        """Whether plain grain would start worker processes for it."""

    @property
    def reads_the_hub(self) -> bool:
        """Whether it streams from the Hugging Face Hub."""

    @property
    def reads_parquet(self) -> bool: ...

    def parts(self) -> list[tuple[str, Any]]:
        """What a worker unpickles, each with a name for errors.

        The first two are called with the worker's index and count, unless they are None. The last
        is the `LaneRecipe`.
        """

    def drops_none(self, spec: LaneSpec) -> bool:
        """Whether a lane's None stands for a filtered element that keeps its turn."""

    def why_not_skippable(self) -> str: ...

    def open_feed(
        self, state: dict[str, Any] | None, run: RunLanes, *, skip: int, options: HostOptions
    ) -> Feed:
        """A feed from a parsed state, or from the start. Raises `StateError` if it is refused."""
