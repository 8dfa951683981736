"""Whether, and when, to try one position again, and whether a record is to blame.

A record is bad only if it fails `max_attempts` times, a trial without it then reads the records
after it, and it fails once more after that. An outage fails the trial, or passes the last try.
"""

from typing import NamedTuple

from resilient_loader.events import FaultKind
from resilient_loader.protocol import Limits, Reading

_FIRST_DELAY_SECONDS = 0.05
_QUICK_DELAY_SECONDS = 0.2
_LONGEST_DELAY_SECONDS = 10.0
# More failing records in a row than this are an outage. Each one that hangs costs a deadline.
_LONGEST_BAD_RUN = 16
_LONGEST_HANGING_RUN = 3


class Failure(NamedTuple):
    kind: FaultKind
    record: Reading | None
    retryable: bool = False


class Retry(NamedTuple):
    delay_seconds: float = 0.0
    skip: Reading | None = None


def backoff(failures: int, longest: float = _LONGEST_DELAY_SECONDS) -> float:
    """No wait after the first failure, then one that doubles."""
    if failures < 2:
        return 0.0
    return min(_FIRST_DELAY_SECONDS * 2.0 ** min(failures - 2, 30), longest)


class Retries:
    """The failures at one position. Progress calls for a new one."""

    def __init__(self, limits: Limits, *, proven: bool) -> None:
        self._limits = limits
        self._proven = proven
        self.attempts = 0
        self.suspects: tuple[int, ...] = ()
        self._crashes = 0
        self._stalls = 0
        self._first_error_at: float | None = None
        self._last = Failure(FaultKind.DIED, None)
        self._strikes = 0  # failures in a row at the record of `_last`
        self._records_blamed = 0
        self._accused: tuple[int, ...] = ()

    @property
    def stall_timeout(self) -> float:
        doublings = min(self._stalls, self._limits.max_attempts - 1, 30)
        return self._limits.stall_timeout * 2.0**doublings

    def forgive_crashes(self) -> None:
        self._crashes = 0

    def failed(self, failure: Failure, now: float) -> Retry | None:
        """Return how to try again, or None to give up."""
        if self.suspects:
            return self._trial_failed(failure, now)
        accused, self._accused = self._accused, ()
        record, previous, self._last = failure.record, self._last.record, failure
        if record is not None and record.place in accused:
            return Retry(skip=record)
        self.attempts += 1
        self._crashes += failure.kind is not FaultKind.RAISED
        self._stalls += failure.kind is FaultKind.STALLED
        self._strikes = self._strikes + 1 if previous in (None, record) else 1
        self._records_blamed += previous != record
        if not self._limits.skipping:
            return self._within_limits(failure, now)
        if record is None or record.place is None:
            # Only the try after a failure says which record it reads.
            return Retry() if self.attempts == 1 else self._within_limits(failure, now)
        if self._strikes >= self._limits.max_attempts:
            self.suspects = (record.place,)
            return Retry()
        if self._records_blamed > self._limits.max_attempts:
            return self._within_limits(failure, now)
        return Retry(backoff(self._strikes, _QUICK_DELAY_SECONDS))

    def trial_ended(self, *, readable: bool, now: float) -> Retry | None:
        suspects, self.suspects = self.suspects, ()
        if not readable:
            return self._within_limits(self._last, now)
        self._accused = suspects
        return Retry()

    def _trial_failed(self, failure: Failure, now: float) -> Retry | None:
        place = failure.record.place if failure.record else None
        longest = _LONGEST_HANGING_RUN if failure.kind is FaultKind.STALLED else _LONGEST_BAD_RUN
        if place is not None and place > self.suspects[-1] and len(self.suspects) < longest:
            self.suspects += (place,)
            return Retry()
        return self.trial_ended(readable=False, now=now)

    def _within_limits(self, failure: Failure, now: float) -> Retry | None:
        limits = self._limits
        if failure.kind is not FaultKind.RAISED:
            again = self._crashes < limits.max_attempts
            return Retry(backoff(self._crashes, _QUICK_DELAY_SECONDS)) if again else None
        if not failure.retryable:
            return None
        if not self._proven:
            again = self.attempts < limits.max_attempts
            return Retry(backoff(self.attempts, _QUICK_DELAY_SECONDS)) if again else None
        if self._first_error_at is None:
            self._first_error_at = now
        left = self._first_error_at + limits.retry_for - now
        return Retry(min(backoff(self.attempts), left)) if left > 0 else None
