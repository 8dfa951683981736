"""grain's own state formats, where several kinds of pipeline share one.

Reading checks all that grain's part of a state records, and raises `StateError`.
"""

import abc
import copy
import functools
from typing import Any, NamedTuple

from resilient_loader.core.positions import LaneSpec
from resilient_loader.errors import StateError
from resilient_loader.pipelines.plan import files
from resilient_loader.pipelines.plan.stages import Plan
from resilient_loader.state.equality import same
from resilient_loader.state.parsing import CYCLE_KEY, MAX_DEPTH, brief, count, expect, field, nodes
from resilient_loader.state.records import MAX_WORKERS, State
from resilient_loader.state.shapes import check_shape, exhausted


class Lanes(NamedTuple):
    """What grain's formats record. A lane's state is None until it has delivered.

    If the state `is_ours`, its facts have been compared, and its interleaves may have gained files.
    """

    spec: LaneSpec
    turn: int
    states: list[Any]
    ended: list[bool]
    is_ours: bool = False


class Format(abc.ABC):
    """One way in which grain writes where its workers are.

    Attributes:
        name: What saved states call it: their "layout".
        holds_lanes: Whether it has each lane's own state. Otherwise our key has.
    """

    name: str
    holds_lanes = True

    @abc.abstractmethod
    def write(self, lanes: Lanes, batches: int) -> State:
        """grain's state for these lanes, which have made `batches` between them."""

    @abc.abstractmethod
    def read(self, state: State, *, strict: bool) -> Lanes:
        """The lanes in grain's state. If `strict`, that must be of this pipeline's shard."""

    def facts(self, state: State) -> list[tuple[str, str, str]]:
        """What a state says of its pipeline: a name, the saved value, and this pipeline's."""
        return []

    def check(self, lanes: Lanes) -> bool:
        """Refuse lane states that do not fit this pipeline. False leaves that to the workers."""
        return True

    def is_start(self, state: Any) -> bool:
        return False


class Index(Format):
    """One index into a `MapDataset`, which each element moves by `stride`."""

    holds_lanes = False

    def __init__(self, name: str, key: str, *, length: int, stride: int, workers: int) -> None:
        self.name, self._key = name, key
        self._length, self._stride, self._workers = length, stride, workers

    def write(self, lanes: Lanes, batches: int) -> State:
        return {self._key: lanes.spec.base + self._stride * batches}

    def read(self, state: State, *, strict: bool) -> Lanes:
        index = count(state, self._key, most=self._length + (self._stride - 1))
        spec = LaneSpec(self.name, self._workers, base=index)
        return Lanes(spec, 0, [None] * spec.lanes, [False] * spec.lanes)


def lane_length(plan: Plan, spec: LaneSpec, number: int) -> int | None:
    """The most that `next_index` can be in a lane's state, if it reads one `MapDataset`."""
    stage = plan.top
    while not stage.is_indexed:
        # A mixture of one source also has the states of those that it has lost.
        has_several = len(stage.inputs) != 1 or stage.is_interleave or stage.branches
        if has_several or not (stage.kind or stage.is_operation):
            return None
        (stage,) = stage.inputs
    return len(stage.node) if spec.sequential else len(range(number, len(stage.node), spec.lanes))


class Bare(Format):
    """The state of a dataset's own iterator, in one lane."""

    name = "bare"

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        # Making an iterator would run the user's code, here in the trainer and unsupervised.
        self._runs_user_code = plan.makes_datasets or any(
            not (stage.kind or stage.is_indexed or stage.is_operation) for stage in plan.stages
        )

    @functools.cached_property
    def start_state(self) -> Any:
        """grain's own state of an unsliced lane that has read nothing."""
        iterator = copy.copy(files.unopened(self._plan.top)).__iter__()
        try:
            return copy.deepcopy(iterator.get_state() or {})
        finally:
            iterator.close()

    def write(self, lanes: Lanes, batches: int) -> State:
        return dict(copy.deepcopy(self.start_state) if lanes.states[0] is None else lanes.states[0])

    def read(self, state: State, *, strict: bool) -> Lanes:
        return Lanes(LaneSpec(self.name, 0), 0, [state], [False])

    def check(self, lanes: Lanes) -> bool:
        if self._runs_user_code:
            return False
        for number, state in enumerate(lanes.states):
            if state is not None:
                check_shape(state, self.start_state, sliced=lanes.is_ours or len(lanes.states) > 1)
                length = lane_length(self._plan, lanes.spec, number)
                for node in nodes(state):
                    if "next_index" in node and length is not None:
                        count(node, "next_index", most=length)
        return True

    def is_start(self, state: Any) -> bool:
        return not self._runs_user_code and same(state, self.start_state)

    def is_of_workers(self, state: State, *, expected: bool) -> bool:
        """Whether a state of plain grain's is that of an `mp_prefetch` over this dataset."""
        if self._runs_user_code and expected == (CYCLE_KEY in state):
            return expected
        # A lane may itself end in an interleave, whose state looks like that of `mp_prefetch`.
        if _interleaves(state) > _interleaves(self.start_state):
            return True
        return expected and not set(state) & set(self.start_state)  # for the clearer error


def _interleaves(state: Any) -> int:
    """How many interleaves lie directly within one another at the top of a state."""
    if not isinstance(state, dict) or CYCLE_KEY not in state:
        return 0
    inner = state[CYCLE_KEY] if isinstance(state[CYCLE_KEY], list | tuple) else ()
    # Only we write `{}`, for a worker that has not delivered, so it proves the extra level.
    if any(isinstance(child, dict) and not child for child in inner):
        return MAX_DEPTH
    return 1 + max(map(_interleaves, inner), default=0)


class Interleave(Format):
    """The state of `mp_prefetch`, which holds a bare state for each worker."""

    name = "interleave"

    def __init__(self, bare: Bare, *, sequential: bool) -> None:
        self._bare, self._sequential = bare, sequential

    def write(self, lanes: Lanes, batches: int) -> State:
        return {
            "next_index_in_cycle": lanes.turn,
            "next_index_in_datasets": len(lanes.states),
            "iterators_in_use_indices": list(range(len(lanes.states))),
            CYCLE_KEY: [{} if state is None else state for state in lanes.states],
            "exhausted": [int(ended) for ended in lanes.ended],
            "future_states": {},
        }

    def read(self, state: State, *, strict: bool) -> Lanes:
        states = field(state, CYCLE_KEY, list)
        total = len(states)
        if not 1 <= total <= MAX_WORKERS:
            raise StateError(f"the state has {total} workers, outside 1 to {MAX_WORKERS}")
        count(state, "next_index_in_datasets", total, total)
        indices = field(state, "iterators_in_use_indices", list)
        if [expect("a worker's index", i, int) for i in indices] != list(range(total)):
            raise StateError(
                f"'iterators_in_use_indices' in the state is {brief(indices)}, where {total} "
                f"workers have {brief(list(range(total)))}"
            )
        return Lanes(
            LaneSpec(self.name, total, self._sequential),
            count(state, "next_index_in_cycle", most=total - 1),
            [expect(f"worker {i}'s state", s, dict) or None for i, s in enumerate(states)],
            exhausted(state, total),
        )

    def check(self, lanes: Lanes) -> bool:
        return self._bare.check(lanes)

    def is_start(self, state: Any) -> bool:
        return self._bare.is_start(state)
