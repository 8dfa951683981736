"""How many batches a lane may be ahead of the trainer. There is no I/O and no clock here.

It is never fewer than the user's buffer and one batch in the making. Above that, the running lanes
of a loader share `BUDGET_BYTES` evenly.
"""

BUDGET_BYTES = 1 << 30
MOST_EXTRA_BATCHES = 64

_SETTLING_BATCHES = 16  # Start-up and the first reads say nothing of a lane's pace.
_STALL_FACTOR, _LEAST_STALL_SECONDS = 3, 0.02
_CALM_BATCHES = 1024
# A lane this quick is mostly passing messages, and more credit lets it pass them in bunches.
_QUICK_BATCH_SECONDS, _QUICK_BYTES = 0.004, 1 << 20
_QUICK_EXTRA_BATCHES = 13
_TIMED_BATCHES = 128


class LookAhead:
    """One lane's depth. `usual` is grain's: the user's buffer, and two batches more.

    Attributes:
        depth: The least at first, while the size of a batch is unknown.
        stalled: Whether the latest batch took far longer than those before it.
    """

    def __init__(self, usual: int) -> None:
        self._usual = usual
        self.depth = self._least = max(usual - 1, 1)
        self.stalled = False
        self._batches = self._deepened_at = self._for_stalls = self._for_speed = 0
        self._arrived_at = self._timed_from = self._pace = self._nbytes = 0.0
        self._affordable = 0

    def arrived(self, nbytes: int, *, lanes: int, running_since: float, now: float) -> None:
        """Note a batch that holds `nbytes`. The wait for a new worker's first one is no stall."""
        gap = now - self._arrived_at if self._arrived_at > running_since else 0.0
        self._batches, self._arrived_at = self._batches + 1, now
        self.stalled = (
            gap > _LEAST_STALL_SECONDS
            and gap > _STALL_FACTOR * self._pace
            and self._batches > _SETTLING_BATCHES
        )
        self._pace += (gap - self._pace) / min(self._batches, _SETTLING_BATCHES)
        if self._batches % _TIMED_BATCHES == 1:
            quick = now - self._timed_from < _TIMED_BATCHES * _QUICK_BATCH_SECONDS
            quick &= self._batches > 1 and nbytes <= _QUICK_BYTES
            self._for_speed, self._timed_from = quick * _QUICK_EXTRA_BATCHES, now
        if self._batches - self._deepened_at >= _CALM_BATCHES:
            self._for_stalls, self._deepened_at = self._for_stalls // 2, self._batches
        # Older, larger segments are still in use for a while, and the trainer holds one more.
        self._nbytes = max(nbytes, self._nbytes * 0.98, 1)
        self._affordable = int(BUDGET_BYTES / lanes / self._nbytes) - 1
        self._settle()

    def deepen(self) -> None:
        """The lane stood idle, for want of credit, while the trainer waited for another."""
        self._for_stalls = min(2 * self.depth, MOST_EXTRA_BATCHES)
        self._deepened_at = self._batches
        self._settle()

    def _settle(self) -> None:
        wanted = self._usual + max(self._for_stalls, self._for_speed)
        self.depth = max(min(wanted, self._affordable), self._least)
