"""A fresh interpreter that has imported grain, and forks a worker whenever it is asked to."""

import gc
import os
import signal
import socket
import threading
import traceback
from typing import Any, NoReturn

from resilient_loader.core import messages as p
from resilient_loader.errors import LoaderError
from resilient_loader.shipping import modules
from resilient_loader.system import kernel, processes
from resilient_loader.transport import exceptions
from resilient_loader.transport.channel import Channel, close_all
from resilient_loader.transport.poller import Poller
from resilient_loader.worker import imports, work


class Template:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._poller = Poller()
        self._workers: dict[int, int] = {}
        self._fork_is_safe = True
        self._alarm = (-1, -1)
        self._poller.connect(channel, self._hear, _leave)

    def run(self) -> NoReturn:
        while True:
            self._poller.wait(3600.0)

    def _hear(self, message: Any, fds: list[int]) -> None:
        if isinstance(message, p.Configure):
            self._prepare(message)
            return
        try:
            if not fds:
                raise OSError("its socket did not arrive")
            self._channel.send(self._fork(message.worker, fds[0]))
        except OSError as error:
            cause = f"could not be started ({error})"
            self._channel.send(p.Exited(message.worker, cause, started=False))
        finally:
            close_all(fds)
            self._poller.touch({self._channel})

    def _prepare(self, config: p.Configure) -> None:
        gc.disable()  # importing makes little garbage, and looking for it is a tenth of the time
        try:
            modules.keep_to_journal()
            notice = imports.import_all(config)
        except LoaderError as error:
            self._channel.send(p.TemplateFailed(exceptions.pack(error)))
            _leave()
        self._fork_is_safe = kernel.CAN_FORK and notice is None and threading.active_count() == 1
        # Only now, since an imported module may take the signal or the wakeup descriptor.
        self._alarm = processes.child_exit_alarm()
        self._poller.watch(self._alarm[0], self._reap)
        gc.freeze()  # or each worker's collector would write to, and so copy, every page
        gc.enable()
        self._channel.send(p.TemplateReady(notice))

    def _fork(self, worker: int, fd: int) -> p.Forked:
        if self._fork_is_safe:
            if (pid := kernel.fork()) == 0:
                self._become_worker(fd)
        else:
            os.set_inheritable(fd, True)
            command = processes.command(work.__name__, fd)
            with processes.signals_held():
                pid = os.posix_spawn(command[0], command, os.environ, setpgroup=0)
        kernel.offer_to_oom_killer(pid)  # a worker can be replayed, and the trainer cannot
        self._workers[pid] = worker
        return p.Forked(worker, pid)

    def _become_worker(self, fd: int) -> NoReturn:
        try:
            os.setpgid(0, 0)  # so that what it starts can be killed with it
            signal.set_wakeup_fd(-1)  # from Python 3.12 on, asyncio may have done so already
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            close_all(list(self._alarm))
            self._channel.close()
            imports.reseed()
            work.main(fd)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _reap(self) -> None:
        os.read(self._alarm[0], 4096)
        for pid, cause in processes.reap():
            if pid in self._workers:
                self._poller.post(self._channel, p.Exited(self._workers.pop(pid), cause))


def _leave() -> NoReturn:
    processes.kill_descendants()
    os._exit(0)


def main(fd: int) -> NoReturn:
    processes.become_guardian()
    processes.is_ours = True
    os.set_inheritable(fd, False)
    Template(Channel(socket.socket(fileno=fd), blocking=False)).run()
