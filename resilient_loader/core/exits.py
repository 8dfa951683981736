"""Getting our threads out of JAX before the interpreter ends.

A daemon thread that returns from JAX's C++ while Python is finalizing aborts the process.
"""

import atexit
import os
import time
import weakref
from typing import Protocol

# JAX registers its own shutdown on import. Ours must be registered later, to run earlier.
import jax  # noqa: F401

_PATIENCE_SECONDS = 10.0


class Stoppable(Protocol):
    def stop(self) -> None:
        """Make no further call into JAX."""

    def join(self, seconds: float) -> None:
        """Wait for the call in progress."""


_running: weakref.WeakSet[Stoppable] = weakref.WeakSet()
os.register_at_fork(after_in_child=_running.clear)  # their threads stay with the parent


def register(user: Stoppable) -> None:
    _running.add(user)


@atexit.register
def _stop_all() -> None:
    users = list(_running)
    for user in users:
        user.stop()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for user in users:
        user.join(max(deadline - time.monotonic(), 0))
