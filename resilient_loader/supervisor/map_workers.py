"""The map workers, as processes. Each talks to its lane's worker alone, and ends with it.

The supervisor keeps their ends of the sockets open until they have gone, and first writes how they
went after their last stack. So a lane that finds a socket closed can read the cause.
"""

import contextlib
import dataclasses
import itertools
import os
import signal
import socket

from resilient_loader.supervisor.template import TemplateProcess
from resilient_loader.system import processes
from resilient_loader.transport.channel import close_all


@dataclasses.dataclass
class _MapProcess:
    owner: int
    their_end: socket.socket
    stack_fd: int
    pid: int | None = None


class MapProcesses:
    """All local map workers. Their numbers are below zero, so that no worker has the same."""

    def __init__(self, template: TemplateProcess) -> None:
        self._template, self._numbers = template, itertools.count(-1, -1)
        self._all: dict[int, _MapProcess] = {}

    def fork(self, owner: int, fds: list[int]) -> None:
        if len(fds) != 2 or not self._template.is_running:
            close_all(fds)
            return
        self._all[number := next(self._numbers)] = one = _MapProcess(
            owner, socket.socket(fileno=fds[0]), fds[1]
        )
        self._template.fork(number, one.their_end)

    def forked(self, number: int, pid: int) -> None:
        if number in self._all:
            self._all[number].pid = pid
        else:
            processes.signal_member(pid, os.getsid(0), signal.SIGKILL)

    def exited(self, number: int, cause: str) -> None:
        if one := self._all.pop(number, None):
            with contextlib.suppress(OSError):
                os.write(one.stack_fd, b"\0" + cause.encode())
            os.close(one.stack_fd)
            one.their_end.close()

    def reaped(self, exits: dict[int, str]) -> None:
        for number, one in list(self._all.items()):
            if one.pid in exits:
                self.exited(number, exits[one.pid])

    def template_gone(self) -> None:
        for number in [number for number, one in self._all.items() if one.pid is None]:
            self.exited(number, "could not be started")

    def dismiss(self, owner: int) -> list[int]:
        """Hang up on a lane's map workers, and return their processes, in case one hangs."""
        own = {number: one.pid for number, one in self._all.items() if one.owner == owner}
        for number in own:
            self.exited(number, "was dismissed")
        return list(filter(None, own.values()))
