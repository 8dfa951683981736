"""Times a worker's imports, to tell the user when `preload=` would save some seconds."""

import importlib.machinery
import sys
import threading
import time
import types
from collections.abc import Callable
from typing import Any

from resilient_loader.core import messages as p

_SLOW_SECONDS = 3.0


class ImportTimer(threading.local):
    """A finder that leaves the finding to the others. Each thread's imports count by themselves."""

    def __init__(self, preload: tuple[str, ...], send: Callable[[p.Notice], None]) -> None:
        self._preload, self._send = preload, send
        self._seconds: dict[str, float] = {}
        self._is_importing = False

    def find_spec(self, name: str, *where: Any) -> importlib.machinery.ModuleSpec | None:
        if self._is_importing:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (one.find_spec(name, *where) for one in later if hasattr(one, "find_spec"))
        spec = next(filter(None, found), None)
        if spec and isinstance(loader := spec.loader, importlib.machinery.SourceFileLoader):
            execute = loader.exec_module
            vars(loader)["exec_module"] = lambda module: self._time(name, execute, module)
        return spec

    def _time(self, name: str, execute: Callable[[Any], None], module: types.ModuleType) -> None:
        began, was_importing, self._is_importing = time.monotonic(), self._is_importing, True
        try:
            execute(module)
        finally:
            self._is_importing = was_importing
        if was_importing or name in self._preload:
            return
        earlier, self._seconds[name] = sum(self._seconds.values()), time.monotonic() - began
        if earlier <= _SLOW_SECONDS < (total := earlier + self._seconds[name]):
            slowest = [one for one, seconds in self._seconds.items() if seconds >= total / 10]
            text = (
                f"Its imports took {total:.0f} s, as they will at every recovery and every pass. "
                f"preload={slowest or [name]!r} would save that, for modules that are safe to fork."
            )
            self._send(p.Notice("slow imports", text))
