"""Whether, and when, to try one position again, and whether a record is to blame.

A record is bad only if it fails `max_attempts` times, a trial without it then makes the
batch, and it fails once more after that. An outage fails the trial, or passes the last try.
A failure that is not the record's counts on its own, so a stray fault does not undo the search.
"""

import math
from typing import NamedTuple

from resilient_loader.core.messages import Reading, SupervisorOptions
from resilient_loader.events import FaultKind

_FIRST_DELAY_SECONDS = 0.05
_QUICK_DELAY_SECONDS = 0.2
_LONGEST_DELAY_SECONDS = 10.0
# More failing records in a row than this are an outage. Each one that hangs costs a deadline.
_LONGEST_BAD_RUN = 16
_LONGEST_HANGING_RUN = 3
_MOST_SUSPECTS = 64  # in one batch
# Data that keeps ending early, with no error, has more likely shrunk than gone away for a while.
_LONGEST_SHORT_SECONDS = 30.0


class Failure(NamedTuple):
    kind: FaultKind
    record: Reading | None
    retryable: bool = False
    short: bool = False


class Retry(NamedTuple):
    delay_seconds: float = 0.0
    skip: Reading | None = None


def backoff(failures: int, longest: float = _LONGEST_DELAY_SECONDS) -> float:
    """No wait after the first failure, then one that doubles."""
    if failures < 2:
        return 0.0
    return min(_FIRST_DELAY_SECONDS * 2.0 ** min(failures - 2, 30), longest)


class Restarts:
    """The tries at a supervisor or a template since one last did its work."""

    def __init__(self, limits: SupervisorOptions) -> None:
        self._limits = limits
        self._has_worked = False
        self._first_at = 0.0
        self.failures = 0

    def worked(self) -> None:
        self._has_worked, self.failures = True, 0

    def failed(self, now: float, *, started: bool) -> float | None:
        """Return the seconds to wait before the next try, or None to give up."""
        if not self.failures:
            self._first_at = now
        self.failures += 1
        # A machine that is out of processes or descriptors is waited out, as an outage is.
        waits = not started and self._has_worked and now - self._first_at < self._limits.retry_for
        return (
            backoff(self.failures) if waits or self.failures < self._limits.max_attempts else None
        )


class Retries:
    """The failures at one position. Progress calls for a new one."""

    def __init__(self, limits: SupervisorOptions, *, proven: bool) -> None:
        self._limits = limits
        self._proven = proven
        self.attempts = 0
        self.suspects: tuple[int, ...] = ()
        self._stalls = 0
        self._crashes = 0
        self._errors = 0
        self._first_error_at: float | None = None
        self._held: list[Failure] = []  # they do not count while a bad record may explain them
        self._blamed: Reading | None = None
        self._strikes = 0  # failures at that record since another was blamed
        self._changes_of_blame = 0
        self._trial_stalls = 0
        self._convictable = False  # it has stood trial, and its neighbours could be read

    @property
    def stall_timeout(self) -> float:
        doublings = min(self._stalls, self._limits.max_attempts - 1, 30)
        return self._limits.stall_timeout * 2.0**doublings

    def forgive(self) -> None:
        """A fast-forward has got further than any before it."""
        self._crashes, self._errors, self._first_error_at = 0, 0, None

    def failed(self, failure: Failure, now: float) -> Retry | None:
        """Return how to try again, or None to give up."""
        record = failure.record
        if self.suspects and record is not None:
            return self._trial_failed(failure, record, now)
        convictable, self._convictable = self._convictable, False
        if convictable and record == self._blamed:
            return Retry(skip=record)
        self.attempts += 1
        self._stalls += failure.kind is FaultKind.STALLED
        if self._limits.skipping and record is not None:
            return self._blame(failure, record, now)
        if self._limits.skipping and self.attempts == 1:
            # Only the try after a failure says which record it reads.
            self._held.append(failure)
            self._strikes = 1
            return Retry()
        return self._within_limits(failure, now)

    def trial_ended(self, *, readable: bool, now: float) -> Retry | None:
        self.suspects, self._trial_stalls, self._convictable = (), 0, readable
        return Retry() if readable else self._stop_holding(now)

    def _blame(self, failure: Failure, record: Reading, now: float) -> Retry | None:
        self._held.append(failure)
        previous, self._blamed = self._blamed, record
        changed = previous not in (None, record)
        self._strikes = 1 if changed else self._strikes + 1
        self._changes_of_blame += changed
        # One stray fault takes the blame off a bad record and back again: two changes.
        if changed and self._changes_of_blame >= 2 * self._limits.max_attempts:
            return self._stop_holding(now)
        if self._strikes < self._limits.max_attempts:
            return Retry(backoff(self._strikes, _QUICK_DELAY_SECONDS))
        assert record.place is not None
        self.suspects = (record.place,)
        return Retry()

    def _trial_failed(self, failure: Failure, record: Reading, now: float) -> Retry | None:
        if record.place is None or record.place <= self.suspects[-1]:
            return self._within_limits(failure, now)  # it says nothing of the neighbours
        self._trial_stalls += failure.kind is FaultKind.STALLED
        run = self.suspects[-_LONGEST_BAD_RUN:]
        outage = len(run) == record.place - run[0] == _LONGEST_BAD_RUN
        too_many = (
            len(self.suspects) >= _MOST_SUSPECTS or self._trial_stalls >= _LONGEST_HANGING_RUN
        )
        if not (outage or too_many):
            self.suspects += (record.place,)
            return Retry()
        self._held.append(failure)
        return self.trial_ended(readable=False, now=now)

    def _stop_holding(self, now: float) -> Retry | None:
        """No one record is to blame, so the failures count after all."""
        *earlier, last = self._held
        self._held = []
        for failure in earlier:
            self._count(failure)
        return self._within_limits(last, now)

    def _count(self, failure: Failure) -> None:
        self._crashes += failure.kind is not FaultKind.RAISED
        self._errors += failure.retryable

    def _within_limits(self, failure: Failure, now: float) -> Retry | None:
        limits = self._limits
        self._count(failure)
        if failure.retryable and self._proven:
            if self._first_error_at is None:
                self._first_error_at = now
            seconds = min(limits.retry_for, _LONGEST_SHORT_SECONDS if failure.short else math.inf)
            if (left := self._first_error_at + seconds - now) > 0:
                return Retry(min(backoff(self._errors), left))
        if failure.kind is not FaultKind.RAISED:
            again = self._crashes < limits.max_attempts
            return Retry(backoff(self._crashes, _QUICK_DELAY_SECONDS)) if again else None
        if not failure.retryable or (self._proven and not limits.retry_for):
            return None
        # Also when the time is up: one slow try, such as a fast-forward, may have taken all of it.
        again = self._errors < limits.max_attempts
        return Retry(backoff(self._errors, _QUICK_DELAY_SECONDS)) if again else None
