"""Has the loader's processes pass for children of `multiprocessing`, as grain's workers do.

Programs ask that module whether they are the main process, before they open a log or start a run.
It has no public way to say otherwise, so this file sets its private names.
"""

import multiprocessing.process
import os
from typing import Any

_process: Any = multiprocessing.process


def become_child(number: int) -> None:
    """The template has the number 0, and workers count from 1."""
    own = _process.current_process()
    own.name, own._identity = f"SpawnProcess-{number}", (number,)
    if _process._parent_process is None:
        # Nothing is written to the pipe, so the parent seems alive: we never outlive the trainer.
        _process._parent_process = _process._ParentProcess(
            "MainProcess", os.getppid(), os.pipe()[0]
        )
