"""grain's own state formats: from where the lanes are to JSON, and back.

Reading checks all that grain's part of a state records, and raises `StateError`.
"""

from typing import Any, NamedTuple

import grain

from resilient_loader.core.messages import LaneSpec, LayoutKind
from resilient_loader.errors import StateError
from resilient_loader.pipelines.plan import Plan
from resilient_loader.state.parsing import (
    CYCLE_KEY,
    ELASTIC_KEY,
    MAX_DEPTH,
    brief,
    count,
    expect,
    field,
    nodes,
)
from resilient_loader.state.shapes import check_shape, exhausted

MAX_WORKERS = 4096
_LOADER_VERSION = 2
_INDEX_KEYS = {"counter": "next_index", "elastic": ELASTIC_KEY}


class Lanes(NamedTuple):
    """What grain's formats record. A lane's state is None until it has delivered.

    `next_index` is the whole state in the layouts that are one index, and record no lane's own.
    """

    spec: LaneSpec
    turn: int
    states: list[Any]
    ended: list[bool]
    next_index: int = 0


def write(plan: Plan, lanes: Lanes) -> dict[str, Any]:
    layout, total = lanes.spec.layout, len(lanes.states)
    if layout in _INDEX_KEYS:
        return {_INDEX_KEYS[layout]: lanes.next_index}
    if layout == "bare":
        return dict(plan.start_state if lanes.states[0] is None else lanes.states[0])
    if layout == "interleave":
        return {
            "next_index_in_cycle": lanes.turn,
            "next_index_in_datasets": total,
            "iterators_in_use_indices": list(range(total)),
            "iterators_in_use_states": [{} if s is None else s for s in lanes.states],
            "exhausted": [int(ended) for ended in lanes.ended],
            "future_states": {},
        }
    shard, shards = plan.loader_shard
    read = [state["next_index"] if state else 0 for state in lanes.states]
    return {
        "version": _LOADER_VERSION,
        "last_seen_indices": {
            str(i): int(shard + (i + (n - 1) * total) * shards) for i, n in enumerate(read)
        },
        "last_worker_index": lanes.turn - 1,
        "worker_count": lanes.spec.workers,
        **plan.loader_reprs,
    }


def possible(plan: Plan) -> tuple[LayoutKind, ...]:
    """The layouts in which this pipeline's state could have been saved, with any worker count."""
    if plan.spec.layout in ("loader", "elastic"):
        return (plan.spec.layout,)
    if isinstance(plan.lane, grain.MapDataset):
        return ("bare", "interleave", "counter")
    return ("bare", "interleave")


def recognise(plan: Plan, state: dict[str, Any]) -> LayoutKind:
    """The layout of a state that plain grain saved."""
    own = plan.spec.layout
    if own in ("loader", "elastic"):
        return own
    # A lane may itself end in an interleave, whose state looks like that of `mp_prefetch`.
    if _interleaves(state) > _interleaves(plan.start_state):
        return "interleave"
    if own == "interleave" and not set(state) & set(plan.start_state):
        return own  # for the clearer error
    return "counter" if own == "counter" else "bare"


def _interleaves(state: Any) -> int:
    """How many interleaves lie directly within one another at the top of a state."""
    if not isinstance(state, dict) or CYCLE_KEY not in state:
        return 0
    inner = state[CYCLE_KEY] if isinstance(state[CYCLE_KEY], list | tuple) else ()
    # Only we write `{}`, for a worker that has not delivered, so it proves the extra level.
    if any(isinstance(child, dict) and not child for child in inner):
        return MAX_DEPTH
    return 1 + max(map(_interleaves, inner), default=0)


def read(plan: Plan, layout: LayoutKind, state: dict[str, Any], *, strict: bool) -> Lanes:
    """If `strict`, a `DataLoader`'s state must be of this shard."""
    if layout in _INDEX_KEYS:
        most = len(plan.lane) + (plan.stride - 1)
        index = count(state, _INDEX_KEYS[layout], most=most)
        spec = LaneSpec(layout, plan.spec.workers, base=index)
        return Lanes(spec, 0, [None] * spec.lanes, [False] * spec.lanes, index)
    if layout == "bare":
        return Lanes(LaneSpec(layout, 0), 0, [state], [False])
    if layout == "interleave":
        return _read_interleave(plan, state)
    return _read_loader(plan, state, strict=strict)


def _read_interleave(plan: Plan, state: dict[str, Any]) -> Lanes:
    states = field(state, CYCLE_KEY, list)
    total = len(states)
    if not 1 <= total <= MAX_WORKERS:
        raise StateError(f"the state has {total} workers, outside 1 to {MAX_WORKERS}")
    count(state, "next_index_in_datasets", total, total)
    indices = field(state, "iterators_in_use_indices", list)
    if [expect("a worker's index", i, int) for i in indices] != list(range(total)):
        raise StateError(
            f"'iterators_in_use_indices' in the state is {brief(indices)}, where {total} workers "
            f"have {brief(list(range(total)))}"
        )
    return Lanes(
        LaneSpec("interleave", total, plan.spec.sequential),
        count(state, "next_index_in_cycle", most=total - 1),
        [expect(f"worker {i}'s state", s, dict) or None for i, s in enumerate(states)],
        exhausted(state, total),
    )


def _read_loader(plan: Plan, state: dict[str, Any], *, strict: bool) -> Lanes:
    seen = field(state, "last_seen_indices", dict)
    count(state, "version", _LOADER_VERSION, _LOADER_VERSION)
    spec = LaneSpec("loader", count(state, "worker_count", most=MAX_WORKERS))
    total = spec.lanes
    if set(seen) != {str(i) for i in range(total)}:
        raise StateError(
            f"the state has 'worker_count' {spec.workers}, but 'last_seen_indices' for "
            f"workers {brief(list(seen))}"
        )
    plan.validate_as_subclass(state)
    shard, shards = plan.loader_shard
    states: list[Any] = []
    for i in range(total):
        index = expect(f"'last_seen_indices' of worker {i}", seen[str(i)], int)
        rounds, misfit = divmod(index - shard - i * shards, total * shards)
        if misfit and strict:
            raise StateError(
                f"the state is of another shard: worker {i} last saw index {brief(index)}, which "
                f"belongs to shard {index % shards} and worker {index // shards % total}, and "
                f"this pipeline is shard {shard} of {shards}"
            )
        most = plan.lane_length(spec, i) or 0
        if not -1 <= rounds < most:
            raise StateError(
                f"'last_seen_indices' of worker {i} in the state is {brief(index)}, which is "
                f"{brief(rounds + 1)} records into a share of {most}"
            )
        states.append({"next_index": rounds + 1} if rounds >= 0 else None)
    turn = (count(state, "last_worker_index", -1, total - 1) + 1) % total
    return Lanes(spec, turn, states, [False] * total)


def check_lane_states(plan: Plan, lanes: Lanes) -> None:
    """Refuse lane states that are not shaped as this pipeline's, or that lie beyond its data."""
    if lanes.spec.layout not in ("bare", "interleave"):
        return
    for number, state in enumerate(lanes.states):
        if state is not None:
            check_shape(state, plan.start_state, sliced=len(lanes.states) > 1)
            length = plan.lane_length(lanes.spec, number)
            for node in nodes(state):
                if "next_index" in node and length is not None:
                    count(node, "next_index", most=length)
