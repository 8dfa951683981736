"""grain's default batching, with the copying of arrays left to whoever knows their place."""

import operator
from typing import Any

import numpy as np
from grain._src.python.dataset.transformations.batch import make_batch

from resilient_loader.transport.stack import Stack

_SHAPE = operator.attrgetter("shape")
_DTYPE = operator.attrgetter("dtype")
_SCALARS = frozenset({bool, int, float, *(np.dtype(code).type for code in "?bhilBHILefd")})


def deferred_batch(values: list[Any]) -> Any:
    """What `make_batch` gives, with a `Stack` in place of each array that can be one."""
    if len(values) > 1:
        try:
            return _gather(values)
        except Exception:
            pass  # grain raises its own error, which describes the whole batch.
    return make_batch(values)


def _gather(values: list[Any]) -> Any:
    first = values[0]
    kind = type(first)
    if not _all_are(kind, map(type, values)):
        return make_batch(values)
    if kind is np.ndarray:
        if _stackable(values):
            return Stack(values)
    elif kind is dict:
        if _all_are(len(first), map(len, values)) and _all_are(str, map(type, first)):
            return {key: _gather([value[key] for value in values]) for key in sorted(first)}
    elif kind is tuple or kind is list:
        return kind([_gather(list(column)) for column in zip(*values, strict=True)])
    elif kind in _SCALARS:
        return np.array(values, kind)  # An int that does not fit raises.
    return make_batch(values)


def _stackable(rows: list[Any]) -> bool:
    dtype = rows[0].dtype
    return (
        dtype.isnative
        and dtype.itemsize > 0
        and not dtype.hasobject
        and dtype.names is None
        and dtype.metadata is None
        and _all_are(dtype, map(_DTYPE, rows))
        and _all_are(rows[0].shape, map(_SHAPE, rows))
    )


def _all_are(expected: object, found: "map[Any]") -> bool:
    items = list(found)
    return items.count(expected) == len(items)
