"""Carries a position over into a pipeline that has changed, or says why that cannot be done."""

import collections
import pickle
from collections.abc import Iterator

import cloudpickle

from resilient_loader.core.positions import (
    LanePosition,
    MixturePhase,
    PipelinePosition,
    phases_in_lane,
    records_by_source,
)
from resilient_loader.errors import StateError
from resilient_loader.options import Recovery
from resilient_loader.pipelines.kinds.changes import Changes, Fact
from resilient_loader.pipelines.kinds.formats import Format
from resilient_loader.pipelines.plan.identity import Identity, part_and_name
from resilient_loader.state.mixtures import empty_buffers, is_within, turns
from resilient_loader.state.parsing import CYCLE_KEY, nodes
from resilient_loader.state.phases import UNCHANGED_FIRST
from resilient_loader.state.records import SavedPipeline, State

SIZES = ("batch_size", "indexed_batch_size", "packing_bins")
HARMLESS = ("code", "batched_records", *SIZES)
"""The facts that can change with no record repeated or lost."""

_MIXTURES_THAT_CHANGE = (
    "Restore it with the weights and sources that it was saved with. They can change only in an "
    "IterDataset.mix that is not repeated, zipped or interleaved, nor packed or shuffled after "
    "mp_prefetch"
)


def can_start_anew(saved: SavedPipeline, form: Format, recovery: Recovery) -> bool:
    """Whether each lane can go on from its state, and never needs an earlier batch again."""
    if recovery.replay == "from_start":
        return False
    if not form.holds_lanes:
        return not any(lane.needs_forward or lane.bookmark for lane in saved.lanes)
    return not any(lane.replays_from_start for lane in saved.lanes)


def ways_forward(
    changes: Changes, saved: SavedPipeline | None, form: Format, recovery: Recovery
) -> Iterator[str]:
    """One for each change that not even `allow_changed_pipeline` carries over."""
    if any(fact.name == "names" for fact in changes.facts):
        yield f"It records no weights. {UNCHANGED_FIRST}"
    if saved is None:
        return
    replays = not can_start_anew(saved, form, recovery)
    streams = any(lane.needs_forward or lane.bookmark for lane in saved.lanes)
    if changes and saved.version < 3 and streams:
        yield f"An earlier release saved it, with too little to go by. {UNCHANGED_FIRST}"
    if changes.mixtures and any(
        not one.read_to for one in saved.lanes if one.batches or one.origin
    ):
        yield f"It does not say yet how far the mixture was read. {UNCHANGED_FIRST}"
    if {"batched_records", "indexed_batch_size"} <= {fact.name for fact in changes.facts}:
        yield "Its last batch was short. Add the epochs first, and change the size at a later step"
    if not set(changes.removed) <= set(
        saved.spec.phases[-1].weights[""] if changes.removed else ()
    ):
        yield "Only a source of the outermost mixture can be removed. Give it a tiny weight instead"
    if changes.removed and replays:
        yield "This pipeline resumes by making its batches again. Give it a tiny weight instead"
    for fact in changes.facts:
        if fact.name == "weights":
            yield _MIXTURES_THAT_CHANGE
        elif fact.name == "stream_files":
            yield "Restore it with the files that it was saved with. Add new ones as a new source"
        elif fact.name in HARMLESS and replays:
            yield f"This pipeline resumes by making its batches again, so keep its {fact.label}"
        elif why := _why_size_is_fixed(fact, saved, form, streams=streams):
            yield f"{why}, so restore it with the {fact.label} that it was saved with"


def _why_size_is_fixed(fact: Fact, saved: SavedPipeline, form: Format, *, streams: bool) -> str:
    if fact.name in ("window_size", "row_length") and streams:
        return "Its streams would lose their places"
    if fact.name == "counted_batch_size":
        return "A later stage counts those batches"
    if fact.name == "packing_bins" and any(node.get("next_row") for node in nodes(saved.grain)):
        return "A packer has given only some of the rows in its bins"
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


def started_anew(lane: LanePosition) -> LanePosition:
    """No replay goes back beyond here, since this pipeline would make other batches."""
    if not lane.state:
        return lane
    return lane._replace(
        batches=0,
        before=b"",
        fingerprint="",
        milestones=(),
        bookmark="",
        origin=lane.state,
        origin_bookmark=lane.state_bookmark,
        is_changed=True,
        inexact=False,
    )


def in_a_new_phase(
    position: PipelinePosition, changes: Changes, saved: SavedPipeline, own: Identity
) -> PipelinePosition:
    phases, lanes = position.spec.phases, list(position.lanes)
    passes = [_owed(phases, number, lane) for number, lane in enumerate(lanes)]
    for number, lane in enumerate(lanes):
        if changes.removed and lane.state:
            mixture = empty_buffers(state := pickle.loads(lane.state))
            passes[number] += _held(phases, number, mixture["index"], lane.read_to[""])
            mixture.update(index=lane.read_to[""], stop=False)  # what ended it may be what has gone
            lanes[number] = started_anew(lane._replace(state=cloudpickle.dumps(state), ended=False))
        elif changes.removed:
            lanes[number] = lane._replace(ended=False)
    had = phases[-1].facts | saved.facts
    gone = {name for phase in phases for name in phase.weights[""]} - own.weights[""].keys()
    phase = MixturePhase(
        step=position.step,
        weights=own.weights,
        starts=[lane.read_to for lane in lanes],
        passes=list(map(dict, passes)),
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
                forward=lane.forward and lane.replays_from_start,
            )
    spec = position.spec._replace(phases=(*phases, phase))
    return position._replace(spec=spec, lanes=tuple(lanes))


def _owed(
    phases: tuple[MixturePhase, ...], number: int, lane: LanePosition
) -> collections.Counter[str]:
    """What the last phase was to pass over, and has not."""
    start, weights, passes = phases_in_lane(phases, "", number)[-1]
    has_begun = lane.read_to.get("", 0) > start
    return collections.Counter(
        {n: c for n, c in passes.items() if not (has_begun and n in weights)}
    )


def _held(
    phases: tuple[MixturePhase, ...], number: int, first: int, stop: int
) -> collections.Counter[str]:
    """What each source gave between two indices of a lane's outermost mixture."""
    held: collections.Counter[str] = collections.Counter()
    for start, weights, passes in reversed(phases_in_lane(phases, "", number)):
        if (since := max(start, first)) < stop:
            held.update(turns(weights, stop))
            held.subtract(turns(weights, since))
            held.update({n: c for n, c in passes.items() if n in weights and since == start})
        stop = min(stop, start)
    return held
