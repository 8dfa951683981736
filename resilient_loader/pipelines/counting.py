"""Counts and passes batches by arithmetic, where each takes the same number of indices.

A map that returns None drops its record, as a filter does. That cannot always be foreseen.
"""

import math
import sys
from typing import Any, NamedTuple

import grain

from resilient_loader.pipelines import graph
from resilient_loader.pipelines import internals as g

_ONE_FOR_ONE = {
    *("WithOptionsIterDataset", "_WithSeedIterDataset", "ThreadPrefetchIterDataset"),
    *("MapIterDataset", "MapWithIndexIterDataset", "RandomMapIterDataset"),
}
_DROPPING = ("FilterMapDataset", "FlatMapMapDataset")
_ENDLESS = sys.maxsize >> 24  # slicing and batching shorten the length that stands for "no end"


class Regular(NamedTuple):
    """A lane that reads `length` indices, and batches them by each (size, drop_remainder)."""

    length: int
    batching: tuple[tuple[int, bool], ...]

    @classmethod
    def of(cls, lane: Any) -> "Regular | None":
        batching: list[tuple[int, bool]] = []
        while type(lane) is not g.prefetch.PrefetchIterDataset:
            if type(lane) is g.batch.BatchIterDataset:
                batching.insert(0, (lane._batch_size, lane._drop_remainder))
            elif not graph.is_grains(lane) or type(lane).__name__ not in _ONE_FOR_ONE:
                return None
            lane = lane._parent
        for node in graph.walk(lane._parent):
            may_drop = graph.inputs(node) and not graph.is_grains(node)
            if (
                may_drop
                or type(node).__name__ in _DROPPING
                or not isinstance(node, grain.MapDataset)
            ):
                return None
        return cls(len(lane._parent), tuple(batching))

    def batches(self, lanes: int) -> int | None:
        """Of all lanes together, if the data has an end."""
        total = 0
        for number in range(lanes):
            count = len(range(number, self.length, lanes))
            for size, drop_remainder in self.batching:
                count = count // size if drop_remainder else -(-count // size)
            total += count
        return total if self.length < _ENDLESS else None

    def has_dropped_none(self, batches: int, origin: Any, state: Any) -> bool:
        """`origin` is the state from which `batches` counts, or None for the start."""
        full = batches * math.prod(size for size, _ in self.batching)
        return _index(state) - (_index(origin) if origin else 0) <= full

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
        return {key: _extrapolated(before[key], value, times) for key, value in state.items()}
    return state + (state - before) * times
