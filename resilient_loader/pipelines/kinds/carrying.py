"""Carries a position over into a pipeline that has changed, or says why that cannot be done."""

import pickle
from collections.abc import Iterator

from resilient_loader.core.positions import (
    LanePosition,
    MixturePhase,
    PipelinePosition,
    records_by_source,
)
from resilient_loader.errors import StateError
from resilient_loader.options import Recovery
from resilient_loader.pipelines.kinds.changes import Changes, Fact
from resilient_loader.pipelines.kinds.formats import Format
from resilient_loader.pipelines.plan.identity import Identity, part_and_name
from resilient_loader.pipelines.plan.stages import Plan
from resilient_loader.state.delivered import (
    NO_PACKER,
    UNCHANGED_FIRST,
    KeySet,
    can_carry_over,
    carried_over,
)
from resilient_loader.state.keys import TOKENS
from resilient_loader.state.marks import MARK
from resilient_loader.state.mixtures import is_within, path_of
from resilient_loader.state.parsing import CYCLE_KEY, VERSION, nodes
from resilient_loader.state.records import SavedPipeline, State

LONGER = ("epochs", "limit", "batched_records", "appended_files")
"""The facts that add elements at the end, or take some away there."""
REFILLING = (
    *("buffer_size", "row_length", "packing_bins", "counted_batch_size"),
    *("cycle_length", "stage_seed", "stages"),
)
"""Those under which buffers fill otherwise."""
HARMLESS = (*LONGER, *REFILLING, "batch_size", "indexed_batch_size")
"""All that can change with no record repeated or lost."""

_REPLAYS = "This pipeline resumes by making its batches again"
_FORGET = '. Or restore it once with Recovery(replay="state"), which forgets its hidden state'
_MIXTURES_THAT_CHANGE = (
    "Restore it with the weights and sources that it was saved with. They can change only in an "
    "IterDataset.mix that is not repeated, zipped or interleaved, nor packed or shuffled after "
    "mp_prefetch"
)


def can_start_anew(lane: LanePosition, form: Format, recovery: Recovery) -> bool:
    """Whether it can go on from its state, and never needs an earlier batch again."""
    if recovery.replay == "from_start" or (lane.has_hidden_state and recovery.replay == "auto"):
        return False
    return lane.can_be_entered if form.holds_lanes else not (lane.forward or lane.bookmark)


def ways_forward(
    changes: Changes, saved: SavedPipeline | None, form: Format, recovery: Recovery, plan: Plan
) -> Iterator[str]:
    """Yield advice for each change that not even `allow_changed_pipeline` carries over."""
    if any(fact.name == "names" for fact in changes.facts):
        yield f"It records no weights. {UNCHANGED_FIRST}"
    if saved is None:
        return
    replays = not all(can_start_anew(lane, form, recovery) for lane in saved.lanes)
    streams = any(lane.needs_forward or lane.bookmark for lane in saved.lanes)
    if changes and saved.version < 3 and streams:
        yield f"An earlier release saved it, with too little to go by. {UNCHANGED_FIRST}"
    if {"batched_records", "indexed_batch_size"} <= {fact.name for fact in changes.facts}:
        yield "Its last batch was short. Add the epochs first, and change the size at a later step"
    forget = _FORGET * any(lane.has_hidden_state for lane in saved.lanes)
    if changes.removed and replays:
        yield f"{_REPLAYS}. Give it a tiny weight instead{forget}"
    for fact in changes.facts:
        if fact.name == "weights":
            yield _MIXTURES_THAT_CHANGE
        elif fact.name == "stream_files" or (
            fact.name == "appended_files" and saved.spec.sequential
        ):
            yield (
                "Restore it with the files that it was saved with. Add new ones as a new source, "
                "or at the end of an interleave's list that is neither shuffled nor repeated"
            )
        elif fact.name in HARMLESS and fact.name not in LONGER and replays:
            yield f"{_REPLAYS}, so keep its {fact.label}{forget}"
        elif why := _why_size_is_fixed(fact, saved, form, plan):
            yield f"{why}, so restore it with the {fact.label} that it was saved with"


def _why_size_is_fixed(fact: Fact, saved: SavedPipeline, form: Format, plan: Plan) -> str:
    if fact.name == "window_size" and "order" not in saved.facts:
        return "Its release did not record what a window has given"
    if fact.name == "counted_batch_size" and any(
        stage.is_opaque or stage.kind == "BatchMapDataset" for stage in plan.stages
    ):
        return "A later stage counts those batches"
    if fact.name == "indexed_batch_size":
        if not (fact.then and fact.now) or (form.holds_lanes and len(saved.lanes) > 1):
            return "Workers count those batches"
        records = _index_node(saved.grain)["next_index"] * int(fact.then)
        if records % int(fact.now):
            return f"The {records:,} records so far make no whole number of the new batches"
    return ""


def _index_node(state: State) -> State:
    return next((node for node in nodes(state) if "next_index" in node), {"next_index": 0})


def short_batch(saved: SavedPipeline, fact: Fact) -> int:
    """The records of a `MapDataset`'s short last batch, if that was given and now has more."""
    if not (fact.then and fact.now and int(fact.then) < int(fact.now)):
        return 0
    size = int(saved.facts["indexed_batch_size"])
    last, rest = divmod(int(fact.then) - saved.spec.offset, size)
    indices = [node["next_index"] for node in _index_nodes(saved.grain)]
    if rest and saved.spec.sequential and len(indices) > 1:
        raise StateError(
            f"the state is of another pipeline: {fact}, and each worker has a short last batch "
            "of its own. Restore it with the epochs that it was saved with"
        )
    if not rest or indices[last % len(indices)] <= last // len(indices):
        return 0
    if sum(indices) <= last:
        raise StateError(
            f"the state is of another pipeline: {fact}, and only one worker has come to the end. "
            "Restore it unchanged, read to the end, and save it again"
        )
    return rest


