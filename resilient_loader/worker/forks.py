"""Forks of a template or a worker, and keeping them apart from their parent."""

import contextlib
import faulthandler
import fcntl
import json
import os
import select
import signal
import stat
import sys
import warnings
from collections.abc import Callable, Generator
from typing import Any


def quiet_fork() -> int:
    with warnings.catch_warnings(action="ignore"):  # Python counts BLAS's threads, which are safe
        return os.fork()


def reseed() -> None:
    """A fork inherits NumPy's global generator; Python reseeds its own."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def open_descriptors() -> set[int]:
    found = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own descriptor
            os.fstat(fd)
            found.add(fd)
    return found


def reports_of_fork(
    work: Callable[[Callable[[Any], None]], None], first_seconds: float, later_seconds: float
) -> Generator[Any, None, None]:
    """Run `work` in a throwaway fork, and yield the JSON values that it reports until it ends.

    Raises `TimeoutError` if one is too long in coming. Closing the generator kills the fork.
    """
    readable, writable = os.pipe()
    if (pid := quiet_fork()) == 0:
        try:
            faulthandler.disable()
            reseed()
            _unshare_file_offsets()
            with open(writable, "w") as pipe:
                work(lambda value: print(json.dumps(value), file=pipe, flush=True))
        finally:
            os._exit(0)
    os.close(writable)
    poll, data, seconds = select.poll(), b"", min(first_seconds, 1e6)
    poll.register(readable, select.POLLIN)
    try:
        while poll.poll(seconds * 1000):
            if not (chunk := os.read(readable, 1 << 16)):
                return
            *lines, data = (data + chunk).split(b"\n")
            yield from map(json.loads, lines)
            seconds = later_seconds
        raise TimeoutError
    finally:
        os.close(readable)
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _unshare_file_offsets() -> None:
    """Otherwise a read here would move the position of a file that the parent has open."""
    for fd in open_descriptors() - {0, 1, 2}:
        with contextlib.suppress(OSError):
            mode = fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            if stat.S_ISREG(os.fstat(fd).st_mode) and mode in (os.O_RDONLY, os.O_RDWR):
                own = os.open(f"/proc/self/fd/{fd}", mode)
                os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, fd)
                os.close(own)
