"""The functions of `linux`, from calls that macOS has too. Their docstrings are there.

Beyond what the manual lists: a supervisor that is stopped when the trainer is killed stays behind,
`SharedMemory` needs its name, and waiting for a core is not told from waiting for storage.
"""

import contextlib
import os
import resource
import signal
import tempfile

import psutil

CAN_FORK = False  # macOS's own libraries do not survive it
MAP_POPULATE = MAP_NORESERVE = 0

_CHUNK_BYTES = 1 << 20


def adopt_orphans() -> None:
    """Do nothing: orphans cannot be adopted here, so `descendants` finds them by their session."""


def descendants() -> list[psutil.Process]:
    found, own = set(psutil.Process().children(recursive=True)), os.getpid()
    for pid in psutil.pids() if os.getsid(0) == own else ():
        with contextlib.suppress(OSError, psutil.Error):
            if pid != own and os.getsid(pid) == own:
                process = psutil.Process(pid)
                found |= {process} if process.status() != psutil.STATUS_ZOMBIE else set()
    return list(found)


def yield_to_running_work() -> None:
    """Do nothing, since this system has no scheduling class for it."""


def offer_to_oom_killer(pid: int) -> None:
    """Do nothing, since this system has no score for it."""


def exit_descriptor(pid: int) -> int | None:
    return None


def left_nothing(child: int) -> bool | None:
    """Never True, since a process's status cannot be read here without reaping it."""
    with contextlib.suppress(psutil.Error):
        if psutil.Process(child).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED):
            return None
    return False


def reap_one() -> tuple[int, int] | None:
    pid, status = os.waitpid(-1, os.WNOHANG)
    if not pid:
        return None
    with contextlib.suppress(OSError):  # while the group has a member, its id is no stranger's
        os.killpg(pid, signal.SIGKILL)
    return pid, status


def anonymous_file(label: str) -> int:
    with tempfile.TemporaryFile(prefix=f"resilient-loader-{label}") as file:
        return os.dup(file.fileno())


def forbids_memory_files() -> bool:
    return False


def reserve(fd: int, size: int) -> None:
    zeros, done = bytes(min(size, _CHUNK_BYTES)), 0
    while done < size:
        done += os.pwrite(fd, zeros[: size - done], done)


def reopen(pid: int, fd: int, flags: int) -> int:
    raise OSError("this system cannot open another process's descriptor")


def free_bytes() -> int:
    return int(psutil.virtual_memory().available)


def cores() -> int:
    return os.cpu_count() or 1


def seconds_without_a_core() -> float:
    return 0.0


def voluntary_switches() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


def anonymous_bytes(pid: int | None = None) -> int:
    """All resident memory, since what is shared is not told apart."""
    return int(psutil.Process(pid).memory_info().rss)


def memory_bytes(processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total
