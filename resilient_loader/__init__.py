"""Wrap a grain pipeline so that it survives the loss of workers and shared memory.

Names load on first use: the supervisor imports this package, and must not import grain or JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from resilient_loader.adoption import install
    from resilient_loader.errors import (
        ClosedError,
        ConfigError,
        DivergenceError,
        HostError,
        LoaderError,
        StateError,
        WorkerFailedError,
    )
    from resilient_loader.events import (
        Event,
        FastForward,
        Fault,
        FaultKind,
        Recovered,
        Skipped,
        SourceEnded,
    )
    from resilient_loader.iterator import ResilientIterator
    from resilient_loader.loader import ResilientLoader
    from resilient_loader.options import Recovery
    from resilient_loader.state.merge import merge_states
    from resilient_loader.state.records import plain_state
    from resilient_loader.stats import SourceStats, StageStats, Stats, WorkerStats

__all__ = [
    "ClosedError",
    "ConfigError",
    "DivergenceError",
    "Event",
    "FastForward",
    "Fault",
    "FaultKind",
    "HostError",
    "LoaderError",
    "Recovered",
    "Recovery",
    "ResilientIterator",
    "ResilientLoader",
    "Skipped",
    "SourceEnded",
    "SourceStats",
    "StageStats",
    "StateError",
    "Stats",
    "WorkerFailedError",
    "WorkerStats",
    "install",
    "merge_states",
    "plain_state",
]

# Lightest first, so that asking for `Recovery` does not import grain.
_MODULES = (
    "errors",
    "events",
    "options",
    "stats",
    "adoption",
    "state.merge",
    "state.records",
    "iterator",
    "loader",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in _MODULES:
            names = vars(importlib.import_module(f"{__name__}.{module}"))
            if name in names:
                return names[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
