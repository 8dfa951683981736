"""Where all of a pipeline's lanes are, and the state that says so: grain's JSON plus our key."""

import copy
import json
import logging
import pickle
from typing import Any, NamedTuple, get_args

import cloudpickle

from resilient_loader.core.messages import (
    UNKNOWN_STATE,
    LanePosition,
    LaneSpec,
    LayoutKind,
    Skip,
    SourceKind,
)
from resilient_loader.errors import StateError
from resilient_loader.pipelines import formats as layouts
from resilient_loader.pipelines.plan import Plan
from resilient_loader.state import lossless
from resilient_loader.state import parsing as states
from resilient_loader.state.parsing import KEY, brief, count, field

_logger = logging.getLogger("resilient_loader")
_EXCERPT = 500
_FACT_NAMES = {"records": "dataset length", "batch_size": "batch size"}


class PipelinePosition(NamedTuple):
    """A `Position`. `turn` is the lane that is read next."""

    plan: Plan
    spec: LaneSpec
    turn: int
    lanes: tuple[LanePosition, ...]
    step: int
    skips: tuple[Skip, ...] = ()

    @classmethod
    def at_start(cls, plan: Plan, spec: LaneSpec) -> "PipelinePosition":
        return cls(plan, spec, 0, (LanePosition(),) * spec.lanes, 0)

    def after(self, position: LanePosition, *, delivered: bool) -> "PipelinePosition":
        """The cursor once the lane whose turn it is has moved to `position`."""
        turn, lanes = self.turn, self.lanes
        lanes = (*lanes[:turn], position, *lanes[turn + 1 :])
        unchanged = len(position.skipped) == len(self.lanes[turn].skipped)
        skips = self.skips if unchanged else _distinct_skips(lanes)
        turn, step = (turn + 1) % len(lanes), self.step + delivered
        return PipelinePosition(self.plan, self.spec, turn, lanes, step, skips)

    def state(self) -> dict[str, Any]:
        plan, spec = self.plan, self.spec
        lanes = layouts.Lanes(
            spec,
            self.turn,
            [pickle.loads(lane.state) if lane.state else None for lane in self.lanes],
            [lane.ended for lane in self.lanes],
            spec.base + plan.stride * sum(lane.batches for lane in self.lanes),
        )
        state = layouts.write(plan, lanes)
        if spec.layout == "bare" and not self.lanes[0].state:
            state = copy.deepcopy(state)
        state[KEY] = {
            "version": states.VERSION,
            "kind": "lanes",
            **spec._asdict(),
            "step": self.step,
            "turn": self.turn,
            "cut": _cut(plan),
            "pipeline": dict(plan.identity),
            "lanes": [_write_lane(lane, spec) for lane in self.lanes],
            "checksum": "",
        }
        return states.seal(state)


def _distinct_skips(lanes: tuple[LanePosition, ...]) -> tuple[Skip, ...]:
    """A record counts once, however many lanes meet it."""
    return tuple({skip.key: skip for lane in lanes for skip in lane.skipped}.values())


def _cut(plan: Plan) -> str:
    """What an elastic pipeline's lanes depend on, and its state does not."""
    if plan.blueprint.elastic is None:
        return ""
    batch_size, shard, _ = plan.blueprint.elastic
    return f"{batch_size} rows of shard {shard.shard_index} of {shard.shard_count}"


def _as_text(pickled: bytes) -> str:
    if pickled in (b"", UNKNOWN_STATE):
        return pickled.decode()
    try:
        return lossless.dumps(pickle.loads(pickled))
    except (TypeError, ValueError):
        return UNKNOWN_STATE.decode()


def _from_text(text: str) -> bytes:
    return (
        text.encode()
        if text in ("", UNKNOWN_STATE.decode())
        else pickle.dumps(lossless.loads(text))
    )


def _write_lane(lane: LanePosition, spec: LaneSpec) -> dict[str, Any]:
    """Only strings and numbers, so that the state has the same structure at every step."""
    return {
        "batches": lane.batches,
        "ended": lane.ended,
        "state": _as_text(lane.state) if spec.layout in ("counter", "elastic") else "",
        "before": _as_text(lane.before),
        "origin": _as_text(lane.origin),
        "fingerprint": lane.fingerprint,
        "milestones": " ".join(lane.milestones),
        "source": lane.source,
        "forward": lane.forward,
        "inexact": lane.inexact,
        "skipped": json.dumps(lane.skipped),
    }


def _read_lane(saved: Any, state: Any) -> LanePosition:
    saved = states.expect("a lane", saved, dict)
    source: Any = field(saved, "source", str)
    if source not in get_args(SourceKind):
        raise StateError(f"'source' in the state is {brief(source)}, which is no kind of source")
    texts = {name: field(saved, name, str) for name in ("state", "before", "origin", "skipped")}
    try:
        own, before, origin = (_from_text(texts[name]) for name in ("state", "before", "origin"))
        skipped = tuple(Skip(*skip) for skip in json.loads(texts["skipped"]))
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise StateError(f"a lane in the state is damaged: {error}") from None
    batches = count(saved, "batches")
    return LanePosition(
        batches=batches,
        state=(own or cloudpickle.dumps(state or {})) if batches or origin else b"",
        before=before,
        origin=origin,
        fingerprint=field(saved, "fingerprint", str),
        milestones=tuple(field(saved, "milestones", str).split()),
        source=source,
        forward=field(saved, "forward", bool),
        inexact=field(saved, "inexact", bool),
        skipped=skipped,
        ended=field(saved, "ended", bool),
    )


