"""The template as a process, and the heir that replaces it when there is more to import.

Forks wait while an heir imports what they are known to need, and while it takes over.
"""

import contextlib
import dataclasses
import math
import os
import signal
import socket
from collections.abc import Callable
from typing import Any

from resilient_loader.core import messages as p
from resilient_loader.supervisor.import_plan import ImportPlan
from resilient_loader.supervisor.policy import Policy
from resilient_loader.system import kernel, processes
from resilient_loader.transport.channel import Channel
from resilient_loader.transport.poller import Poller


@dataclasses.dataclass
class _Process:
    """`names` are what an heir imports, and `verdict` is what holds if it goes now."""

    channel: Channel
    pid: int | None = None
    names: tuple[str, ...] = ()
    verdict: p.Unforkable | None = None
    deadline: float = math.inf
    is_ready: bool = False


class Templates:
    """`on_news` hears of forks and exits. `on_settled` is called when no import is under way."""

    def __init__(
        self,
        policy: Policy,
        poller: Poller,
        clock: Callable[[], float],
        config: p.Configure,
        *,
        on_news: Callable[[p.Forked | p.Exited], None],
        on_settled: Callable[[], None],
    ) -> None:
        self.imports = ImportPlan(config, can_fork=kernel.CAN_FORK)
        self._policy, self._poller, self._clock, self._config = policy, poller, clock, config
        self._on_news, self._on_settled = on_news, on_settled
        self._current: _Process | None = None
        self._heir: _Process | None = None
        self._is_holding = False
        self._held: list[tuple[int, socket.socket]] = []

    @property
    def is_settled(self) -> bool:
        return self._current is not None and self._heir is None and not self._is_holding

    def start(self) -> None:
        self._end()
        self.imports.start_again()
        try:
            ours, theirs = socket.socketpair()
            with theirs, processes.signals_held():
                theirs.set_inheritable(True)
                command = processes.command("resilient_loader.worker.template", theirs.fileno())
                pid = os.posix_spawn(command[0], command, os.environ)
        except OSError as error:
            cause = f"could not be started ({error})"
            self._policy.template_lost(cause, self._clock(), started=False)
            return
        self._current, self._is_holding = self._connect(ours, pid=pid), True
        self._poller.post(self._current.channel, self._config)

    def fork(self, number: int, their_end: socket.socket) -> None:
        if self._current is None or their_end.fileno() < 0:
            their_end.close()
        elif self._is_holding:
            self._held.append((number, their_end))
        else:
            self._poller.post(self._current.channel, p.Fork(number), their_end.fileno())

    def import_first(self, names: tuple[str, ...]) -> None:
        if self.imports.want(names) and self._current is not None:
            self._hold()
            self.advance()

    def advance(self) -> None:
        """Start an heir if there is more to import, and otherwise let the forks go on."""
        if self._current is None or not self._current.is_ready or self._heir is not None:
            return
        if names := self.imports.untried():
            with contextlib.suppress(OSError):  # no descriptor is left, so workers import them
                ours, theirs = socket.socketpair()
                with theirs:
                    self._poller.post(self._current.channel, p.ForkHeir(names), theirs.fileno())
                # Half, so that workers have their turn if it hangs.
                due = self._clock() + self._config.options.startup_timeout / 2
                self._heir = self._connect(ours, names=names, deadline=due)
                if self._is_holding:
                    self._hold()
                return
        if self._is_holding:
            self._is_holding, held, self._held = False, self._held, []
            self._policy.from_template(p.TemplateReady(), self._clock())
            for number, their_end in held:
                self.fork(number, their_end)
        self._on_settled()

    def kill_overdue(self) -> None:
        if (heir := self._heir) and not heir.is_ready and self._clock() >= heir.deadline:
            _kill(heir)

    def reaped(self, exits: dict[int, str]) -> None:
        if (old := self._current) is None or old.pid not in exits:
            return
        cause, old.pid = exits[old.pid], None
        self._poller.drain(old.channel)
        if self._heir is not None:
            self._poller.drain(self._heir.channel)
        if (heir := self._heir) is not None and heir.is_ready and heir.pid not in exits:
            self._close(old)
            self._current, self._heir = heir, None
            self.imports.accept(heir.names)
            self.advance()
        else:
            self._end()
            self._policy.template_lost(cause, self._clock())

    def _hold(self) -> None:
        self._is_holding = True
        self._policy.template_busy(self._clock())

    def _connect(self, ours: socket.socket, **fields: Any) -> _Process:
        process = _Process(Channel(ours, blocking=False), **fields)
        self._poller.connect(
            process.channel,
            lambda message, _: self._hear(process, message),
            lambda: self._hung_up(process),
        )
        return process

    def _hear(self, process: _Process, message: Any) -> None:
        match message:
            case p.Forked() | p.Exited():
                self._on_news(message)
            case p.Running():
                process.pid = message.pid
            case p.TemplateFailed():
                self._policy.from_template(message, self._clock())
            case p.Unforkable():
                process.verdict = message
            case p.TemplateReady():
                process.is_ready, process.verdict = True, None
                if process is self._heir and self._current is not None:
                    self._hold()
                    self._poller.post(self._current.channel, p.Retire())
                self.advance()

    def _hung_up(self, process: _Process) -> None:
        _kill(process)
        if process is self._heir:
            self._close(process)
            self._heir = None
            verdict = process.verdict  # those before its module get another heir
            self.imports.refuse(verdict.name if verdict else process.names[0])
            if verdict and verdict.name in self._config.preload:
                self._policy.actions.append(p.LaneMessage(None, _notice(verdict)))
            if not process.is_ready:  # or the template is retiring, and will count as lost
                self.advance()

    def _close(self, process: _Process) -> None:
        self._poller.disconnect(process.channel)
        process.channel.close()

    def _end(self) -> None:
        for process in filter(None, (self._heir, self._current)):
            _kill(process)
            self._close(process)
        self._current, self._heir, self._held = None, None, []


def _kill(process: _Process) -> None:
    if process.pid is not None:
        processes.signal_member(process.pid, os.getsid(0), signal.SIGKILL)


def _notice(found: p.Unforkable) -> p.Notice:
    text = f"importing {found.name!r} {found.hazard}, so each worker imports it by itself"
    return p.Notice("fork", f"{text}, and any module listed after it. Leave it out of preload=.")
