"""A map worker on this host: what it does, and the lane's end of it."""

import contextlib
import os
import signal
import socket
from collections.abc import Callable
from typing import Any, NoReturn

from resilient_loader.core import messages as p
from resilient_loader.core.map_workers import MapAnswer, MapRun
from resilient_loader.core.reading import ReaderOptions, RecordObserver
from resilient_loader.events import FaultKind
from resilient_loader.system import kernel, processes
from resilient_loader.transport import exceptions
from resilient_loader.transport.channel import Channel
from resilient_loader.worker.link import Link
from resilient_loader.worker.startup import Startup

_STACK_BYTES, _DYING_SECONDS = 1 << 18, 1.0


class MapWorkerLost(Exception):
    """A map worker has failed. The `cause` reads on from "map worker 3"."""

    def __init__(self, kind: FaultKind, cause: str, stack: str = "") -> None:
        self.report = p.FaultReport(kind, cause, stack=stack)


def load(
    job: p.Job, startup: Startup, send: Callable[[Any], None]
) -> Callable[[MapRun], MapAnswer]:
    """Load the pipeline as the lane has, and return what answers its runs."""
    inherited_bytes, position, assignment = kernel.anonymous_bytes(), job.position, job.assignment
    recipe, recovery = startup.load(send), startup.options.recovery
    reading = ReaderOptions(
        index=assignment.number,
        count=assignment.spec.lanes,
        fast=startup.options.fast_path,
        indexed=position.source == "indexed",
        observer=RecordObserver(alone=job.careful),
        source_kinds=position.source_kinds or {},
        source=position.source,
        recovery=recovery,
        is_map_worker=True,
    )
    answer = recipe.open_chains(assignment.spec, reading)
    if not recovery.worker_memory_limit:
        return answer
    return lambda run: answer(run)._replace(
        private_bytes=kernel.anonymous_bytes() - inherited_bytes
    )


def serve(link: Link, job: p.Job, startup: Startup) -> NoReturn:
    answer = load(job, startup, link.send)
    link.send(p.Loaded())
    while True:
        link.send(answer(link.receive()[0]))


class LocalMapWorker:
    """The supervisor has it forked. One thread uses it, and each method waits."""

    def __init__(self, link: Link, job: p.Job, pipeline_fd: int) -> None:
        self._link, self._options, self.running = link, job.options, p.Running(None)
        with contextlib.ExitStack() as unless_started:
            self._socket, theirs = socket.socketpair()
            self._channel = Channel(self._socket, blocking=True)
            unless_started.callback(self._channel.close)
            with theirs:
                self._stack_fd = kernel.anonymous_file("stack")
                unless_started.callback(os.close, self._stack_fd)
                link.send(p.ForkMapWorker(), [theirs.fileno(), self._stack_fd])
            reply = self._ask(job, [pipeline_fd, self._stack_fd], job.options.startup_timeout)
            if isinstance(reply, p.Raised):
                raise exceptions.unpack(reply.error)
            unless_started.pop_all()

    def answer(self, run: MapRun) -> MapAnswer:
        if isinstance(reply := self._ask(run, [], self._options.stall_timeout), p.Raised):
            raise MapWorkerLost(FaultKind.RAISED, f"raised {reply.error.summary}")
        return reply  # type: ignore[no-any-return]

    def close(self) -> None:
        self._channel.hang_up()
        os.close(self._stack_fd)

    def _ask(self, message: object, fds: list[int], seconds: float) -> Any:
        self._socket.settimeout(min(seconds, 1e9))
        try:
            self._channel.send(message, fds)
            while True:
                for reply, _ in self._channel.receive() or ():
                    if isinstance(reply, p.Running):
                        self.running = reply
                    elif isinstance(reply, p.Notice):
                        self._link.send(reply)
                    else:
                        return reply
        except EOFError:
            stack, cause = self._last_words()
            raise MapWorkerLost(FaultKind.DIED, cause or "could not be started", stack) from None
        except TimeoutError:
            self._interrupt()
            cause = f"stalled for {seconds:g} s"
            raise MapWorkerLost(FaultKind.STALLED, cause, self._last_words()[0]) from None

    def _interrupt(self) -> None:
        if pid := self.running.pid:
            for number in (processes.STACK_SIGNAL, signal.SIGCONT):
                processes.signal_member(pid, os.getsid(0), number)
            self._socket.settimeout(_DYING_SECONDS)
            with contextlib.suppress(OSError):
                while self._socket.recv(1 << 16):
                    pass
            processes.signal_member(pid, os.getsid(0), signal.SIGKILL)

    def _last_words(self) -> tuple[str, str]:
        text = os.pread(self._stack_fd, _STACK_BYTES, 0).decode(errors="replace")
        stack, _, cause = text.partition("\0")
        return stack, cause
