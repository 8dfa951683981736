"""The worker's part in skipping bad records: it leaves them out, and says which one it reads."""

from collections.abc import Callable

from resilient_loader.core import messages as p
from resilient_loader.core.reading import RecordObserver

# A crash may have come from a record this far ahead, on one of grain's reader threads.
_READ_AHEAD_RECORDS = 512
# Each report counts as progress, so a filter that drops everything must not report for ever.
_MOST_RECORDS = 100_000


class BadRecordObserver(RecordObserver):
    """It reports only after a failure, in case that happens again."""

    def __init__(self, job: p.Job, send: Callable[[object], None]) -> None:
        skips = job.position.skipped
        super().__init__(
            skipped=frozenset({*(skip.place for skip in skips), *job.suspects}),
            # A record whose key is not known is named by its place, which holds for one epoch.
            skipped_keys={
                s.key: s.place for s in skips if s.lasting and not s.key.startswith("index ")
            },
            report=self._report if job.careful else None,
            alone=job.options.skipping,
        )
        self._send = send
        self._resumed = False
        self._reported = 0
        self._reading = p.Reading(None)

    @property
    def has_read(self) -> bool:
        return self._reported > 0

    def resumed(self) -> None:
        """The replay is over. Its records were delivered once, so they cannot be dropped now."""
        self._resumed = True

    def batch_made(self) -> None:
        if not self.alone or self._reported > _READ_AHEAD_RECORDS:
            self.report = None

    def before_varying_stage(self) -> None:
        if self.report and self._reading.key and self._reading.lasting:
            self._reading = self._reading._replace(lasting=False)
            self._send(self._reading)

    def _report(self, place: int | None, key: str) -> None:
        if not self._resumed:
            return
        self._reported += place is not None
        if self._reported > _MOST_RECORDS:
            self.report = None
            self._send(p.Reading(None))
        else:
            self._reading = p.Reading(place, key)
            self._send(self._reading)
