"""Turns a saved state into a pipeline's position, or says why it is not this pipeline's."""

import copy
import logging
import pickle
from typing import Protocol

import cloudpickle

from resilient_loader.core.positions import (
    LanePosition,
    LaneSpec,
    PipelinePosition,
    SourceTotal,
    Start,
    StateWriter,
    distinct_skips,
    records_by_source,
    source_stats,
)
from resilient_loader.errors import StateError
from resilient_loader.options import Recovery
from resilient_loader.pipelines.kinds import carrying, changes
from resilient_loader.pipelines.kinds.changes import Changes, Fact
from resilient_loader.pipelines.kinds.formats import Format, Interleave, Lanes
from resilient_loader.pipelines.plan import files, fixes
from resilient_loader.pipelines.plan.identity import Identity
from resilient_loader.pipelines.plan.stages import Plan
from resilient_loader.state import marks
from resilient_loader.state.checksum import check_seal
from resilient_loader.state.mixtures import is_within, path_of
from resilient_loader.state.parsing import KEY, brief
from resilient_loader.state.records import SavedPipeline, State

_logger = logging.getLogger("resilient_loader")
_MOST_SOURCES_LOGGED = 20
_NEED_NO_LEAVE = (*carrying.LONGER, "cycle_length")


class Target(StateWriter, Protocol):
    """The pipeline that a state is restored into. `BaseAdapter` describes these."""

    spec: LaneSpec
    plan: Plan
    identity: Identity
    cut: str
    any_worker_count: bool

    def format(self, name: str) -> Format | None: ...

    def division(self, spec: LaneSpec) -> tuple[str, ...]: ...

    def recognise(self, state: State) -> str: ...


def restore(
    adapter: Target, state: State, recovery: Recovery, *, allow_changes: bool
) -> PipelinePosition:
    for name, value in state.items():
        if name != KEY and isinstance(value, dict) and {"checksum", "kind", "layout"} <= set(value):
            raise StateError(f"the state is damaged: its key {brief(name)} should be {KEY!r}")
    saved = SavedPipeline.read(state) if KEY in state else None
    plain = state if saved is None else saved.grain
    layout = adapter.recognise(plain) if saved is None else saved.spec.layout
    if (form := adapter.format(layout)) is None:
        raise StateError(
            f"the state is of another kind of pipeline: its layout is {brief(layout)}, and this "
            f"pipeline's is {adapter.spec.layout!r}. Restore it into the pipeline that saved "
            "it; or, if both give the same batches, call skip(step) on a new iterator"
        )
    changed = _changes(adapter, form, saved, plain)
    is_read_again = _check_later_stages(changed, saved, allow_changes=allow_changes)
    changed, shift = _with_short_batch(changed, saved, form)
    for way_forward in carrying.ways_forward(changed, saved, form, recovery, adapter.plan):
        raise StateError(f"the state is of another pipeline: {changed}. {way_forward}")
    needs_leave = (
        changed.added or changed.removed or any(f.name not in _NEED_NO_LEAVE for f in changed.facts)
    )
    if needs_leave and not allow_changes:
        raise StateError(
            f"the state is of another pipeline: {changed}. If you meant that, pass "
            "allow_changed_pipeline=True to ResilientLoader"
        )
    lanes = form.read(carrying.in_new_batches(plain, changed), strict=not allow_changes)
    if saved is None:
        return _of_plain(adapter, form, lanes, step=0)
    refills = any(fact.name in carrying.REFILLING for fact in changed.facts)
    is_ours = any(lane.start.is_ours for lane in saved.lanes)  # it may still be of other stages
    check = _is_harmless(changed) and not (refills or is_ours)
    position = _of_ours(adapter, form, lanes, saved, check=check)
    check_seal(state)
    position = _carried_over(adapter, form, position, changed, saved, recovery)
    if changed:
        _logger.warning(_in_words(changed, position))
    # The data may have more epochs now, so a lane that has ended finds that out again.
    return position._replace(
        spec=position.spec._replace(offset=saved.spec.offset + shift),
        lanes=tuple(
            one._replace(
                ended=one.ended and one.source == "unrepeatable", is_read_again=is_read_again
            )
            for one in position.lanes
        ),
    )


