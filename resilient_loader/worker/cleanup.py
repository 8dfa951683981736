"""What an interpreter does for user code when it exits, without the slow teardown of the rest.

Python has no public way to run or to clear exit handlers, so this file uses the private ones.
"""

import atexit
import contextlib
import gc
import io
import logging
import multiprocessing.util
import sys
import weakref
from typing import Any

from resilient_loader.shipping.script import SPAWNED_NAME

_finalize: Any = weakref.finalize


def forget_inherited() -> None:
    """Exit handlers that imports have registered would remove what other workers still use."""
    atexit._clear()
    for finalizer in list(_finalize._registry):
        finalizer.atexit = False
    atexit.register(logging.shutdown)
    atexit.register(multiprocessing.util._exit_function)  # type: ignore[attr-defined]
    atexit.register(_finalize._exitfunc)


def run(*, exit_handlers: bool) -> None:
    gc.collect()  # nothing refers to the pipeline any more
    if exit_handlers:
        atexit._run_exitfuncs()
    for value in gc.get_objects():
        if issubclass(type(value), io.IOBase):
            with contextlib.suppress(Exception):
                value.flush()
    if script := sys.modules.get(SPAWNED_NAME):
        vars(script).clear()
        gc.collect()
