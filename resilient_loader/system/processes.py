"""Starting, guarding and sweeping up the loader's own processes."""

import contextlib
import errno
import fcntl
import os
import resource
import signal
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator

import psutil

from resilient_loader.system import kernel

STACK_SIGNAL = signal.SIGVTALRM
"""Makes a worker write its stack and die. Schedulers do not warn with it, and it dumps no core."""

is_ours = False
"""Whether this process is a template or a worker."""

# Preemption signals every process, and the trainer needs its batches until it has saved.
_OUTLIVED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_LIMITS = {
    errno.EFBIG: "file size (`ulimit -f`), which shared memory counts against",
    errno.EMFILE: "open files (`ulimit -n`)",
    errno.ENOMEM: "memory (`ulimit -v`, or the container's)",
}
_BOOTSTRAP = (
    "import sys; _, module, fd, *sys.path[:] = sys.argv; "
    "__import__('importlib').import_module(module).main(int(fd))"
)


def command(module: str, fd: int, path: Iterable[object] | None = None) -> list[str]:
    """The command that runs `module.main(fd)` in a fresh interpreter with this one's options."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # Unbuffered, because a worker that is killed would lose what it had printed.
    search = map(str, sys.path if path is None else path)
    return [sys.executable, *flags, "-u", "-c", _BOOTSTRAP, module, str(fd), *search]


def has_swept_up(guardian: int, timeout_seconds: float) -> bool:
    """Wait for a child to exit. It is not reaped, so that its id cannot pass to a stranger."""
    deadline = time.monotonic() + timeout_seconds
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if (clean := kernel.left_nothing(guardian)) is not None:
                return clean
            time.sleep(0.002)
    return False


def share_for_appending(fd: int) -> None:
    """Make every write go to the end, so that processes do not overwrite each other's."""
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)


def _pipe() -> tuple[int, int]:
    ends = os.pipe()
    for end in ends:
        os.set_blocking(end, False)
    return ends


class WakeupDescriptor:
    """Lets any thread end another's wait on `fd`."""

    def __init__(self) -> None:
        self.fd, self._writable = _pipe()
        self._lock = threading.RLock()  # so that no thread writes to a closed descriptor
        self._closed = False

    def wake(self) -> None:
        with self._lock, contextlib.suppress(BlockingIOError):  # it is full of earlier wake-ups
            if not self._closed:
                os.write(self._writable, b"!")

    def clear(self) -> None:
        os.read(self.fd, 4096)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            os.close(self.fd)
            os.close(self._writable)


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """A process that this thread starts meanwhile is safe until it calls `outlive_signals`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _OUTLIVED)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def outlive_signals() -> None:
    """Survive signals by a handler. Programs that user code starts would inherit an ignore."""
    for number in _OUTLIVED:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def become_guardian() -> None:
    """Adopt orphaned descendants, and stay able to sweep them up whatever signals arrive."""
    outlive_signals()
    kernel.adopt_orphans()


def child_exit_alarm() -> tuple[int, int]:
    """The two ends of a pipe, of which the first becomes readable when a child exits."""
    readable, writable = _pipe()
    ring_on_child_exit(writable)
    return readable, writable


def ring_on_child_exit(writable: int) -> None:
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)


def reap() -> list[tuple[int, str]]:
    """Collect the children that have exited, with how each did, and kill what they left running."""
    exits = []
    with contextlib.suppress(ChildProcessError):
        while child := kernel.reap_one():
            exits.append((child[0], describe_exit(os.waitstatus_to_exitcode(child[1]))))
    return exits


def raise_descriptor_limit() -> None:
    """Allow this process as many descriptors as it may reasonably have."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (10_240, 1 << 16):  # macOS may refuse more than the first, its OPEN_MAX
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, wanted)), hard))


def read_offsets() -> dict[tuple[int, int], int]:
    """The offset of each regular file that is open for reading, by descriptor and inode."""
    offsets = {}
    for fd in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # it has been closed since
            status, mode = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL)
            is_written = mode & os.O_ACCMODE == os.O_WRONLY or mode & os.O_APPEND
            if stat.S_ISREG(status.st_mode) and fd > 2 and not is_written:
                offsets[fd, status.st_ino] = os.lseek(fd, 0, os.SEEK_CUR)
    return offsets


def descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    try:
        return f"died of {signal.Signals(-code).name}"
    except ValueError:
        return f"died of signal {-code}"


def limit_advice(error: BaseException) -> str:
    """If `error` says that a limit of the process was hit, a clause that names it."""
    code = errno.ENOMEM if isinstance(error, MemoryError) else getattr(error, "errno", None)
    limit = _LIMITS.get(code) if isinstance(code, int) else None
    return f"; raise the limit on {limit}" if limit else ""


def signal_member(pid: int, session: int, number: int) -> bool:
    """Signal a process if it is in `session`, and so not a stranger that has been given its id."""
    with contextlib.suppress(OSError):
        if os.getsid(pid) == session:
            os.kill(pid, number)
            return True
    return False


def running_workers() -> int:
    """How many workers this one's supervisor has, of any pipeline. Each leads a process group."""
    count, supervisor = 0, os.getsid(0)
    with contextlib.suppress(OSError):  # the listing needs a descriptor
        for pid in psutil.pids() if is_ours else ():
            with contextlib.suppress(OSError):
                count += os.getsid(pid) == supervisor != pid and os.getpgid(pid) == pid
    return count


def kill_descendants(timeout_seconds: float = 5.0) -> None:
    """Kill and reap every descendant of a guardian. Orphans become its children in turn."""
    deadline = time.monotonic() + timeout_seconds
    while (found := kernel.descendants()) and time.monotonic() < deadline:
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.005)
        reap()


def kill_session(leader: int) -> None:
    """Kill a session that we started, and its members' descendants. `leader` is not yet reaped."""
    members = []
    with contextlib.suppress(OSError):  # the listing needs a descriptor
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(pid) == leader:
                    members.append(psutil.Process(pid))
    doomed = set(members)
    for member in members:
        with contextlib.suppress(OSError, psutil.Error):
            doomed.update(member.children(recursive=True))
    for process in doomed:
        with contextlib.suppress(OSError, psutil.Error):
            process.kill()
    with contextlib.suppress(OSError):
        os.killpg(leader, signal.SIGKILL)
    _reap_adopted([process for process in doomed if process.pid != leader], leader)


def _reap_adopted(doomed: list[psutil.Process], leader: int) -> None:
    """A container's first process adopts orphans, and they stay as zombies until it reaps them."""
    family, deadline = {leader, *(process.pid for process in doomed)}, time.monotonic() + 2.0

    def is_settled(process: psutil.Process) -> bool:
        with contextlib.suppress(OSError, psutil.Error):
            if (parent := process.ppid()) == os.getpid():
                return os.waitpid(process.pid, os.WNOHANG)[0] != 0
            return parent not in family
        return True

    while (doomed := [p for p in doomed if not is_settled(p)]) and time.monotonic() < deadline:
        time.sleep(0.002)


class AwakeClock:
    """Time that stands still while this process is frozen, as a suspended job's all are.

    Otherwise every deadline would pass at once when the job is resumed.
    """

    def __init__(self, longest_wait_seconds: float) -> None:
        self._longest_step = longest_wait_seconds * 1.5
        self._last = time.monotonic()
        self._now = 0.0

    def __call__(self) -> float:
        real = time.monotonic()
        self._now += min(real - self._last, self._longest_step)
        self._last = real
        return self._now
