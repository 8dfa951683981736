"""Starting and ending a supervisor, from the trainer."""

import contextlib
import os
import socket
import subprocess
import time
from collections.abc import Mapping

from resilient_loader.system import processes
from resilient_loader.transport.channel import Channel

_NO_ACCELERATOR = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}


def environment(worker_env: Mapping[str, str]) -> dict[str, str]:
    """Set before anything starts, since grain imports JAX."""
    # One hash seed, so that a set of strings has one order in the workers of every template.
    inherited = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORM_NAME"}
    return {"PYTHONHASHSEED": "0", **inherited, **_NO_ACCELERATOR, **worker_env}


class SupervisorProcess:
    def __init__(self, env: Mapping[str, str], directory: str | None) -> None:
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as unless_started:
            unless_started.callback(ours.close)
            self._process = subprocess.Popen(
                processes.command("resilient_loader.supervisor.loop", theirs.fileno()),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd=directory,
                env=env,
                start_new_session=True,  # beyond the terminal's Ctrl-C, and easy to sweep up
            )
            unless_started.pop_all()
        self.pid = self._process.pid
        self.channel = Channel(ours, blocking=False)

    def end(self, grace_seconds: float) -> str:
        """Leave none of its processes running, and return how it ended."""
        self.channel.hang_up()
        if not self._exits_cleanly(grace_seconds):
            processes.kill_session(self.pid)
        try:
            return processes.describe_exit(self._process.wait(5.0))
        except subprocess.TimeoutExpired:
            return "could not be killed"

    def _exits_cleanly(self, timeout_seconds: float) -> bool:
        """It is not reaped here, so that its id, which names its session, stays ours."""
        deadline = time.monotonic() + timeout_seconds
        flags = os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT
        with contextlib.suppress(ChildProcessError):
            while time.monotonic() < deadline:
                if status := os.waitid(os.P_PID, self.pid, flags):
                    return status.si_code == os.CLD_EXITED and status.si_status == 0
                time.sleep(0.002)
        return False
