"""Lays a batch out in one block of memory, and builds it again as views of that block.

Array bytes go in the block. All else goes in a pickle, the skeleton, in which each array is a
call that makes a view. Every view has the block's root array as its base, so the root lives for
exactly as long as any part of the batch does.
"""

import io
import itertools
import pickle
from typing import Any

import numpy as np

from resilient_loader.transport.classes import ReplyPickler
from resilient_loader.transport.stack import Array, Stack

ALIGNMENT = 64  # JAX on CPU takes an array without a copy if it is aligned so
_LONG_SKELETON_BYTES = 16 << 10
# Pickled out of band, so that `decode` can put the root array in its place.
_ROOT = pickle.PickleBuffer(bytearray(1))


class _LayoutPickler(ReplyPickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL, lambda buffer: buffer is not _ROOT)
        self.leaves: list[tuple[Array | Stack, int]] = []
        self.nbytes = 0

    def reducer_override(self, obj: Any) -> Any:
        if obj is np.ndarray:
            return NotImplemented
        if type(obj) not in (Stack, np.ndarray, np.memmap):
            return super().reducer_override(obj)
        dtype = obj.dtype
        if dtype.hasobject or not obj.nbytes:
            if type(obj) is Stack:
                return np.empty, (obj.shape, dtype)
            return obj.__reduce__() if type(obj) is np.ndarray else np.asarray(obj).__reduce__()
        offset = self.nbytes + -self.nbytes % ALIGNMENT
        self.leaves.append((obj, offset))
        self.nbytes = offset + obj.nbytes
        return np.ndarray, (obj.shape, dtype.char if dtype.isbuiltin == 1 else dtype, _ROOT, offset)


class EncodedBatch:
    """Where each part of a batch goes.

    Attributes:
        nbytes: The size of the block that it needs.
        skeleton: The pickle or, if that is long and goes in the block too, its offset there.
    """

    def __init__(self, batch: Any) -> None:
        file, found = io.BytesIO(), list[Array | Stack]()
        pickler = _LayoutPickler(file)
        pickler.dump(batch)
        self._leaves, self.nbytes = pickler.leaves, pickler.nbytes
        self._offsets = [offset for _, offset in pickler.leaves]
        pickled = file.getvalue()
        self._form = _form(batch, found) if len(pickled) <= _LONG_SKELETON_BYTES else None
        if len(found) != len(self._leaves):  # one is empty, holds objects, or stands in two places
            self._form = None
        self.skeleton: bytes | int = pickled
        if len(pickled) > _LONG_SKELETON_BYTES:
            self._leaves.append((np.frombuffer(pickled, np.uint8), self.nbytes))
            self.skeleton, self.nbytes = self.nbytes, self.nbytes + len(pickled)

    def refill(self, batch: Any) -> bool:
        """Take on another batch if it differs only in its bytes, which saves pickling it."""
        found: list[Array | Stack] = []
        if self._form is None or self._form != _form(batch, found):
            return False
        if len(set(map(id, found))) < len(found):
            return False
        self._leaves = list(zip(found, self._offsets, strict=True))
        return True

    def write(self, block: Any) -> None:
        for leaf, offset in self._leaves:
            out: Array = np.ndarray(leaf.shape, leaf.dtype, block, offset)
            if isinstance(leaf, Stack):
                leaf.write(out)
            else:
                out[...] = leaf
        self._leaves = []


def _form(batch: Any, leaves: list[Array | Stack], depth: int = 4) -> list[Any] | None:
    """All that the skeleton depends on, for the commonest kind of batch: dicts of arrays."""
    if type(batch) is not dict or not depth:
        return None
    form: list[Any] = []
    for key, value in batch.items():
        if type(key) is not str:
            return None
        if type(value) in (Stack, np.ndarray) and value.dtype.metadata is None:
            leaves.append(value)
            form.append((key, value.shape, value.dtype, value.dtype.char))
        elif (inner := _form(value, leaves, depth - 1)) is not None:
            form.append((key, inner))
        else:
            return None
    return form


def decode(skeleton: bytes | int, root: Array) -> Any:
    data = root[skeleton:].data if isinstance(skeleton, int) else skeleton
    return pickle.loads(data, buffers=itertools.repeat(root))


def _reduced(obj: Any) -> Any:
    """Arrays keep the order of their axes in memory, on which the rounding of a sum depends."""
    if type(obj) is object:
        raise TypeError("an object() would lose its identity")
    if type(obj) is not np.ndarray or obj.dtype.isbuiltin != 1 or obj.dtype.kind not in "biuf":
        return NotImplemented
    if obj.flags.c_contiguous:  # in half the time of NumPy's own way
        return np.ndarray, (obj.shape, obj.dtype.char, bytearray(obj.data))
    axes = np.argsort(-np.abs(obj.strides), kind="stable")
    return np.transpose, (obj.transpose(axes).copy(), np.argsort(axes).tolist())


class _ElementPickler(pickle.Pickler):
    reducer_override = staticmethod(_reduced)


class _AnyElementPickler(ReplyPickler):
    def reducer_override(self, obj: Any) -> Any:
        return (
            super().reducer_override(obj) if (found := _reduced(obj)) is NotImplemented else found
        )


def dumps_element(element: Any) -> bytes:
    """A pickle of one element, for its way to a map worker or back."""
    try:
        _ElementPickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(element)
    except (pickle.PicklingError, AttributeError):  # it holds a class of the main script
        _AnyElementPickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(element)
    return file.getvalue()
