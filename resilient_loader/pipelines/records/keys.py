"""Works out which records of the sources an element was made from.

A key is the index that a source was asked for or, with several sources, a pair of the source's
number and that index. A stream's is its number in
the lane, or a path and a row. A stage that joins elements has a list of their keys.
"""

import copy
import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import grain
import numpy as np

from resilient_loader.errors import LoaderError
from resilient_loader.pipelines.plan.internals import thread_count
from resilient_loader.pipelines.plan.stages import Plan, Stage

_FEATURE = "resilient_loader_key"
_MOST_IN_A_ROW = 1 << 16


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
        twin = copy.copy(node)
        if not node.parents:
            twin._source = parents[0]
            return twin
        twin._parents = parents
        if rule == "batch":
            twin._batch_fn = list
        elif rule == "sample":
            return twin.map(lambda record: record.data)
        elif rule == "zip":
            return twin.map(list)
        elif rule == "flat map":
            twin._transform = _Repeat(node._transform.max_fan_out)
        return twin

    return of(Plan(dataset).top)


def as_text(key: Any, plan: Plan) -> str:
    """A key as messages and saved states have it; "" unless it is that of one record."""
    if isinstance(key, tuple):
        return f"{key[1]} of source {plan.given_names.get(plan.leaves[key[0]], key[0])}"
    return str(key) if isinstance(key, int) else ""


def source_of(key: Any, plan: Plan) -> tuple[Stage, int] | None:
    """The source of one record, and its key there."""
    if isinstance(key, tuple):
        return plan.leaves[key[0]], key[1]
    return (plan.leaves[0], key) if isinstance(key, int) else None


def given(iterator: Any) -> int:
    """How many records a Hugging Face stream, or an iterator that we count, has given."""
    return int(iterator.count if hasattr(iterator, "count") else iterator._count_elements_read)


def replace_input(reader: Any, dataset: Any, *, one_thread: bool) -> None:
    reader._parents = (dataset,)
    if one_thread:  # no more is wanted than one batch
        threads = min(thread_count(reader._read_options), 1)
        reader._read_options = grain.ReadOptions(threads, threads)


class _SourceKeys(grain.MapDataset):  # type: ignore[misc]
    def __init__(self, stage: Stage, number: int | None) -> None:
        super().__init__()
        self._stage, self._number = stage, number

    def __len__(self) -> int:
        return len(self._stage.node)

    def __getitem__(self, index: int) -> int | tuple[int, int] | None:
        leaf = self._stage.node
        if self._stage.inputs:  # a stage of the user's, which may read any of them
            return None
        if self._stage.kind == "RangeMapDataset":
            key = leaf[index]
        else:
            key = leaf._index_mod_len(index) if hasattr(leaf, "_source") else index % len(leaf)
        return int(key) if self._number is None else (self._number, int(key))


class _Repeat:
    def __init__(self, max_fan_out: int) -> None:
        self.max_fan_out = max_fan_out

    def flat_map(self, element: Any) -> list[Any]:
        return [element] * self.max_fan_out


class Traced(NamedTuple):
    element: Any
    key: Any


def trace(plan: Plan) -> None:
    """Have a worker's own stages hand on the keys that its streams give with their records."""
    if reason := plan.why_no_keys:
        raise LoaderError(reason)
    for stage in (stage for stage in plan.own if not (stage.is_indexed or stage.is_stream)):
        node, rule = stage.node, stage.row.keys
        if rule in ("pack", "split"):
            _trace_packer(node, splits=rule == "split")
        elif rule != "pass":
            setattr(node, stage.row.function, _TRACED[rule](getattr(node, stage.row.function)))


def only_keys(dataset: Any) -> Any:
    return dataset.map(operator.attrgetter("key"))


def _traced_map(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Traced | None:
        (traced,) = (a for a in arguments if type(a) is Traced)
        result = function(*(traced.element if a is traced else a for a in arguments))
        return None if result is None else Traced(result, traced.key)

    return call


def _traced_batch(combine: Callable[[list[Any]], Any]) -> Callable[[list[Traced]], Traced]:
    return lambda rows: Traced(
        combine([r and r.element for r in rows]), [r and r.key for r in rows]
    )


class _TracedFlatMap:
    def __init__(self, transform: Any) -> None:
        self._transform, self.max_fan_out = transform, transform.max_fan_out

    def flat_map(self, traced: Traced) -> list[Traced]:
        return [Traced(part, traced.key) for part in self._transform.flat_map(traced.element)]


_TRACED: dict[str, Callable[[Any], Any]] = {
    "map": _traced_map,
    "filter": lambda keep: lambda traced: keep(traced and traced.element),
    "batch": _traced_batch,
    "flat map": _TracedFlatMap,
}


def _trace_packer(node: Any, *, splits: bool) -> None:
    """Pack each key as a meta feature, which has no say in where an element goes."""
    keys: list[Any] = []

    def add(traced: Traced) -> dict[str, Any]:
        keys.append(traced.key)
        return {**traced.element, _FEATURE: len(keys)}

    def remove(row: dict[str, Any]) -> Traced:
        return Traced(row, [keys[n - 1] for n in np.trim_zeros(np.asarray(row.pop(_FEATURE)))])

    packer = copy.copy(node)
    packer._parents = (node._parent.map(add),)
    if splits:
        lengths = {**node._config.length_struct}
        lengths[_FEATURE] = max(_MOST_IN_A_ROW, sum(lengths.values()))
        meta = (*node._config.meta_features, _FEATURE)
        packer._config = dataclasses.replace(
            node._config, length_struct=lengths, meta_features=meta
        )
    else:
        packer._meta_features = (*node._meta_features, _FEATURE)
    # In place, since the stage above may hold this one under any name.
    traced = packer.map(remove)
    node.__class__, node.__dict__ = type(traced), vars(traced)
