"""What Linux does better than the portable calls."""

import contextlib
import ctypes
import errno
import fcntl
import math
import mmap
import os
import resource
import signal
import warnings
from collections.abc import Container, Iterator
from pathlib import Path

import psutil

from resilient_loader.system import portable

CAN_FORK = True
MAP_POPULATE = mmap.MAP_POPULATE
MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK = 1033, 2
_FORBIDDEN = (errno.ENOSYS, errno.EPERM, errno.EACCES, errno.EINVAL)
_FORK_SAFE_THREADS = ("jemalloc",)
_CGROUPS = Path("/sys/fs/cgroup")
_QUOTA_V1: tuple[str, ...] = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
_QUOTA_V2: tuple[str, ...] = ("cpu.max",)
_MEMFD = "/memfd:"
_SHARED = (_MEMFD, "/dev/shm/", "/dev/zero", "/SYSV", "[anon_shmem:")


_MEMORY_FILES = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory.usage_in_bytes"),
)


def fork() -> int:
    with warnings.catch_warnings(action="ignore"):  # Python counts BLAS's threads, which are safe
        return os.fork()


def adopt_orphans() -> None:
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    # A stopped process could not notice that its parent is gone.
    prctl(_PR_SET_PDEATHSIG, *map(ctypes.c_ulong, (signal.SIGCONT, 0, 0, 0)))


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def yield_to_running_work() -> None:
    """Have this thread, and all that it starts, wait for a core instead of preempting on waking.

    On busy cores several messages are then handled in one go, which saves about a third of the
    cost of a light batch. On idle ones nothing changes.
    """
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def offer_to_oom_killer(pid: int) -> None:
    """Have a process, and all that it starts, killed first when memory runs out."""
    # The score is the share of memory in thousandths plus this, so no less outweighs any trainer.
    with contextlib.suppress(OSError):
        Path(f"/proc/{pid}/oom_score_adj").write_text("1000")


def exit_descriptor(pid: int) -> int | None:
    """A descriptor that becomes readable when a process exits, where the kernel has those."""
    with contextlib.suppress(AttributeError, OSError):
        return os.pidfd_open(pid)
    return None


def left_nothing(child: int) -> bool | None:
    """Whether a guardian has swept up and exited; None while it runs. It is not reaped."""
    status = os.waitid(os.P_PID, child, os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
    return status and status.si_code == os.CLD_EXITED and status.si_status == 0


def reap_one() -> tuple[int, int] | None:
    """Collect a child that has exited, with its wait status, and kill the rest of its group."""
    if not (child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
        return None
    # Before reaping: until then, the id of the child's group cannot pass to a stranger.
    with contextlib.suppress(OSError):
        os.killpg(child.si_pid, signal.SIGKILL)
    return os.waitpid(child.si_pid, 0)


def anonymous_file(label: str) -> int:
    """An empty file in memory or, where that is forbidden, one that is unlinked at creation."""
    try:
        return _memfd(label)
    except OSError as error:
        if error.errno not in _FORBIDDEN:
            raise
    return portable.anonymous_file(label)


def forbids_memory_files() -> bool:
    """Whether `anonymous_file` has to do worse than is usual on this system."""
    try:
        os.close(_memfd("trial"))
    except OSError as error:
        return error.errno in _FORBIDDEN
    return False


def _memfd(label: str) -> int:
    name = f"resilient-loader-{label}"
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name, _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    # A Python that was built against an old C library, as conda-forge's is, runs with a newer one.
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    fd: int = create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING) if create else -1
    if fd < 0:
        code = ctypes.get_errno() if create else errno.ENOSYS
        raise OSError(code, os.strerror(code))
    return fd


def reserve(fd: int, size: int) -> None:
    """Give a file its pages now, so that a shortage is an `OSError` and not a later SIGBUS."""
    os.posix_fallocate(fd, 0, size)
    try:
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EPERM):  # not a memfd
            raise


def reopen(pid: int, fd: int, flags: int) -> int:
    """Open a file that another process of this user holds, even if it has lost its name."""
    return os.open(f"/proc/{pid}/fd/{fd}", flags | os.O_CLOEXEC)


def cores() -> int:
    """How many this process may keep busy, within its container's quota."""
    allowed = len(os.sched_getaffinity(0))
    for group, names in _cpu_groups():
        with contextlib.suppress(OSError, ValueError):  # v2 says "max" for no quota
            quota, period = (int(n) for name in names for n in (group / name).read_text().split())
            if quota > 0:  # and v1 says -1
                allowed = min(allowed, math.ceil(quota / period))
    return allowed


def free_bytes() -> int:
    """The memory that can still be taken, within its container's limit."""
    free = [int(psutil.virtual_memory().available)]
    for limit, used in _MEMORY_FILES:
        with contextlib.suppress(OSError, ValueError):  # there is none, or it is "max"
            folder = Path("/sys/fs/cgroup", limit).parent
            counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            taken = int((folder / used).read_text()) - int(counts.get("inactive_file", 0))
            free.append(int(Path("/sys/fs/cgroup", limit).read_text()) - taken)
    return min(free)


def _cpu_groups() -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Each control group that may limit this process, and the files with its quota and period."""
    lines = ["0::/"]
    with contextlib.suppress(OSError):
        lines = os.fsdecode(Path("/proc/self/cgroup").read_bytes()).splitlines()
    for line in lines:
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:
            mount, names = _CGROUPS, _QUOTA_V2
        elif "cpu" in controllers.split(","):
            mount, names = _CGROUPS / "cpu", _QUOTA_V1  # a link, if it is mounted with others
        else:
            continue
        # Up to the mount itself, which is the container's own group if the path is the host's.
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            yield mount / group, names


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
    if (pid := fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    lasting = 0
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            lasting += not (task / "comm").read_text().startswith(_FORK_SAFE_THREADS)
    return lasting


def memory_bytes(processes: list[psutil.Process]) -> int:
    """The memory of these processes. A shared page counts once; mapped files do not count.

    A memfd that one of them holds open counts in full, since its pages exist unmapped too.
    """
    memfds = {inode: size for process in processes for inode, size in _open_memfds(process.pid)}
    total = sum(memfds.values())
    for process in processes:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()[1:]
            kilobytes = {name: int(size) for name, size, _ in map(str.split, lines)}
            backed = kilobytes.get("Pss_File:", 0) + kilobytes.get("Pss_Shmem:", 0)
            total += 1024 * (kilobytes.get("Pss:", 0) - backed)
            total += _other_shared_bytes(process.pid, memfds)
    return total


def _open_memfds(pid: int) -> Iterator[tuple[int, int]]:
    """The inode and allocated bytes of each. Descriptors, and the process, may go meanwhile."""
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                status = link.stat()
                if os.readlink(link).startswith(_MEMFD):
                    yield status.st_ino, 512 * status.st_blocks


def _other_shared_bytes(pid: int, memfds: Container[int]) -> int:
    """A process's share of the shared memory that it maps, apart from `memfds`."""
    total, counts = 0, False
    for line in Path(f"/proc/{pid}/smaps").read_text(errors="replace").splitlines():
        name, *rest = line.split(maxsplit=5)
        if not name.endswith(":"):  # a mapping: addresses, mode, offset, device, inode and path
            path = "".join(rest[4:])
            is_counted = path.startswith(_MEMFD) and int(rest[3]) in memfds
            counts = path.startswith(_SHARED) and not is_counted
        elif counts and name == "Pss:":
            total += 1024 * int(rest[0])
    return total
