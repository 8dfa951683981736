"""Starting and ending a supervisor, from the trainer."""

import contextlib
import os
import socket
import subprocess
import sys
from typing import NamedTuple

from resilient_loader.core import messages as p
from resilient_loader.options import HostOptions, Recovery
from resilient_loader.shipping.modules import FD_VARIABLE, Journal
from resilient_loader.system import processes
from resilient_loader.transport.channel import Channel

# The top level of a script imports the first.
TEMPLATE_MODULES: tuple[str, ...] = ("resilient_loader.loader", "resilient_loader.pipelines.kinds")
_RATE_LIMIT_SECONDS = 20 * 60
_NO_ACCELERATOR = {
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}


def limits_of(recovery: Recovery, *, reads_the_hub: bool = False) -> p.SupervisorOptions:
    # `datasets` waits out a rate limit by itself, and by default that is no hang.
    waits = reads_the_hub and recovery.stall_timeout == Recovery().stall_timeout
    return p.SupervisorOptions(
        max_attempts=int(recovery.max_attempts),
        stall_timeout=float(recovery.stall_timeout) + _RATE_LIMIT_SECONDS * waits,
        startup_timeout=float(recovery.startup_timeout),
        retry_for=float(recovery.retry_for),
        skipping=bool(recovery.max_skipped_records or recovery.max_skipped_files),
        skips_records=bool(recovery.max_skipped_records),
        skips_files=bool(recovery.max_skipped_files),
    )


class Launch(NamedTuple):
    """All that a supervisor is started with. Runs with equal ones can share a supervisor."""

    config: p.Configure
    env: tuple[tuple[str, str], ...]
    directory: str | None
    path: tuple[str, ...]
    trainer: int
    journal: Journal
    # Such a pipeline must not find the packages that others have had the template import.
    has_worker_init_fn: bool = False

    @classmethod
    def now(cls, options: HostOptions, journal: Journal) -> "Launch":
        supervising, directory = limits_of(options.recovery).without_lanes, None
        config = p.Configure(supervising, TEMPLATE_MODULES, options.preload, tuple(sys.argv))
        # Set before anything starts, since grain imports JAX. One hash seed, so that a set of
        # strings has one order in the workers of every template.
        inherited = {
            name: value for name, value in os.environ.items() if name != "JAX_PLATFORM_NAME"
        }
        env = {"PYTHONHASHSEED": "0", **inherited, **_NO_ACCELERATOR, **options.worker_env}
        with contextlib.suppress(FileNotFoundError):
            directory = os.getcwd()
        path = tuple(map(str, sys.path))
        return cls(config, tuple(sorted(env.items())), directory, path, os.getpid(), journal)


class SupervisorProcess:
    def __init__(self, launch: Launch) -> None:
        ours, theirs = socket.socketpair()
        with theirs, processes.signals_held(), contextlib.ExitStack() as unless_started:
            unless_started.callback(ours.close)
            journal_fd = launch.journal.open()
            unless_started.callback(launch.journal.close, journal_fd)
            self._process = subprocess.Popen(
                processes.command("resilient_loader.supervisor.loop", theirs.fileno(), launch.path),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), journal_fd],
                cwd=launch.directory,
                env={**dict(launch.env), FD_VARIABLE: str(journal_fd)},
                start_new_session=True,  # beyond the terminal's Ctrl-C, and easy to sweep up
            )
            unless_started.pop_all()
        self._journal, self._journal_fd = launch.journal, journal_fd
        self.pid = self._process.pid
        self.channel = Channel(ours, blocking=False)

    def end(self, grace_seconds: float) -> str:
        """Leave none of its processes running, and return how it ended."""
        with contextlib.suppress(OSError):
            self.channel.send(p.Goodbye())
        self.channel.hang_up()
        if not processes.has_swept_up(self.pid, grace_seconds):
            processes.kill_session(self.pid)
        self._journal.close(self._journal_fd)
        try:
            return processes.describe_exit(self._process.wait(5.0))
        except subprocess.TimeoutExpired:
            return "could not be killed"
