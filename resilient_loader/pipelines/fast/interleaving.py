"""An interleave that takes a row straight from a file, if that has one in memory."""

from typing import Any

from resilient_loader.pipelines.plan.mends import InterleaveIterator


class DirectInterleave(InterleaveIterator):
    _next_index_in_cycle: int

    def __next__(self) -> Any:
        slot = self._next_index_in_cycle
        ready = getattr(self._iterators_in_use[slot], "ready", None)
        if not ready:
            return super().__next__()
        self._next_index_in_cycle = (slot + 1) % self._cycle_length
        return ready.pop()
