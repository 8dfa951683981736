"""Works out which records of the sources an element was made from.

A key is the index that a source was asked for or, with several sources, a pair of the source's
number and that index. A stream's is its number in
the lane, or a path and a row. A stage that joins elements has a list of their keys.
"""

import copy
import io
import operator
import pickle
from collections.abc import Iterator
from typing import Any

import grain

from resilient_loader.pipelines.plan.stages import Plan, Stage, length
from resilient_loader.transport.classes import ReplyPickler


def of_elements(dataset: Any, plan: Plan) -> Any:
    """A `MapDataset` with the key of each element of one in `plan`, or None if it is not known.

    Every name of a record comes from here. It runs no transform.
    """

    def of(stage: Stage) -> Any:
        node, rule = stage.node, stage.row.keys
        if not stage.inputs or not rule:
            return _SourceKeys(stage, plan.number_of(stage))
        parents = list(map(of, stage.inputs))
        if rule in ("map", "filter"):
            return parents[0]
        copied = copy.copy(node)
        if not node.parents:
            copied._source = parents[0]
            return copied
        copied._parents = parents
        if rule == "batch":
            copied._batch_fn = list
        elif rule == "sample":
            return copied.map(operator.attrgetter("data"))
        elif rule == "zip":
            return copied.map(list)
        elif rule == "flat map":
            copied._transform = _Copies(node._transform.max_fan_out)
        return copied

    return of(Plan(dataset).top)


def as_text(key: Any, plan: Plan) -> str:
    """A key as messages and saved states have it; "" unless it is that of one record."""
    if isinstance(key, int) and plan.given_names:  # its mixture may gain sources, or swap this one
        key = 0, key
    if isinstance(key, tuple):
        return f"{key[1]} of source {plan.given_names.get(plan.leaves[key[0]], key[0])}"
    return str(key) if isinstance(key, int) else ""


def source_of(key: Any, plan: Plan) -> tuple[Stage, int] | None:
    """The source of one record, and its key there."""
    if isinstance(key, tuple):
        return plan.leaves[key[0]], key[1]
    return (plan.leaves[0], key) if isinstance(key, int) else None


def flat(key: Any) -> Iterator[Any]:
    """The keys of all the records that an element was made from."""
    if type(key) is list:
        for one in key:
            yield from flat(one)
    else:
        yield key


def pickled(dataset: Any, limit: float) -> bytes | None:
    """A pickle of a dataset of keys, or None if it exceeds `limit` bytes, as a sampler's may."""
    file = _Limited(limit)
    try:
        ReplyPickler(file, pickle.HIGHEST_PROTOCOL).dump(dataset)
    except Exception:
        return None
    return file.getvalue()


class _Limited(io.BytesIO):
    def __init__(self, limit: float) -> None:
        super().__init__()
        self._limit = limit

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._limit:
            raise OverflowError
        return super().write(data)


class _SourceKeys(grain.MapDataset):  # type: ignore[misc]
    """The keys of one source, as a dataset that holds nothing of the source."""

    def __init__(self, stage: Stage, number: int | None) -> None:
        super().__init__()
        leaf, self._number = stage.node, number
        self._length, self._is_known = length(leaf), not stage.inputs
        is_range = stage.kind == "RangeMapDataset"
        self._first: int = leaf.start if is_range else 0
        self._step: int = leaf.step if is_range else 1

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("the source has no length")
        return self._length

    def __getitem__(self, index: int) -> int | tuple[int, int] | None:
        if not self._is_known:  # a stage of the user's, which may read any of its inputs' records
            return None
        key = int(self._first + self._step * (index % self._length if self._length else index))
        return key if self._number is None else (self._number, key)


class _Copies:
    def __init__(self, max_fan_out: int) -> None:
        self.max_fan_out = max_fan_out

    def flat_map(self, element: Any) -> list[Any]:
        return [element] * self.max_fan_out


def share_of_source(stream: Stage, leaf: Stage) -> float:
    """How many of a source's records the slices above it leave for one pass."""
    records, is_one_pass = float(length(leaf.reader) or 0), True
    for stage in (
        one for one in dict.fromkeys(stream.below()) if one.is_indexed and leaf in one.below()
    ):
        if stage.row.keys == "sample":
            records /= stage.node._shard_options.shard_count
        elif stage.kind == "FlatMapMapDataset":
            records *= stage.function.max_fan_out
        elif stage.kind == "SliceMapDataset" and is_one_pass:
            records *= len(stage.node) / max(stage.node._parent_length, 1)
        elif stage.kind == "SliceMapDataset":
            records /= abs(stage.node._step)
        is_one_pass &= stage.kind != "RepeatMapDataset" and len(stage.inputs) < 2
    return records
