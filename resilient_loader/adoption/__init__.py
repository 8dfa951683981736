"""Any grain trainer, with no edits.

Nothing here imports grain or JAX before the program does: it may first set what they read then.
"""

import atexit
import importlib.abc
import importlib.machinery
import logging
import os
import sys
import types
from collections.abc import Callable
from typing import Any

from resilient_loader.adoption import options as loader_options
from resilient_loader.errors import ConfigError
from resilient_loader.system import processes

_is_installed = False


def install(**options: Any) -> None:
    """From now on, supervise each `DataLoader` that has workers, and each `mp_prefetch`.

    Args:
        **options: Those of `ResilientLoader` and `Recovery`, unless they would change the batches.

    Raises:
        ConfigError: An option is not supported, or this is the second call.
    """
    global _is_installed
    options = loader_options.for_the_loader(options, loader_options.CHANGE_THE_BATCHES)
    if processes.is_ours:  # a worker runs the top level of the script
        return
    if _is_installed:
        raise ConfigError(
            "install() has been called already in this process, perhaps by `resilient-loader run`"
        )
    _is_installed, pid = True, os.getpid()
    protected: list[str] = []

    def take_over() -> None:
        from resilient_loader.adoption.takeover import Takeover

        Takeover(options, protected).begin()

    def warn_if_unused() -> None:
        if not protected and os.getpid() == pid:
            logging.getLogger("resilient_loader").warning(
                "resilient_loader protected nothing: this process read no DataLoader with workers "
                "and no mp_prefetch. Give the pipeline workers, or wrap it in ResilientLoader."
            )

    atexit.register(warn_if_unused)
    if "grain" in sys.modules:
        take_over()
    else:
        sys.meta_path.insert(0, _AfterGrain(take_over))


class _AfterGrain(importlib.abc.MetaPathFinder):
    """Calls a function once grain has been imported."""

    def __init__(self, then: Callable[[], None]) -> None:
        self._then = then

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        spec: Any = importlib.machinery.PathFinder.find_spec(name) if name == "grain" else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: types.ModuleType) -> None:
            execute(module)
            del spec.loader.exec_module
            sys.meta_path.remove(self)
            self._then()

        spec.loader.exec_module = exec_module
        found: importlib.machinery.ModuleSpec = spec
        return found
