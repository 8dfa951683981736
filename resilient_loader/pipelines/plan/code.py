"""A digest of the user's transforms, by which a restart can tell that one was edited.

It covers their code, the user's functions that they name, and the plain values that they hold. It
leaves out comments, line numbers, paths and whatever can change as they run.
"""

import contextlib
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

import xxhash

from resilient_loader.replay.bytecode import is_the_users

_DEPTH = 8
_MOST_ITEMS = 100


def digest(transforms: Iterable[Any]) -> str:
    words = [word for one in transforms for word in _words(one, _DEPTH, set())]
    return xxhash.xxh3_64_hexdigest(repr(words).encode()) if words else ""


def _words(value: Any, depth: int, seen: set[int]) -> Iterator[str]:
    kind = type(value)
    if kind in (bool, int, float, str, type(None)):
        yield "" if kind is str and "/" in value else repr(value)
    elif kind is types.CodeType:
        yield f"{value.co_code.hex()} {value.co_names}"
        for one in value.co_consts:
            yield from [one] if type(one) is str else _words(one, depth, seen)
    elif kind is frozenset and len(value) <= _MOST_ITEMS:
        yield from sorted(word for one in value for word in _words(one, 0, seen))
    elif depth and (kind is tuple or id(value) not in seen):
        seen.add(id(value))
        for one in _parts(value):
            yield from _words(one, depth - 1, seen)


def _parts(value: Any) -> list[Any]:
    kind = type(value)
    if kind is tuple:
        return list(value[:_MOST_ITEMS])
    if kind is functools.partial:
        return [value.func, value.args, *value.keywords.values()]
    if kind is types.MethodType:
        return [value.__self__]
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if kind is types.FunctionType:
        return _of_function(value) if is_the_users(value) else [value.__qualname__]
    if not is_the_users(value):
        return []
    classes = (vars(cls) for cls in kind.__mro__ if cls.__module__ == kind.__module__)
    members = [
        one for own in classes for n, one in own.items() if n == "__call__" or n[0:2] != "__"
    ]
    return [*members, *getattr(value, "__dict__", {}).values()]


def _of_function(function: Any) -> list[Any]:
    parts = [function.__code__, function.__defaults__, *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is not bound yet
            parts.append(cell.cell_contents)
    codes = [function.__code__]
    for code in codes:  # it grows
        codes += [one for one in code.co_consts if type(one) is types.CodeType]
        parts += [function.__globals__[n] for n in code.co_names if n in function.__globals__]
    return parts
