"""The checksum by which a state that was changed after it was saved is refused."""

import json
from typing import Any

import xxhash

from resilient_loader.errors import StateError
from resilient_loader.state.parsing import KEY, brief, field


def checksum(node: dict[str, Any]) -> str:
    """A digest of a node's state that survives any trip through JSON."""

    def opaque(value: Any) -> Any:
        if isinstance(value, bytes) and node[KEY].get("version") != 1:
            return value.hex()
        return value.tolist() if hasattr(value, "tolist") else type(value).__name__

    unsealed = {**node, KEY: {**node[KEY], "checksum": ""}}
    # Through JSON once first, because that turns integer keys into strings, which sort otherwise.
    plain = json.loads(json.dumps(unsealed, default=opaque, skipkeys=True))
    return xxhash.xxh3_64_hexdigest(json.dumps(plain, sort_keys=True).encode())


def seal(node: dict[str, Any]) -> dict[str, Any]:
    """Set the checksum of a node that has our key, and return the node."""
    node[KEY]["checksum"] = checksum(node)
    return node


def check_seal(node: dict[str, Any]) -> None:
    saved, actual = field(node[KEY], "checksum", str), checksum(node)
    if saved != actual:
        raise StateError(
            f"the state was changed after it was saved: its checksum is {brief(saved)}, "
            f"and its content gives {actual!r}. If that was meant, restore plain_state(state)"
        )
