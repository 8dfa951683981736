"""Lets workers use the trainer's `multiprocessing.shared_memory`, and never lose or delete it.

Python has a tracker delete every segment that a process has opened, once that process is gone. And
a segment's name can be deleted by anyone, so workers open the trainer's descriptor in its place.
This is the one file that uses that module's private names.
"""

import os
import types
from multiprocessing import shared_memory
from typing import Any

from resilient_loader.system import kernel

_module: Any = shared_memory


def held_by(value: object) -> tuple[str, int] | None:
    """The name and descriptor of the segment that an object is a view of."""
    memory: Any = (
        getattr(value, "shm", None) if isinstance(value, shared_memory.ShareableList) else value
    )
    if isinstance(memory, shared_memory.SharedMemory) and (fd := vars(memory).get("_fd", -1)) >= 0:
        return vars(memory)["_name"], fd
    return None


def open_through(trainer: int, descriptors: dict[str, int]) -> None:
    """Make a worker open named memory through the trainer's `descriptors`, by segment name."""
    system, tracker, created = _module._posixshmem, _module.resource_tracker, set()

    def shm_open(name: str, flags: int, mode: int) -> int:
        if flags & os.O_CREAT:
            fd = int(system.shm_open(name, flags, mode=mode))
            created.add(name)
            return fd
        if name in descriptors:
            try:
                return kernel.reopen(trainer, descriptors[name], flags)
            except OSError:
                pass  # this system does not allow it, and the name may still be there
        return int(system.shm_open(name, flags, mode=mode))

    _module._posixshmem = types.SimpleNamespace(shm_open=shm_open, shm_unlink=system.shm_unlink)
    _module.resource_tracker = types.SimpleNamespace(
        register=lambda name, kind: name in created and tracker.register(name, kind),
        unregister=lambda name, kind: name in created and tracker.unregister(name, kind),
    )
