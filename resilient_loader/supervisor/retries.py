"""Whether, and when, to try one position again."""

import math
from typing import NamedTuple

from resilient_loader.core.messages import Reading, SupervisorOptions
from resilient_loader.core.restarts import backoff
from resilient_loader.events import FaultKind

_QUICK_DELAY_SECONDS = 0.2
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


def quick_retry(failures: int) -> Retry:
    return Retry(backoff(failures, _QUICK_DELAY_SECONDS))


class Retries:
    """The failures at one position. Progress calls for a new one."""

    def __init__(self, options: SupervisorOptions, *, proven: bool) -> None:
        self._options = options
        self.proven = proven
        self.attempts = 0
        self.suspects: tuple[Reading, ...] = ()
        self._stalls = 0
        self._crashes = 0
        self._errors = 0
        self._first_error_at: float | None = None

    @property
    def stall_timeout(self) -> float:
        doublings = min(self._stalls, self._options.max_attempts - 1, 30)
        return self._options.stall_timeout * 2.0**doublings

    def forgive(self) -> None:
        """A fast-forward has got further than any before it."""
        self._crashes, self._errors, self._first_error_at = 0, 0, None

    def replayed(self, seconds: float) -> None:
        """A replay has read records. That proves the source, and uses up none of `retry_for`."""
        self.proven = True
        if self._first_error_at is not None:
            self._first_error_at += seconds

    def failed(self, failure: Failure, now: float) -> Retry | None:
        """Return how to try again, or None to give up."""
        self._note(failure)
        return self._within_limits(failure, now)

    def _note(self, failure: Failure) -> None:
        self.attempts += 1
        self._stalls += failure.kind is FaultKind.STALLED

    def _count(self, failure: Failure) -> None:
        self._crashes += failure.kind is not FaultKind.RAISED
        self._errors += failure.retryable

    def _within_limits(self, failure: Failure, now: float) -> Retry | None:
        options = self._options
        self._count(failure)
        if failure.retryable and self.proven:
            if self._first_error_at is None:
                self._first_error_at = now
            seconds = min(options.retry_for, _LONGEST_SHORT_SECONDS if failure.short else math.inf)
            if (left := self._first_error_at + seconds - now) > 0:
                return Retry(min(backoff(self._errors), left))
        if failure.kind is not FaultKind.RAISED:
            again = self._crashes < options.max_attempts
            return quick_retry(self._crashes) if again else None
        if not failure.retryable or (self.proven and not options.retry_for):
            return None
        # Also when the time is up: one slow try may have taken all of it.
        again = self._errors < options.max_attempts
        return quick_retry(self._errors) if again else None
