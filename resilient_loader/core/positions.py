"""Where a lane is, and where all the lanes of a pipeline are."""

import collections
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, cast

from resilient_loader.stats import SourceStats

SourceKind = Literal["", "indexed", "streams", "unrepeatable", "random", "unknown", "opaque"]
"""What the probe found: "" before it has run, and "opaque" if there is no source to read by key.

A "random" source is read by key. An "unrepeatable" one is a stream that gives other records in
each process.
"""

STREAMS: tuple[SourceKind, ...] = ("streams", "unrepeatable")

PLACE_BITS = 48
"""Above these bits, a place in an interleave has the number of its dataset."""

OWN_FILE = "file "
"""Begins the name of a sample that holds only within one pass, and is not saved."""
UNKNOWN_STATE = b"?"
"""Stands for a state that could not be saved as JSON."""


class Skip(NamedTuple):
    """A record that is left out: its place in the lane, its key in the source, and why.

    If it is `lasting`, the key is left out at every later place too, so later epochs add nothing.
    `stream` says which of a lane's streams the place is in. If it `is_file`, the key is the path
    of a file, all of which is left out from that place on.
    """

    place: int
    key: str
    cause: str
    lasting: bool = False
    stream: str = ""
    is_file: bool = False


class UnsavedState(NamedTuple):
    """Something that a running lane was seen to keep, and that its state lacks.

    If it `is_generator`, losing it changes random draws, and no record's place. If that
    `is_unseeded`, no replay can make those draws again.
    """

    reason: str
    is_generator: bool = False
    is_unseeded: bool = False

    @property
    def weight(self) -> int:
        """A lane keeps its gravest."""
        return self.is_unseeded if self.is_generator else 2


UNTRACED = ""
"""Stands for the name of a source, where a stage with no node hides that."""


class SourceTotal(NamedTuple):
    """What has been delivered of a source, and the passes over it, if those are known."""

    delivered: int = 0
    tokens: int = 0
    epochs: float | None = None


class Start(NamedTuple):
    """Where a lane's batches can be made again from. By default, the start of its data.

    Attributes:
        batches: How many it had made by then.
        state, bookmark: Pickled grain's state, and what takes the streams to it.
        is_ours: Whether a change or an inexact replay led to it, and not a state of plain grain's.
        empties_buffers: Whether the state is still to be carried over.
        left_out: The text of a `KeySet`: what had been delivered, and its sources give again.
        phases: For a lane that could not be carried over to new weights, each mixture's earlier
            ones: the index at which they began, and the weights.
    """

    batches: int = 0
    state: bytes = b""
    bookmark: str = ""
    is_ours: bool = False
    empties_buffers: bool = False
    left_out: str = ""
    phases: Mapping[str, Sequence[tuple[int, dict[str, int]]]] = {}


