"""Wraps the user's functions, so that a `StopIteration` in one cannot pass for the end of the data.

The wrappers also time them, and watch them for hidden state. Sources are left alone: a streaming
one ends its data that way.
"""

import functools
import inspect
import os
import traceback
from collections.abc import Callable
from typing import Any

import grain

from resilient_loader.core.positions import Doubt
from resilient_loader.pipelines import graph, timing, trust
from resilient_loader.pipelines import internals as g
from resilient_loader.pipelines.streams import hf_stages
from resilient_loader.replay.bytecode import may_return_none
from resilient_loader.replay.hidden_state import Findings, Watch

_FUNCTIONS = ("_map_fn", "_filter_fn", "_batch_fn")
_WATCH = "_resilient_loader_watch"
_LEGACY_FUNCTIONS = ("map_function", "random_map_function", "condition_function")
_METHODS = dict(
    zip(
        g.OPERATION_KINDS,
        ("map", "random_map", "np_random_map", "flat_map", "filter"),
        strict=False,
    )
)

before_varying_stage: Callable[[], None] | None = None
"""Called before a function that is given an index or a generator besides its element."""


def guard_dataset(root: Any, findings: Findings) -> Any:
    """Guard every stage in place, and those of the datasets that an interleave will make."""

    def guard_made(made: Any) -> Any:
        if reason := trust.why_not_restorable(made):
            findings.add(Doubt(reason))
        return guard_dataset(made, findings)

    for node in graph.walk(root):
        guard_stage(node, findings)
        if isinstance(node, grain.MapDataset) and node.parents and not graph.is_grains(node):
            _guard_class(type(node))
            vars(node)[_WATCH] = Watch(node, type(node).__name__, findings)
        if graph.makes_datasets(node) and isinstance(node._datasets, grain.MapDataset):
            node._datasets = guard_dataset(node._datasets, findings).map(guard_made)
        for stage in hf_stages.walk(node._hf_ds) if graph.is_hugging_face(node) else ():
            _watch_hugging_face(stage, findings)
    return root


def guard_stage(node: Any, findings: Findings) -> None:
    """Guard one stage in place, unless it is of the user's own class."""
    if not graph.is_grains(node):
        return
    for name in _FUNCTIONS:
        if name in vars(node):
            setattr(node, name, _guarded(getattr(node, name), findings))
    if hasattr(vars(node).get("_transform"), "flat_map"):
        node._transform = _stand_in(node._transform, g.data_loader.transforms.FlatMap, findings)


def guard_loader(loader: Any, findings: Findings) -> Any:
    """Guard a `DataLoader` in place. Its legacy operations are generators, which Python guards."""
    if isinstance(loader._data_source, grain.MapDataset):
        guard_dataset(loader._data_source, findings)
    loader._operations = [_guarded_operation(one, findings) for one in loader._operations]
    loader._dataset = loader._create_dataset()
    return loader


def _watch_hugging_face(stage: Any, findings: Findings) -> None:
    if "mask_function" in vars(stage):  # a filter, which wraps the user's function in its own
        stage.mask_function, own = _watched(stage.mask_function, findings), stage.function
        stage.function = functools.partial(own.func, stage.mask_function, **own.keywords)
    elif callable(function := vars(stage).get("function")):
        stage.function = _watched(function, findings)


def may_drop_records(root: Any) -> bool:
    """Whether the code of a source or of a map shows a way to give None."""
    readers = [source.__getitem__ for source in graph.sources(root)]
    maps = [vars(n).get("_map_fn") for n in graph.walk(root) if isinstance(n, grain.MapDataset)]
    holds_none = (x is None for s in graph.sources(root) if type(s) in (list, tuple) for x in s)
    functions = (getattr(one, "guards", one) for one in (*readers, *maps))
    return any(map(may_return_none, functions)) or any(holds_none)


def _guarded_operation(operation: Any, findings: Findings) -> Any:
    kind = next((kind for kind in g.OPERATION_KINDS if isinstance(operation, kind)), None)
    if kind in _METHODS:
        return _stand_in(operation, kind, findings)
    if kind is not None and operation.batch_fn is not None:
        vars(operation)["batch_fn"] = _guarded(operation.batch_fn, findings)
    for name in _LEGACY_FUNCTIONS if graph.is_grains(operation) else ():
        if name in vars(operation):
            setattr(operation, name, _watched(getattr(operation, name), findings))
    return operation


def _stand_in(transform: Any, kind: Any, findings: Findings) -> Any:
    """A transform that calls the user's, which is left as it is."""
    method = _METHODS[kind]
    members = {
        method: staticmethod(_guarded(getattr(transform, method), findings)),
        "max_fan_out": getattr(transform, "max_fan_out", None),
    }
    return type(kind)(type(transform).__name__, (kind,), members)()


def _guard_class(cls: Any) -> None:
    """For a `MapDataset` stage of the user's, which may pass on the end of its source's data."""
    read = inspect.getattr_static(cls, "__getitem__")
    if not inspect.isfunction(read) or hasattr(read, "guards"):
        return

    def call(stage: Any, *arguments: Any, **named: Any) -> Any:
        if (watch := vars(stage).get(_WATCH)) is not None:
            watch.count_call()
        try:
            return read(stage, *arguments, **named)
        except StopIteration as error:
            stages = (
                frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)
            )
            if any(isinstance(stage, grain.MapDataset) and not stage.parents for stage in stages):
                raise
            raise _not_the_end(cls.__name__) from error

    vars(call)["guards"] = read
    cls.__getitem__ = call


def _not_the_end(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} raised StopIteration, which grain would take for the end of the data; only a "
        "source may end it that way"
    )


def _guarded(function: Callable[..., Any], findings: Findings) -> Callable[..., Any]:
    if function is g.batch.make_batch or hasattr(function, "guards"):
        return function
    name = _name(function)
    watch = Watch(function, name, findings)

    def call(*arguments: Any) -> Any:
        watch.calls_left -= 1  # as `count_call` does, without the cost of a call
        if watch.calls_left <= 0:
            watch.look()
        if before_varying_stage is not None and len(arguments) > 1:
            before_varying_stage()
        try:
            if timing.sample is None:
                return function(*arguments)
            return timing.call(name, function, *arguments)
        except StopIteration as error:
            raise _not_the_end(name) from error

    vars(call)["guards"] = function
    return call


def _watched(function: Callable[..., Any], findings: Findings) -> Callable[..., Any]:
    """For a function that is called within a generator, and so needs no guard."""
    if inspect.iscoroutinefunction(function) or hasattr(function, "guards"):
        return function
    watch = Watch(function, _name(function), findings)

    def call(*arguments: Any, **named: Any) -> Any:
        watch.count_call()
        return function(*arguments, **named)

    vars(call)["guards"] = function
    return call


def _name(function: Any) -> str:
    function = function.func if isinstance(function, functools.partial) else function
    if inspect.ismethod(function):
        return type(function.__self__).__name__
    if getattr(function, "__name__", "") == "<lambda>":
        code = function.__code__
        return f"lambda ({os.path.basename(code.co_filename.strip('<>'))}:{code.co_firstlineno})"
    return str(getattr(function, "__name__", type(function).__name__))
