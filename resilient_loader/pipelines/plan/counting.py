"""Counts and passes batches by arithmetic, where each takes the same number of indices.

A map that returns None drops its record, as a filter does. That cannot always be foreseen.
"""

import math
from typing import Any, NamedTuple

from resilient_loader.pipelines.plan.stages import Plan, Stage, is_endless
from resilient_loader.pipelines.plan.table import READER
from resilient_loader.state.marks import MARK

_PREDICTABLE = ("same", "batches")


class Regular(NamedTuple):
    """A lane that reads each index of a dataset, and batches by each (size, drop_remainder)."""

    reader: Stage
    batching: tuple[tuple[int, bool], ...]

    @classmethod
    def of(cls, plan: Plan) -> "Regular | None":
        stage, batching = plan.top, []
        while stage.row is not READER:
            if stage.is_indexed or stage.is_operation or stage.row.gives not in _PREDICTABLE:
                return None
            if stage.row.gives == "batches":
                batching.append(stage.batching)
            (stage,) = stage.inputs
        if any(one.inputs and one.row.gives not in _PREDICTABLE for one in stage.below()):
            return None
        return cls(stage, tuple(reversed(batching)))

    @property
    def length(self) -> int:
        """The dataset's length; in a worker, that of the lane's own slice."""
        return len(self.reader.node.parents[0])

    def batches(self, lanes: int) -> int | None:
        """The batches of all lanes together, if the data has an end."""
        total = 0
        for number in range(lanes):
            count = len(range(number, self.length, lanes))
            for size, drop_remainder in self.batching:
                count = count // size if drop_remainder else -(-count // size)
            total += count
        return None if is_endless(self.length) else total

    def has_dropped_none(self, batches: int, start_state: Any, state: Any) -> bool:
        """Whether all `batches` since `start_state`, which is None for the start, were full."""
        full = batches * math.prod(size for size, _ in self.batching)
        return _index(state) - (_index(start_state) if start_state else 0) <= full

    def ahead(self, batches: int, before: Any, state: Any) -> tuple[int, Any]:
        """How many of `batches` can be passed with a full one left, and the state after those."""
        width = math.prod(size for size, _ in self.batching)
        if _index(state) - _index(before) != width:
            return 0, state
        batches = max(min(batches, (self.length - _index(state)) // width - 1), 0)
        return batches, _extrapolated(before, state, batches)


def _index(state: Any) -> int:
    return int(state["next_index"]) if "next_index" in state else _index(state["parent"])


def _extrapolated(before: Any, state: Any, times: int) -> Any:
    """Every number in the states of these stages counts elements."""
    if isinstance(state, dict):
        return {
            key: _extrapolated(before[key], value, times)
            for key, value in state.items()
            if key != MARK
        }
    return state + (state - before) * times
