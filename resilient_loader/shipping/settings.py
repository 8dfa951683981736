"""What the trainer has set up by the time of `iter()`, carried to workers."""

import contextlib
import dataclasses
import enum
import logging
import multiprocessing
import pickle
import sys
from typing import Any

import cloudpickle
import jax
from absl import flags
from absl import logging as absl_logging

from resilient_loader.shipping import pytrees
from resilient_loader.shipping.script import Script

# Workers have their own devices, or none, so these settings are the trainer's alone.
_DEVICE_WORDS = (
    *("platform", "device", "backend", "collectives", "xla", "pjrt", "gpu", "cuda"),
    *("guard", "no_tracing", "no_execution"),
)


@dataclasses.dataclass(frozen=True)
class Settings:
    argv: list[str]
    authkey: bytes
    preload: tuple[str, ...]
    script: Script | None
    log_levels: dict[str, int]
    log_disabled_below: int
    log_format: tuple[str | None, str | None] | None
    absl_handler_installed: bool
    flag_values: dict[str, bytes]
    flags_parsed: bool
    jax_options: dict[str, Any]
    imported_pytrees: list[tuple[str, str, bytes]]

    @classmethod
    def of_this_process(cls, preload: tuple[str, ...], script: Script | None) -> "Settings":
        loggers = logging.root.manager.loggerDict.copy().items()
        levels = {name: lg.level for name, lg in loggers if isinstance(lg, logging.Logger)}
        consoles = [h for h in logging.root.handlers if type(h) is logging.StreamHandler]
        formatter = (consoles[0].formatter or logging.Formatter()) if consoles else None
        return cls(
            argv=list(sys.argv),
            authkey=bytes(multiprocessing.current_process().authkey),
            preload=preload,
            script=script,
            log_levels={"": logging.root.level, **{n: v for n, v in levels.items() if v}},
            log_disabled_below=logging.root.manager.disable,
            log_format=(formatter._fmt, formatter.datefmt) if formatter else None,
            absl_handler_installed=absl_logging.get_absl_handler() in logging.root.handlers,
            flag_values=_flag_values(),
            flags_parsed=flags.FLAGS.is_parsed(),
            jax_options={
                name: value
                for name, value in jax.config.values.items()
                if isinstance(value, bool | int | float | str | enum.Enum | None)
                and not any(word in name for word in _DEVICE_WORDS)
            },
            imported_pytrees=_importable_pytrees(),
        )

    def set_up_interpreter(self) -> None:
        """First of all, as in a process that `multiprocessing` starts."""
        sys.argv[:] = self.argv
        multiprocessing.current_process().authkey = self.authkey

    def apply(self) -> None:
        """Take on the trainer's settings, after the script's top level, which may set some."""
        self._apply_flags()  # first, since absl's verbosity flag sets logging levels
        if self.absl_handler_installed:
            absl_logging.use_absl_handler()
        elif self.log_format is not None:
            with contextlib.suppress(ValueError):  # a format in another style
                logging.basicConfig(format=self.log_format[0] or "", datefmt=self.log_format[1])
        for name, level in self.log_levels.items():
            logging.getLogger(name).setLevel(level)
        logging.disable(self.log_disabled_below)
        current = jax.config.values
        for name, value in self.jax_options.items():
            if name in current and current[name] != value:
                jax.config.update(name, value)  # type: ignore[no-untyped-call]

    def register_imported_pytrees(self) -> None:
        """Register the pytree classes of modules that the user's code has imported by now."""
        for module, name, pickled in self.imported_pytrees:
            cls = getattr(sys.modules.get(module), name, None)
            if isinstance(cls, type) and not pytrees.is_registered(cls):
                pytrees.register(cls, pickle.loads(pickled))

    def _apply_flags(self) -> None:
        for name, pickled in self.flag_values.items():
            if name not in flags.FLAGS:
                # A module that defines it later may override this, and the value is then kept.
                parser: Any = flags.ArgumentParser()
                flags.DEFINE(parser, name, None, "From the trainer.", allow_override=True)
            with contextlib.suppress(Exception):  # a value that cannot be loaded keeps its default
                flag, value = flags.FLAGS[name], pickle.loads(pickled)
                if flag.allow_override or flag.value != value:
                    flag.value = value
                    flag.using_default_value = False
        if self.flags_parsed:
            flags.FLAGS.mark_as_parsed()


def _flag_values() -> dict[str, bytes]:
    values = {}
    for name in list(flags.FLAGS):
        flag = flags.FLAGS[name]
        if name == flag.name and not name.startswith(("jax_", "help")):
            with contextlib.suppress(Exception):
                values[name] = cloudpickle.dumps(flag.value)
    return values


def _importable_pytrees() -> list[tuple[str, str, bytes]]:
    found = []
    for cls, registration in pytrees.registrations(_may_be_the_users).items():
        with contextlib.suppress(Exception):
            found.append((cls.__module__, cls.__qualname__, cloudpickle.dumps(registration)))
    return found


def _may_be_the_users(cls: type) -> bool:
    elsewhere = ("__main__", "__mp_main__", "builtins", "jax", "orbax")
    return cls.__module__.partition(".")[0] not in elsewhere