class LanePosition(NamedTuple):
    """All that it takes to bring a fresh worker to where a lane is. States are pickled.

    Where it is:
        batches: How many it has made.
        state, before: grain's state after and before the last of them; empty at the lane's start.
        state_bookmark, bookmark: What takes the lane's streams to each, if they offer that.
        marks: In a saved lane only, what `state.marks` has taken out of grain's state.
        delivered: The chunks of a `KeySet`: what has been delivered, and `state` would read again.
        skipped: The records left out.
        ended: Whether the lane has no more batches.

    What a replay is checked against:
        fingerprint: Of the last batch; empty if there is none.
        history: A digest of the fingerprints of all batches since `start`, if all were made.
        milestones: Both, with a slash between, for batches 1, 2, 4, 8 and so on since `start`.
        trails: For each stage with no node and each Hugging Face stream that filters: its count of
            elements, and a digest of what they were made from.
        first_records: A digest of how each source began that ignores its key, by its name.
        samples: Digests of each source's first records, and of some files, by their names.

    What has been learnt of the pipeline:
        source: The kind of source that the probe found.
        forward: Whether its sources or stages are such that grain's state alone is not enough.
        inexact: Whether a replay has failed to reproduce a batch.
        bookmarks_failed: Whether a bookmark gave a wrong batch where a fast-forward did not.
        unsaved: Why the lane must be replayed from its start, whatever else it offers.
        has_dropped: Whether it is known to drop records, so that no arithmetic can pass them.
        rereads: The names of the sources that a resume reads again from their start.

    What has been counted:
        counts: The records that each source has given; empty if that was never counted.
        totals, packed_positions: Those of the batches so far: by source, and of all packed rows.
        counted: Up to where each source has been counted, if a buffer may read it again.
        read_to: The index up to which each mixture that can change has been read, by its path.

    What is not saved:
        keys: The pickled key of the last batch.
        ran_out: The source whose end has ended a mixture, and with it the lane.
        trial: Why an iterator of the user's does not restore exactly; "" if all do, and None if
            they are still to be tried.
        source_kinds: The kind of each class of source, if the probe has run since the restart.
        can_reread: Whether each stream can go to its place by itself, with no bookmark.
        unchecked_shape: Whether `state` is still to be compared with the lane's stages.
        suspects: The names of the sources that have not given their samples again, and whether
            they gave none.
        is_astray: Whether a replay has found that the stages now take other records.
        is_read_again: Whether a stage after the loader needs the same batches as it had before.
    """

    batches: int = 0
    state: bytes = b""
    before: bytes = b""
    start: Start = Start()
    state_bookmark: str = ""
    bookmark: str = ""
    marks: tuple[tuple[int, Any], ...] = ()
    delivered: tuple[bytes | str, ...] = ()
    skipped: tuple[Skip, ...] = ()
    ended: bool = False

    fingerprint: str = ""
    history: str = ""
    milestones: tuple[str, ...] = ()
    trails: Mapping[str, Sequence[int]] = {}
    first_records: Mapping[str, str] = {}
    samples: Mapping[str, str] = {}

    source: SourceKind = ""
    forward: bool = False
    inexact: bool = False
    bookmarks_failed: bool = False
    unsaved: UnsavedState | None = None
    has_dropped: bool = False
    rereads: str = ""

    counts: tuple[int, ...] = ()
    totals: Mapping[str, SourceTotal] = {}
    packed_positions: int = 0
    counted: Mapping[str, int] = {}
    read_to: Mapping[str, int] = {}

    keys: bytes = b""
    ran_out: str = ""
    trial: str | None = None
    source_kinds: dict[str, SourceKind] | None = None
    can_reread: bool = False
    unchecked_shape: bool = False
    suspects: Mapping[str, bool] = {}
    is_astray: bool = False
    is_read_again: bool = False

    @property
    def made(self) -> int:
        """The batches since `start`."""
        return self.batches - self.start.batches

    @property
    def has_hidden_state(self) -> bool:
        return bool(self.unsaved and not self.unsaved.is_generator)

    @property
    def is_random(self) -> bool:
        """Whether its batches are known not to be the same each time that they are made."""
        return self.inexact or bool(self.unsaved and self.unsaved.is_unseeded)

    @property
    def must_rebuild_state(self) -> bool:
        """A generator is no reason to fast-forward a lane that could not be reproduced anyway."""
        return self.has_hidden_state or bool(self.unsaved and not self.is_random)

    @property
    def needs_forward(self) -> bool:
        """Whether grain's state alone is known not to be enough."""
        return self.forward or self.bookmarks_failed or self.must_rebuild_state

    @property
    def can_be_entered(self) -> bool:
        """Whether its sources can go to their places without every batch being made again."""
        bookmark = self.bookmark if self.before else self.state_bookmark  # the start needs none
        return not self.bookmarks_failed and bool(bookmark or self.rereads or not self.forward)

    @property
    def replays_from_start(self) -> bool:
        """Whether a resume is known to make every batch again."""
        return not self.ended and (self.must_rebuild_state or not self.can_be_entered)

    def started_anew(self) -> "LanePosition":
        """This position as the lane's new start, for a pipeline that now makes other batches."""
        if not self.state:
            return self
        start = self.start._replace(
            batches=self.batches, state=self.state, bookmark=self.state_bookmark, is_ours=True
        )
        return self._replace(
            start=start,
            before=b"",
            fingerprint="",
            history="",
            milestones=(),
            bookmark="",
            keys=b"",
        )

    def changes_from(self, earlier: "LanePosition") -> "Update":
        """What has changed since `earlier`, so that a batch's message stays small."""
        update: Update = {
            field: new
            for field, old, new in zip(itertools.count(), earlier, self)
            if old is not new and old != new
        }
        if self.before is earlier.state:
            update.pop(_BEFORE, None)
        else:
            update[_BEFORE] = self.before
        for field in update.keys() & _GROWING:
            old, new = cast(Any, earlier[field]), update[field]
            kept = len(old) if old[:1] == new[:1] else 0
            update[field] = kept, new[kept:]
        if _TOTALS in update:
            olds = earlier.totals
            update[_TOTALS] = {n: one for n, one in self.totals.items() if one is not olds.get(n)}
        return update

    def updated(self, update: "Update | LanePosition") -> "LanePosition":
        if isinstance(update, LanePosition):
            return update
        fields: list[Any] = list(self)
        fields[_BEFORE] = self.state
        for field, new in update.items():
            fields[field] = fields[field][: new[0]] + new[1] if field in _GROWING else new
        if _TOTALS in update:
            fields[_TOTALS] = {**self.totals, **update[_TOTALS]}
        return LanePosition(*fields)


Update = dict[int, Any]
"""The fields of a position that differ from the one before, by their numbers."""
_BEFORE, _TOTALS, *_GROWING = map(
    LanePosition._fields.index, ("before", "totals", "skipped", "delivered")
)


def is_milestone(batches: int) -> bool:
    return batches & (batches - 1) == 0


