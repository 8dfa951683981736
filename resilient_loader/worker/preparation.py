"""All that a worker does before it loads a pipeline. A spare does it before it has a job."""

import contextlib
import importlib
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

from resilient_loader.core import messages as p
from resilient_loader.core.outages import is_retried
from resilient_loader.errors import ConfigError, LoaderError
from resilient_loader.options import Recovery
from resilient_loader.shipping import modules
from resilient_loader.shipping.settings import Settings
from resilient_loader.worker import cleanup
from resilient_loader.worker.import_log import ImportLog

_READS = ("open", "os.listdir", "os.scandir")
_FINDS_CODE = ("importlib.", "_frozen_importlib", "zipimport", "resilient_loader.")


class Preparation:
    def __init__(self, send: Callable[[p.Imported], None]) -> None:
        # A spare only repeats what was reported, and under settings that may be out of date.
        self.log = ImportLog(lambda report: None if self._is_ahead else send(report))
        self._has_run_script = self._has_failed = self._is_ahead = False
        self._settings: Settings | None = None
        self._files: dict[str, object] = {}

    def ahead(self, message: p.Prepare) -> None:
        if self._settings is None:
            sys.addaudithook(self._note_file)
        self._is_ahead = True
        try:
            modules.keep_to_journal()
            settings = pickle.loads(message.settings)
            self._settings = self._settings or settings
            self.take_on(self._settings)
            for name in message.names:
                importlib.import_module(name)
        except (Exception, SystemExit):  # a fresh worker tries again, and reports it
            self._has_failed = True
        self._is_ahead = False

    def is_stale(self, settings: Settings) -> bool:
        """Whether a fresh worker might find something else than this spare has."""
        was = self._settings or settings
        old, new = (one.flag_values | one.jax_options for one in (was, settings))
        if any(new.get(name, value) != value for name, value in old.items()):
            return True
        return self._has_failed or any(_stamp(path) != self._files[path] for path in self._files)

    def _note_file(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Those that the user's top levels read. The journal looks after their code."""
        if not (self._is_ahead and event in _READS) or isinstance(arguments[0], int):
            return
        caller = sys._getframe(1).f_globals.get("__name__", "")
        is_written = event == "open" and arguments[2] & os.O_ACCMODE != os.O_RDONLY
        if not (is_written or self.log.is_in_a_package or caller.startswith(_FINDS_CODE)):
            path = os.path.abspath(arguments[0] or ".")
            self._files.setdefault(path, _stamp(path))

    def take_on(self, settings: Settings) -> None:
        self.log.settings = pickle.dumps(settings)
        if not self._has_run_script:
            self._has_run_script = True
            cleanup.forget_inherited()
            settings.set_up_interpreter()
            for name in settings.preload:
                _require(name)
            if settings.script is not None:
                try:
                    with self.log.running_script():
                        settings.script.run()
                except (Exception, SystemExit) as error:
                    raise _of_top_level(error) from error
            # The trainer runs its script's exit handlers. Ours may come in the middle of the run.
            cleanup.forget_inherited()
        settings.apply()


def _stamp(path: str) -> object:
    with contextlib.suppress(OSError):
        if os.path.isdir(path):
            return sorted(os.listdir(path))
        status = os.stat(path)
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def _require(name: str) -> None:
    try:
        importlib.import_module(name)
    except LoaderError:
        raise
    except Exception as cause:
        raise ConfigError(
            f"workers cannot import {name!r} ({type(cause).__name__}: {cause})"
        ) from cause


def _of_top_level(error: BaseException) -> BaseException:
    if isinstance(error, LoaderError) and not isinstance(error, ConfigError):
        raise error  # a module has changed, which is no fault of the script's
    advice = (
        'Move what only the trainer should do under `if __name__ == "__main__":`, or pass '
        "import_main=False to ResilientLoader"
    )
    if is_retried(error, Recovery()):  # it may pass, so it keeps its type and is retried
        error.add_note(f"It was raised by the main script's top level. {advice}.")
        raise error
    return ConfigError(
        f"the main script's top level raised {type(error).__name__} ({error}) when a worker ran "
        f"it. {advice}"
    )
