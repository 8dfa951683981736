"""The workers and their spares, as processes: starting them, hearing them, and ending them.

A spare is a worker that has no job yet, and does its imports meanwhile.
"""

import contextlib
import dataclasses
import itertools
import os
import signal
import socket
from collections.abc import Callable
from typing import Any

from resilient_loader.core import messages as p
from resilient_loader.supervisor.policy import Policy
from resilient_loader.supervisor.templates import Templates
from resilient_loader.system import kernel, processes
from resilient_loader.transport.channel import Channel
from resilient_loader.transport.poller import Poller

_STACK_BYTES = 1 << 18
_LEAST_SPARES = 2  # a recovery may use up one for a probe


@dataclasses.dataclass
class Worker:
    """The template knows it by its first `number`. A spare's is negative, until it gets a job."""

    first_number: int
    number: int
    channel: Channel
    stack_fd: int
    # Open until the template answers: macOS can lose a socket that is closed on its way.
    their_end: socket.socket
    pid: int | None = None
    prepared: p.Prepare | None = None


class Children:
    """Turns what the children do into the policy's events."""

    def __init__(
        self, policy: Policy, poller: Poller, clock: Callable[[], float], config: p.Configure
    ) -> None:
        self.workers: dict[int, Worker] = {}
        self.leaving: dict[int, float] = {}
        """The processes of dismissed workers that are cleaning up, and when each is killed."""
        self.templates = Templates(
            policy, poller, clock, config, on_news=self._from_template, on_settled=self._restock
        )
        self._policy = policy
        self._poller = poller
        self._clock = clock
        self._spare_numbers, self._spares_wanted = itertools.count(-1, -1), _LEAST_SPARES
        self._alarm, _ = processes.child_exit_alarm()
        poller.watch(self._alarm, self._reap)

    def start_template(self) -> None:
        for record in self._spares():
            if record.pid is None:
                self.dismiss(record.number, healthy=False)
        for record in self.workers.values():
            record.their_end.close()
        self.templates.start()

    def spawn(self, worker: int) -> None:
        if record := next((one for one in self._spares() if one.pid is not None), None):
            assert record.pid is not None
            self.workers[worker], record.number = self.workers.pop(record.number), worker
            self._policy.spare_taken(p.Forked(worker, record.pid), self._clock())
            return
        try:
            self._start(worker)
        except OSError as error:
            self.exited(p.Exited(worker, f"could not be started ({error})", started=False))

    def keep_spares(self, count: int) -> None:
        self._spares_wanted = max(self._spares_wanted, count)
        self._restock()

    def _spares(self) -> list[Worker]:
        return [record for number, record in self.workers.items() if number < 0]

    def _restock(self) -> None:
        """Never because a spare has died, so that one that always does is not started for ever."""
        if not self.templates.is_settled or not (prepare := self.templates.imports.for_spares()):
            return
        with contextlib.suppress(OSError):
            for _ in range(self._spares_wanted - len(self._spares())):
                self._start(next(self._spare_numbers))
        for record in self._spares():
            if record.prepared != prepare:
                record.prepared = prepare
                self._poller.post(record.channel, prepare)

    def _start(self, number: int) -> None:
        ours, theirs = socket.socketpair()
        channel = Channel(ours, blocking=False)
        record = Worker(number, number, channel, kernel.anonymous_file("stack"), theirs)
        self.workers[number] = record
        self.templates.fork(number, theirs)
        self._poller.connect(
            channel,
            lambda message, _: self._from_worker(record.number, message),
            lambda: self._hung_up(record.number),
        )

    def _from_worker(self, worker: int, message: Any) -> None:
        if not isinstance(message, p.Imported):
            self._policy.from_worker(worker, message, self._clock())
            if isinstance(message, p.Resumed):  # only now: a spare's imports would slow it down
                self._restock()
            elif isinstance(message, p.Stale):  # the others are alike, so the next is a fresh one
                for record in self._spares():
                    self.dismiss(record.number, healthy=False)
        else:
            self.templates.imports.learn(message)
            self.templates.advance()

    def _hung_up(self, worker: int) -> None:
        if worker < 0:
            self.dismiss(worker, healthy=False)
        else:
            self._policy.worker_hung_up(worker, self._clock())

    def signal(self, worker: int, *numbers: int) -> None:
        if (record := self.workers.get(worker)) and record.pid is not None:
            for number in numbers:
                processes.signal_member(record.pid, os.getsid(0), number)

    def dismiss(self, worker: int, *, healthy: bool) -> None:
        if not healthy:
            self.signal(worker, signal.SIGKILL)
        if record := self.workers.pop(worker, None):
            if healthy and record.pid is not None:
                self.leaving[record.pid] = self._clock() + p.CLEAN_UP_SECONDS
            self._poller.disconnect(record.channel)
            record.channel.hang_up()
            record.their_end.close()
            os.close(record.stack_fd)

    def kill_overdue(self) -> None:
        """Forget the leaving workers that have gone, and kill those whose time is up."""
        self.templates.kill_overdue()
        for pid, deadline in list(self.leaving.items()):
            overdue = self._clock() >= deadline
            if not processes.signal_member(pid, os.getsid(0), signal.SIGKILL * overdue) or overdue:
                del self.leaving[pid]

    def exited(self, message: p.Exited) -> None:
        if message.worker < 0:
            self.dismiss(message.worker, healthy=False)
            return
        if record := self.workers.get(message.worker):
            # Its last words first: they may be a finished batch, or the reason for its exit.
            self._poller.drain(record.channel)
            stack = os.pread(record.stack_fd, _STACK_BYTES, 0).decode(errors="replace")
            message = message._replace(stack=stack)
        self._policy.worker_exited(message, self._clock())

    def _from_template(self, message: p.Forked | p.Exited) -> None:
        record = next((w for w in self.workers.values() if w.first_number == message.worker), None)
        if isinstance(message, p.Exited):
            if record:
                record.pid = None
            self.exited(message._replace(worker=record.number) if record else message)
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
        self.templates.reaped(exits)
        for worker, record in list(self.workers.items()):
            if record.pid in exits:
                cause, record.pid = exits[record.pid], None
                self.exited(p.Exited(worker, cause))
