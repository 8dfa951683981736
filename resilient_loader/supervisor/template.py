"""The template as a process: starting it, and telling it what to import and when to fork.

No import can be undone. So a template that one has left unsafe to fork exits, and the next leaves
that module to the workers, with all that were listed after it.
"""

import itertools
import os
import signal
import socket
from collections.abc import Callable
from typing import Any

from resilient_loader.core import messages as p
from resilient_loader.supervisor.policy import Policy
from resilient_loader.system import kernel, processes
from resilient_loader.transport.channel import Channel
from resilient_loader.transport.poller import Poller


class TemplateProcess:
    """The supervisor's end of the template. `on_news` hears of forks and exits."""

    def __init__(
        self,
        policy: Policy,
        poller: Poller,
        clock: Callable[[], float],
        config: p.Configure,
        on_news: Callable[[p.Forked | p.Exited], None],
    ) -> None:
        self._policy, self._poller, self._clock, self._config = policy, poller, clock, config
        self._on_news = on_news
        self._names = list(config.preload)
        self._refused: set[str] = set()
        self._channel: Channel | None = None
        self._pid: int | None = None
        self._suspect: p.Unforkable | None = None
        self._unanswered = 0  # messages that it answers with `TemplateReady`

    def start(self) -> None:
        self._end()
        try:
            ours, theirs = socket.socketpair()
            with theirs, processes.signals_held():
                theirs.set_inheritable(True)
                command = processes.command("resilient_loader.worker.template", theirs.fileno())
                self._pid = os.posix_spawn(command[0], command, os.environ)
        except OSError as error:
            cause = f"could not be started ({error})"
            self._policy.template_lost(cause, self._clock(), started=False)
            return
        self._channel, self._unanswered = Channel(ours, blocking=False), 1
        self._poller.connect(self._channel, self._hear, self._kill)
        self._poller.post(self._channel, self._config._replace(preload=self._allowed()))

    @property
    def is_running(self) -> bool:
        return self._channel is not None

    def fork(self, worker: int, their_end: socket.socket) -> None:
        if self._channel is None:
            their_end.close()
        else:
            self._poller.post(self._channel, p.Fork(worker), their_end.fileno())

    def import_first(self, names: tuple[str, ...]) -> None:
        before = self._allowed()
        self._names += [name for name in names if name not in self._names]
        if self._channel is not None and (new := self._allowed()[len(before) :]):
            self._unanswered += 1
            self._poller.post(self._channel, p.Import(new))
            self._policy.template_busy(self._clock())

    def reaped(self, exits: dict[int, str]) -> None:
        if self._channel is None or self._pid not in exits:
            return
        cause, self._pid = exits[self._pid], None
        self._poller.drain(self._channel)
        was_importing = self._suspect is not None
        self._end()
        if was_importing:
            self._policy.restart_template(self._clock())
        else:
            self._policy.template_lost(cause, self._clock())

    def _allowed(self) -> tuple[str, ...]:
        """The modules before the first refused one. Later ones may import it, or depend on it."""
        allowed = itertools.takewhile(lambda name: name not in self._refused, self._names)
        return tuple(allowed) if kernel.CAN_FORK else ()

    def _hear(self, message: Any, _: list[int]) -> None:
        match message:
            case p.Forked() | p.Exited():
                self._on_news(message)
            case p.Unforkable():
                self._suspect = message
            case p.TemplateFailed():
                self._policy.from_template(message, self._clock())
            case p.TemplateReady():
                self._suspect, self._unanswered = None, self._unanswered - 1
                if not self._unanswered:
                    self._policy.from_template(message, self._clock())

    def _kill(self) -> None:
        if self._pid is not None:
            processes.signal_member(self._pid, os.getsid(0), signal.SIGKILL)

    def _end(self) -> None:
        self._kill()
        if self._channel is not None:
            self._poller.disconnect(self._channel)
            self._channel.close()
        if found := self._suspect:
            self._refused.add(found.name)
            text = f"importing {found.name!r} {found.hazard}, so each worker imports it by itself"
            if found.name in self._config.preload:
                text += ", and any module listed after it. Leave it out of preload="
            self._policy.actions.append(p.LaneMessage(None, p.Notice("fork", f"{text}.")))
        self._channel = self._pid = self._suspect = None
