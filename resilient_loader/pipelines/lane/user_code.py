"""Wraps the user's functions, so that a `StopIteration` in one cannot pass for the end of the data.

The wrappers also time them, and watch them for hidden state. Sources are left alone: a streaming
one ends its data that way.
"""

import contextlib
import copy
import functools
import inspect
import os
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import grain

from resilient_loader.core.reading import note_location
from resilient_loader.pipelines.engine import timing
from resilient_loader.pipelines.plan import fixes, hugging_face
from resilient_loader.pipelines.plan import internals as g
from resilient_loader.pipelines.plan.stages import Plan, Stage
from resilient_loader.pipelines.plan.table import row_of
from resilient_loader.replay.bytecode import may_return_none
from resilient_loader.replay.hidden_state import Findings, TransformWatch

_WATCH = "_resilient_loader_watch"
_ABSENT = object()
_METHODS = dict(
    zip(
        g.OPERATION_KINDS,
        ("map", "random_map", "np_random_map", "flat_map", "filter"),
        strict=False,
    )
)

before_varying_stage: Callable[[], None] | None = None
"""Called before a function that is given an index or a generator besides its element."""


def guard(plan: Plan, findings: Findings) -> Any:
    """Guard every stage in place, and those of the datasets that an interleave will make."""

    def guard_made(dataset: Any) -> Any:
        return guard(Plan(dataset), findings)

    for stage in plan.stages:
        fixes.use_plain_integers(stage)
        guard_stage(stage, findings)
        if stage.is_indexed and stage.inputs and not stage.kind:
            _guard_class(type(stage.node))
            vars(stage.node)[_WATCH] = TransformWatch(stage.node, stage.name, findings)
        if stage.makes_datasets and isinstance(stage.contents, grain.MapDataset):
            stage.contents = guard(Plan(stage.contents), findings).map(guard_made)
        for inner in hugging_face.walk(stage.contents) if stage.is_hugging_face else ():
            _watch_hugging_face(inner, findings)
    return plan.top.node


def guard_stage(stage: Stage, findings: Findings) -> None:
    """Guard the user's function in one of grain's stages, in place."""
    own, name = vars(stage.node), stage.row.function
    if name in own and stage.row.gives == "more":
        own[name] = _stand_in(own[name], g.data_loader.transforms.FlatMap, findings)
    elif name in own:
        own[name] = _guarded(own[name], findings, is_filter=stage.row.gives == "fewer")


def guard_operation(operation: Any, findings: Findings) -> Any:
    """Guard a `DataLoader`'s operation. Legacy ones are generators, which Python guards."""
    kind = g.kind_of(operation)
    if kind in _METHODS:
        return _stand_in(operation, kind, findings)
    if kind is not None and operation.batch_fn is not None:
        vars(operation)["batch_fn"] = _guarded(operation.batch_fn, findings)
    if name := row_of(operation).function:
        setattr(operation, name, _watched(getattr(operation, name), findings))
    return operation


def may_drop_records(plan: Plan) -> bool:
    """Whether a source holds None, or its code or a map's shows a way to give it."""
    readers = [source.reader for source in plan.sources]
    maps = [
        getattr(s.node, s.row.function) for s in plan.stages if s.is_indexed and s.row.keys == "map"
    ]
    functions = [*(one.__getitem__ for one in readers), *(getattr(f, "guards", f) for f in maps)]
    holds_none = (x is None for one in readers if type(one) in (list, tuple) for x in one)
    return any(map(may_return_none, functions)) or any(holds_none)


def _watch_hugging_face(stage: Any, findings: Findings) -> None:
    if "mask_function" in vars(stage):  # a filter, which wraps the user's function in its own
        stage.mask_function, own = _watched(stage.mask_function, findings), stage.function
        stage.function = functools.partial(own.func, stage.mask_function, **own.keywords)
    elif callable(function := vars(stage).get("function")):
        stage.function = _watched(function, findings)


def _stand_in(transform: Any, kind: Any, findings: Findings) -> Any:
    """A transform that calls the user's, which is left as it is."""
    method = _METHODS[kind]
    members = {
        method: staticmethod(
            _guarded(getattr(transform, method), findings, is_filter=method == "filter")
        ),
        "max_fan_out": getattr(transform, "max_fan_out", None),
    }
    return type(kind)(type(transform).__name__, (kind,), members)()


def _guard_class(cls: Any) -> None:
    """Guard a `MapDataset` stage of the user's, which may pass on the end of its source's data."""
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


def _raise_from_a_transform(error: Exception, name: str, guard: Any) -> NoReturn:
    if isinstance(error, StopIteration):
        stop, error = error, _not_the_end(name)
        error.__cause__ = stop
    note_location(error, is_from_a_source=False, function=guard)
    raise error


def _not_the_end(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} raised StopIteration, which grain would take for the end of the data; only a "
        "source may end it that way"
    )


def _guarded(
    function: Callable[..., Any], findings: Findings, *, is_filter: bool = False
) -> Callable[..., Any]:
    if function is g.batch.make_batch or hasattr(function, "guards"):
        return function
    name = _name(function)
    watch = findings.watch(function, name)

    def call(first: Any, second: Any = _ABSENT) -> Any:
        if watch.calls_left > 1 and second is _ABSENT and timing.sample is None:
            watch.calls_left -= 1
            try:
                return function(first)  # Python makes such a call far faster than one with a star
            except Exception as error:
                _raise_from_a_transform(error, name, call)
        arguments = (first,) if second is _ABSENT else (first, second)
        watch.calls_left -= 1  # as `count_call` does, without the cost of a call
        if watch.calls_left <= 0:
            watch.look()
            if is_filter and findings.asks_twice:
                with contextlib.suppress(Exception):  # the call that counts raises it
                    function(*copy.deepcopy(arguments))
        if before_varying_stage is not None and len(arguments) > 1:
            before_varying_stage()
        try:
            return timing.maybe_call(name, function, *arguments)
        except Exception as error:
            _raise_from_a_transform(error, name, call)

    vars(call)["guards"], call.__name__ = function, name
    return call


def _watched(function: Callable[..., Any], findings: Findings) -> Callable[..., Any]:
    """Watch a function that is called within a generator, and so needs no guard."""
    if inspect.iscoroutinefunction(function) or hasattr(function, "guards"):
        return function
    watch = findings.watch(function, _name(function))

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
