"""What this process uses of the machine: cores, memory, threads and descriptors."""

import contextlib
import math
import os
import resource
from pathlib import Path

import psutil

from resilient_loader.system.processes import quiet_fork

_FORK_SAFE_THREADS = ("jemalloc",)


def cores() -> int:
    """How many this process may keep busy, within its container's quota."""
    allowed = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):  # there is no quota
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(allowed, math.ceil(quota / period))
    return allowed


def seconds_without_a_core() -> float:
    """How long this thread has been ready and not running; zero if the kernel does not say."""
    with contextlib.suppress(OSError), open("/proc/thread-self/schedstat", "rb", 0) as file:
        return int(file.read().split()[1]) * 1e-9
    return 0.0


def voluntary_switches() -> int:
    """How often this thread has blocked."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def anonymous_bytes(pid: int | None = None) -> int:
    """Resident memory that no file or segment backs. Far cheaper to read than the unique size."""
    memory = psutil.Process(pid).memory_info()
    return int(memory.rss - memory.shared)


def open_descriptors() -> set[int]:
    found = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own descriptor
            os.fstat(fd)
            found.add(fd)
    return found


def lasting_threads() -> int:
    """How many threads outlast a fork. Libraries that are safe to fork stop theirs before one."""
    if (pid := quiet_fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    lasting = 0
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            lasting += not (task / "comm").read_text().startswith(_FORK_SAFE_THREADS)
    return lasting


def raise_descriptor_limit() -> None:
    """Allow this process as many descriptors as it may reasonably have."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))


def descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
