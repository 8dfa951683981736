"""The one thread that talks to the supervisor, and starts another when it is lost.

Signals never interrupt this thread, so Ctrl-C cannot leave a message half read or half handled.
Batches that have arrived outlive their supervisor, and each lane goes on from the last of them.
"""

import collections
import contextlib
import functools
import itertools
import math
import os
import threading
import time
from collections.abc import Mapping
from typing import Any

from resilient_loader.core import messages as p
from resilient_loader.errors import LoaderError
from resilient_loader.events import FaultKind
from resilient_loader.supervisor.retries import Restarts
from resilient_loader.system import processes, segments
from resilient_loader.trainer import messages as wording
from resilient_loader.trainer.lane_buffer import Arrival, Inbox
from resilient_loader.trainer.launch import SupervisorProcess
from resilient_loader.trainer.reporter import Reporter, logger
from resilient_loader.transport.poller import Switchboard

_WAIT_SECONDS = 1.0
_GRACE_SECONDS = 3.0
# A supervisor that has lived this long did not fail for the reason that the one before it did.
_HEALTHY_SECONDS = 60.0


class Pump:
    def __init__(
        self, config: p.Configure, env: Mapping[str, str], directory: str | None, reporter: Reporter
    ) -> None:
        self._config = config
        self._launch = functools.partial(SupervisorProcess, env, directory)
        self._reporter = reporter
        self._newcomers: collections.deque[Inbox] = collections.deque()
        self._lanes: dict[int, Inbox] = {}
        self._lane_ids = itertools.count()
        self._mappings: dict[int, segments.Mapping | OSError] = {}
        self._supervisor: SupervisorProcess | None = None
        self._clock = processes.AwakeClock(_WAIT_SECONDS)
        self._launched_at = self._deadline = 0.0
        self._heard = self._hung_up = self._stopping = False
        self._restarts = Restarts(config.limits)
        self._start_at: float | None = 0.0
        self._crash: str | None = None
        self._board = Switchboard()
        self._wake_lock = threading.RLock()  # so that no thread writes to a closed descriptor
        self._wake_fd: int | None = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._board.watch(self._wake_fd, functools.partial(os.eventfd_read, self._wake_fd))
        self._thread = threading.Thread(target=self._run, name="resilient-loader", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def supervisor_pid(self) -> int | None:
        supervisor = self._supervisor
        return supervisor.pid if supervisor else None

    @property
    def shared_bytes(self) -> int:
        return sum(len(m) for m in list(self._mappings.values()) if not isinstance(m, OSError))

    def add(self, inbox: Inbox) -> None:
        self._newcomers.append(inbox)
        if self._crash is not None:
            self._fail_all(self._crash)
        self.wake()

    def wake(self) -> None:
        with self._wake_lock:
            if self._wake_fd is not None:
                os.eventfd_write(self._wake_fd, 1)

    def stop(self) -> None:
        """End every process and, unless this is the pump's own thread, wait for that."""
        self._stopping = True
        self.wake()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(4 * _GRACE_SECONDS)

    def _run(self) -> None:
        try:
            processes.yield_to_running_work()
            while not self._stopping:
                self._attend_to_lanes()
                pause = math.inf if self._start_at is None else self._start_at - self._clock()
                self._board.wait(min(max(pause, 0.0), _WAIT_SECONDS))
                self._check_supervisor()
        except BaseException as error:  # a consumer must never be left waiting
            logger.exception("the thread that receives batches has failed")
            self._crash = f"the thread that receives batches has failed: {error!r}"
            self._fail_all(self._crash)
        finally:
            self._end_supervisor(_GRACE_SECONDS)
            self._lanes.clear()
            with self._wake_lock:
                fd, self._wake_fd = self._wake_fd, None
                os.close(fd or 0)

    def _fail_all(self, message: str) -> None:
        for inbox in [*self._lanes.values(), *self._newcomers]:
            inbox.fail(functools.partial(LoaderError, message))

    def _attend_to_lanes(self) -> None:
        if self._supervisor is None and self._start_at is None and self._newcomers:
            self._start_at = 0.0
        if self._start_at is not None and self._clock() >= self._start_at:
            self._start_supervisor()
        if self._supervisor is None:
            return
        channel = self._supervisor.channel
        for lane, inbox in list(self._lanes.items()):
            if not inbox.wants_batches:
                self._board.post(channel, p.Close(lane))
                del self._lanes[lane]
            elif returned := inbox.returns(lane):
                self._board.post(channel, returned)
        while self._newcomers:
            inbox = self._newcomers.popleft()
            if inbox.wants_batches and not self._stopping and inbox not in self._lanes.values():
                lane = next(self._lane_ids)
                self._lanes[lane] = inbox
                self._board.post(channel, inbox.opening(lane), inbox.depot.fd, owner=inbox.depot)

    def _start_supervisor(self) -> None:
        self._launched_at, self._start_at = self._clock(), None
        self._deadline = self._launched_at + self._config.limits.startup_timeout
        try:
            self._supervisor = supervisor = self._launch()
        except OSError as error:
            self._lost(
                f"could not be started ({error}){processes.limit_advice(error)}", started=False
            )
            return
        self._board.connect(supervisor.channel, self._hear, self._note_hangup)
        self._board.post(supervisor.channel, self._config)

    def _note_hangup(self) -> None:
        self._hung_up = True

    def _check_supervisor(self) -> None:
        now, limits = self._clock(), self._config.limits
        if self._heard:
            self._heard, self._deadline = False, now + limits.patience
            if self._restarts.failures and not self._newcomers and self._owes_nothing():
                self._restarts.worked()
        if self._supervisor is None or self._stopping:
            return
        if self._hung_up:
            self._lost(self._end_supervisor(_GRACE_SECONDS))
        elif now > self._deadline:
            self._end_supervisor(0.0)
            self._lost("stopped answering")

    def _owes_nothing(self) -> bool:
        return all(inbox.running.pid and not inbox.credit for inbox in self._lanes.values())

    def _end_supervisor(self, grace_seconds: float) -> str:
        supervisor, self._supervisor, self._hung_up = self._supervisor, None, False
        self._mappings.clear()
        for inbox in self._lanes.values():
            inbox.running = p.Running(None)
        if supervisor is None:
            return ""
        self._board.disconnect(supervisor.channel)
        return supervisor.end(grace_seconds)

    def _lost(self, cause: str, *, started: bool = True) -> None:
        """Queue every lane to be opened again or, if that has been tried enough, fail them."""
        now, restarts = self._clock(), self._restarts
        if now - self._launched_at > _HEALTHY_SECONDS:
            restarts.failures = 0
        self._newcomers.extendleft(reversed(self._lanes.values()))
        self._lanes.clear()
        delay = restarts.failed(now, started=started)
        trouble = p.Trouble(FaultKind.SUPERVISOR, cause, attempt=restarts.failures)
        if delay is not None:
            self._start_at = now + delay
            self._reporter.trouble(trouble, None)
            return
        restarts.failures = 0
        while self._newcomers:
            inbox = self._newcomers.popleft()
            if inbox.wants_batches:
                self._fail(inbox, p.Failed(trouble._replace(batches=inbox.position.batches)))

    def _hear(self, message: Any, fds: list[int]) -> None:
        self._heard = True
        if isinstance(message, p.News):
            if message.lane is None:
                assert isinstance(message.news, p.Trouble)
                self._reporter.trouble(message.news, None)
            elif (inbox := self._lanes.get(message.lane)) and inbox.wants_batches:
                self._hear_of_lane(message.lane, inbox, message.news)
        elif isinstance(message, p.Attach):
            try:
                self._mappings[message.segment] = segments.attach_received(fds)
            except OSError as error:
                self._mappings[message.segment] = error.with_traceback(None)
        elif isinstance(message, p.Detach):
            with contextlib.suppress(KeyError):
                del self._mappings[message.segment]

    def _hear_of_lane(self, lane: int, inbox: Inbox, news: p.LaneNews) -> None:
        match news:
            case p.Made():
                mapping = None if news.segment is None else self._mappings[news.segment]
                if isinstance(mapping, OSError):
                    self._replay_lost_batch(lane, inbox, mapping)
                else:
                    inbox.receive(news, mapping)
                    self._restarts.worked()
            case p.Ended():
                inbox.running = p.Running(None)
                inbox.arrive(Arrival(news.position))
            case p.Failed():
                self._fail(inbox, news)
            case p.Running():
                inbox.running, inbox.running_since = news, time.monotonic()
            case p.Trouble():
                self._reporter.trouble(news, inbox)
            case p.Replayed():
                self._reporter.replayed(news, inbox)
            case p.Forwarding():
                self._reporter.forwarding(news, inbox)

    def _replay_lost_batch(self, lane: int, inbox: Inbox, error: OSError) -> None:
        assert self._supervisor is not None
        cause = f"the trainer could not map a segment ({error}), and {inbox.name} is replayed"
        self._reporter.trouble(p.Trouble(FaultKind.SHARED_MEMORY, cause), None)
        self._reporter.restarts += 1
        inbox.restarts += 1
        inbox.lost_segments += 1
        self._board.post(self._supervisor.channel, p.Close(lane))
        self._newcomers.append(self._lanes.pop(lane))

    def _fail(self, inbox: Inbox, failed: p.Failed) -> None:
        step = inbox.step_of(failed.trouble.batches)
        inbox.fail(functools.partial(wording.failure, failed, inbox.name, step, inbox.could_skip))
