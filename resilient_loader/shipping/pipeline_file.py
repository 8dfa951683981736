"""Pickled pipelines, in one anonymous file that every worker maps copy-on-write.

Large arrays stand outside the pickles, so workers share their pages, and so do the pipelines of
several data shards. The parts of a pipeline are pickled one after another, so that a failure, here
or in a worker, can be laid at one stage.
"""

import io
import os
import pickle
import threading
import weakref
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import xxhash

from resilient_loader.errors import ClosedError, ConfigError
from resilient_loader.shipping.pickling import SHARED_BYTES, PipelinePickler
from resilient_loader.shipping.settings import register_pytree
from resilient_loader.system import segments
from resilient_loader.system.processes import limit_advice
from resilient_loader.transport import classes
from resilient_loader.transport.encoding import ALIGNMENT

_Span = tuple[int, int]


class PipelineFile:
    """The trainer's side of the file, which only grows. `close` closes it, as collection does."""

    def __init__(self) -> None:
        self.fd = segments.anonymous_file("pipeline")
        self._close = weakref.finalize(self, os.close, self.fd)
        self._close.atexit = False
        self._lock = threading.RLock()
        self._arrays: dict[bytes, list[_Span]] = {}
        self._classes: list[type] = []  # kept alive, since their ids stand for them

    def close(self) -> None:
        with self._lock:  # or `pack` could write to whatever file gets the descriptor's number
            self._close()

    def pack(self, parts: list[tuple[str, Any]]) -> "PickledPipeline":
        with self._lock:
            if not self._close.alive:
                raise ClosedError
            try:
                return self._append(parts)
            except (OSError, MemoryError) as error:
                raise ConfigError(
                    f"the pipeline cannot be stored for the workers ({error!r})"
                    f"{limit_advice(error)}"
                ) from error

    def _append(self, parts: list[tuple[str, Any]]) -> "PickledPipeline":
        with open(self.fd, "wb", closefd=False) as file:
            file.seek(0, os.SEEK_END)
            writer = _ArrayWriter(file, self._arrays)
            packer = PipelinePickler(writer.keep_in_band)
            for name, part in parts:
                try:
                    packer.add(part)
                except Exception as error:
                    if limit_advice(error):
                        raise
                    raise ConfigError(
                        f"{name} cannot be pickled ({type(error).__name__}: {error}). Workers are "
                        "other processes: open files, connections and locks on first use"
                    ) from error
            pickles = file.tell(), file.write(packer.pickles.getbuffer())
            start = file.tell()
            index = file.write(pickle.dumps(([name for name, _ in parts], pickles, writer.spans)))
        self._classes += packer.by_value
        classes.register({id(cls): cls for cls in packer.by_value})
        return PickledPipeline(self, (start, index))


class PickledPipeline(NamedTuple):
    """One pipeline. `span` is the offset and the size of its index."""

    file: PipelineFile
    span: _Span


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
    """Its argument names the part, and its cause says why."""


def unpack(fd: int, span: _Span) -> Iterator[Any]:
    """Load a parcel's parts, each only when it is asked for."""
    data = memoryview(segments.attach(fd, private=True)).cast("B")

    def cut(span: _Span) -> memoryview:
        return data[span[0] : span[0] + span[1]]

    names, pickles, arrays = pickle.loads(cut(span))
    unpickler = pickle.Unpickler(io.BytesIO(cut(pickles)), buffers=map(cut, arrays))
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