class MixturePhase(NamedTuple):
    """A stretch of a run in which the mixtures stay as they are. Its dicts are never changed.

    Attributes:
        step: At which it was restored.
        weights: For each mixture's path, grain's whole numbers by the names of the sources.
        records: What each source had given by then.
        facts: What identifies the sources that have been removed.
    """

    step: int = 0
    weights: dict[str, dict[str, int]] = {}  # noqa: RUF012
    records: dict[str, int] = {}  # noqa: RUF012
    facts: dict[str, str] = {}  # noqa: RUF012


class LaneSpec(NamedTuple):
    """How a pipeline is cut into lanes. It fixes the stream, so it is taken from a saved state.

    Attributes:
        layout: The name of the format in which grain's part of the state describes the lanes.
        workers: The worker count as grain knows it; zero is one lane.
        sequential: grain's `sequential_slice`.
        base: Where grain's part is one index, the index from which the lanes were cut.
        divided: The rules by which lanes divide something otherwise than grain's slicing does.
        phases: At least one, if the pipeline has a mixture that can change.
        offset: The records that the batches of a `MapDataset` are shifted by, since a short batch
            was given before the data grew.
    """

    layout: str
    workers: int
    sequential: bool = False
    base: int = 0
    divided: tuple[str, ...] = ()
    phases: tuple[MixturePhase, ...] = ()
    offset: int = 0

    @property
    def lanes(self) -> int:
        return max(self.workers, 1)


class StateWriter(Protocol):
    @property
    def source_names(self) -> list[str]: ...

    def write(self, position: "PipelinePosition") -> dict[str, Any]: ...


class PipelinePosition(NamedTuple):
    """The `Position` of one pipeline. `turn` is the lane that is read next."""

    writer: StateWriter
    spec: LaneSpec
    turn: int
    lanes: tuple[LanePosition, ...]
    step: int
    skips: tuple[Skip, ...] = ()

    def after(self, lane: LanePosition, *, delivered: int) -> "PipelinePosition":
        """The position once the lane whose turn it is has moved to `lane`."""
        turn, lanes = self.turn, self.lanes
        lanes = (*lanes[:turn], lane, *lanes[turn + 1 :])
        unchanged = len(lane.skipped) == len(self.lanes[turn].skipped)
        skips = self.skips if unchanged else distinct_skips(lanes)
        turn, step = (turn + 1) % len(lanes), self.step + delivered
        return PipelinePosition(self.writer, self.spec, turn, lanes, step, skips)

    @property
    def pipelines(self) -> tuple["PipelinePosition", ...]:
        return (self,)

    def state(self) -> dict[str, Any]:
        return self.writer.write(self)


def distinct_skips(lanes: tuple[LanePosition, ...]) -> tuple[Skip, ...]:
    """A record counts once, however many lanes meet it."""
    skips = list(itertools.chain.from_iterable(lane.skipped for lane in lanes))
    return tuple(dict(zip(map(operator.attrgetter("key"), skips), skips, strict=True)).values())


def skips_of_shards(shards: Iterable[Iterable[Skip]]) -> list[Skip]:
    """A path names one file in every shard. A key may be of each shard's own source."""
    skips = [skip for shard in shards for skip in shard]
    files = {skip.key: skip for skip in skips if skip.is_file}
    return [*(skip for skip in skips if not skip.is_file), *files.values()]


def records_by_source(names: Sequence[str], lanes: Sequence[LanePosition]) -> dict[str, int]:
    totals = dict.fromkeys(names, 0)
    for lane in lanes:
        for name, records in zip(names, lane.counts, strict=False):
            totals[name] += records
    return totals


def source_stats(
    pipelines: Iterable[tuple[Sequence[str], Sequence[LanePosition]]],
) -> tuple[tuple[SourceStats, ...], float | None]:
    """The sources' figures and the packing efficiency, from each pipeline's names and lanes."""
    records: collections.Counter[str] = collections.Counter()
    lanes: list[LanePosition] = []
    for names, own in pipelines:
        records.update(records_by_source(names, own))
        lanes += own
    positions, is_traced = sum(one.packed_positions for one in lanes), True
    totals = collections.defaultdict(list)
    for name, total in (item for lane in lanes for item in lane.totals.items()):
        totals[name].append(total)
        is_traced &= name != UNTRACED
    tokens = {name: sum(one.tokens for one in own) for name, own in totals.items()}
    sources = []
    for name, count in records.items():
        is_known = is_traced or name in totals
        epochs: list[Any] = [one.epochs for one in totals.get(name, ())]
        sources.append(
            SourceStats(
                name=name,
                records=count,
                delivered=sum(one.delivered for one in totals[name]) if is_known else None,
                tokens=tokens.get(name, 0) if is_known and positions else None,
                epochs=sum(epochs) / len(lanes) if epochs and None not in epochs else None,
            )
        )
    return tuple(sources), sum(tokens.values()) / positions if positions else None
