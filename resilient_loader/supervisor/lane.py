"""The decisions about one lane. Events and time come in, actions go out; there is no I/O.

- `position` is that of the last batch passed to the trainer, and every new worker starts from it.
- A lane has one worker at a time, and nothing that an earlier one says is heard.
- Only a worker that has work to do has a deadline, so a trainer that pauses causes no stall.
- The `Attempt` is replaced with the worker, and the `Outage` at every batch.
"""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterator

from resilient_loader.core import messages as p
from resilient_loader.core.positions import Skip
from resilient_loader.core.restarts import backoff
from resilient_loader.events import FaultKind
from resilient_loader.supervisor import actions as a
from resilient_loader.supervisor.bad_records import BadRecordSearch
from resilient_loader.supervisor.retries import Failure, Retries, Retry
from resilient_loader.supervisor.segment_pool import SegmentPool

_DYING_SECONDS = 1.0
_PROBE_TRIES = 4  # one that stalls counts twice


class Phase(enum.Enum):
    WAITING = enum.auto()  # between tries
    FORKING = enum.auto()
    LOADING = enum.auto()
    PROBING = enum.auto()
    REPLAYING = enum.auto()
    WORKING = enum.auto()
    LEAVING = enum.auto()  # it cleans up, and its last message waits until it has gone
    DYING = enum.auto()  # only its exit status and its stack are still to come
    DONE = enum.auto()


@dataclasses.dataclass(slots=True)
class Attempt:
    """What is known of one process. Between tries there is a blank one."""

    worker: int | None = None
    indexed: bool = False
    replaying_since: float = 0.0
    replay_has_read: bool = False
    record: p.Reading | None = None
    stall: str = ""  # why we ended it ourselves
    ended_in: Phase | None = None
    was_idle: bool = False
    last_message: object = None


@dataclasses.dataclass(slots=True)
class Outage:
    """What the attempts since the last progress have met and learnt."""

    retries: Retries
    waypoint: p.Waypoint | None = None
    strategy: p.Strategy | None = None
    furthest_forward: int = 0
    may_probe: bool = True
    probe_reads: bytes = b""
    probe_failures: int = 0
    idle_deaths: int = 0
    last_failure: p.Failed | None = None
    down_since: float | None = None

    def begin(self, now: float) -> None:
        if self.down_since is None:
            self.down_since = now


