"""The one test of whether two states are equal. It loses nothing that JSON keeps."""

import contextlib
import json
import pickle
import re
from typing import Any

from resilient_loader.state.parsing import KEY, brief


def same(one: Any, other: Any) -> bool:
    """Whether two states are equal, but for what a trip through JSON changes."""
    return difference(one, other) is None


def difference(one: Any, other: Any, where: str = "") -> str | None:
    """Where grain's parts of two states first differ. What cannot be compared differs."""
    one, other = (value.tolist() if hasattr(value, "tolist") else value for value in (one, other))
    if isinstance(one, dict) and isinstance(other, dict):
        one, other = ({_as_key(k): v for k, v in d.items() if k != KEY} for d in (one, other))
        pairs = [(key, one.get(key, ...), other.get(key, ...)) for key in one | other]
    elif (
        isinstance(one, list | tuple) and isinstance(other, list | tuple) and len(one) == len(other)
    ):
        pairs = list(zip(range(len(one)), one, other, strict=True))
    else:
        return None if _equal(one, other) else f"{where}: {brief(one)} and {brief(other)}"
    found = (difference(a, b, f"{where}[{key!r}]") for key, a, b in pairs)
    return next(filter(None, found), None)


def _as_key(key: object) -> object:
    return json.dumps(key) if key is None or isinstance(key, int | float) else key


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, str) and isinstance(other, str):
        return without_addresses(one) == without_addresses(other)
    with contextlib.suppress(Exception):
        # Equal pickles cover NaN, and objects that define no equality.
        return bool(one == other) or pickle.dumps(one) == pickle.dumps(other)
    return False


def without_addresses(text: str) -> str:
    """A `repr` without its memory addresses, which differ from process to process."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)
