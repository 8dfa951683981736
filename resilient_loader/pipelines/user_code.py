"""Wraps the user's functions, so that a `StopIteration` in one cannot pass for the end of the data.

Sources are left alone: a streaming one ends its data that way.
"""

import copy
from collections.abc import Callable
from typing import Any

import grain

from resilient_loader.pipelines import graph
from resilient_loader.pipelines import internals as g

_FUNCTIONS = ("_map_fn", "_filter_fn", "_batch_fn")
_METHODS = ("map", "random_map", "np_random_map", "filter", "flat_map", "batch_fn")
_OPERATIONS = (
    g.data_loader.transforms.Map,
    g.data_loader.transforms.RandomMap,
    g.data_loader.transforms.TfRandomMap,
    g.data_loader.transforms.FlatMap,
    g.data_loader.transforms.Filter,
    g.data_loader.transforms.Batch,
)


def guard_dataset(root: Any) -> Any:
    """Guard every stage in place, and those of the datasets that an interleave will make."""
    for node in graph.walk(root):
        guard_stage(node)
        if graph.makes_datasets(node) and isinstance(node._datasets, grain.MapDataset):
            node._datasets = guard_dataset(node._datasets).map(guard_dataset)
    return root


def guard_stage(node: Any) -> None:
    """Guard one stage in place, unless it is of the user's own class."""
    if not type(node).__module__.startswith("grain."):
        return
    for name in _FUNCTIONS:
        if name in vars(node):
            setattr(node, name, _guarded(getattr(node, name)))
    if hasattr(vars(node).get("_transform"), "flat_map"):
        node._transform = _with_guarded_flat_map(node._transform)


def guard_loader(loader: Any) -> Any:
    """Guard a `DataLoader` in place. Its legacy operations are generators, which Python guards."""
    if isinstance(loader._data_source, grain.MapDataset):
        guard_dataset(loader._data_source)
    for operation in loader._operations:
        for name in _METHODS if isinstance(operation, _OPERATIONS) else ():
            if callable(method := getattr(operation, name, None)):
                vars(operation)[name] = _guarded(method)
    loader._dataset = loader._create_dataset()
    return loader


def _with_guarded_flat_map(transform: Any) -> Any:
    twin = copy.copy(transform)
    vars(twin)["flat_map"] = _guarded(transform.flat_map)
    return twin


def _guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    if function is g.batch.make_batch or hasattr(function, "is_guarded"):
        return function

    def call(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except StopIteration as error:
            raise RuntimeError(
                f"{_name(function)} raised StopIteration, which grain would take for the end of "
                "the data; only a source may end it that way"
            ) from error

    vars(call)["is_guarded"] = True
    return call


def _name(function: Any) -> str:
    function = getattr(function, "__self__", None) or getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))
