"""The workers, as processes: starting them, hearing them, and ending them."""

import dataclasses
import functools
import os
import signal
import socket
from collections.abc import Callable

from resilient_loader.core import messages as p
from resilient_loader.supervisor.map_workers import MapProcesses
from resilient_loader.supervisor.policy import Policy
from resilient_loader.supervisor.template import TemplateProcess
from resilient_loader.system import kernel, processes
from resilient_loader.transport.channel import Channel
from resilient_loader.transport.poller import Poller

_STACK_BYTES = 1 << 18


@dataclasses.dataclass
class Worker:
    channel: Channel
    stack_fd: int
    # Open until the template answers: macOS can lose a socket that is closed on its way.
    their_end: socket.socket
    pid: int | None = None


class Children:
    """Turns what the children do into the policy's events."""

    def __init__(
        self, policy: Policy, poller: Poller, clock: Callable[[], float], config: p.Configure
    ) -> None:
        self.workers: dict[int, Worker] = {}
        self.leaving: dict[int, float] = {}
        """The processes of dismissed workers that are cleaning up, and when each is killed."""
        self.template = TemplateProcess(policy, poller, clock, config, self._from_template)
        self._map_workers = MapProcesses(self.template)
        self._policy = policy
        self._poller = poller
        self._clock = clock
        self._alarm, _ = processes.child_exit_alarm()
        poller.watch(self._alarm, self._reap)

    def start_template(self) -> None:
        for record in self.workers.values():
            record.their_end.close()
        self._map_workers.template_gone()
        self.template.start()

    def spawn(self, worker: int) -> None:
        try:
            ours, theirs = socket.socketpair()
            channel = Channel(ours, blocking=False)
            self.workers[worker] = Worker(channel, kernel.anonymous_file("stack"), theirs)
        except OSError as error:
            self.exited(p.Exited(worker, f"could not be started ({error})", started=False))
            return
        self.template.fork(worker, theirs)
        self._poller.connect(
            channel,
            functools.partial(self._from_worker, worker),
            lambda: self._policy.worker_hung_up(worker, self._clock()),
        )

    def _from_worker(self, worker: int, message: object, fds: list[int]) -> None:
        if type(message) is p.ForkMapWorker:
            self._map_workers.fork(worker, fds)
        else:
            self._policy.from_worker(worker, message, self._clock())

    def signal(self, worker: int, *numbers: int) -> None:
        if (record := self.workers.get(worker)) and record.pid is not None:
            for number in numbers:
                processes.signal_member(record.pid, os.getsid(0), number)

    def dismiss(self, worker: int, *, healthy: bool) -> None:
        if not healthy:
            self.signal(worker, signal.SIGKILL)
        for pid in self._map_workers.dismiss(worker):
            self.leaving[pid] = self._clock() + p.CLEAN_UP_SECONDS
        if record := self.workers.pop(worker, None):
            if healthy and record.pid is not None:
                self.leaving[record.pid] = self._clock() + p.CLEAN_UP_SECONDS
            self._poller.disconnect(record.channel)
            record.channel.hang_up()
            record.their_end.close()
            os.close(record.stack_fd)

    def kill_overdue(self) -> None:
        """Forget the leaving workers that have gone, and kill those whose time is up."""
        for pid, deadline in list(self.leaving.items()):
            overdue = self._clock() >= deadline
            if not processes.signal_member(pid, os.getsid(0), signal.SIGKILL * overdue) or overdue:
                del self.leaving[pid]

    def exited(self, message: p.Exited) -> None:
        if record := self.workers.get(message.worker):
            # Its last words first: they may be a finished batch, or the reason for its exit.
            self._poller.drain(record.channel)
            stack = os.pread(record.stack_fd, _STACK_BYTES, 0).decode(errors="replace")
            message = message._replace(stack=stack)
        self._policy.worker_exited(message, self._clock())

    def _from_template(self, message: p.Forked | p.Exited) -> None:
        if message.worker < 0:
            if isinstance(message, p.Exited):
                self._map_workers.exited(message.worker, message.cause)
            else:
                self._map_workers.forked(message.worker, message.pid)
            return
        record = self.workers.get(message.worker)
        if isinstance(message, p.Exited):
            if record:
                record.pid = None
            self.exited(message)
            return
        if record:
            record.pid = message.pid
            record.their_end.close()
        else:
            processes.signal_member(message.pid, os.getsid(0), signal.SIGKILL)
        self._policy.from_template(message, self._clock())

    def _reap(self) -> None:
        os.read(self._alarm, 4096)
        exits = dict(processes.reap())
        self.template.reaped(exits)
        self._map_workers.reaped(exits)
        for worker, record in list(self.workers.items()):
            if record.pid in exits:
                cause, record.pid = exits[record.pid], None
                self.exited(p.Exited(worker, cause))
