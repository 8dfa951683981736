"""Reads a state in any form that users keep it in, and checks the values within it."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

from resilient_loader.errors import StateError

KEY = "resilient_loader"
MARK = "resilient_loader/mark"
ELASTIC_KEY = "global_next_index"
CYCLE_KEY = "iterators_in_use_states"
VERSION = 4
MAX_BYTES = 256 << 20
MAX_VALUES = 1 << 23
MAX_DEPTH = 200

_T = TypeVar("_T")
_SCALARS = frozenset({type(None), bool, int, float, str})
_NAMES = {int: "an integer", str: "a string", list: "a list", dict: "an object", bool: "a boolean"}


@dataclasses.dataclass(frozen=True)
class UnreadState:
    """Stands for a state that this host could not read, so that `set_state` tells the others."""

    error: Exception


def parse(state: object) -> dict[str, Any]:
    """Read bytes, text or parsed JSON into a dict that shares no container with `state`."""
    if isinstance(state, UnreadState):
        raise state.error
    if isinstance(state, bytes | bytearray | memoryview | str):
        state = _decode(state)
    if not isinstance(state, Mapping):
        raise StateError(f"a state is a JSON object, as bytes, text or a dict; got {brief(state)}")
    if not state:
        raise StateError("the state is empty: it has no keys")
    parsed = cast(dict[str, Any], _copy(state, 0, [MAX_VALUES]))
    for extra in extras(parsed):
        version = field(extra, "version", int)
        if version > VERSION:
            raise StateError(
                f"the state has format version {version}, and this release reads up to version "
                f"{VERSION}; upgrade resilient-loader"
            )
        if version < 1:
            raise StateError(f"the state has format version {version}; the first is 1")
    return parsed


def _decode(state: bytes | bytearray | memoryview | str) -> Any:
    if len(state) > MAX_BYTES:
        raise StateError(f"the state is {len(state)} bytes long; the limit is {MAX_BYTES}")
    try:
        if not isinstance(state, str):
            data = bytes(state)
            state = data.decode(json.detect_encoding(data))
        text = state.removeprefix("\ufeff")
        if not text.strip():
            raise StateError("the state is empty")
        # Each value follows one of these. That is far quicker than counting them once parsed.
        if sum(map(text.count, ",[{")) > MAX_VALUES:
            raise _too_many()
        return json.loads(text, object_pairs_hook=_unique)
    except StateError:
        raise
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise StateError(
            f"the state is not valid JSON; it may be cut short, or be a file's path instead of its "
            f"contents: {error}"
        ) from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise StateError(f"the state gives {key!r} twice: {brief(result[key])}, {brief(value)}")
        result[key] = value
    return result


def _too_deep() -> StateError:
    return StateError(f"the state is nested more than {MAX_DEPTH} levels deep, which is the limit")


def _too_many() -> StateError:
    return StateError(f"the state holds more than {MAX_VALUES} values, which is the limit")


def _copy(value: Any, depth: int, budget: list[int]) -> Any:
    if not isinstance(value, Mapping) and type(value) not in (list, tuple):
        return value
    if depth >= MAX_DEPTH:
        raise _too_deep()
    budget[0] -= len(value)
    if budget[0] < 0:
        raise _too_many()
    if isinstance(value, Mapping):
        return {key: _copy(child, depth + 1, budget) for key, child in value.items()}
    if _SCALARS.issuperset(map(type, value)):
        return value[:]
    return type(value)([_copy(child, depth + 1, budget) for child in value])


def brief(value: object) -> str:
    """A value as an error message shows it."""
    try:
        text = repr(value)
    except (RecursionError, ValueError):
        return f"a huge {type(value).__name__}"
    return text if len(text) <= 200 else f"{text[:200]}..."


def expect(name: str, value: Any, kind: type[_T]) -> _T:
    """Return `value` as `kind`, or refuse the state. NumPy scalars pass as Python's."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    if kind is list and isinstance(value, tuple):
        value = list(value)
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise StateError(f"{name} in the state must be {_NAMES[kind]}, got {brief(value)}")
    return value


def field(state: Mapping[str, Any], name: str, kind: type[_T]) -> _T:
    """Return `state[name]` as `kind`, or refuse the state."""
    if name not in state:
        raise StateError(
            f"the state has no {name!r}, only {brief(list(state))}; it is not of this pipeline"
        )
    return expect(repr(name), state[name], kind)


def count(state: Mapping[str, Any], name: str, least: int = 0, most: int = 2**63 - 1) -> int:
    """Return the integer `state[name]`, or refuse the state if it is out of range."""
    value = field(state, name, int)
    if not least <= value <= most:
        raise StateError(f"{name!r} in the state is {brief(value)}, outside {least} to {most}")
    return value


def nodes(state: Any, key: Callable[[Any], str] | None = None) -> Iterator[dict[str, Any]]:
    """Every dict in a parsed state, outermost first, but for marks. `key` sorts their entries."""
    waiting = [state]
    while waiting:
        if isinstance(state := waiting.pop(), dict):
            yield state
            state = [state[n] for n in (sorted(state, key=key) if key else state) if n != MARK]
        if isinstance(state, list | tuple):
            waiting += [child for child in state[::-1] if type(child) not in _SCALARS]


def our_node(state: dict[str, Any]) -> dict[str, Any] | None:
    """The outermost dict that has our key."""
    return next((node for node in nodes(state) if KEY in node), None)


def extras(state: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each of our additions to a parsed state, outermost first."""
    return (field(node, KEY, dict) for node in nodes(state) if KEY in node)


def to_json(value: Any, indent: int | None = None) -> str:
    """JSON text, in which NumPy's numbers and arrays stand as plain ones."""
    return json.dumps(value, indent=indent, default=_listed)


def _listed(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a state that holds a {type(value).__name__} cannot be written as JSON")
