"""The user's settings, checked where they are given."""

import dataclasses
import importlib.util
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from resilient_loader.errors import ConfigError
from resilient_loader.events import Event

MOST_MAP_WORKERS = 1024


def check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ConfigError(f"{name} must be an integer of at least {least}, got {value!r}")


def check_choice(name: str, value: object, *choices: object) -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        listed = "one of " * (len(choices) > 1) + ", ".join(map(repr, choices))
        raise ConfigError(f"{name} must be {listed}, got {value!r}")


def _check_seconds(name: str, value: Any, *, zero: bool = False) -> None:
    number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not number or math.isnan(value) or value < 0 or (value == 0 and not zero):
        bound = "zero or more" if zero else "above zero"
        raise ConfigError(f"{name} must be a number of seconds, {bound}, got {value!r}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recovery:
    """How the loader meets faults.

    Attributes:
        max_attempts: Tries at one position after a death or a stall. Progress resets the count.
        stall_timeout: Seconds without progress before a worker is replaced. It doubles on each
            try. Start-up, and waiting for the trainer, do not count.
        startup_timeout: Seconds that a process may take to start and to load the pipeline.
        retry_on: Exceptions of user code that are retried. Any other is raised at once. None is
            whatever looks like a passing failure of storage.
        retry_for: Seconds of such retries, with backoff. Until a loader has delivered or restored
            something, what may be a wrong path gets `max_attempts` quick tries instead.
        replay: How a worker returns to its position. "auto" chooses and checks the result,
            "state" always restores grain's state, and "from_start" always fast-forwards.
        max_fast_forward_seconds: A fast-forward that takes longer raises.
        on_divergence: What to do when a replay does not reproduce the last batch.
        max_skipped_records: How many records may be dropped because they always fail.
        max_skipped_files: How many files may lose their unread rest because reading always fails.
        worker_memory_limit: Private bytes above which a worker is replaced between batches.
    """

    max_attempts: int = 4
    stall_timeout: float = 300
    startup_timeout: float = 600
    retry_on: tuple[type[BaseException], ...] | None = None
    retry_for: float = 120
    replay: Literal["auto", "state", "from_start"] = "auto"
    max_fast_forward_seconds: float | None = None
    on_divergence: Literal["warn", "raise"] = "warn"
    max_skipped_records: int = 0
    max_skipped_files: int = 0
    worker_memory_limit: int | None = None

    def __post_init__(self) -> None:
        check_count("max_attempts", self.max_attempts, 1)
        check_count("max_skipped_records", self.max_skipped_records, 0)
        check_count("max_skipped_files", self.max_skipped_files, 0)
        _check_seconds("stall_timeout", self.stall_timeout)
        _check_seconds("startup_timeout", self.startup_timeout)
        _check_seconds("retry_for", self.retry_for, zero=True)
        check_choice("replay", self.replay, "auto", "state", "from_start")
        check_choice("on_divergence", self.on_divergence, "warn", "raise")
        if self.max_fast_forward_seconds is not None:
            _check_seconds("max_fast_forward_seconds", self.max_fast_forward_seconds)
        if self.worker_memory_limit is not None:
            check_count("worker_memory_limit", self.worker_memory_limit, 1)
        given: Any = self.retry_on
        if given is None:
            return
        types = tuple(given) if isinstance(given, tuple | list) else (given,)
        if not all(isinstance(t, type) and issubclass(t, BaseException) for t in types):
            raise ConfigError(f"retry_on must be a tuple of exception classes, got {given!r}")
        object.__setattr__(self, "retry_on", types)


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostOptions:
    """The arguments of `ResilientLoader` that concern this host's processes."""

    recovery: Recovery = dataclasses.field(default_factory=Recovery)
    workers: int | Literal["auto"] | None = None
    map_workers: int | Literal["auto"] = 0
    ray_options: Mapping[str, Any] | None = None
    on_event: Callable[[Event], object] | None = None
    preload: tuple[str, ...] = ()
    worker_env: Mapping[str, str] = dataclasses.field(default_factory=dict)
    fast_path: bool = True
    allow_changed_pipeline: bool = False
    import_main: bool | None = None

    def __post_init__(self) -> None:
        given: Any = self
        if isinstance(given.preload, Iterable) and not isinstance(given.preload, str):
            object.__setattr__(self, "preload", tuple(self.preload))
        if given.worker_env is None:
            object.__setattr__(self, "worker_env", {})
        if not isinstance(self.recovery, Recovery):
            raise ConfigError(f"recovery must be a Recovery, got {self.recovery!r}")
        if isinstance(self.workers, str):
            check_choice("workers, unless it is a number,", self.workers, "auto")
        elif self.workers is not None:
            check_count("workers", self.workers, 1)
        self._check_map_workers()
        if self.on_event is not None and not callable(self.on_event):
            raise ConfigError(f"on_event must be callable, got {self.on_event!r}")
        if not isinstance(self.preload, tuple) or not all(isinstance(m, str) for m in self.preload):
            raise ConfigError(
                f'preload must be a list of module names, as ["text"], got {self.preload!r}'
            )
        if not isinstance(self.worker_env, Mapping) or not all(
            isinstance(name, str) and isinstance(value, str) and name and "=" not in name
            for name, value in self.worker_env.items()
        ):
            raise ConfigError(f"worker_env must map names to strings, got {self.worker_env!r}")
        check_choice("fast_path", self.fast_path, True, False)
        check_choice("allow_changed_pipeline", self.allow_changed_pipeline, True, False)
        check_choice("import_main", self.import_main, None, True, False)

    def _check_map_workers(self) -> None:
        count, ray_options = self.map_workers, self.ray_options
        if isinstance(count, str):
            check_choice("map_workers, unless it is a number,", count, "auto")
        else:
            check_count("map_workers", count, 0)
            if count > MOST_MAP_WORKERS:
                raise ConfigError(f"map_workers is {count}, and the limit is {MOST_MAP_WORKERS}")
        if ray_options is None:
            return
        if not isinstance(ray_options, Mapping) or ray_options.get("address", "auto") in (
            "local",
            "",
            None,
        ):
            raise ConfigError(
                "ray_options must be a dict, and its address that of a running cluster, as in "
                f'{{"address": "auto"}}; got {ray_options!r}'
            )
        if named := sorted(ray_options.keys() & {"lifetime", "name", "get_if_exists"}):
            raise ConfigError(f"ray_options cannot have {named}: each actor is one lane's own")
        if count in (0, "auto"):
            raise ConfigError(
                f"ray_options needs a number of map_workers to run there, got {count!r}"
            )
        if importlib.util.find_spec("ray") is None:
            raise ConfigError("ray_options needs Ray: pip install 'resilient-loader[ray]'")
