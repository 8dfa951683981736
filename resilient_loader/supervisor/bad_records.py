"""Finds out whether one record is to blame for the failures at a position.

A record is bad only if it fails `max_attempts` times, a trial without it then makes the batch, and
it fails once more after that. An outage fails the trial, or passes the last try. A failure that is
not the record's counts on its own, so a stray fault does not undo the search.

A file is judged in the same way. An error that may pass first gets all of `retry_for`. Most other
errors never come here, since the worker drops their record by itself.
"""

from resilient_loader.core.messages import Reading, SupervisorOptions
from resilient_loader.core.positions import PLACE_BITS
from resilient_loader.events import FaultKind
from resilient_loader.supervisor.retries import Failure, Retries, Retry, quick_retry

# More failing records in a row than this are an outage. Each one that hangs costs a deadline.
_LONGEST_BAD_RUN = 16
_LONGEST_HANGING_RUN = 3
_MOST_SUSPECTS = 64  # in one batch


class BadRecordSearch(Retries):
    """The `Retries` of a lane that may skip records."""

    def __init__(self, options: SupervisorOptions, *, proven: bool) -> None:
        super().__init__(options, proven=proven)
        self._held: list[Failure] = []  # they do not count while a bad record may explain them
        self._blamed: Reading | None = None
        self._strikes = 0  # failures at that record since another was blamed
        self._changes_of_blame = 0
        self._trial_stalls = 0
        # The wait for a record has its own limits, so that a stray error after it is no last straw.
        self._wait, self._has_waited = Retries(options, proven=True), False
        self._convictable = False  # it has stood trial, and its neighbours could be read

    def failed(self, failure: Failure, now: float) -> Retry | None:
        record = failure.record
        if self.suspects and record is not None:
            return self._trial_failed(failure, record, now)
        convictable, self._convictable = self._convictable, False
        if convictable and record == self._blamed:
            return Retry(skip=record)
        self._note(failure)
        if record is not None and failure.retryable and not self._has_waited:
            if retry := self._wait.failed(failure, now):
                return retry
            self._has_waited = True
        if record is not None:
            return self._blame(failure, record, now)
        if self.attempts == 1:  # only the try after a failure says which record it reads
            self._held.append(failure)
            self._strikes = 1
            return Retry()
        return self._within_limits(failure, now)

    def replayed(self, seconds: float) -> None:
        super().replayed(seconds)
        self._wait.replayed(seconds)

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
        if changed and self._changes_of_blame >= 2 * self._options.max_attempts:
            return self._stop_holding(now)
        if self._strikes < self._options.max_attempts:
            return quick_retry(self._strikes)
        self.suspects = (record,)
        return Retry()

    def _trial_failed(self, failure: Failure, record: Reading, now: float) -> Retry | None:
        if (gap := _gap(self.suspects[-1], record)) is not None and gap <= 0:
            return self._within_limits(failure, now)  # it says nothing of the neighbours
        self._trial_stalls += failure.kind is FaultKind.STALLED
        run = self.suspects[-_LONGEST_BAD_RUN:]
        is_unbroken = _gap(run[0], record) == len(run) or all(one.is_file for one in run)
        outage = is_unbroken and len(run) == _LONGEST_BAD_RUN
        too_many = (
            len(self.suspects) >= _MOST_SUSPECTS or self._trial_stalls >= _LONGEST_HANGING_RUN
        )
        if not (outage or too_many):
            self.suspects += (record,)
            return Retry()
        self._held.append(failure)
        return self.trial_ended(readable=False, now=now)

    def _stop_holding(self, now: float) -> Retry | None:
        """Count the failures that were held back, since no one record is to blame."""
        *earlier, last = self._held
        self._held = []
        if self._has_waited:
            self._first_error_at = self._wait._first_error_at
        for failure in earlier:
            self._count(failure)
        return self._within_limits(last, now)


def _gap(first: Reading, second: Reading) -> int | None:
    """How many places lie between them, if they are records of one dataset."""
    assert first.place is not None and second.place is not None
    is_apart = first.stream != second.stream or (first.place ^ second.place) >> PLACE_BITS
    return None if is_apart or first.is_file or second.is_file else second.place - first.place
