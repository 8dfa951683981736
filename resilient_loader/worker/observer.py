"""After a failure, tells the supervisor which record is being read, in case it fails again."""

from collections.abc import Callable

from resilient_loader.core import messages as p
from resilient_loader.core.reading import Watch

# A crash may have come from a record this far ahead, on one of grain's reader threads.
_READ_AHEAD_RECORDS = 512
# Each report counts as progress, so a filter that drops everything must not report for ever.
_MOST_RECORDS = 100_000


def _names_a_key(skip: p.Skip) -> bool:
    return skip.lasting and not skip.key.startswith("index ")


class RecordObserver:
    def __init__(self, job: p.Job, send: Callable[[object], None]) -> None:
        self._send = send
        self._resumed = False
        self._reported = 0
        self.watch = Watch(
            skipped=frozenset({*(skip.place for skip in job.position.skipped), *job.suspects}),
            skipped_keys={s.key: s.place for s in job.position.skipped if _names_a_key(s)},
            report=self._report if job.careful else None,
            alone=job.limits.skipping,
        )

    @property
    def has_read(self) -> bool:
        return self._reported > 0

    def resumed(self) -> None:
        """The replay is over. Its records were delivered once, so they cannot be dropped now."""
        self._resumed = True

    def batch_made(self) -> None:
        if not self.watch.alone or self._reported > _READ_AHEAD_RECORDS:
            self.watch.report = None

    def _report(self, place: int | None, key: str) -> None:
        if not self._resumed:
            return
        self._reported += place is not None
        if self._reported > _MOST_RECORDS:
            self.watch.report = None
            self._send(p.Reading(None))
        else:
            self._send(p.Reading(place, key))
