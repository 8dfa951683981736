"""Pickled pipelines, in one anonymous file that every worker maps copy-on-write.

Large arrays stand outside the pickles, so workers share their pages, and so do the pipelines of
several data shards. The parts of a pipeline are pickled one after another, so that a failure, here
or in a worker, can be laid at one stage.
"""

import mmap
import os
import pickle
import threading
import weakref
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import xxhash

from resilient_loader.errors import ClosedError, ConfigError, PicklingError
from resilient_loader.shipping import modules, named_memory, pytrees
from resilient_loader.shipping.pickling import SHARED_BYTES, PipelinePickler, script_by_value
from resilient_loader.system import kernel, segments
from resilient_loader.system.processes import limit_advice
from resilient_loader.transport import classes
from resilient_loader.transport.channel import close_all
from resilient_loader.transport.encoding import ALIGNMENT

_Span = tuple[int, int]


class OpenFile:
    """Keeps descriptors open until it is collected: the file's, and those of named segments."""

    def __init__(self) -> None:
        self.fd = kernel.anonymous_file("pipeline")
        self.fds = [self.fd]
        weakref.finalize(self, close_all, self.fds).atexit = False


class PipelineFile:
    """The trainer's side of the file, which only grows."""

    def __init__(self) -> None:
        self._open: OpenFile | None = OpenFile()
        self._lock = threading.RLock()
        self._arrays: dict[bytes, list[_Span]] = {}
        self._classes: list[type] = []  # kept alive, since their ids stand for them

    def hold(self) -> OpenFile | None:
        """The file stays open for as long as the result is kept, even after `close`."""
        return self._open

    def close(self) -> None:
        self._open = None

    def pack(self, parts: list[tuple[str, Any]]) -> "PickledPipeline":
        with self._lock:
            if (held := self._open) is None:
                raise ClosedError
            try:
                with script_by_value():
                    return self._append(held, parts)
            except (OSError, MemoryError) as error:
                raise ConfigError(
                    f"the pipeline cannot be stored for the workers ({error!r})"
                    f"{limit_advice(error)}"
                ) from error

    def _append(self, opened: OpenFile, parts: list[tuple[str, Any]]) -> "PickledPipeline":
        with open(opened.fd, "wb", closefd=False) as file:
            file.seek(0, os.SEEK_END)
            writer = _ArrayWriter(file, self._arrays)
            pickler = PipelinePickler(writer.keep_in_band)
            for name, part in parts:
                try:
                    pickler.add(part)
                except Exception as error:
                    if limit_advice(error):
                        raise
                    raise PicklingError(
                        f"{name} cannot be pickled ({type(error).__name__}: {error}). Workers are "
                        "other processes: open files, connections and locks on first use"
                    ) from error
            held = {name: os.dup(fd) for name, fd in pickler.named_segments.items()}
            opened.fds += held.values()
            contents = _Contents(
                [name for name, _ in parts], file.tell(), writer.spans, os.getpid(), held
            )
            file.write(pickler.pickles.getbuffer())
            span = file.tell(), file.write(pickle.dumps(contents))
        self._classes += pickler.by_value
        classes.register({id(cls): cls for cls in pickler.by_value})
        return PickledPipeline(self, span, list(pickler.modules))


class PickledPipeline(NamedTuple):
    """One pipeline. `span` is the offset and the size of its `_Contents`."""

    file: PipelineFile
    span: _Span
    modules: list[str]


class _Contents(NamedTuple):
    names: list[str]
    pickles_offset: int
    arrays: list[_Span]
    trainer: int
    named_segments: dict[str, int]


class _ArrayWriter:
    def __init__(self, file: BinaryIO, written: dict[bytes, list[_Span]]) -> None:
        self.spans: list[_Span] = []
        self._file = file
        self._written = written
        # Each at most once, or equal arrays of one pipeline would become one.
        self._reusable = {digest: list(spans) for digest, spans in written.items()}

    def keep_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        with buffer.raw() as data:
            if data.nbytes < SHARED_BYTES:
                return True
            digest = xxhash.xxh3_128_digest(data)
            if self._reusable.get(digest):
                self.spans.append(self._reusable[digest].pop())
                return False
            self._file.write(bytes(-self._file.tell() % ALIGNMENT))
            self.spans.append((self._file.tell(), self._file.write(data)))
            self._written.setdefault(digest, []).append(self.spans[-1])
            return False


class UnpicklingFailed(Exception):
    """A part of the pipeline did not load. The argument names it, and the cause says why."""


def unpack(fd: int, span: _Span) -> Iterator[Any]:
    """In a worker, load a pipeline's parts, each only when it is asked for."""
    modules.keep_to_journal()
    data = memoryview(segments.attach(fd, private=True)).cast("B")

    def cut(span: _Span) -> memoryview:
        return data[span[0] : span[0] + span[1]]

    contents: _Contents = pickle.loads(cut(span))
    named_memory.open_through(contents.trainer, contents.named_segments)
    # A mapping of its own serves as the file, since `BytesIO` would copy the pickles.
    pickles = mmap.mmap(fd, 0, access=mmap.ACCESS_READ)
    pickles.seek(contents.pickles_offset)
    unpickler = pickle.Unpickler(pickles, buffers=map(cut, contents.arrays))
    for name in contents.names:
        try:
            part = unpickler.load()
            for token, cls, registration in iter(unpickler.load, None):
                classes.register({token: cls})
                if registration is not None:
                    pytrees.register(cls, registration)
        except Exception as error:
            raise UnpicklingFailed(name) from error
        yield part
