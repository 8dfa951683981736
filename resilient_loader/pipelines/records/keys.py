"""Works out which records of the sources an element was made from.

A key is the index that a source was asked for or, with several sources, a pair of the source's
number and that index. A stage that joins elements has a list of their keys.
"""

import copy
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import grain

from resilient_loader.core.reading import RecordObserver
from resilient_loader.errors import LoaderError
from resilient_loader.pipelines.stages.plan import Plan, Stage
from resilient_loader.pipelines.stages.table import READER

_FEATURE = "resilient_loader_key"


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


def as_text(key: Any) -> str:
    """A key as messages and saved states have it; "" unless it is that of one record."""
    if isinstance(key, tuple):
        return f"{key[1]} of source {key[0]}"
    return str(key) if isinstance(key, int) else ""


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


class _Traced(NamedTuple):
    element: Any
    key: Any


def trace(plan: Plan, observer: RecordObserver) -> Any:
    """Change a worker's own `IterDataset` into one with the same states, which yields keys."""
    if reason := plan.why_no_keys:
        raise LoaderError(reason)
    for stage in (stage for stage in plan.stages if not stage.is_indexed):
        node, rule = stage.node, stage.row.keys
        if stage.row is READER:
            node._parents = (_WithKeys(node._parent, of_elements(node._parent, plan), observer),)
            threads = min(stage.threads, 1)  # no more is wanted than one batch
            node._read_options = grain.ReadOptions(threads, threads)
        elif rule == "pack":
            _trace_packer(node)
        elif rule != "pass":
            setattr(node, stage.row.function, _TRACED[rule](getattr(node, stage.row.function)))
    return plan.top.node.map(operator.attrgetter("key"))


class _WithKeys(grain.MapDataset):  # type: ignore[misc]
    def __init__(self, parent: Any, keys: Any, observer: RecordObserver) -> None:
        super().__init__(parent)
        self._keys, self._observer = keys, observer

    def __len__(self) -> int:
        return len(self._parent)

    def __getitem__(self, index: int) -> _Traced | None:
        key, observer = self._keys[index], self._observer
        if index in observer.skipped or index >= observer.skipped_keys.get(as_text(key), index + 1):
            return None
        element = self._parent[index]
        return None if element is None else _Traced(element, key)


def _traced_map(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> _Traced | None:
        (traced,) = (a for a in arguments if type(a) is _Traced)
        result = function(*(traced.element if a is traced else a for a in arguments))
        return None if result is None else _Traced(result, traced.key)

    return call


def _traced_batch(combine: Callable[[list[Any]], Any]) -> Callable[[list[_Traced]], _Traced]:
    return lambda rows: _Traced(
        combine([r and r.element for r in rows]), [r and r.key for r in rows]
    )


class _TracedFlatMap:
    def __init__(self, transform: Any) -> None:
        self._transform, self.max_fan_out = transform, transform.max_fan_out

    def flat_map(self, traced: _Traced) -> list[_Traced]:
        return [_Traced(part, traced.key) for part in self._transform.flat_map(traced.element)]


_TRACED: dict[str, Callable[[Any], Any]] = {
    "map": _traced_map,
    "filter": lambda keep: lambda traced: keep(traced and traced.element),
    "batch": _traced_batch,
    "flat map": _TracedFlatMap,
}


def _trace_packer(node: Any) -> None:
    """Pack each key as a feature with no length, so that it has no say in the choice of a bin."""
    keys: list[Any] = []

    def add(traced: _Traced) -> dict[str, Any]:
        keys.append(traced.key)
        return {**traced.element, _FEATURE: len(keys) - 1}

    def remove(row: dict[str, Any]) -> _Traced:
        return _Traced(row, [keys[number] for number in row.pop(_FEATURE)])

    packer = copy.copy(node)
    packer._parents = (node._parent.map(add),)
    packer._meta_features = (*node._meta_features, _FEATURE)
    # In place, since the stage above may hold this one under any name.
    traced = packer.map(remove)
    node.__class__, node.__dict__ = type(traced), vars(traced)
