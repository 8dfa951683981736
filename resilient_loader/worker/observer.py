"""The worker's part in skipping bad data: it leaves it out, and says which record it reads."""

import collections
import functools
import threading
from collections.abc import Callable

from resilient_loader.core import messages as p
from resilient_loader.core.positions import Skip
from resilient_loader.core.reading import ErrorLocation, RecordObserver
from resilient_loader.errors import WorkerFailedError
from resilient_loader.transport import exceptions

# A crash may have come from a record this far ahead, on one of grain's reader threads.
_READ_AHEAD_RECORDS = 512
# Each report counts as progress, so a filter that drops everything must not report for ever.
_MOST_RECORDS = 100_000
_MOST_ROUNDS = 64  # of the skipped files, while no other file is opened


class NothingLeft(WorkerFailedError):
    """A source that repeats has only skipped files, and would go round them for ever."""


class BadRecordObserver(RecordObserver):
    """The observer of a whole lane. It reports only after a failure, in case that happens again."""

    def __init__(self, job: p.Job, send: Callable[[object], None]) -> None:
        trials = (Skip(cause="", **one._asdict()) for one in job.suspects)
        skips = (*job.position.skipped, *(one._replace(lasting=False) for one in trials))
        self._by_stream: dict[str, list[Skip]] = collections.defaultdict(list)
        for skip in skips:
            self._by_stream[skip.stream].append(skip)
        self._keys = {skip.key for skip in job.position.skipped if not skip.is_file}
        self._files = sum(skip.is_file for skip in skips)
        report = functools.partial(self._report, "", 0) if job.careful else None
        super().__init__(report=report, alone=job.options.skipping, is_replaying=True)
        self._leave_out(self, "", 0)
        self._send, self._suspects, self._options = send, job.suspects, job.options
        self._reported, self._most_reported = 0, _MOST_RECORDS
        self._passed = [0, 0]  # records of skipped files, and whole ones
        self._reading = p.Reading(None)
        self._reporting: list[RecordObserver] = [self]
        self._lock = threading.Lock()
        self._streams_read: set[str] = set()

    @property
    def is_active(self) -> bool:
        return bool(self.report or self._by_stream)

    def of(self, stream: str, base: int = 0) -> RecordObserver:
        own = _StreamObserver(self, stream)
        self._leave_out(own, stream, base)
        with self._lock:  # an interleave opens its datasets on a thread
            if self.report:
                own.report = functools.partial(self._report, stream, base)
                self._reporting.append(own)
        return own

    def _leave_out(self, observer: RecordObserver, stream: str, base: int) -> None:
        observer.skips = skips = list(self._by_stream.get(stream, ()))
        records = [skip for skip in skips if not skip.is_file]
        # Never empty if there is any skip. No record has a place below zero.
        observer.skipped = {-1 if s.is_file else s.place - base for s in skips}
        # A record whose key is not known is named by its place, which holds for one epoch.
        lasting = (s for s in records if s.lasting and not s.key.startswith("index "))
        observer.skipped_keys = {skip.key: skip.place - base for skip in lasting}
        files = sorted((skip for skip in skips if skip.is_file), reverse=True)
        observer.base = base
        observer.skipped_files = {skip.key: skip.place for skip in files}

    def add(self, skip: Skip) -> None:
        self._by_stream[skip.stream].append(skip)
        self._keys.add(skip.key)
        self.new.append(skip)

    def count_skips(self, *, but: str) -> int:
        return len(self._keys) - (but in self._keys)

    def new_skips(self) -> tuple[Skip, ...]:
        """The records that have been dropped since the last call, on any thread."""
        return tuple(self.new.popleft() for _ in range(len(self.new))) if self.new else ()

    def vouches_for_storage(self, *, has_made_a_batch: bool) -> bool:
        """After a trial: whether enough else was read to show that this is no outage."""
        suspect = self._suspects[0]
        if suspect.is_file:
            return suspect.stream in self._streams_read
        return has_made_a_batch or self._reported > 0

    def resumed(self) -> None:
        """The replay is over. Its records were delivered once, so they cannot be dropped now."""
        self.is_replaying = False

    def batch_made(self) -> None:
        self._passed = [0, 0]
        if self.report and (not self.alone or self._reported > _READ_AHEAD_RECORDS):
            self._stop()

    def expect(self, records: int) -> None:
        self._most_reported += records

    def passed_skipped_file(self, *, whole: bool) -> None:
        self._passed[whole] += 1
        most = _MOST_ROUNDS * self._files if whole else 10 * self._most_reported
        if self._passed[whole] > most:
            raise NothingLeft("a source has no file left but those that were skipped")

    def opened_file(self) -> None:
        self._passed[True] = 0

    def before_varying_stage(self) -> None:
        if self.report and self._reading.key and self._reading.lasting:
            self._tell(self._reading._replace(lasting=False))

    def blame_file(self, stream: str, place: int, path: str) -> None:
        if self.report:
            self._tell(p.Reading(place, path, stream=stream, is_file=True))

    def failed(self, location: ErrorLocation) -> None:
        """A read by key names its record beforehand, and only its failure shows up the file."""
        reading, options = self._reading, self._options
        if not location.is_unreadable or reading.place is None or reading.is_file:
            return
        if options.skips_records and location.has_readable_rows:
            return
        if options.skips_files and location.has_readable_files:
            self.blame_file(reading.stream, reading.place, location.path)
        elif not (location.has_readable_rows or location.has_readable_files):
            self._tell(p.Reading(None))  # its source is away, whatever others of a mixture do

    def _stop(self) -> None:
        with self._lock:
            for observer in self._reporting:
                observer.report = None
            self._reporting = []

    def _report(self, stream: str, base: int, place: int | None, key: str) -> None:
        if place is not None:
            self._streams_read.add(stream)
            self._reported += not self.is_replaying
        if self._reported > self._most_reported:
            self._stop()
            place = None
        self._tell(p.Reading(None) if place is None else p.Reading(base + place, key, True, stream))

    def _tell(self, reading: p.Reading) -> None:
        if not self.is_replaying and reading != self._reading:
            self._reading = reading
            self._send(reading)


class _StreamObserver(RecordObserver):
    def __init__(self, lane: BadRecordObserver, stream: str) -> None:
        super().__init__(alone=lane.alone)
        self._lane, self._stream = lane, stream

    def skip(self, place: int, key: str, error: Exception, *, lasting: bool) -> None:
        cause = f"raised {exceptions.summary_of(error)}"
        self._lane.add(Skip(place, key, cause, lasting, self._stream))
        self.skipped.add(place - self.base)
        if lasting and not key.startswith("index "):
            self.skipped_keys[key] = place - self.base

    def before_varying_stage(self) -> None:
        self._lane.before_varying_stage()

    def reading_file(self, index: int, path: str) -> None:
        self._lane.blame_file(self._stream, index, path)

    def passed_skipped_file(self, *, whole: bool) -> None:
        self._lane.passed_skipped_file(whole=whole)

    def opened_file(self) -> None:
        self._lane.opened_file()

    def expect(self, records: int) -> None:
        self._lane.expect(records)
