"""Pickles the parts of a pipeline, including some that cloudpickle alone would refuse or copy."""

import contextlib
import functools
import io
import linecache
import mmap
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import numpy as np
from absl import flags

from resilient_loader.shipping import modules, named_memory, pytrees
from resilient_loader.shipping.script import SPAWNED_NAME, main_script
from resilient_loader.system import kernel

SHARED_BYTES = 4096
"""Arrays of this size or more stay outside the pickle."""


class PipelinePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles parts one after another with one memo. `keep_in_band` is offered each array.

    `modules` are those that unpickling may import.
    """

    def __init__(self, keep_in_band: Callable[[pickle.PickleBuffer], bool]) -> None:
        self.pickles = io.BytesIO()
        self.by_value: list[type] = []
        self.modules: dict[str, None] = {}
        self._texts = functools.cache(_text_in_use)  # one object, and so one copy in the pickle
        self.named_segments: dict[str, int] = {}
        super().__init__(self.pickles, pickle.HIGHEST_PROTOCOL, keep_in_band)

    def reducer_override(self, obj: Any) -> Any:
        if issubclass(type(obj), types.ModuleType):
            self.modules[obj.__name__] = None
        elif issubclass(type(obj), type | types.FunctionType):
            self.modules[str(obj.__module__)] = None
        if obj is flags.FLAGS:
            return _global_flags, ()
        if type(obj) is functools.cached_property:  # it holds a lock on Python 3.11
            return _cached_property, (obj.func, obj.attrname)
        if type(obj) is types.CodeType:
            path = obj.co_filename
            return _located, (*self.dispatch_table[types.CodeType](obj), path, self._texts(path))
        if type(obj) in (np.ndarray, np.memmap) and obj.nbytes >= SHARED_BYTES:
            return _by_file(obj) or _as_bytes(obj) or NotImplemented
        if segment := named_memory.held_by(obj):
            self.named_segments.update([segment])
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
            found = pytrees.registrations({cls}.__contains__) if pytrees.is_registered(cls) else {}
            self.dump((id(cls), cls, found.get(cls)))
        self.dump(None)


@contextlib.contextmanager
def script_by_value() -> Iterator[None]:
    """cloudpickle sends what the main script defines by value, but not under its spawned name."""
    main = sys.modules["__main__"]
    renamed = (
        main.__name__ == SPAWNED_NAME
        and SPAWNED_NAME not in cloudpickle.cloudpickle.list_registry_pickle_by_value()
    )
    if renamed:
        cloudpickle.register_pickle_by_value(main)
    try:
        yield
    finally:
        if renamed:
            cloudpickle.unregister_pickle_by_value(main)


def _global_flags() -> Any:
    return flags.FLAGS


def _cached_property(function: Any, name: str) -> Any:
    descriptor = functools.cached_property(function)
    descriptor.attrname = name
    return descriptor


def _text_in_use(path: str) -> str | None:
    """The running text of the script, a user's module or a notebook's cell, whatever is on disk."""
    if (script := main_script()) and script.path == os.path.abspath(path):
        return script.text
    entry: Any = linecache.cache.get(path, ())
    is_a_cell = len(entry) > 1 and entry[1] is None  # it has no time
    return "".join(entry[2]) if is_a_cell else modules.text_in_trainer(path)


def _located(
    build: Callable[..., types.CodeType], args: Any, path: str, text: str | None
) -> types.CodeType:
    """Code with the file name that cloudpickle drops, and the lines that a traceback needs.

    Without those, brackets keep grain from parsing the file to name a stage: it may have changed.
    """
    if text is None:
        path = f"<{path.strip('<>')}>"
    else:
        modules.show_as(path, text)
    return build(*args).replace(co_filename=path)


def _as_bytes(array: Any) -> Any:
    """Reduce to bytes an array that NumPy would put inside the pickle."""
    shareable = type(array) is np.ndarray and array.flags.forc and array.dtype.kind not in "VMm"
    if shareable or array.dtype.hasobject:
        return None
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return _from_bytes, (data, array.dtype, array.shape)


def _from_bytes(data: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    return data.view(dtype).reshape(shape)


def _by_file(array: Any) -> Any:
    """Reduce a view of an `np.memmap` to its file, which may be far larger than memory."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap) or root.mode == "c" or not root.filename:
        return None
    path, head = os.fspath(root.filename), root.reshape(-1, order="A")[:SHARED_BYTES].tobytes()
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if os.pread(file.fileno(), len(head), root.offset) != head:
                return None  # another file has taken its name
    except OSError:
        return None
    offset = root.offset + array.ctypes.data - root.ctypes.data
    return _from_file, (
        (path, status.st_ino, array.flags.writeable),
        array.shape,
        array.dtype,
        offset,
        array.strides,
    )


def _from_file(
    file: tuple[str, int, bool], shape: Any, dtype: Any, offset: int, strides: Any
) -> Any:
    return np.ndarray(shape, dtype, _mapped(*file), offset, strides)


@functools.cache
def _mapped(path: str, inode: int, writeable: bool) -> Any:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_ino != inode:
            raise ValueError(f"{path} has been replaced since the pipeline mapped it")
        protection = mmap.PROT_READ | mmap.PROT_WRITE * writeable
        # Or the kernel refuses a writable private mapping that is larger than memory.
        return mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | kernel.MAP_NORESERVE, protection)
