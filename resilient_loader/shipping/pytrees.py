"""Carries the registration of a pytree class to a worker.

JAX has no public way to read one back. Its registry does show the garbage collector what it holds:
each class twice, then either its two functions, or a dataclass's data fields and meta fields.
"""

import contextlib
import gc
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

_registry: Any = jax.tree_util.default_registry


class Registration(NamedTuple):
    """Functions that flatten and unflatten; or, for a dataclass, its data and meta fields."""

    first: Any
    second: Any


def is_registered(cls: type) -> bool:
    return any(
        one is cls is other for one, other in itertools.pairwise(gc.get_referents(_registry))
    )


def registrations(wanted: Callable[[type], bool]) -> dict[type, Registration]:
    held, found = gc.get_referents(_registry), {}
    for index, cls in enumerate(held[:-2]):
        if isinstance(cls, type) and held[index + 1] is cls and wanted(cls):
            rest = held[index + 2 :]
            if fields := list(itertools.takewhile(lambda name: isinstance(name, str), rest)):
                with contextlib.suppress(TypeError, AttributeError):  # no blank one can be made
                    found[cls] = _of_dataclass(cls, fields)
            elif len(rest) > 1 and rest[0] is not rest[1]:  # or it has none, as `list` has
                found[cls] = Registration(*rest[:2])
    return found


def register(cls: type, registration: Registration) -> None:
    if is_registered(cls):
        return
    if isinstance(registration.first, list):
        jax.tree_util.register_dataclass(cls, *registration)
    else:
        jax.tree_util.register_pytree_node(cls, *registration)


def _of_dataclass(cls: type, fields: list[str]) -> Registration:
    blank: Any = object.__new__(cls)
    for name in fields:
        object.__setattr__(blank, name, None)
    data = len(_registry.flatten_one_level(blank)[0])
    return Registration(fields[:data], fields[data:])
