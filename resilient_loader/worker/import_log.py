"""Notes what a worker imports, so that the next one need not wait for that.

Python has no public hook around an import, so this file wraps the private function that does one.
"""

import contextlib
import importlib._bootstrap
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from resilient_loader.core import messages as p
from resilient_loader.shipping.script import is_installed

_bootstrap: Any = importlib._bootstrap
_REPORT_SECONDS = 0.1
_PLAIN = (bool, int, float, str, type(None))
_packages: dict[str, dict[str, Any]] = {}


def around_imports(wrapper: Callable[[str, Callable[[], Any]], Any]) -> Callable[[], None]:
    """Have `wrapper(name, load)` import each new module, until the result is called."""
    original = _bootstrap._find_and_load

    def find_and_load(name: str, *arguments: Any) -> Any:
        if name in sys.modules:
            return original(name, *arguments)
        return wrapper(name, lambda: original(name, *arguments))

    _bootstrap._find_and_load = find_and_load
    return lambda: setattr(_bootstrap, "_find_and_load", original)


def note_packages() -> None:
    """Keep the variables of each package as it was imported. A template spares its forks that."""
    for name in list(sys.modules):
        if "." not in name and name not in _packages:
            _packages[name] = _plain_variables(name)


def _plain_variables(name: str) -> dict[str, Any]:
    module = sys.modules.get(name)
    names = (
        object.__getattribute__(module, "__dict__")
        if module is not None and is_installed(name)
        else {}
    )
    # Without NaN, which would always seem to have changed.
    return {k: v for k, v in list(names.items()) if type(v) in _PLAIN and v == v}


def _has_x64() -> bool:
    return bool(jax.config.jax_enable_x64)  # type: ignore[attr-defined]


class _Nesting(threading.local):
    importer = ""
    installed_seconds = 0.0


class ImportLog:
    """An import is noted only if doing it earlier would give the same module.

    So the log ends once the user's code has changed what a package may read as it is imported: the
    environment, or a variable of the package that a submodule belongs to.

    Attributes:
        settings: The pickled `Settings` under which the imports were done.
        takes_own: Whether the user's own modules are noted too. They may depend on anything.
        is_over: Whether nothing more is noted.
    """

    def __init__(self, send: Callable[[p.Imported], None]) -> None:
        self.settings, self.takes_own, self.is_over = b"", True, False
        self._send, self._pid = send, os.getpid()
        self._names: dict[str, bool] = {}  # in the order in which they began; whether each is noted
        self._installed: dict[str, float] = {}
        self._own_seconds = self._reported_seconds = 0.0
        self._had_x64 = _has_x64()
        self._note_set_up()
        self._nesting = _Nesting()
        around_imports(self._import)

    @property
    def is_in_a_package(self) -> bool:
        """Whether an installed module is being imported."""
        return is_installed(self._nesting.importer)

    def _note_set_up(self) -> None:
        self._environment = dict(os.environ)
        note_packages()

    def _was_set_up_otherwise(self, name: str) -> bool:
        package = name.partition(".")[0]
        was, now = _packages.get(package, {}), _plain_variables(package)
        return os.environ != self._environment or any(now.get(key) != was[key] for key in was)

    @contextlib.contextmanager
    def running_script(self) -> Iterator[None]:
        with self._importing("__main__"):
            yield
        self._report()

    def _import(self, name: str, load: Callable[[], Any]) -> Any:
        importer = self._nesting.importer
        if self.is_over or self.is_in_a_package:
            return load()
        if os.getpid() != self._pid or self._was_set_up_otherwise(name):
            self.is_over = True
            return load()
        self._names.setdefault(name, False)
        with self._importing(name):
            module = load()
        if not importer:
            self._report()
        return module

    @contextlib.contextmanager
    def _importing(self, name: str) -> Iterator[None]:
        nesting, began = self._nesting, time.perf_counter()
        importer, earlier, nesting.importer = nesting.importer, nesting.installed_seconds, name
        try:
            yield
        finally:
            nesting.importer = importer
            seconds = time.perf_counter() - began - (nesting.installed_seconds - earlier)
            self._names[name] = name in sys.modules and (self.takes_own or is_installed(name))
            if is_installed(name):
                nesting.installed_seconds += seconds
                _packages.pop(name.partition(".")[0], None)
                self._note_set_up()
                if _has_x64() == self._had_x64:
                    self._installed[name] = seconds
                else:  # only a spare has the trainer's settings
                    self._own_seconds += seconds
            elif self._names[name] and not importer:
                self._own_seconds += seconds

    def _report(self) -> None:
        names = tuple(name for name, is_noted in list(self._names.items()) if is_noted)
        installed = {name: self._installed[name] for name in names if name in self._installed}
        seconds = self._own_seconds + sum(installed.values())
        if seconds - self._reported_seconds > _REPORT_SECONDS:
            self._reported_seconds = seconds
            self._send(p.Imported(p.Prepare(self.settings, names), installed, self._own_seconds))
