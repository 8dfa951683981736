"""The pickled pipeline, in one anonymous file that every worker maps copy-on-write.

Large arrays stand outside the pickle, so workers share their pages. The parts are pickled one
after another with one memo, so that a failure, here or in a worker, can be laid at one stage.
"""

import functools
import io
import os
import pickle
import struct
import weakref
from collections.abc import Iterator
from typing import Any, BinaryIO

import cloudpickle
import numpy as np
from absl import flags

from resilient_loader.errors import ConfigError
from resilient_loader.transport import classes, segments
from resilient_loader.transport.encoding import ALIGNMENT
from resilient_loader.worker.settings import pytree_registration, register_pytree

_SHARED_BYTES = 4096
_TRAILER = struct.Struct("<QQ")  # where the pickles start, and where their index does


def _global_flags() -> Any:
    return flags.FLAGS


def _cached_property(function: Any, name: str) -> Any:
    descriptor = functools.cached_property(function)
    descriptor.attrname = name
    return descriptor


def _as_array(data: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    return data.view(dtype).reshape(shape)


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: BinaryIO) -> None:
        self.pickles = io.BytesIO()
        self.spans: list[tuple[int, int]] = []
        self.by_value: list[type] = []
        spans = self.spans  # not through self: that cycle would keep the pickles in memory

        def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
            with buffer.raw() as data:
                if data.nbytes < _SHARED_BYTES:
                    return True
                file.write(bytes(-file.tell() % ALIGNMENT))
                spans.append((file.tell(), data.nbytes))
                file.write(data)
                return False

        super().__init__(self.pickles, pickle.HIGHEST_PROTOCOL, keep_in_band)

    def reducer_override(self, obj: Any) -> Any:
        if obj is flags.FLAGS:
            return _global_flags, ()
        if type(obj) is functools.cached_property:  # it holds a lock on Python 3.11
            return _cached_property, (obj.func, obj.attrname)
        if type(obj) in (np.ndarray, np.memmap) and _numpy_would_copy(obj):
            data = np.ascontiguousarray(obj).reshape(-1).view(np.uint8)
            return _as_array, (data, obj.dtype, obj.shape)
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented and obj.__module__ != "builtins":
            self.by_value.append(obj)
        return reduced

    def add(self, part: Any) -> None:
        """Pickle a part, then the classes that it brought, then None."""
        done = len(self.by_value)
        self.dump(part)
        while done < len(self.by_value):
            cls, done = self.by_value[done], done + 1
            self.dump((id(cls), cls, pytree_registration(cls)))
        self.dump(None)


def _numpy_would_copy(array: Any) -> bool:
    """Whether this is a large array that NumPy would put inside the pickle."""
    shareable = type(array) is np.ndarray and array.flags.forc and array.dtype.kind not in "VMm"
    return array.nbytes >= _SHARED_BYTES and not array.dtype.hasobject and not shareable


class Parcel:
    """The trainer's side. Its file is closed when it is collected, or by `close`."""

    def __init__(self, parts: list[tuple[str, Any]]) -> None:
        self.fd = segments.anonymous_file("pipeline")
        self.close = weakref.finalize(self, os.close, self.fd)
        self.close.atexit = False
        try:
            with open(self.fd, "wb", closefd=False) as file:
                self._classes = _write(file, parts)
        except BaseException:
            self.close()
            raise
        classes.register({id(cls): cls for cls in self._classes})


def _write(file: BinaryIO, parts: list[tuple[str, Any]]) -> list[type]:
    packer = _Packer(file)
    for name, part in parts:
        try:
            packer.add(part)
        except Exception as error:
            raise ConfigError(
                f"{name} cannot be pickled ({type(error).__name__}: {error}). Workers are other "
                "processes: open files, connections and locks on first use, not in __init__"
            ) from error
    start = file.tell()
    file.write(packer.pickles.getbuffer())
    index = file.tell()
    pickle.dump(([name for name, _ in parts], packer.spans), file)
    file.write(_TRAILER.pack(start, index))
    return packer.by_value


class UnpicklingFailed(Exception):
    """Its argument names the part, and its cause says why."""


def unpack(fd: int) -> Iterator[Any]:
    """Load the parts, each only when it is asked for."""
    data = memoryview(segments.attach(fd, private=True)).cast("B")
    start, index = _TRAILER.unpack(data[-_TRAILER.size :])
    names, spans = pickle.loads(data[index:])
    buffers = [data[offset : offset + size] for offset, size in spans]
    unpickler = pickle.Unpickler(io.BytesIO(data[start:index]), buffers=buffers)
    for name in names:
        try:
            part = unpickler.load()
            for token, cls, registration in iter(unpickler.load, None):
                classes.register({token: cls})
                if registration is not None:
                    register_pytree(cls, registration)
        except Exception as error:
            raise UnpicklingFailed(name) from error
        yield part
