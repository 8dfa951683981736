"""What the user's functions do, as far as that shows without calling them."""

import contextlib
import dis
import functools
import inspect
import sys
import sysconfig
import types
from collections.abc import Collection
from typing import Any


def function_of(callable_: Any) -> types.FunctionType | None:
    """The Python function behind a method, a partial or an object that can be called."""
    while isinstance(callable_, functools.partial):
        callable_ = callable_.func
    if not inspect.isroutine(callable_):
        callable_ = inspect.getattr_static(type(callable_), "__call__", None)
    callable_ = getattr(callable_, "__func__", callable_)
    return _unguarded(callable_) if inspect.isfunction(callable_) else None


def _unguarded(function: types.FunctionType) -> types.FunctionType:
    """The user's own, if this is one of our wrappers around a function."""
    inner = vars(function).get("guards")
    return inner if inspect.isfunction(inner) else function


def is_the_users(value: Any) -> bool:
    """Whether it is of a module that is not installed, or of a package with a stage's own code."""
    kind = type(value)  # `isinstance` would wake a lazy proxy
    if kind in (functools.partial, types.MethodType):
        return is_the_users(function_of(value))
    return _is_users_module((value if kind is types.FunctionType else kind).__module__)


_own_packages: set[str] = set()


def take_as_own(transform: Any, but: Collection[str]) -> None:
    """The code that a stage is given is the user's, wherever it is installed."""
    package = (getattr(function_of(transform), "__module__", "") or "").partition(".")[0]
    if package and package not in but:
        _own_packages.add(package)


def _is_users_module(name: str | None) -> bool:
    package = (name or "").partition(".")[0]
    if package in sys.stdlib_module_names or package == "resilient_loader":
        return False
    return package in _own_packages or _is_not_installed(package)


@functools.cache
def _is_not_installed(package: str) -> bool:
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return "-packages" not in path and not path.startswith(sysconfig.get_path("stdlib"))


def ignores_key(source: Any) -> bool:
    """Whether its `__getitem__` never reads the key, so that it can only be a stream."""
    read = inspect.getattr_static(type(source), "__getitem__", None)
    return inspect.isfunction(read) and _ignores_second_argument(_unguarded(read).__code__)


@functools.cache
def _ignores_second_argument(code: types.CodeType) -> bool:
    if code.co_argcount < 2 or (key := code.co_varnames[1]) in code.co_cellvars:
        return False
    # From Python 3.13 on, one instruction may load two names.
    return not any(
        "LOAD_FAST" in step.opname
        and key in (step.argval if isinstance(step.argval, tuple) else (step.argval,))
        for step in dis.get_instructions(code)
    )


def is_only_counted(source: Any, attribute: str) -> bool:
    """Whether reading a record does nothing with a number but add to it."""
    steps = [
        step.opname
        for function in reached(getattr(source, "__getitem__", None))
        for step in dis.get_instructions(function)
        if step.argval == attribute
    ]
    return 0 < steps.count("LOAD_ATTR") <= steps.count("STORE_ATTR")


def may_return_none(callable_: Any) -> bool:
    """Whether it, or a function of the user's that it names, gives either a value or None.

    That is how a record is dropped without a filter.
    """
    return any(_returns(function) == {"None", "a value"} for function in reached(callable_))


def _returns(function: types.FunctionType) -> set[str]:
    steps, found = list(dis.get_instructions(function)), set()
    names = {step.offset: step.opname for step in steps}
    for i, (step, then) in enumerate(zip(steps, [*steps[1:], steps[0]], strict=True)):
        following = names[then.argval if then.opname == "JUMP_FORWARD" else then.offset]
        if step.opname != "RETURN_CONST" and following != "RETURN_VALUE":
            continue
        if not (step.opname.endswith("_CONST") and step.argval is None):
            found.add("a value")
        # Every `with` block has this path, in case it swallows an exception.
        elif [s.opname for s in steps[max(i - 3, 0) : i]] != ["POP_EXCEPT", "POP_TOP", "POP_TOP"]:
            found.add("None")
    return found


def reached(callable_: Any) -> list[types.FunctionType]:
    """A callable's function, and those of the user's that it names: globals, closures, methods."""
    owner = getattr(callable_, "__self__", callable_)
    found = list(filter(None, [function_of(callable_)]))
    for function in found:  # it grows
        known = (*scopes(function), getattr(owner, "__dict__", {}), *map(vars, type(owner).__mro__))
        named = [scope.get(name) for name in function.__code__.co_names for scope in known]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is not yet set
                named.append(cell.cell_contents)
        for inner in map(function_of, filter(is_the_users, named)):
            if inner is not None and inner not in found:
                found.append(inner)
    return found


def scopes(function: types.FunctionType) -> list[dict[str, Any]]:
    """A function's globals, and those of the user's modules that it names."""
    found = [function.__globals__]
    for scope in found:  # it grows
        named = map(scope.get, function.__code__.co_names)
        for module in (one for one in named if type(one) is types.ModuleType):
            if _is_users_module(module.__name__) and all(vars(module) is not s for s in found):
                found.append(vars(module))
    return found