class Lane:
    def __init__(
        self,
        request: p.Open,
        *,
        segment_ids: Iterator[int],
        spawn: Callable[[float], int],
        out: list[a.Action],
    ) -> None:
        self.id = request.lane
        self.phase = Phase.WAITING
        self.deadline = -math.inf
        self.attempt = Attempt()
        self._request = request
        self._options = request.options
        self._spawn = spawn
        self._out = out
        self._position = request.position
        self._credit = request.credit  # batches that may still be made, granted ones included
        self._pool = SegmentPool(segment_ids, out, enabled=not request.inline)
        self._outage = Outage(self._new_retries(proven=request.proven), request.waypoint)

    def tick(self, now: float) -> None:
        """The deadline has passed."""
        if self.phase is Phase.WAITING:
            if self._position.state:
                self._outage.begin(now)
            self.start(now)
            return
        assert self.attempt.worker is not None
        if self.phase is Phase.LEAVING:
            self._left(now)
            return
        if self.phase is Phase.DYING:
            self.deadline = math.inf
            self._out.append(a.Abandon(self.attempt.worker))
            return
        if self.phase is Phase.LOADING:
            self.attempt.stall = f"stalled for {self._options.startup_timeout:g} s at start-up"
        else:
            self.attempt.stall = f"stalled for {self._retries.stall_timeout:g} s"
        self._out.append(a.Interrupt(self.attempt.worker))
        self.hung_up(now)

    def start(self, now: float) -> None:
        self._dismiss()
        self.phase, self.deadline = Phase.FORKING, math.inf  # the template has the deadline
        self.attempt = Attempt(self._spawn(now))

    def forked(self, message: p.Forked, now: float) -> None:
        if self.phase is not Phase.FORKING:
            return
        self.phase, self.deadline = Phase.LOADING, now + self._options.startup_timeout
        job = p.Job(
            self._request.assignment,
            self._position,
            self._options,
            strategy=self._outage.strategy,
            waypoint=self._outage.waypoint,
            may_probe=self._outage.may_probe,
            probe_reads=self._outage.probe_reads,
            careful=self._outage.last_failure is not None,
            suspects=self._retries.suspects,
        )
        self._out.append(a.Assign(message.worker, self.id, job))
        self._tell(p.Running(message.pid))

    def credited(self, message: p.Credit, now: float) -> None:
        for segment in message.segments:
            self._pool.release(segment)
        for segment in message.retired:
            self._pool.retire(segment)
        self._credit += message.credit
        if self.phase is Phase.WORKING:
            was_idle = self._idle
            self._grant()
            if was_idle:
                self._expect_progress(now)

    def heard(self, message: object, now: float) -> None:
        """The worker has said something."""
        if self.phase in (Phase.DYING, Phase.LEAVING):
            return
        attempt = self.attempt
        assert attempt.worker is not None
        match message:
            case p.BatchReady():
                self._pool.deliver(message.segment, message.nbytes)
                self._credit -= 1
                self._progressed(message, now)
            case p.Passed():
                self._progressed(message, now)
            case p.NeedSegment():
                self._pool.resize(attempt.worker, message.nbytes)
                self._expect_progress(now)
            case p.Probing():
                self.phase = Phase.PROBING
                self._expect_progress(now)
            case p.Loaded():
                self.phase = Phase.REPLAYING
                attempt.indexed, attempt.replaying_since = message.source == "indexed", now
                self._expect_progress(now)
            case p.Alive() | p.Forwarding():
                self._replaying(message, now)
            case p.Resumed():
                self._resumed(message, now)
            case p.Reading():
                attempt.record = message if message.key else None
                if self._options.skipping:  # records are then read one by one, which is slower
                    self._expect_progress(now)
            case p.Waiting():
                self._expect_progress(now)
            case p.FaultReport():
                self._tell(message._replace(batches=self._position.batches))
            case p.Running() | p.MapWorkersRunning() | p.Notice() | p.StageTimes():
                self._tell(message)
            case _:
                attempt.last_message, attempt.ended_in = message, self.phase
                self.phase, self.deadline = Phase.LEAVING, now + p.CLEAN_UP_SECONDS

    def _left(self, now: float) -> None:
        """The worker has gone, with its memory and its locks, so its last message takes effect."""
        match message := self.attempt.last_message:
            case p.Ended():
                self.finish(message)
            case p.Probed():
                self._position = self._position._replace(
                    source=message.source, trial=message.trial, source_kinds=message.source_kinds
                )
                self._outage.may_probe = bool(message.reads)
                self._outage.probe_reads = message.reads
                if message.problem:
                    self._tell_of_probe(message.problem)
                self.start(now)
            case p.Rerouted():
                self._position, self._outage.strategy = message
                self._outage.may_probe |= bool(
                    message.position.suspects and not message.position.source
                )
                self._outage.begin(now)
                self.start(now)
            case p.Neighbours():
                assert isinstance(self._retries, BadRecordSearch)
                self._follow(self._retries.trial_ended(readable=message.readable, now=now), now)
            case p.Raised():
                self._raised(message, now)
            case p.OverMemory():
                cause = f"holds {message.private_bytes} private bytes, above worker_memory_limit"
                self._tell(p.FaultReport(FaultKind.MEMORY, cause, self._position.batches))
                self._retry(0.0, now)

    def hung_up(self, now: float) -> None:
        if self.phase is Phase.LEAVING:
            self._left(now)
        elif self.phase is not Phase.DYING:
            self.attempt.was_idle, self.attempt.ended_in = self._idle, self.phase
            self.phase, self.deadline = Phase.DYING, now + _DYING_SECONDS

    def exited(self, message: p.Exited, now: float) -> None:
        self.hung_up(now)
        if self.phase is not Phase.DYING:
            return
        attempt, outage = self.attempt, self._outage
        kind = FaultKind.STALLED if attempt.stall else FaultKind.DIED
        cause = attempt.stall or message.cause
        fault = p.FaultReport(kind, cause, self._position.batches, stack=message.stack)
        # A worker that was making nothing says nothing against the position.
        if attempt.ended_in is Phase.PROBING and not message.is_outage:
            outage.probe_failures += 2 if attempt.stall else 1
            self._tell(fault._replace(cause=f"{cause} while probing its source"))
            if outage.probe_failures >= _PROBE_TRIES:
                outage.may_probe = False
                self._tell_of_probe(f"it {cause}")
            self._retry(0.0, now)
        elif attempt.was_idle:
            outage.idle_deaths += 1
            self._tell(fault)
            self._retry(backoff(outage.idle_deaths), now)
        else:
            suspect = self._suspect(is_outage=False)
            failure = Failure(kind, suspect, retryable=message.is_outage or not message.started)
            self._failed(p.Failed(fault), failure, now)

    def close(self) -> None:
        self._dismiss(healthy=self.phase in (Phase.WORKING, Phase.LEAVING))
        self.finish(None)

    def finish(self, report: p.Ended | p.Failed | None) -> None:
        self._dismiss()
        self._pool.close()
        self.phase, self.deadline = Phase.DONE, math.inf
        if isinstance(report, p.Failed):
            report = report._replace(fault=report.fault._replace(batches=self._position.batches))
        if report is not None:
            self._tell(report)

    @property
    def _idle(self) -> bool:
        passing = self._position.batches < self._request.assignment.skip_to
        return self.phase is Phase.WORKING and not self._pool.grants and not passing

    @property
    def _retries(self) -> Retries:
        return self._outage.retries

    def _new_retries(self, *, proven: bool) -> Retries:
        kind = BadRecordSearch if self._options.skipping else Retries
        return kind(self._options, proven=proven)

    def _tell_of_probe(self, problem: str) -> None:
        text = (
            f"It could not find out whether its source is indexed or streams ({problem}). It goes "
            "on as if it might stream, and tries again at its next replay."
        )
        self._tell(p.Notice("probe", text))

    def _tell(self, report: p.LaneReport) -> None:
        self._out.append(p.LaneMessage(self.id, report))

    def _grant(self) -> None:
        assert self.attempt.worker is not None
        while self._pool.grants < self._credit:
            self._pool.grant(self.attempt.worker)

    def _expect_progress(self, now: float) -> None:
        self.deadline = math.inf if self._idle else now + self._retries.stall_timeout

    def _progressed(self, message: p.BatchReady | p.Passed, now: float) -> None:
        self._position = self._position.updated(message.position)
        self._tell(message)
        self.attempt.record = None
        self._outage = Outage(self._new_retries(proven=True))
        self._expect_progress(now)

    def _replaying(self, message: p.Alive | p.Forwarding, now: float) -> None:
        self.attempt.replay_has_read = True
        if isinstance(message, p.Forwarding):
            if message.done > self._outage.furthest_forward:
                self._outage.furthest_forward = message.done
                self._retries.forgive()
            self._outage.waypoint = message.waypoint or self._outage.waypoint
            self._tell(message)
        self._expect_progress(now + self._options.progress_interval)

    def _credit_replay(self, now: float) -> None:
        if self.attempt.replay_has_read:
            self.attempt.replay_has_read = False
            self._retries.replayed(now - self.attempt.replaying_since)

    def _resumed(self, message: p.Resumed, now: float) -> None:
        self.attempt.replay_has_read |= bool(self._position.fingerprint) and message.exact
        self._credit_replay(now)
        outage = self._outage
        if not outage.retries.suspects:
            if outage.down_since is not None:
                seconds, outage.down_since = now - outage.down_since, None
                self._tell(p.Replayed(self._position.batches, seconds, *message))
            self.phase = Phase.WORKING
            self._grant()
            if self._idle:  # it has done all that it can, and may now wait for hours
                outage.retries = self._new_retries(proven=outage.retries.proven)
        self._expect_progress(now)

    def _raised(self, message: p.Raised, now: float) -> None:
        kind, cause = FaultKind.RAISED, f"raised {message.error.summary}"
        failed = p.Failed(
            p.FaultReport(kind, cause, record=message.record, is_file=message.is_file),
            message.error,
        )
        if message.final:
            self.finish(failed)
        else:
            self._retries.proven |= message.is_outage
            suspect = self._suspect(is_outage=message.is_outage)
            self._failed(failed, Failure(kind, suspect, message.retryable, message.short), now)

    def _suspect(self, *, is_outage: bool) -> p.Reading | None:
        """What was being read, if it is of a kind that may be skipped."""
        record, options = self.attempt.record, self._options
        if record is not None and record.is_file:
            return record if options.skips_files and not is_outage else None
        return record if options.skips_records else None

    def _failed(self, failed: p.Failed, failure: Failure, now: float) -> None:
        on_trial = bool(self._retries.suspects) and failure.record is not None
        self._credit_replay(now)
        retry = self._retries.failed(failure, now)
        if not on_trial:
            fault = failed.fault._replace(
                batches=self._position.batches, attempt=self._retries.attempts
            )
            if (read := self.attempt.record) and not failed.error:  # an exception knows its own
                fault = fault._replace(record=read.key, is_file=read.is_file)
            at_a_record = self.attempt.ended_in is Phase.WORKING
            at_a_record &= self.attempt.indexed or bool(fault.record)
            self._outage.last_failure = p.Failed(fault, failed.error, at_a_record)
            if retry is not None and retry.skip is None:
                self._tell(fault)
        self._follow(retry, now)

    def _follow(self, retry: Retry | None, now: float) -> None:
        failed = self._outage.last_failure
        assert failed is not None
        if retry is None:
            self.finish(failed)
            return
        if retry.skip is not None and retry.skip.place is not None:
            skip = Skip(cause=failed.fault.cause, **retry.skip._asdict())
            self._position = self._position._replace(skipped=(*self._position.skipped, skip))
            self._outage.retries = self._new_retries(proven=self._retries.proven)
        self._retry(retry.delay_seconds, now)

    def _retry(self, delay_seconds: float, now: float) -> None:
        self._outage.begin(now)
        self._dismiss()
        self.phase, self.deadline = Phase.WAITING, now + delay_seconds

    def _dismiss(self, *, healthy: bool = False) -> None:
        if self.attempt.worker is not None:
            self._out.append(a.Dismiss(self.attempt.worker, healthy))
            self._tell(p.Running(None))
        self.attempt = Attempt()
        self._pool.revoke()
