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
from resilient_loader.pipelines import graph
from resilient_loader.pipelines import internals as g

ONE_AT_A_TIME = ("_map_fn", "_filter_fn", "_flat_map")
_FEATURE = "resilient_loader_key"
# These pass elements on as they are, whatever they hold.
_PASSING = {
    *("WithOptionsIterDataset", "_WithSeedIterDataset", "ThreadPrefetchIterDataset"),
    *("LimitIterDataset", "RepeatIterDataset", "WindowShuffleIterDataset"),
    *("MixedIterDataset", "InterleaveIterDataset"),
}


def leaves(node: Any) -> list[Any]:
    """The datasets at the bottom of a pipeline, in order."""
    return [leaf for parent in graph.inputs(node) for leaf in leaves(parent)] or [node]


class Sources:
    """The numbers of a pipeline's sources. Made before it is sliced, they hold for every lane."""

    def __init__(self, root: Any) -> None:
        self._leaves = leaves(root)
        # Slicing in sequence puts a new dataset around a source, so that has the number too.
        numbered = list(enumerate(self._leaves))[::-1]
        self._numbers = {id(vars(leaf).get("_source")): number for number, leaf in numbered}
        self._numbers |= {id(leaf): number for number, leaf in numbered}

    def number(self, leaf: Any) -> int | None:
        """None if it is the only source."""
        if len(self._leaves) == 1:
            return None
        return self._numbers[id(leaf) if id(leaf) in self._numbers else id(leaf._source)]


def of_elements(node: Any, sources: Sources) -> Any:
    """A `MapDataset` with the key of each of `node`'s elements. It runs no user code."""
    parents = [of_elements(parent, sources) for parent in graph.inputs(node)]
    if not parents:
        return _SourceKeys(node, sources)
    if not graph.is_grains(node):
        raise _unknown(node)
    if any(name in vars(node) for name in ONE_AT_A_TIME):
        return parents[0]
    twin = copy.copy(node)
    if not node.parents:
        twin._source = parents[0]
        return twin
    twin._parents = parents
    if "_batch_fn" in vars(node):
        twin._batch_fn = list
    elif type(node) is g.data_loader._SamplerMapDataset:
        return twin.map(lambda record: record.data)
    elif type(node).__name__ == "ZipMapDataset":
        return twin.map(list)
    elif hasattr(vars(node).get("_transform"), "flat_map"):
        twin._transform = _Repeat(node._transform.max_fan_out)
    return twin


def as_text(key: Any) -> str:
    """A key as messages and saved states have it; "" unless it is that of one record."""
    if isinstance(key, tuple):
        return f"{key[1]} of source {key[0]}"
    return str(key) if isinstance(key, int) else ""


def _unknown(node: Any) -> LoaderError:
    name = type(vars(node).get("operation", node)).__name__
    return LoaderError(f"record_keys cannot tell which records the stage {name} reads")


class _SourceKeys(grain.MapDataset):  # type: ignore[misc]
    def __init__(self, leaf: Any, sources: Sources) -> None:
        super().__init__()
        self._leaf = leaf
        self._number = sources.number(leaf)

    def __len__(self) -> int:
        return len(self._leaf)

    def __getitem__(self, index: int) -> int | tuple[int, int]:
        leaf = self._leaf
        if type(leaf) is g.source.RangeMapDataset:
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


def trace(lane: Any, sources: Sources, observer: RecordObserver) -> Any:
    """Change a worker's own `IterDataset` into one with the same states, which yields keys."""
    for node in graph.walk(lane):
        name = type(node).__name__
        if isinstance(node, grain.MapDataset):
            continue
        if type(node) is g.prefetch.PrefetchIterDataset:
            node._parents = (_WithKeys(node._parent, of_elements(node._parent, sources), observer),)
            threads = min(graph.reader_threads(node), 1)  # no more is wanted than one batch
            node._read_options = grain.ReadOptions(threads, threads)
            continue
        reads_iterators = all(isinstance(one, grain.IterDataset) for one in graph.inputs(node))
        if not (graph.is_grains(node) and graph.inputs(node) and reads_iterators):
            raise _unknown(node)
        if "_map_fn" in vars(node):
            node._map_fn = _traced_map(node._map_fn)
        elif "_filter_fn" in vars(node):
            node._filter_fn = lambda x, keep=node._filter_fn: keep(x and x.element)
        elif name == "BatchIterDataset":
            node._batch_fn = _traced_batch(node._batch_fn)
        elif name == "FlatMapIterDataset":
            node._transform = _TracedFlatMap(node._transform)
        elif name in ("FirstFitPackIterDataset", "BestFitPackIterDataset"):
            _trace_packer(node)
        elif name not in _PASSING:
            raise _unknown(node)
    return lane.map(operator.attrgetter("key"))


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


def _trace_packer(node: Any) -> None:
    """Pack each key as a feature with no length, so that it has no say in the choice of a bin."""
    if not isinstance(node._length_struct, dict):
        raise _unknown(node)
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
