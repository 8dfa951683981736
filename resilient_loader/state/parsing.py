"""States as users keep them: reading any of their forms, and our key within them."""

import contextlib
import dataclasses
import json
import pickle
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, cast

import xxhash

from resilient_loader.errors import StateError

KEY = "resilient_loader"
ELASTIC_KEY = "global_next_index"
CYCLE_KEY = "iterators_in_use_states"
VERSION = 2
MAX_BYTES = 256 << 20
MAX_VALUES = 1 << 23
MAX_DEPTH = 200

_T = TypeVar("_T")
_SCALARS = frozenset({type(None), bool, int, float, str})
_NAMES = {int: "an integer", str: "a string", list: "a list", dict: "an object", bool: "a boolean"}


@dataclasses.dataclass(frozen=True)
class Unreadable:
    """Stands for a state that this host could not read, so that `set_state` tells the others."""

    error: Exception


def parse(state: object) -> dict[str, Any]:
    """Read bytes, text or parsed JSON into a dict that shares no container with `state`."""
    if isinstance(state, Unreadable):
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
        if text.count(",") > MAX_VALUES:  # far quicker than counting them once they are parsed
            raise _too_many()
        return json.loads(text, object_pairs_hook=_unique)
    except StateError:
        raise
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise StateError(f"the state is not valid JSON; it may be cut short: {error}") from None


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


def nodes(state: Any) -> Iterator[dict[str, Any]]:
    """Every dict in a parsed state, outermost first."""
    if isinstance(state, dict):
        yield state
        state = list(state.values())
    if isinstance(state, list | tuple):
        for child in state:
            yield from nodes(child)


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


def same(one: Any, other: Any) -> bool:
    """Whether two states are equal, but for what a trip through JSON changes."""
    return difference(one, other) is None


def difference(one: Any, other: Any, where: str = "") -> str | None:
    """Where grain's parts of two states first differ. What cannot be compared differs."""
    one, other = (value.tolist() if hasattr(value, "tolist") else value for value in (one, other))
    if isinstance(one, dict) and isinstance(other, dict):
        one, other = ({_as_key(k): v for k, v in d.items() if k != KEY} for d in (one, other))
        pairs = [(key, one.get(key, ...), other.get(key, ...)) for key in one | other]
    elif (
        isinstance(one, list | tuple) and isinstance(other, list | tuple) and len(one) == len(other)
    ):
        pairs = list(zip(range(len(one)), one, other, strict=True))
    else:
        return None if _equal(one, other) else f"{where}: {brief(one)} and {brief(other)}"
    found = (difference(a, b, f"{where}[{key!r}]") for key, a, b in pairs)
    return next(filter(None, found), None)


def _as_key(key: object) -> object:
    return json.dumps(key) if key is None or isinstance(key, int | float) else key


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, str) and isinstance(other, str):
        return without_addresses(one) == without_addresses(other)
    with contextlib.suppress(Exception):
        # Equal pickles cover NaN, and objects that define no equality.
        return bool(one == other) or pickle.dumps(one) == pickle.dumps(other)
    return False


def checksum(node: dict[str, Any]) -> str:
    """A digest of a node's state that survives any trip through JSON."""

    def opaque(value: Any) -> Any:
        if isinstance(value, bytes) and node[KEY].get("version") != 1:
            return value.hex()
        return value.tolist() if hasattr(value, "tolist") else type(value).__name__

    unsealed = {**node, KEY: {**node[KEY], "checksum": ""}}
    # Through JSON once first, because that turns integer keys into strings, which sort otherwise.
    plain = json.loads(json.dumps(unsealed, default=opaque, skipkeys=True))
    return xxhash.xxh3_64_hexdigest(json.dumps(plain, sort_keys=True).encode())


def seal(node: dict[str, Any]) -> dict[str, Any]:
    """Set the checksum of a node that has our key, and return the node."""
    node[KEY]["checksum"] = checksum(node)
    return node


def check_seal(node: dict[str, Any]) -> None:
    saved, actual = field(node[KEY], "checksum", str), checksum(node)
    if saved != actual:
        raise StateError(
            f"the state was changed after it was saved: its checksum is {brief(saved)}, "
            f"and its content gives {actual!r}. If that was meant, restore plain_state(state)"
        )


def without_addresses(text: str) -> str:
    """A `repr` without its memory addresses, which differ from process to process."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)


def plain_state(state: _T) -> _T:
    """Return `state` without this library's additions, in the form that it was given in.

    Plain grain can restore the result. Records that were skipped are forgotten.
    """
    parsed = parse(state)
    if set(parsed) == {KEY} and parsed[KEY].get("kind") != "lanes":
        raise StateError("this state joins several shards or hosts, so plain grain has no such one")
    for node in nodes(parsed):
        node.pop(KEY, None)
    if isinstance(state, Mapping):
        return cast(_T, parsed)
    text = to_json(parsed, indent=4)
    return cast(_T, text if isinstance(state, str) else text.encode())
