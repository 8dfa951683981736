"""The checksum by which a state that was changed after it was saved is refused."""

import json
from typing import Any

import xxhash

from resilient_loader.errors import StateError
from resilient_loader.state.parsing import KEY, brief, field


def checksum(node: dict[str, Any], *, is_new: bool = False) -> str:
    """A digest of a node's state that survives any trip through JSON.

    If our key `is_new`, it has just been written, and all keys within it are strings.
    """

    def opaque(value: Any) -> Any:
        if isinstance(value, bytes) and node[KEY].get("version") != 1:
            return value.hex()
        return value.tolist() if hasattr(value, "tolist") else type(value).__name__

    # Through JSON once first, because that turns integer keys into strings, which sort otherwise.
    ours = {**node[KEY], "checksum": ""}
    plain = json.loads(
        json.dumps({**node, KEY: 0 if is_new else ours}, default=opaque, skipkeys=True)
    )
    if is_new:
        plain[KEY] = ours
    return xxhash.xxh3_64_hexdigest(json.dumps(plain, sort_keys=True, default=opaque).encode())


def seal(node: dict[str, Any], *, is_new: bool = False) -> dict[str, Any]:
    """Set the checksum of a node that has our key, and return the node."""
    node[KEY]["checksum"] = checksum(node, is_new=is_new)
    return node


def check_seal(node: dict[str, Any]) -> None:
    saved, actual = field(node[KEY], "checksum", str), checksum(node)
    if saved != actual:
        raise StateError(
            f"the state was changed after it was saved: its checksum is {brief(saved)}, "
            f"and its content gives {actual!r}. If that was meant, restore plain_state(state)"
        )
