"""How long to wait before trying again."""

from resilient_loader.core.messages import SupervisorOptions

_FIRST_DELAY_SECONDS = 0.05
_LONGEST_DELAY_SECONDS = 10.0


def backoff(failures: int, longest: float = _LONGEST_DELAY_SECONDS) -> float:
    """The seconds to wait: none after the first failure, and then a time that doubles."""
    if failures < 2:
        return 0.0
    return min(_FIRST_DELAY_SECONDS * 2.0 ** min(failures - 2, 30), longest)


class Restarts:
    """The tries at a supervisor or a template since one last did its work."""

    def __init__(self, options: SupervisorOptions) -> None:
        self._options = options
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
        waits = not started and self._has_worked and now - self._first_at < self._options.retry_for
        return (
            backoff(self.failures) if waits or self.failures < self._options.max_attempts else None
        )
