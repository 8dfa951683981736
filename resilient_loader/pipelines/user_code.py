"""Wraps the user's functions, so that a `StopIteration` in one cannot pass for the end of the data.

The wrappers also time them. Sources are left alone: a streaming one ends its data that way.
"""

import functools
import inspect
import os
import traceback
from collections.abc import Callable
from typing import Any

import grain

from resilient_loader.pipelines import graph, timing
from resilient_loader.pipelines import internals as g

_FUNCTIONS = ("_map_fn", "_filter_fn", "_batch_fn")
_METHODS = dict(
    zip(
        g.OPERATION_KINDS,
        ("map", "random_map", "np_random_map", "flat_map", "filter"),
        strict=False,
    )
)

before_varying_stage: Callable[[], None] | None = None
"""Called before a function that is given an index or a generator besides its element."""


def guard_dataset(root: Any) -> Any:
    """Guard every stage in place, and those of the datasets that an interleave will make."""
    for node in graph.walk(root):
        guard_stage(node)
        if isinstance(node, grain.MapDataset) and node.parents and not graph.is_grains(node):
            _guard_class(type(node))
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
        node._transform = _stand_in(node._transform, g.data_loader.transforms.FlatMap)


def guard_loader(loader: Any) -> Any:
    """Guard a `DataLoader` in place. Its legacy operations are generators, which Python guards."""
    if isinstance(loader._data_source, grain.MapDataset):
        guard_dataset(loader._data_source)
    loader._operations = list(map(_guarded_operation, loader._operations))
    loader._dataset = loader._create_dataset()
    return loader


def _guarded_operation(operation: Any) -> Any:
    kind = next((kind for kind in g.OPERATION_KINDS if isinstance(operation, kind)), None)
    if kind in _METHODS:
        return _stand_in(operation, kind)
    if kind is not None and operation.batch_fn is not None:
        vars(operation)["batch_fn"] = _guarded(operation.batch_fn)
    return operation


def _stand_in(transform: Any, kind: Any) -> Any:
    """A transform that calls the user's, which is left as it is."""
    method = _METHODS[kind]
    members = {
        method: staticmethod(_guarded(getattr(transform, method))),
        "max_fan_out": getattr(transform, "max_fan_out", None),
    }
    return type(kind)(type(transform).__name__, (kind,), members)()


def _guard_class(cls: Any) -> None:
    """For a `MapDataset` stage of the user's, which may pass on the end of its source's data."""
    read = inspect.getattr_static(cls, "__getitem__")
    if not inspect.isfunction(read) or hasattr(read, "is_guarded"):
        return

    def call(*arguments: Any, **named: Any) -> Any:
        try:
            return read(*arguments, **named)
        except StopIteration as error:
            stages = (
                frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)
            )
            if any(isinstance(stage, grain.MapDataset) and not stage.parents for stage in stages):
                raise
            raise _not_the_end(cls.__name__) from error

    vars(call)["is_guarded"] = True
    cls.__getitem__ = call


def _not_the_end(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} raised StopIteration, which grain would take for the end of the data; only a "
        "source may end it that way"
    )


def _guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    if function is g.batch.make_batch or hasattr(function, "is_guarded"):
        return function
    name = _name(function)

    def call(*arguments: Any) -> Any:
        if before_varying_stage is not None and len(arguments) > 1:
            before_varying_stage()
        try:
            if timing.sample is None:
                return function(*arguments)
            return timing.call(name, function, *arguments)
        except StopIteration as error:
            raise _not_the_end(name) from error

    vars(call)["is_guarded"] = True
    return call


def _name(function: Any) -> str:
    function = function.func if isinstance(function, functools.partial) else function
    if inspect.ismethod(function):
        return type(function.__self__).__name__
    if getattr(function, "__name__", "") == "<lambda>":
        code = function.__code__
        return f"lambda ({os.path.basename(code.co_filename.strip('<>'))}:{code.co_firstlineno})"
    return str(getattr(function, "__name__", type(function).__name__))
