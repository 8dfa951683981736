"""Finds out whether records are read by seeking on an open file, which threads must not share.

Each branch of a dataset is read one record at a time, until it has given a few. If a file that
stays open has moved meanwhile, no two reads of the lane ever run at once. That holds unless the
user has chosen a count of threads other than grain's default.
"""

import collections
import contextlib
import gc
import io
import mmap
import threading
from collections.abc import Callable, Hashable
from typing import Any

import grain

from resilient_loader.pipelines.plan.stages import Stage
from resilient_loader.system import processes

_WATCHED_RECORDS = 3
_FILES = (io.IOBase.__mro__[1], mmap.mmap)  # not the abstract class, which is slow to test for
_ADVICE = (
    "Reading a record moves a file that stays open, so its records are read one at a time. If "
    "that code is safe on threads, ask for a count of them, as with ReadOptions(num_threads=8)."
)

Branch = frozenset[Hashable]
Guard = Callable[[int, Callable[[Any], Any], Any], Any]
"""Takes an index, a function that reads its element, and that function's argument."""


class HandleWatch:
    """Watches all the readers of one lane, since they may share a handle.

    Attributes:
        seeks: Whether a read has moved a file.
        unproven: The branches that have been read on a thread, and are not known to be safe.
    """

    def __init__(self, notify: Callable[[str, str], None]) -> None:
        self.seeks, self._notify = False, notify
        self.unproven: set[Branch] = set()
        self._safe: set[Branch] = set()
        self._given: collections.Counter[Branch] = collections.Counter()
        self._files: dict[Branch, _Offsets] = {}
        self._lock = threading.RLock()

    def guard(self, reader: Stage, sources_at: Callable[[int], list[Stage]]) -> Guard | None:
        """A guard for one `to_iter_dataset`'s reads. None if its threads are the user's choice."""
        if reader.threads != grain.ReadOptions().num_threads:
            return None
        branches = _branches(reader)
        everything = frozenset(branches.values())

        def guarded(index: int, read: Callable[[Any], Any], ticket: Any) -> Any:
            if not everything <= self._safe:
                own = {branches[one] for one in sources_at(index)} if len(everything) > 1 else ()
                if unknown := (own or everything) - self._safe:
                    return self._watch(set(unknown), read, ticket)
            return read(ticket)

        return guarded

    def _watch(self, branches: set[Branch], read: Callable[[Any], Any], ticket: Any) -> Any:
        self.unproven |= branches
        with self._lock:
            if self.seeks:
                return read(ticket)
            if branches - self._safe:
                before = next(filter(None, map(self._files.get, branches)), None)
                if before:
                    before.note()
                if (record := read(ticket)) is not None:
                    self._judge(branches, before)
                return record
        self.unproven -= branches
        return read(ticket)

    def _judge(self, branches: set[Branch], before: "_Offsets | None") -> None:
        # ArrayRecord leaves each file at an offset as it opens it, and then reads without one.
        opens_files = any(grain.sources.ArrayRecordDataSource in one for one in branches)
        if before and before.has_moved(counts_new_files=not (opens_files or self._safe)):
            self.seeks = True
            self._notify("one handle", _ADVICE)
        # Only now, since the first read may open and load anything.
        self._files |= dict.fromkeys(branches, before or _Offsets())
        self._given.update(branches)
        for branch in () if self.seeks else branches:
            if self._given[branch] >= _WATCHED_RECORDS:
                self._safe.add(branch)
                self.unproven.discard(branch)
                del self._files[branch]


def _branches(reader: Stage) -> dict[Stage, Branch]:
    """For each source, its class and the code of the stages above it. Shards have the same."""
    found: dict[Stage, frozenset[Any]] = collections.defaultdict(frozenset)
    for stage in reader.inputs[0].below():
        for leaf in (one for one in stage.below() if not one.inputs):
            found[leaf] |= {_code(stage) if stage.inputs else type(leaf.reader)}
    return found


def _code(stage: Stage) -> Any:
    function = vars(stage.node).get(stage.row.function, stage.node)
    function = getattr(function, "guards", function)
    function = getattr(function, "func", function)
    return getattr(function, "__code__", type(function))


class _Offsets:
    """The offsets of open descriptors, and of Python's files, which may be buffered or remote."""

    def __init__(self) -> None:
        self._files = [one for one in gc.get_objects() if issubclass(type(one), _FILES)]
        self.note()

    def note(self) -> None:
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