def _with_short_batch(
    changed: Changes, saved: SavedPipeline | None, form: Format
) -> tuple[Changes, int]:
    """A `MapDataset` with more epochs has changed only if its short last batch was given.

    Also returns the records of that batch.
    """
    idle = ("batched_records",) if form.holds_lanes else carrying.LONGER
    facts = [fact for fact in changed.facts if fact.name not in idle]
    for fact in changed.facts if _is_harmless(changed) else ():
        if saved and fact.name == "batched_records" and (rest := carrying.short_batch(saved, fact)):
            return changed._replace(facts=[*facts, fact]), rest
    return changed._replace(facts=facts), 0


def _check_later_stages(
    changed: Changes, saved: SavedPipeline | None, *, allow_changes: bool
) -> bool:
    """Refuse a change beneath a later buffer. Returns whether that needs the same elements."""
    if (saved and all(lane.ended for lane in saved.lanes)) or not (stage := fixes.holding_caller()):
        return False
    regroups = changed.mixtures or any(
        fact.name in carrying.HARMLESS and fact.name not in carrying.LONGER
        for fact in changed.facts
    )
    if regroups or (changed and not allow_changes):
        advice = "" if regroups else " If no element has moved, pass allow_changed_pipeline=True."
        raise StateError(
            f"the state is of another pipeline: {changed}. {stage} follows the loader or "
            "mp_prefetch, and would repeat and lose what it held. Restore it unchanged. A run can "
            f"change only if such stages come before its workers.{advice}"
        )
    return not allow_changes


def _changes(adapter: Target, form: Format, saved: SavedPipeline | None, plain: State) -> Changes:
    found = changes.between(saved, adapter.identity) if saved else Changes([])
    facts = found.facts
    if saved is None or saved.version < 3:
        facts = changes.of_names(plain, adapter.identity) or facts
    if (
        saved
        and saved.spec.layout == Interleave.name
        and adapter.spec.lanes > 1 < saved.spec.workers
    ):
        pair = str(saved.spec.sequential), str(adapter.spec.sequential)
        facts += [Fact("sequential_slice", *pair)] if pair[0] != pair[1] else []
    if all(fact.name in carrying.HARMLESS for fact in facts):
        facts += [Fact(name, then, now) for name, then, now in form.facts(plain) if then != now]
    return found._replace(facts=facts)


def _is_harmless(changed: Changes) -> bool:
    return all(fact.name in carrying.HARMLESS for fact in changed.facts)


def _carried_over(
    adapter: Target,
    form: Format,
    position: PipelinePosition,
    changed: Changes,
    saved: SavedPipeline,
    recovery: Recovery,
) -> PipelinePosition:
    if changed.added:
        position = _with_new_sources_divided(adapter, position, changed.added)
    if changed.mixtures:
        position = carrying.with_new_mixture(position, changed, saved, adapter.identity)
    grain = carrying.in_new_batches(saved.grain, changed)
    if not form.holds_lanes and (not _is_harmless(changed) or saved.cut != adapter.cut):
        cut = _of_plain(adapter, form, form.read(grain, strict=False), step=saved.step)
        return _with_counts(cut, saved)
    if not _is_harmless(changed):
        return position._replace(lanes=tuple(map(_unchecked, position.lanes)), skips=())
    if _takes_configured_count(adapter, form, saved) or (changed and not form.holds_lanes):
        return _recut(adapter, grain, saved, position)
    lanes = (
        carrying.lane_in(
            lane,
            changed,
            saved,
            can_start=carrying.can_start_anew(before, form, recovery),
            trusts=recovery.replay == "state",
            plan=adapter.plan,
            own=adapter.identity,
        )
        for lane, before in zip(position.lanes, saved.lanes, strict=True)
    )
    return position._replace(lanes=tuple(lanes)) if changed else position


def _with_new_sources_divided(
    adapter: Target, position: PipelinePosition, added: tuple[str, ...]
) -> PipelinePosition:
    """Add rules of division for new sources. One that returns keeps those that it had."""
    spec = position.spec
    had = {
        path_of(path, n) for one in spec.phases for path, own in one.weights.items() for n in own
    }
    new = (r for r in adapter.division(spec) if is_within(r.partition(": ")[2], set(added) - had))
    return position._replace(spec=spec._replace(divided=(*spec.divided, *new)))


def _unchecked(lane: LanePosition) -> LanePosition:
    """A lane's position for other data, without what was learnt of the old."""
    state = lane.state and cloudpickle.dumps(marks.only_counts(pickle.loads(lane.state)))
    return LanePosition(
        state=state,
        start=Start(state=state),
        ended=lane.ended,
        counts=lane.counts,
        totals=lane.totals,
        packed_positions=lane.packed_positions,
        read_to=lane.read_to,
        unchecked_shape=True,
    )


