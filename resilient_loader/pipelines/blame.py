"""Finds the source's key of the record that an exception came from. It costs nothing until then.

The fast path tags an exception with its key. For grain's own stages, the traceback shows which
stage raised, and at which index.
"""

import contextlib
import copy
import traceback
from typing import Any

import grain

from resilient_loader.pipelines import graph
from resilient_loader.pipelines import internals as g

_TAG = "_resilient_loader_record"
_ONE_AT_A_TIME = ("_map_fn", "_filter_fn", "_flat_map")


def tag(error: BaseException, key: str | None) -> None:
    """The first tag stays, since it comes from the innermost stage. None blames no record."""
    vars(error).setdefault(_TAG, key)


def record_of(error: BaseException) -> str:
    """The key, or "" if no one record is known to be the cause."""
    if _TAG in vars(error):
        return str(vars(error).pop(_TAG) or "")
    frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
    stages = [(names["self"], names.get("index")) for names in frames if "self" in names]
    datasets = [stage for stage, _ in stages if isinstance(stage, grain.MapDataset)]
    with contextlib.suppress(Exception):  # a stage of the user's own may hide which record it read
        for stage, index in reversed(stages):
            if isinstance(stage, grain.MapDataset) and isinstance(index, int):
                return _key(stage, index, datasets[0])
            if isinstance(stage, grain.DatasetIterator):
                return _key_of_last(stage)
    return ""


def _key_of_last(iterator: Any) -> str:
    while any(name in vars(iterator) for name in _ONE_AT_A_TIME):
        iterator = iterator._parent
        if isinstance(iterator, g.prefetch.PrefetchDatasetIterator):
            dataset = iterator._map_parent
            return _key(dataset, iterator.get_state()["next_index"] - 1, dataset)
    return ""


def _key(dataset: Any, index: int, root: Any) -> str:
    leaves = _leaves(root)
    leaf, key = _keys_of(dataset)[index]
    return f"{key} of source {leaves.index(leaf)}" if len(leaves) > 1 else str(key)


def _leaves(node: Any) -> list[Any]:
    return [leaf for parent in graph.inputs(node) for leaf in _leaves(parent)] or [node]


class _Keys(grain.MapDataset):  # type: ignore[misc]
    def __init__(self, leaf: Any) -> None:
        super().__init__()
        self._leaf = leaf

    def __len__(self) -> int:
        return len(self._leaf)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        leaf = self._leaf
        if type(leaf) is g.source.RangeMapDataset:
            return leaf, leaf[index]
        return leaf, leaf._index_mod_len(index) if hasattr(leaf, "_source") else index % len(leaf)


def _keys_of(node: Any) -> Any:
    """A dataset with a source and a key for each of `node`'s elements. It runs no user code."""
    parents = [_keys_of(parent) for parent in graph.inputs(node)]
    if not parents:
        return _Keys(node)
    if not type(node).__module__.startswith("grain.") or "_batch_fn" in vars(node):
        raise LookupError(type(node).__name__)
    if any(name in vars(node) for name in _ONE_AT_A_TIME):
        return parents[0]
    twin = copy.copy(node)
    if not node.parents:
        twin._source = parents[0]
        return twin
    twin._parents = parents
    if type(node) is g.data_loader._SamplerMapDataset:
        return twin.map(lambda record: record.data)
    if hasattr(vars(node).get("_transform"), "flat_map"):
        twin._transform = _Repeat(node._transform.max_fan_out)
    return twin


class _Repeat:
    def __init__(self, max_fan_out: int) -> None:
        self.max_fan_out = max_fan_out

    def flat_map(self, element: Any) -> list[Any]:
        return [element] * self.max_fan_out
