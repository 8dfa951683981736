"""All of the supervisor's decisions, as a state machine with no I/O, clock or thread.

Each method takes an event and the time, and leaves what is to be done in `actions`.
"""

import enum
import itertools
import math

from resilient_loader.core import messages as p
from resilient_loader.core.restarts import Restarts
from resilient_loader.events import FaultKind
from resilient_loader.supervisor import actions as a
from resilient_loader.supervisor.lane import Lane, Phase


class _TemplatePhase(enum.Enum):
    STARTING = enum.auto()
    READY = enum.auto()
    WAITING = enum.auto()  # between tries
    DOWN = enum.auto()


class Policy:
    def __init__(self, options: p.SupervisorOptions, now: float) -> None:
        self.actions: list[a.Action] = []
        self._options = options
        self._lanes: dict[int, Lane] = {}
        self._segment_ids = itertools.count()
        self._worker_ids = itertools.count()
        self._template_restarts = Restarts(options)
        self._template = _TemplatePhase.DOWN
        self._start_template(now)

    @property
    def deadline(self) -> float:
        """When `tick` is next due."""
        return min([self._template_deadline, *[lane.deadline for lane in self._lanes.values()]])

    def tick(self, now: float) -> None:
        if now >= self._template_deadline and self._template is _TemplatePhase.WAITING:
            self.restart_template(now)
        elif now >= self._template_deadline:
            starting = self._template is _TemplatePhase.STARTING
            seconds = self._options.startup_timeout if starting else self._options.patience
            self.template_lost(f"stalled for {seconds:g} s{' at start-up' * starting}", now)
        for lane in self._lanes.values():
            if now >= lane.deadline:
                lane.tick(now)

    def from_trainer(self, message: p.Open | p.Credit | p.Close, now: float) -> None:
        if isinstance(message, p.Credit):
            self._lanes[message.lane].credited(message, now)
        elif isinstance(message, p.Close):
            self._lanes.pop(message.lane).close()
            if not self._forking():  # it owes nothing any more
                self._template_answered(now)
        else:
            self._lanes[message.lane] = Lane(
                message,
                segment_ids=self._segment_ids,
                spawn=self._spawn,
                out=self.actions,
            )

    def close_all(self) -> None:
        while self._lanes:
            self._lanes.popitem()[1].close()

    def from_worker(self, worker: int, message: object, now: float) -> None:
        if lane := self._lane_of(worker):
            lane.heard(message, now)

    def worker_hung_up(self, worker: int, now: float) -> None:
        lane = self._lane_of(worker)
        # Until the fork, the template holds the other end: its death is no worker's.
        if lane and lane.phase is not Phase.FORKING:
            lane.hung_up(now)

    def worker_exited(self, message: p.Exited, now: float) -> None:
        if lane := self._lane_of(message.worker):
            was_forking = lane.phase is Phase.FORKING
            lane.exited(message, now)
            if was_forking:
                self._template_answered(now)

    def from_template(
        self, message: p.TemplateReady | p.TemplateFailed | p.Forked, now: float
    ) -> None:
        if isinstance(message, p.TemplateFailed):
            fault = p.FaultReport(FaultKind.TEMPLATE, f"raised {message.error.summary}")
            self._give_up_template(p.Failed(fault, message.error))
            return
        # If it is waited for, these are its last words.
        if isinstance(message, p.TemplateReady) and self._template is not _TemplatePhase.WAITING:
            self._template = _TemplatePhase.READY
        if isinstance(message, p.Forked) or not self._forking():
            self._template_restarts.worked()
        if isinstance(message, p.Forked) and (lane := self._lane_of(message.worker)):
            lane.forked(message, now)
        self._template_answered(now)

    def template_busy(self, now: float) -> None:
        """Note that the template imports more. It says when it is ready again."""
        if self._template in (_TemplatePhase.READY, _TemplatePhase.STARTING):
            self._template = _TemplatePhase.STARTING
            self._template_deadline = now + self._options.startup_timeout

    def template_lost(self, cause: str, now: float, *, started: bool = True) -> None:
        """Note that the template is gone. Its workers live on, as the supervisor's own children."""
        if self._template is _TemplatePhase.DOWN:
            return
        restarts = self._template_restarts
        was_idle = self._template is _TemplatePhase.READY and not self._forking()
        delay = 0.0 if was_idle else restarts.failed(now, started=started)
        fault = p.FaultReport(FaultKind.TEMPLATE, cause, attempt=max(restarts.failures, 1))
        if delay is None:
            self._give_up_template(p.Failed(fault))
            return
        self.actions.append(p.LaneMessage(None, fault))
        self._template, self._template_deadline = _TemplatePhase.WAITING, now + delay
        if not delay:
            self.restart_template(now)

    def restart_template(self, now: float) -> None:
        """Start another, and ask it for the workers that the last one owed."""
        self._start_template(now)
        for lane in self._forking():
            lane.start(now)

    def _lane_of(self, worker: int) -> Lane | None:
        for lane in self._lanes.values():
            if lane.attempt.worker == worker:
                return lane
        return None

    def _forking(self) -> list[Lane]:
        return [lane for lane in self._lanes.values() if lane.phase is Phase.FORKING]

    def _spawn(self, now: float) -> int:
        if self._template is _TemplatePhase.DOWN:
            self._start_template(now)
        elif self._template is _TemplatePhase.READY and self._template_deadline == math.inf:
            self._template_deadline = now + self._options.patience
        worker = next(self._worker_ids)
        self.actions.append(a.Spawn(worker))
        return worker

    def _start_template(self, now: float) -> None:
        self._template = _TemplatePhase.STARTING
        self._template_deadline = now + self._options.startup_timeout
        self.actions.append(a.StartTemplate())

    def _template_answered(self, now: float) -> None:
        if self._template is _TemplatePhase.READY:
            self._template_deadline = now + self._options.patience if self._forking() else math.inf

    def _give_up_template(self, failed: p.Failed) -> None:
        self._template, self._template_deadline = _TemplatePhase.DOWN, math.inf
        self._template_restarts.failures = 0
        for lane in self._forking():
            lane.finish(failed)