def restore(plan: Plan, state: dict[str, Any], *, allow_changes: bool) -> PipelinePosition:
    """The cursor that a parsed state stands for. Raises `StateError` if it is not this plan's."""
    plain = {name: value for name, value in state.items() if name != KEY}
    ours = field(state, KEY, dict) if KEY in state else None
    layout = layouts.recognise(plan, plain) if ours is None else _layout(plan, ours)
    changes = _changes(plan, layout, plain, ours)
    if changes and not allow_changes:
        raise StateError(
            f"the state is of another pipeline: {'; '.join(changes)}. To go on from its position "
            "all the same, pass allow_changed_pipeline=True to ResilientLoader"
        )
    lanes = layouts.read(plan, layout, plain, strict=not allow_changes)
    if ours is None:
        return _of_plain(plan, lanes, step=0)
    cursor = _of_ours(plan, lanes, ours)
    if not allow_changes:
        layouts.check_lane_states(plan, lanes)
    states.check_seal(state)
    if changes:
        _logger.warning("restoring into a changed pipeline, unchecked: %s", "; ".join(changes))
    if changes or field(ours, "cut", str) != _cut(plan):
        if layout == "interleave":
            lanes = lanes._replace(spec=cursor.spec)
        return _of_plain(plan, lanes, step=cursor.step)
    return cursor


def _layout(plan: Plan, ours: dict[str, Any]) -> LayoutKind:
    if (kind := field(ours, "kind", str)) != "lanes":
        raise StateError(f"the state is of kind {brief(kind)}, and this pipeline's is 'lanes'")
    saved = field(ours, "layout", str)
    for layout in layouts.possible(plan):
        if layout == saved:
            return layout
    raise StateError(
        f"the state is of another kind of pipeline: its layout is {brief(saved)}, and this "
        f"pipeline's is {plan.spec.layout!r}"
    )


def _changes(
    plan: Plan, layout: LayoutKind, plain: dict[str, Any], ours: dict[str, Any] | None
) -> list[str]:
    """The ways in which the pipeline that saved a state differs from this one."""
    facts = []
    if ours is not None:
        saved = field(ours, "pipeline", dict)
        facts = [(n, field(saved, n, str), now) for n, now in plan.identity.items() if n in saved]
        if layout == "interleave" and plan.spec.lanes > 1 and count(ours, "workers") > 1:
            pair = field(ours, "sequential", bool), plan.spec.sequential
            facts.append(("sequential_slice", str(pair[0]), str(pair[1])))
    if layout == "loader" and all(then == now for _, then, now in facts):
        field(plain, "last_seen_indices", dict)  # the plainest sign of another kind of state
        facts = [
            (name, *map(states.without_addresses, (field(plain, name, str), now)))  # type: ignore[misc]
            for name, now in plan.loader_reprs.items()
        ]
    return [
        f"its {_FACT_NAMES.get(name, name)} is {_excerpt(then, now)}, and here it is "
        f"{_excerpt(now, then)}"
        for name, then, now in facts
        if then != now
    ]


def _excerpt(text: str, other: str) -> str:
    """Of a long text, the part in which it first differs from `other`."""
    differs = (i for i, pair in enumerate(zip(text, other, strict=False)) if pair[0] != pair[1])
    start = max(next(differs, min(len(text), len(other))) - _EXCERPT // 2, 0)
    shown = text[start : start + _EXCERPT] or "not set"
    return "..." * (start > 0) + shown + "..." * (start + _EXCERPT < len(text))


def _of_ours(plan: Plan, lanes: layouts.Lanes, ours: dict[str, Any]) -> PipelinePosition:
    spec = LaneSpec(
        lanes.spec.layout,
        count(ours, "workers", most=layouts.MAX_WORKERS),
        field(ours, "sequential", bool),
        count(ours, "base"),
    )
    saved = field(ours, "lanes", list)
    by_index = spec.layout in ("counter", "elastic")
    lane_states = [None] * spec.lanes if by_index else lanes.states
    if not len(saved) == len(lane_states) == spec.lanes:
        raise StateError(
            f"the state has {len(lane_states)} workers, but its {KEY!r} key gives "
            f"{spec.lanes} workers and {len(saved)} lanes"
        )
    positions = tuple(map(_read_lane, saved, lane_states))
    turn = count(ours, "turn", most=spec.lanes - 1)
    return PipelinePosition(
        plan, spec, turn, positions, count(ours, "step"), _distinct_skips(positions)
    )


def _of_plain(plan: Plan, lanes: layouts.Lanes, *, step: int) -> PipelinePosition:
    layouts.check_lane_states(plan, lanes)
    positions = []
    for state, exhausted in zip(lanes.states, lanes.ended, strict=True):
        # grain computes its step-0 state on the unsliced pipeline, and cannot always restore it.
        fresh = state is None or (
            lanes.spec.layout != "loader" and states.same(state, plan.start_state)
        )
        pickled = b"" if fresh else cloudpickle.dumps(state)
        # Once a later stage has rewound it, grain goes on marking every worker as exhausted. A
        # lane that really has ended finds that out again at its turn.
        ended = exhausted and plan.downstream is None
        positions.append(LanePosition(state=pickled, origin=pickled, ended=ended))
    return PipelinePosition(plan, lanes.spec, lanes.turn, tuple(positions), step)
