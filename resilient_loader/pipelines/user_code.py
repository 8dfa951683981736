"""Wraps the user's functions, so that a `StopIteration` in one cannot pass for the end of the data.

The wrappers also time them. Sources are left alone: a streaming one ends its data that way.
"""

import copy
import os
from collections.abc import Callable
from typing import Any

import grain

from resilient_loader.pipelines import graph, timing
from resilient_loader.pipelines import internals as g

_FUNCTIONS = ("_map_fn", "_filter_fn", "_batch_fn")
_METHODS = ("map", "random_map", "np_random_map", "filter", "flat_map", "batch_fn")


def guard_dataset(root: Any) -> Any:
    """Guard every stage in place, and those of the datasets that an interleave will make."""
    for node in graph.walk(root):
        guard_stage(node)
        if graph.makes_datasets(node) and isinstance(node._datasets, grain.MapDataset):
            node._datasets = guard_dataset(node._datasets).map(guard_dataset)
    return root


def guard_stage(node: Any) -> None:
    """Guard one stage in place, unless it is of the user's own class."""
    if not graph.is_grains(node):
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
        for name in _METHODS if isinstance(operation, g.OPERATION_KINDS) else ():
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
    name = _name(function)

    def call(*arguments: Any) -> Any:
        try:
            if timing.sample is None:
                return function(*arguments)
            return timing.call(name, function, *arguments)
        except StopIteration as error:
            raise RuntimeError(
                f"{name} raised StopIteration, which grain would take for the end of "
                "the data; only a source may end it that way"
            ) from error

    vars(call)["is_guarded"] = True
    return call


def _name(function: Any) -> str:
    function = getattr(function, "__self__", None) or getattr(function, "func", function)
    if getattr(function, "__name__", "") == "<lambda>":
        code = function.__code__
        return f"lambda ({os.path.basename(code.co_filename.strip('<>'))}:{code.co_firstlineno})"
    return str(getattr(function, "__name__", type(function).__name__))
