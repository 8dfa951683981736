"""All that a worker does before it loads a pipeline. A spare does it before it has a job."""

import contextlib
import importlib
import pickle
from collections.abc import Callable

from resilient_loader.core import messages as p
from resilient_loader.core.outages import is_retried
from resilient_loader.errors import ConfigError, LoaderError
from resilient_loader.options import Recovery
from resilient_loader.shipping import modules
from resilient_loader.shipping.settings import Settings
from resilient_loader.worker import cleanup
from resilient_loader.worker.import_log import ImportLog


class Preparation:
    def __init__(self, send: Callable[[p.Imported], None]) -> None:
        self.log = ImportLog(send)
        self._has_run_script = False
        self._error: BaseException | None = None

    def ahead(self, message: p.Prepare) -> None:
        """An error waits for the job, with which it can be reported."""
        try:
            modules.keep_to_journal()
            self.take_on(pickle.loads(message.settings))
        except (Exception, SystemExit) as error:
            self._error = error
            return
        for name in message.names:
            with contextlib.suppress(Exception, SystemExit):  # it is tried again when it is needed
                importlib.import_module(name)

    def take_on(self, settings: Settings) -> None:
        if self._error is not None:
            raise self._error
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
