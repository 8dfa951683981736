"""The errors that the loader itself raises. Exceptions of user code keep their own types."""


class LoaderError(Exception):
    """The base of every error that the loader raises."""


class ConfigError(LoaderError, ValueError):
    """An argument, a pipeline or a platform that the loader cannot work with."""


class PicklingError(ConfigError):
    """A pipeline or a batch cannot travel between processes. Users catch it as a `ConfigError`."""


class StateError(LoaderError, ValueError):
    """A state that is damaged, or that belongs to another pipeline."""


class WorkerFailedError(LoaderError):
    """A worker could not make its next batch within the limits that `Recovery` sets."""


class DivergenceError(LoaderError):
    """A replay did not reproduce the stream, and `on_divergence` is "raise"."""


class HostError(LoaderError):
    """Another host failed, is gone, or disagrees with this one about a batch."""


class ClosedError(LoaderError, ValueError):
    """The iterator was used after `close()`."""

    def __init__(self, message: str = "this iterator is closed; call iter(loader) again") -> None:
        super().__init__(message)
