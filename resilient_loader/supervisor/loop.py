"""The supervisor's entry point: a thin loop that feeds the policy and carries out its actions."""

import os
import signal
import socket
from typing import Any

from resilient_loader.core import messages as p
from resilient_loader.events import FaultKind
from resilient_loader.supervisor import actions as a
from resilient_loader.supervisor.children import Children
from resilient_loader.supervisor.policy import Policy
from resilient_loader.supervisor.segment_files import SegmentFiles
from resilient_loader.system import kernel, processes
from resilient_loader.transport.channel import Channel, close_all
from resilient_loader.transport.poller import Poller


class _TrainerGone(Exception):
    pass


def _leave() -> None:
    raise _TrainerGone


class Supervisor:
    def __init__(self, trainer: Channel, trainer_pid: int, config: p.Configure) -> None:
        self._trainer = trainer
        self._trainer_pid = trainer_pid
        self._beat_seconds = min(config.options.patience / 4, 1.0)
        self._clock = processes.AwakeClock(self._beat_seconds)
        self._policy = Policy(config.options, self._clock())
        self._poller = Poller(
            lambda notice: self._poller.post(trainer, p.LaneMessage(None, notice))
        )
        self._children = Children(self._policy, self._poller, self._clock, config)
        self._segments = SegmentFiles(self._poller)
        self._pipeline_fds: dict[int, list[int]] = {}
        self._short_of_memory = False
        self._poller.connect(trainer, self.from_trainer, _leave)
        # A child that the trainer forks keeps the socket open, so watch the trainer itself.
        # Where the kernel cannot, each heartbeat checks who our parent is.
        if (fd := kernel.exit_descriptor(trainer_pid)) is not None:
            self._poller.watch(fd, _leave)

    def run(self) -> None:
        next_beat = 0.0
        while True:
            self._act()
            now, deadline = self._clock(), self._policy.deadline
            if now >= next_beat:
                next_beat = now + self._beat_seconds
                self._children.kill_overdue()
                if os.getppid() != self._trainer_pid:
                    return
                if not self._trainer.backlog:
                    self._poller.post(self._trainer, p.Heartbeat())
            self._poller.wait(max(min(deadline, next_beat) - now, 0.0))
            if now >= deadline:  # only now, having heard all that was said in time
                self._policy.tick(now)

    def from_trainer(self, message: Any, fds: list[int]) -> None:
        # First, since what is still to be done may need the pipeline of a lane that now closes.
        self._act()
        if isinstance(message, p.Goodbye):
            self._let_workers_finish()
        if isinstance(message, p.Import):
            self._children.template.import_first(message.names)
            return
        if isinstance(message, p.Open):
            self._pipeline_fds[message.lane] = fds
        elif isinstance(message, p.Close):
            close_all(self._pipeline_fds.pop(message.lane))
        self._policy.from_trainer(message, self._clock())

    def _let_workers_finish(self) -> None:
        self._poller.disconnect(self._trainer)
        self._policy.close_all()
        while True:
            self._act()
            self._children.kill_overdue()
            if not self._children.leaving:
                _leave()
            self._poller.wait(0.05)

    def _act(self) -> None:
        actions = self._policy.actions
        for action in actions:  # it may grow meanwhile
            self._carry_out(action)
        actions.clear()

    def _carry_out(self, action: a.Action) -> None:
        children = self._children
        match action:
            case p.LaneMessage():
                if isinstance(action.report, p.BatchReady) and action.report.segment is not None:
                    self._segments.share(action.report.segment, self._trainer)
                self._poller.post(self._trainer, action)
            case a.Lend():
                self._lend(action)
            case a.Drop():
                self._segments.drop(action.segment)
            case a.StartTemplate():
                children.start_template()
            case a.Spawn():
                children.spawn(action.worker)
            case a.Assign():
                worker = children.workers[action.worker]
                fds = [*self._pipeline_fds[action.lane], worker.stack_fd]
                self._poller.post(worker.channel, action.job, *fds)
            case a.Interrupt():
                children.signal(action.worker, processes.STACK_SIGNAL, signal.SIGCONT)
            case a.Abandon():
                children.signal(action.worker, signal.SIGKILL)
                children.exited(p.Exited(action.worker, "stopped answering"))
            case a.Dismiss():
                if action.worker in children.workers:
                    self._segments.forget(children.workers[action.worker].channel)
                children.dismiss(action.worker, healthy=action.healthy)

    def _lend(self, action: a.Lend) -> None:
        channel, segment = self._children.workers[action.worker].channel, action.segment
        if segment is not None:
            try:
                self._segments.ensure(segment, action.nbytes)
                self._segments.share(segment, channel)
            except OSError as error:
                segment = None
                if not self._short_of_memory:
                    self._short_of_memory = True
                    cause = f"a segment of {action.nbytes} bytes could not be created ({error})"
                    cause += processes.limit_advice(error)
                    fault = p.FaultReport(FaultKind.SHARED_MEMORY, cause)
                    self._poller.post(self._trainer, p.LaneMessage(None, fault))
        self._poller.post(channel, p.Grant(segment, action.resized))


def main(fd: int) -> None:
    trainer_pid = os.getppid()
    processes.become_guardian()
    os.set_inheritable(fd, False)
    sock = socket.socket(fileno=fd)
    trainer = Channel(sock, blocking=True)
    try:
        while not (messages := trainer.receive()):
            pass
        sock.setblocking(False)
        supervisor = Supervisor(trainer, trainer_pid, messages[0][0])
        for message, fds in messages[1:]:
            supervisor.from_trainer(message, fds)
        supervisor.run()
    except (_TrainerGone, EOFError):
        pass
    finally:
        processes.kill_descendants()
    os._exit(0)
