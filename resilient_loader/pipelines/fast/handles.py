"""Finds out whether records are read by seeking on an open file, which threads must not share.

The first few reads that go to threads are waited for, one at a time. If a file that stays open has
moved meanwhile, no two reads ever run at once. That holds unless the user has chosen a count of
threads other than grain's default.
"""

import concurrent.futures
import contextlib
import gc
import io
import mmap
import threading
from collections.abc import Callable
from typing import Any

import grain

from resilient_loader.core.reading import ReaderOptions
from resilient_loader.pipelines.stages.plan import Plan
from resilient_loader.replay.probe import representatives
from resilient_loader.system import processes

_WATCHED_READS = 3
_FILES = (io.IOBase.__mro__[1], mmap.mmap)  # not the abstract class, which is slow to test for
_ADVICE = (
    "Reading a record moves a file that stays open, so its records are read one at a time. If "
    "that code is safe on threads, ask for a count of them, as with ReadOptions(num_threads=8)."
)


class HandleWatch:
    """Of the `MapDataset` of one reader. `seeks` is what has been found."""

    def __init__(self, dataset: Any, options: Any, reading: ReaderOptions) -> None:
        self.seeks = False
        self._dataset, self._reading = dataset, reading
        self._left = _WATCHED_READS * (options.num_threads == grain.ReadOptions().num_threads)
        self._before: _Offsets | None = None

    def submitted(self, wait: Callable[[], object]) -> None:
        """Call it for each read that is handed to a thread, before the next is."""
        if not self._left:
            return
        wait()
        self._left -= 1
        if self._before is None:  # only now, since the first read may open and load anything
            self._before = _Offsets()
        if not self._left:
            self.seeks, self._before = self._has_moved(self._before), None
            if self.seeks:
                self._reading.notify("one handle", _ADVICE)

    def _has_moved(self, before: "_Offsets") -> bool:
        sources = [source.reader for source in Plan(self._dataset).sources]
        # ArrayRecord leaves each file at an offset as it opens it, and then reads without one.
        has_records = any(type(one) is grain.sources.ArrayRecordDataSource for one in sources)
        if before.has_moved(counts_new_files=not has_records):
            return True
        # Those reads may have missed a source of a mixture. An indexed one can be read at will.
        for source in representatives(sources) if sources[1:] else ():
            if self._reading.verdict_on(type(source).__name__) not in ("indexed", "random"):
                continue
            with contextlib.suppress(Exception):
                source[0]
                before = _Offsets()
                source[1]
                if before.has_moved(counts_new_files=False):
                    return True
        return False


class _Offsets:
    """Of the open descriptors, and of Python's files: those may be buffered, or in a bucket."""

    def __init__(self) -> None:
        self._files = [one for one in gc.get_objects() if issubclass(type(one), _FILES)]
        self._offsets = self._read()

    def _read(self) -> dict[object, int]:
        offsets: dict[object, int] = {**processes.read_offsets()}  # type: ignore[dict-item]
        for file in self._files:
            with contextlib.suppress(Exception):  # it is closed, or cannot tell
                is_read = isinstance(file, mmap.mmap) or (file.readable() and file.seekable())
                if is_read and not isinstance(file, io.TextIOBase):
                    offsets[id(file)] = file.tell()
        return offsets

    def has_moved(self, *, counts_new_files: bool) -> bool:
        return any(
            offset != self._offsets.get(file, 0 if counts_new_files else offset)
            for file, offset in self._read().items()
        )


class WatchedExecutor:
    """Stands in for that of grain's own reader. It keeps its threads, which a source may know."""

    def __init__(self, executor: concurrent.futures.Executor, watch: HandleWatch) -> None:
        self._executor, self._watch, self._lock = executor, watch, threading.Lock()
        self.shutdown = executor.shutdown

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._watch.seeks:
            return self._executor.submit(self._alone, function, *arguments)
        future = self._executor.submit(function, *arguments)
        self._watch.submitted(future.exception)
        return future

    def _alone(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._lock:
            return function(*arguments)


def watch_grains_reader(reader: Any, reading: ReaderOptions) -> Any:
    if hasattr(reader, "_executor"):
        watch = HandleWatch(reader._map_parent, reader._read_options, reading)
        reader._executor = WatchedExecutor(reader._executor, watch)
    return reader
