"""Classes that travel to a worker by value, and come back by reference.

cloudpickle would send such a class back by value too, and overwrite the methods of the trainer's
own class with copies whose globals are the worker's.
"""

import io
import pickle
import weakref
from typing import Any

import cloudpickle

_by_token: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_tokens: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


def register(classes: dict[int, type]) -> None:
    """Name classes by token. The trainer and its workers register the same table."""
    for token, cls in classes.items():
        _by_token[token] = cls
        _tokens[cls] = token


def _lookup(token: int) -> type:
    return _by_token[token]


class ReplyPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles what a worker sends to the trainer."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj in _tokens:
            return _lookup, (_tokens[obj],)
        return super().reducer_override(obj)


def dumps_reply(value: Any) -> bytes:
    file = io.BytesIO()
    ReplyPickler(file).dump(value)
    return file.getvalue()


def dumps_state(state: Any) -> bytes:
    try:
        return pickle.dumps(state, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError):  # it holds a class of the main script
        return dumps_reply(state)
