"""A lane's state as JSON text that gives back what plain JSON would change: tuples, bytes, arrays
and keys that are not strings. A replay that began from a changed state would not reproduce a batch.
"""

import base64
import json
from typing import Any

import numpy as np

_TAG = "resilient_loader/type"
_PLAIN = frozenset({type(None), bool, int, float, str})


def dumps(state: Any) -> str:
    """A state as text. Raises `TypeError` if it holds something else that JSON cannot."""
    return json.dumps(encode(state))


def loads(text: str) -> Any:
    return json.loads(text, object_hook=_untagged)


def encode(value: Any) -> Any:
    """A copy that JSON does not change."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is list:
        return [child if type(child) in _PLAIN else encode(child) for child in value]
    if kind is tuple:
        return {_TAG: "tuple", "value": encode(list(value))}
    if kind is bytes:
        return {_TAG: "bytes", "value": base64.b64encode(value).decode()}
    if isinstance(value, dict):
        if all(type(key) is str and key != _TAG for key in value):
            return {key: v if type(v) in _PLAIN else encode(v) for key, v in value.items()}
        return {_TAG: "dict", "value": encode([list(item) for item in value.items()])}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {_TAG: "array", "value": [value.dtype.str, shape, value.ravel().tolist()]}
    raise TypeError(f"a {kind.__name__} cannot be written as JSON")


def decode(encoded: Any) -> Any:
    return loads(json.dumps(encoded))


def _untagged(node: dict[str, Any]) -> Any:
    match node.get(_TAG), node.get("value"):
        case None, _:
            return node
        case "tuple", list(items):
            return tuple(items)
        case "bytes", str(text):
            return base64.b64decode(text)
        case "dict", list(items):
            return dict(items)
        case "array", [str(dtype), shape, list(items)] if items or shape is not None:
            array = np.array(items, dtype)
            return array[0] if shape is None else array.reshape(shape)
    raise ValueError(f"{node[_TAG]!r} is no known type")
