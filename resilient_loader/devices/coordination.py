"""The key-value store of JAX's coordination service. The only user of JAX's private client."""

from typing import Any

import jax
from jax._src import distributed

from resilient_loader.errors import ConfigError, HostError


def check_available() -> None:
    client = distributed.global_state.client
    if client is None:
        raise ConfigError(
            "the sharding spans several hosts, which agree on each batch through JAX's "
            "coordination service; call jax.distributed.initialize() first"
        )
    if not hasattr(client, "key_value_increment"):
        raise ConfigError(f"JAX {jax.__version__} is too old for several hosts; they need 0.7.2")


def _request(method: str, *arguments: Any, tolerate: str | None = None) -> Any:
    """One request. Gives None if it ends with the status `tolerate`."""
    client = distributed.global_state.client
    if client is None:
        raise HostError("jax.distributed was shut down while the iterator was in use")
    try:
        return getattr(client, method)(*arguments)
    except jax.errors.JaxRuntimeError as error:
        if tolerate is not None and str(error).startswith(tolerate):
            return None
        raise HostError(f"JAX's coordination service, on host 0, failed: {error}") from None


class KeyValues:
    """The keys below one prefix. Each method is one request."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def put(self, key: str, value: str) -> None:
        _request("key_value_set", f"{self._prefix}/{key}", value, True)

    def propose(self, key: str, value: str) -> None:
        """Set a key, unless it is set already."""
        _request("key_value_set", f"{self._prefix}/{key}", value, tolerate="ALREADY_EXISTS")

    def increment(self, key: str) -> int:
        return int(_request("key_value_increment", f"{self._prefix}/{key}", 1))

    def get(self, key: str) -> str | None:
        value: str | None = _request(
            "key_value_try_get", f"{self._prefix}/{key}", tolerate="NOT_FOUND"
        )
        return value

    def wait(self, key: str, seconds: float) -> str | None:
        value: str | None = _request(
            "blocking_key_value_get",
            f"{self._prefix}/{key}",
            int(seconds * 1000),
            tolerate="DEADLINE_EXCEEDED",
        )
        return value

    def by_host(self, directory: str) -> dict[int, str]:
        """The values in a directory whose keys are host numbers, in their order."""
        pairs = _request("key_value_dir_get", f"{self._prefix}/{directory}")
        return dict(sorted((int(key.rpartition("/")[2]), value) for key, value in pairs))

    def delete(self, directory: str | None = None) -> None:
        """Delete a directory, or everything."""
        _request("key_value_delete", f"{self._prefix}/{directory}" if directory else self._prefix)
