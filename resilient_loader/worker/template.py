"""A process that has imported grain, and forks a worker whenever it is asked to."""

import gc
import importlib
import os
import signal
import socket
import sys
import threading
import traceback
from typing import Any, NoReturn

from resilient_loader.core import messages as p
from resilient_loader.shipping import modules
from resilient_loader.system import kernel, processes
from resilient_loader.transport import exceptions
from resilient_loader.transport.channel import Channel, close_all
from resilient_loader.transport.poller import Poller
from resilient_loader.worker import identity, imports, work


class Template:
    def __init__(self, fd: int) -> None:
        processes.become_guardian()
        os.set_inheritable(fd, False)
        self._channel = Channel(socket.socket(fileno=fd), blocking=False)
        self._poller = Poller()
        self._workers: dict[int, int] = {}
        self._alarm: list[int] = []
        self._poller.connect(self._channel, self._hear, _leave)

    def run(self) -> NoReturn:
        while True:
            self._poller.wait(3600.0)

    def _hear(self, message: Any, fds: list[int]) -> None:
        try:
            match message:
                case p.Configure():
                    self._configure(message)
                case p.Fork():
                    self._channel.send(self._fork(message.worker, fds))
                case p.Import():
                    self._import(message.names)
        finally:
            close_all(fds)
            self._poller.touch({self._channel})

    def _configure(self, config: p.Configure) -> None:
        gc.disable()  # importing makes little garbage, and looking for it is a tenth of the time
        try:
            sys.argv[:] = config.argv
            modules.keep_to_journal()
            for name in config.modules if kernel.CAN_FORK else ():
                importlib.import_module(name)
        except Exception as error:
            self._channel.send(p.TemplateFailed(exceptions.pack(error)))
            _leave()
        self._import(config.preload)

    def _import(self, names: tuple[str, ...]) -> None:
        gc.disable()
        modules.keep_to_journal()
        if names and (found := imports.first_unsafe(names, self._tell)):
            self._tell(found)
            os._exit(0)  # its workers go on, as the supervisor's children
        if not self._alarm:
            self._alarm = list(processes.child_exit_alarm())
            self._poller.watch(self._alarm[0], self._reap)
        # Again, since an imported module may have taken the signal or the wakeup descriptor.
        processes.ring_on_child_exit(self._alarm[1])
        self._report_exits()
        gc.freeze()  # or each worker's collector would write to, and so copy, every page
        gc.enable()
        self._channel.send(p.TemplateReady())

    def _tell(self, message: p.Unforkable) -> None:
        self._channel.send(message)
        self._channel.flush()

    def _fork(self, worker: int, fds: list[int]) -> p.Forked | p.Exited:
        try:
            if not fds:
                raise OSError("its socket did not arrive")
            if kernel.CAN_FORK and threading.active_count() == 1:
                if (pid := kernel.fork()) == 0:
                    self._become_worker(fds[0])
            else:
                os.set_inheritable(fds[0], True)
                command = processes.command(work.__name__, fds[0])
                with processes.signals_held():
                    pid = os.posix_spawn(command[0], command, os.environ, setpgroup=0)
        except OSError as error:
            return p.Exited(worker, f"could not be started ({error})", started=False)
        kernel.offer_to_oom_killer(pid)  # a worker can be replayed, and the trainer cannot
        self._workers[pid] = worker
        return p.Forked(worker, pid)

    def _become_worker(self, fd: int) -> NoReturn:
        try:
            os.setpgid(0, 0)  # so that what it starts can be killed with it
            signal.set_wakeup_fd(-1)  # from Python 3.12 on, asyncio may have done so already
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            close_all(self._alarm)
            self._channel.close()
            imports.reseed()
            work.main(fd)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _reap(self) -> None:
        os.read(self._alarm[0], 4096)
        self._report_exits()

    def _report_exits(self) -> None:
        for pid, cause in processes.reap():
            if pid in self._workers:
                self._poller.post(self._channel, p.Exited(self._workers.pop(pid), cause))


def _leave() -> NoReturn:
    processes.kill_descendants()
    os._exit(0)


def main(fd: int) -> NoReturn:
    processes.is_ours = True
    identity.become_child(0)
    Template(fd).run()
