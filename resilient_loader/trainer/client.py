"""The one thread that talks to the supervisor, and starts another when it is lost.

Signals never interrupt this thread, so Ctrl-C cannot leave a message half read or half handled.
Batches that have arrived outlive their supervisor, and each lane goes on from the last of them.
"""

import collections
import functools
import itertools
import math
import threading
import time
from collections.abc import Iterable
from typing import Any

from resilient_loader.core import messages as p
from resilient_loader.core.feed import END
from resilient_loader.core.restarts import Restarts
from resilient_loader.errors import LoaderError
from resilient_loader.events import FaultKind
from resilient_loader.system import kernel, processes, segments
from resilient_loader.trainer import messages
from resilient_loader.trainer.lane_buffer import LaneBuffer
from resilient_loader.trainer.launch import Launch, SupervisorProcess
from resilient_loader.trainer.reporter import Reporter, logger
from resilient_loader.transport.poller import Poller

_WAIT_SECONDS = 1.0
_GRACE_SECONDS = p.CLEAN_UP_SECONDS + 1.0
_IDLE_SECONDS = 600.0
# A supervisor that has lived this long did not fail for the reason that the one before it did.
_HEALTHY_SECONDS = 60.0


class SupervisorClient:
    """The trainer's end of a supervisor. `reporter` is told of faults while no lane is running."""

    def __init__(self, launch: Launch, reporter: Reporter) -> None:
        self._launch, self._config = launch, launch.config
        self.reporter = reporter
        self._newcomers: collections.deque[LaneBuffer] = collections.deque()
        self._lanes: dict[int, LaneBuffer] = {}
        self._imports: dict[str, None] = {}
        self._imports_sent = 0
        self._lane_ids = itertools.count()
        self._mappings: dict[int, segments.Mapping | OSError] = {}
        self._owners: dict[int | None, Reporter] = {}  # of each segment
        self._supervisor: SupervisorProcess | None = None
        self._clock = processes.AwakeClock(_WAIT_SECONDS)
        self._launched_at = self._deadline = self._busy_at = 0.0
        self._heard = self._hung_up = self._stopping = False
        self._restarts = Restarts(launch.config.options)
        self._start_at: float | None = 0.0
        self._crash: str | None = None
        self._poller = Poller(self._tell_all)
        self._wakeup = processes.WakeupDescriptor()
        self._poller.watch(self._wakeup.fd, self._wakeup.clear)
        self._thread = threading.Thread(target=self._run, name="resilient-loader", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def supervisor_pid(self) -> int | None:
        supervisor = self._supervisor
        return supervisor.pid if supervisor else None

    @property
    def has_crashed(self) -> bool:
        return self._crash is not None

    def shared_bytes(self, loader: Reporter) -> int:
        own = (m for n, m in self._mappings.copy().items() if self._owners.get(n) is loader)
        return sum(len(mapping) for mapping in own if not isinstance(mapping, OSError))

    def add(self, buffer: LaneBuffer) -> None:
        self._newcomers.append(buffer)
        if self._crash is not None:
            self._fail_all(self._crash)
        self.wake()

    def import_ahead(self, names: tuple[str, ...]) -> None:
        self._imports.update(dict.fromkeys(names))
        self.wake()

    def wake(self) -> None:
        self._wakeup.wake()

    def stop(self) -> None:
        """End every process and, unless this is the client's own thread, wait for that."""
        self._stopping = True
        self.wake()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(4 * _GRACE_SECONDS)

    def wait_for_exits(self, workers: Iterable[int]) -> None:
        """Wait for the workers of closed lanes to exit. The client's own thread cannot do that."""
        deadline = time.monotonic() + _GRACE_SECONDS
        if (supervisor := self.supervisor_pid) and threading.current_thread() is not self._thread:
            for pid in workers:
                while processes.signal_member(pid, supervisor, 0) and time.monotonic() < deadline:
                    time.sleep(0.002)

    def _run(self) -> None:
        try:
            kernel.yield_to_running_work()
            while not self._stopping:
                self._attend_to_lanes()
                pause = math.inf if self._start_at is None else self._start_at - self._clock()
                self._poller.wait(min(max(pause, 0.0), _WAIT_SECONDS))
                self._check_supervisor()
        except BaseException as error:  # a consumer must never be left waiting
            logger.exception("the thread that receives batches has failed")
            self._crash = f"the thread that receives batches has failed: {error!r}"
            self._fail_all(self._crash)
        finally:
            self._end_supervisor(_GRACE_SECONDS)
            self._lanes.clear()
            self._wakeup.close()

    def _fail_all(self, message: str) -> None:
        for buffer in [*self._lanes.values(), *self._newcomers]:
            buffer.fail(functools.partial(LoaderError, message))

    def _attend_to_lanes(self) -> None:
        if self._supervisor is None and self._start_at is None and self._newcomers:
            self._start_at = 0.0
        if self._start_at is not None and self._clock() >= self._start_at:
            self._start_supervisor()
        if self._supervisor is None:
            return
        channel = self._supervisor.channel
        if len(self._imports) > self._imports_sent:
            names = tuple(self._imports)
            self._imports_sent = len(names)
            self._poller.post(channel, p.Import(names))
        for lane, buffer in list(self._lanes.items()):
            if not buffer.wants_batches:
                self._poller.post(channel, p.Close(lane))
                del self._lanes[lane]
            elif returned := buffer.returns(lane):
                self._poller.post(channel, returned)
        while self._newcomers:
            buffer = self._newcomers.popleft()
            held = buffer.file.hold()
            if (
                held
                and buffer.wants_batches
                and not self._stopping
                and buffer not in self._lanes.values()
            ):
                lane = next(self._lane_ids)
                self._lanes[lane] = buffer
                self._poller.post(channel, buffer.opening(lane), held.fd, owner=held)

    def _start_supervisor(self) -> None:
        self._launched_at, self._start_at, self._imports_sent = self._clock(), None, 0
        self._deadline = self._launched_at + self._config.options.startup_timeout
        try:
            self._supervisor = supervisor = SupervisorProcess(self._launch)
        except OSError as error:
            self._lost(
                f"could not be started ({error}){processes.limit_advice(error)}", started=False
            )
            return
        self._poller.connect(supervisor.channel, self._hear, self._note_hangup)
        self._poller.post(supervisor.channel, self._config)

    def _note_hangup(self) -> None:
        self._hung_up = True

    def _check_supervisor(self) -> None:
        now, options = self._clock(), self._config.options
        if self._heard:
            self._heard, self._deadline = False, now + options.patience
            if self._restarts.failures and not self._newcomers and self._owes_nothing():
                self._restarts.worked()
        if self._supervisor is None or self._stopping:
            return
        if self._lanes or self._newcomers:
            self._busy_at = now
        if now - max(self._busy_at, self._launched_at) > _IDLE_SECONDS:
            self._end_supervisor(_GRACE_SECONDS)  # the next lane starts another
        elif self._hung_up:
            self._lost(self._end_supervisor(_GRACE_SECONDS))
        elif now > self._deadline:
            self._end_supervisor(0.0)
            self._lost("stopped answering")

    def _owes_nothing(self) -> bool:
        return all(buffer.running.pid and not buffer.credit for buffer in self._lanes.values())

    def _end_supervisor(self, grace_seconds: float) -> str:
        supervisor, self._supervisor, self._hung_up = self._supervisor, None, False
        self._mappings.clear()
        self._owners.clear()
        for buffer in self._lanes.values():
            buffer.running, buffer.map_workers = p.Running(None), {}
        if supervisor is None:
            return ""
        self._poller.disconnect(supervisor.channel)
        return supervisor.end(grace_seconds)

    def _lost(self, cause: str, *, started: bool = True) -> None:
        """Queue every lane to be opened again or, if that has been tried enough, fail them."""
        now, restarts = self._clock(), self._restarts
        if now - self._launched_at > _HEALTHY_SECONDS:
            restarts.failures = 0
        self._newcomers.extendleft(reversed(self._lanes.values()))
        self._lanes.clear()
        delay = restarts.failed(now, started=started)
        fault = p.FaultReport(FaultKind.SUPERVISOR, cause, attempt=restarts.failures)
        if delay is not None:
            self._start_at = now + delay
            self._tell_all(fault)
            return
        restarts.failures = 0
        while self._newcomers:
            buffer = self._newcomers.popleft()
            if buffer.wants_batches:
                self._fail(buffer, p.Failed(fault._replace(batches=buffer.position.batches)))

    def _tell_all(self, report: p.Notice | p.FaultReport) -> None:
        """Tell each loader that has a lane here of something that concerns no one lane."""
        buffers = (*self._lanes.values(), *self._newcomers.copy())
        for reporter in {one.reporter for one in buffers if not one.closed} or {self.reporter}:
            if isinstance(report, p.Notice):
                reporter.notice(report, None)
            else:
                reporter.fault(report, None)

    def _hear(self, message: Any, fds: list[int]) -> None:
        self._heard = True
        if isinstance(message, p.LaneMessage):
            if message.lane is None:
                assert isinstance(message.report, p.Notice | p.FaultReport)
                self._tell_all(message.report)
            elif (buffer := self._lanes.get(message.lane)) and buffer.wants_batches:
                self._hear_of_lane(message.lane, buffer, message.report)
        elif isinstance(message, p.Attach):
            try:
                self._mappings[message.segment] = segments.attach_received(fds)
            except OSError as error:
                self._mappings[message.segment] = error.with_traceback(None)
        elif isinstance(message, p.Detach):
            self._mappings.pop(message.segment, None)
            self._owners.pop(message.segment, None)

    def _hear_of_lane(self, lane: int, buffer: LaneBuffer, report: p.LaneReport) -> None:
        match report:
            case p.BatchReady():
                mapping = None if report.segment is None else self._mappings[report.segment]
                if isinstance(mapping, OSError):
                    self._replay_lost_batch(lane, buffer, mapping)
                else:
                    own = self._owners[report.segment] = buffer.reporter
                    lanes = [one for one in self._lanes.values() if one.reporter is own]
                    buffer.receive(report, mapping, lanes)
                    self._restarts.worked()
            case p.Ended():
                buffer.running = p.Running(None)
                buffer.add(report.position, END)
            case p.Failed():
                self._fail(buffer, report)
            case p.Running():
                buffer.running, buffer.running_since = report, time.monotonic()
                buffer.map_workers = {} if report.pid is None else buffer.map_workers
            case p.MapWorkersRunning():
                since = dict(buffer.map_workers.values())
                now, running = time.monotonic(), report.running.items()
                buffer.map_workers = {n: (one, since.get(one, now)) for n, one in running}
            case p.FaultReport():
                buffer.reporter.fault(report, buffer)
            case p.Replayed():
                buffer.reporter.replayed(report, buffer)
            case p.Notice():
                buffer.reporter.notice(report, buffer)
            case p.StageTimes():
                buffer.counters.add_times(report.seconds)
            case p.Passed():
                buffer.passed(report)
                buffer.reporter.passed(buffer)
                self._restarts.worked()
            case p.Forwarding():
                buffer.waypoint = report.waypoint or buffer.waypoint
                buffer.reporter.forwarding(report, buffer)

    def _replay_lost_batch(self, lane: int, buffer: LaneBuffer, error: OSError) -> None:
        assert self._supervisor is not None
        cause = f"the trainer could not map a segment ({error}), and {buffer.name} is replayed"
        buffer.reporter.fault(p.FaultReport(FaultKind.SHARED_MEMORY, cause), None)
        buffer.counters.restarts += 1
        buffer.restarts += 1
        buffer.lost_segments += 1
        self._poller.post(self._supervisor.channel, p.Close(lane))
        self._newcomers.append(self._lanes.pop(lane))

    def _fail(self, buffer: LaneBuffer, failed: p.Failed) -> None:
        step = buffer.step_of(failed.fault.batches)
        buffer.fail(
            functools.partial(messages.failure, failed, buffer.name, step, buffer.could_skip)
        )