def _index_nodes(state: State) -> list[State]:
    return list(map(_index_node, state.get(CYCLE_KEY, [state])))


def in_new_batches(state: State, changes: Changes) -> State:
    """grain's part of a state, with an index that counts batches turned into the new ones."""
    if any(fact.name == "batched_records" for fact in changes.facts):
        # The batch that was short has its index again, and now begins after those records.
        lanes = _index_nodes(state := pickle.loads(pickle.dumps(state)))
        lanes[(sum(node["next_index"] for node in lanes) - 1) % len(lanes)]["next_index"] -= 1
    for fact in (fact for fact in changes.facts if fact.name == "indexed_batch_size"):
        node = _index_node(state := pickle.loads(pickle.dumps(state)))
        node["next_index"] = node["next_index"] * int(fact.then) // int(fact.now)
    return state


def lane_in(
    lane: LanePosition,
    changes: Changes,
    saved: SavedPipeline,
    *,
    can_start: bool,
    trusts: bool,
    plan: Plan,
    own: Identity,
) -> LanePosition:
    """A lane's position, once every change is known to be harmless."""
    names = {fact.name for fact in changes.facts}
    if not lane.state:
        return lane
    refills = bool(changes.removed or names & set(REFILLING))
    if refills or changes.mixtures:
        if can_start and can_carry_over(lane) and not _hides_mixture(changes, plan):
            lane = carried_over(lane)._replace(inexact=False, unchecked_shape=False)
            if why := _why_parts_are_lost(lane, changes, plan, trusts=trusts):
                raise StateError(f"the state is of another pipeline: {changes}. {why}")
            return lane
        if refills or not lane.read_to:
            raise StateError(
                f"the state is of another pipeline: {changes}. {_why_not(saved, lane)}"
            )
        lane = _in_a_new_phase(lane, saved, own.weights)
    if names - set(LONGER) or (names and can_start and can_carry_over(lane)):
        return lane.started_anew()._replace(inexact=False)
    return lane  # its replay shows whether it had met the end of the data


def _why_not(saved: SavedPipeline, lane: LanePosition) -> str:
    if MARK.encode() not in lane.state or saved.version < VERSION:
        return f"It does not say yet what the buffers hold. {UNCHANGED_FIRST}"
    return (
        "The state cannot say what the buffers hold, since one lies beneath a stage of your own, "
        "or rows or batches are cut up again. Only weights can change, and sources be added"
    )


def _why_parts_are_lost(lane: LanePosition, changes: Changes, plan: Plan, *, trusts: bool) -> str:
    """A part of a record means something only to the kind of stage that cut it."""
    stages = [(fact.then, fact.now) for fact in changes.facts if fact.name == "stages"]
    if not stages or not (parts := KeySet([lane.start.left_out]).parts):
        return ""
    if not trusts and any(then.count("FlatMap") != now.count("FlatMap") for then, now in stages):
        return (
            "Some records have been delivered in part, so a flat map cannot be added or removed. "
            'To have those records again whole, restore it once with Recovery(replay="state")'
        )
    packs = any(stage.row.node.startswith(("packers", "concat")) for stage in plan.stages)
    return NO_PACKER if not packs and any(TOKENS in own for own in parts.values()) else ""


def _hides_mixture(changes: Changes, plan: Plan) -> bool:
    """Whether a stage with no node reads a mixture, and so must be given the same elements."""
    opaque = (stage for stage in plan.own if stage.is_opaque)
    return bool(changes.mixtures) and any(one.branches for stage in opaque for one in stage.below())


def _in_a_new_phase(
    lane: LanePosition, saved: SavedPipeline, weights: dict[str, dict[str, int]]
) -> LanePosition:
    """The new weights begin at the index that the lane has read to."""
    old = {path: own for phase in saved.spec.phases for path, own in phase.weights.items()}
    phases = dict(lane.start.phases)
    for path in (path for path in weights if old.get(path, weights[path]) != weights[path]):
        new = lane.read_to.get(path, 0), weights[path]
        phases[path] = [*phases.get(path, [(0, old[path])]), new]
    return lane._replace(start=lane.start._replace(phases=phases))


def with_new_mixture(
    position: PipelinePosition, changes: Changes, saved: SavedPipeline, own: Identity
) -> PipelinePosition:
    """Note the change, for `inspect` and for the return of a source that is removed."""
    phases, lanes = position.spec.phases, list(position.lanes)
    had = phases[-1].facts | saved.facts
    paths = (path_of(path, n) for one in phases for path in one.weights for n in one.weights[path])
    gone = set(paths) - {path_of(path, n) for path in own.weights for n in own.weights[path]}
    phase = MixturePhase(
        step=position.step,
        weights=own.weights,
        records=phases[-1].records | records_by_source(saved.sources, lanes),
        facts={key: had[key] for key in had if is_within(part_and_name(key)[0], gone)},
    )
    if changes.added or changes.removed:
        returning = {n: c for n, c in phase.records.items() if n not in saved.sources}
        for number, lane in enumerate(lanes):
            counts = dict(zip(saved.sources, lane.counts, strict=False))
            counts |= returning if number == 0 else {}
            lanes[number] = lane._replace(
                counts=tuple(counts.get(name, 0) for name in position.writer.source_names),
                source="",  # the probe has not seen these sources
                forward=not lane.can_be_entered,
            )
    spec = position.spec._replace(phases=(*phases, phase))
    return position._replace(spec=spec, lanes=tuple(lanes))
