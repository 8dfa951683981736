"""What the user's functions do, as far as that shows without calling them."""

import dis
import functools
import inspect
import types
from typing import Any


def function_of(callable_: Any) -> types.FunctionType | None:
    """The Python function behind a method, a partial or an object that can be called."""
    while isinstance(callable_, functools.partial):
        callable_ = callable_.func
    if not inspect.isroutine(callable_):
        callable_ = inspect.getattr_static(type(callable_), "__call__", None)
    callable_ = getattr(callable_, "__func__", callable_)
    return callable_ if inspect.isfunction(callable_) else None


def ignores_key(source: Any) -> bool:
    """Whether its `__getitem__` never reads the key, so that it can only be a stream."""
    read = inspect.getattr_static(type(source), "__getitem__", None)
    return inspect.isfunction(read) and _ignores_second_argument(read.__code__)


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


def may_return_none(callable_: Any) -> bool:
    """Whether a path through its own code ends in None, by which grain drops a record."""
    if (function := function_of(callable_)) is None:
        return False
    steps = list(dis.get_instructions(function))
    names = {step.offset: step.opname for step in steps}
    for i, step in enumerate(steps):
        if step.opname not in ("LOAD_CONST", "RETURN_CONST") or step.argval is not None:
            continue
        # Every `with` block has such a path, in case it swallows an exception.
        if i > 2 and [s.opname for s in steps[i - 3 : i]] == ["POP_EXCEPT", "POP_TOP", "POP_TOP"]:
            continue
        if step.opname == "RETURN_CONST":
            return True
        then = steps[i + 1]
        if names[then.argval if then.opname == "JUMP_FORWARD" else then.offset] == "RETURN_VALUE":
            return True
    return False
