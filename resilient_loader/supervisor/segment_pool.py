"""The bookkeeping of one lane's segments.

A segment is free, granted to the lane's worker, or lent to the trainer, and never two of these.
One that a worker did not hand back is dropped, never reused: that worker may not be dead.
"""

import collections
from collections.abc import Iterator

from resilient_loader.supervisor.actions import Action, Drop, Lend

_GRANULE_BYTES = 1 << 16
_RECENT_BATCHES = 64
_UNUSED_BATCHES = 1024


def _rounded(nbytes: int) -> int:
    return nbytes + -nbytes % _GRANULE_BYTES


class SegmentPool:
    def __init__(self, ids: Iterator[int], out: list[Action], *, enabled: bool) -> None:
        self._ids = ids
        self._out = out
        self._enabled = enabled
        self._nbytes = 0  # the size of new segments: enough for every recent batch
        self._recent = self._recent_nbytes = 0
        self._sizes: dict[int, int] = {}
        self._free: list[int] = []
        self._delivered = 0
        self._unused = 0  # the fewest that were free since spare ones were last dropped
        self._lent: set[int] = set()
        self._granted: collections.deque[int | None] = collections.deque()

    @property
    def grants(self) -> int:
        return len(self._granted)

    def grant(self, worker: int) -> None:
        self._granted.append(self._lend(worker, resized=False))

    def resize(self, worker: int, nbytes: int) -> None:
        """Replace the oldest grant, which is the one in use, by one that holds `nbytes`."""
        if nbytes > self._nbytes:
            # Headroom, or batches that grow slowly would each need a new segment.
            nbytes += nbytes // 4 if self._nbytes else 0
            self._nbytes = _rounded(nbytes)
        self._drop(self._granted[0])
        self._granted[0] = self._lend(worker, resized=True)

    def deliver(self, used: int | None, nbytes: int) -> None:
        self._recent_nbytes, self._recent = max(self._recent_nbytes, nbytes), self._recent + 1
        if self._recent == _RECENT_BATCHES:
            # Or one outsize batch would keep every segment at its size for good.
            if 4 * _rounded(self._recent_nbytes) <= self._nbytes:
                self._nbytes = _rounded(self._recent_nbytes)
            self._recent = self._recent_nbytes = 0
        self._delivered += 1
        if self._delivered % _UNUSED_BATCHES == 0:
            # Those at the bottom have lain unused all this time, as when look-ahead has shrunk.
            for _ in range(self._unused):
                self._drop(self._free.pop(0))
            self._unused = len(self._free)
        segment = self._granted.popleft()
        if used is not None:
            self._lent.add(used)
        elif segment is not None:
            self._free.append(segment)

    def release(self, segment: int) -> None:
        if segment in self._lent:
            self._lent.remove(segment)
            self._free.append(segment)

    def retire(self, segment: int) -> None:
        if segment in self._lent:
            self._lent.remove(segment)
            self._drop(segment)

    def revoke(self) -> None:
        while self._granted:
            self._drop(self._granted.pop())

    def close(self) -> None:
        """Drop all. What the trainer holds stays mapped there, and is never written again."""
        for segment in list(self._sizes):
            self._drop(segment)
        self._free.clear()
        self._lent.clear()
        self._granted.clear()

    def _lend(self, worker: int, *, resized: bool) -> int | None:
        while self._free and self._sizes[self._free[-1]] != self._nbytes:
            self._drop(self._free.pop())
        segment = None
        if self._free:
            segment = self._free.pop()  # the latest, which is the likeliest to be in cache
        elif self._enabled and self._nbytes:
            segment = next(self._ids)
            self._sizes[segment] = self._nbytes
        self._unused = min(self._unused, len(self._free))
        self._out.append(Lend(worker, segment, self._nbytes, resized))
        return segment

    def _drop(self, segment: int | None) -> None:
        if segment is not None:
            del self._sizes[segment]
            self._out.append(Drop(segment))