def _in_words(changed: Changes, position: PipelinePosition) -> str:
    text = f"restoring step {position.step} into a changed pipeline: {changed}."
    if not _is_harmless(changed):
        return f"{text} That is unchecked, so records may be repeated or passed over."
    counts = records_by_source(position.writer.source_names, position.lanes).items()
    places = [f"{name} after {records:,} records" for name, records in counts]
    more = " and so on" * (len(places) > _MOST_SOURCES_LOGGED)
    shown = ", ".join(places[:_MOST_SOURCES_LOGGED])
    return f"{text} Each record comes once. The sources had been read to: {shown}{more}."


def _of_ours(
    adapter: Target, form: Format, lanes: Lanes, saved: SavedPipeline, *, check: bool
) -> PipelinePosition:
    states = lanes.states if form.holds_lanes else [None] * saved.spec.lanes
    if len(states) != saved.spec.lanes:
        raise StateError(
            f"the state has {len(states)} workers, but its {KEY!r} key gives {saved.spec.lanes}"
        )
    unchecked = check and not form.check(lanes._replace(is_ours=True))
    positions = tuple(
        lane._replace(
            state=lane.state
            or cloudpickle.dumps(marks.put_back(copy.deepcopy(state or {}), lane.marks)),
            unchecked_shape=unchecked,
        )
        if lane.batches or lane.start.state
        else lane._replace(state=b"")
        for lane, state in zip(saved.lanes, states, strict=True)
    )
    if any(lane.skipped for lane in positions):
        moved = files.follow_moves(adapter.plan)
        positions = tuple(one._replace(skipped=tuple(map(moved, one.skipped))) for one in positions)
    skips = distinct_skips(positions)
    spec = saved.spec._replace(phases=saved.spec.phases or adapter.spec.phases)
    return PipelinePosition(adapter, spec, saved.turn, positions, saved.step, skips)


def _of_plain(adapter: Target, form: Format, lanes: Lanes, *, step: int) -> PipelinePosition:
    unchecked, positions = not form.check(lanes), []
    for state in lanes.states:  # one that has ended finds that out again
        # grain computes its step-0 state on the unsliced pipeline, and cannot always restore it.
        pickled = b"" if state is None or form.is_start(state) else cloudpickle.dumps(state)
        positions.append(
            LanePosition(state=pickled, start=Start(state=pickled), unchecked_shape=unchecked)
        )
    spec = lanes.spec._replace(phases=adapter.spec.phases)
    return PipelinePosition(adapter, spec, lanes.turn, tuple(positions), step)


def _takes_configured_count(adapter: Target, form: Format, saved: SavedPipeline) -> bool:
    """Whether the state is one index in effect, from which any number of lanes can be cut."""
    return (
        adapter.any_worker_count
        and saved.spec.lanes != adapter.spec.lanes
        and not isinstance(form, Interleave)
        and not any(lane.needs_forward or lane.bookmark for lane in saved.lanes)
    )


def _recut(
    adapter: Target, grain: State, saved: SavedPipeline, position: PipelinePosition
) -> PipelinePosition:
    form = adapter.format(adapter.spec.layout)
    assert form is not None
    cut = _of_plain(adapter, form, form.read(grain, strict=True), step=saved.step)
    # Places are those of the old lanes, so records are now left out by their keys, or found again.
    skips = tuple(skip._replace(place=-1) for skip in position.skips)
    return _with_counts(
        cut._replace(lanes=tuple(lane._replace(skipped=skips) for lane in cut.lanes), skips=skips),
        saved,
    )


def _with_counts(position: PipelinePosition, saved: SavedPipeline) -> PipelinePosition:
    """Give the first of the newly cut lanes what the old ones had counted."""
    totals = [*records_by_source(saved.sources, saved.lanes).values()]
    if len(totals) != len(position.writer.source_names) or not any(totals):
        return position
    first, *others = (lane._replace(counts=(0,) * len(totals)) for lane in position.lanes)
    sources, _ = source_stats([(saved.sources, saved.lanes)])
    lanes = len(position.lanes)  # their epochs are averaged
    own = {s.name: SourceTotal(s.delivered or 0, 0, s.epochs and s.epochs * lanes) for s in sources}
    return position._replace(lanes=(first._replace(counts=tuple(totals), totals=own), *others))
