"""Padding short and missing batches, for `uneven="pad"`.

Batches are filled with zeros, to the most rows that any batch has had so far, rounded up to divide
over the devices. The mask is sharded as the rows are, unless the sharding has an entry for it.

A host without a batch builds one from the *form* of another's: its structure, dtypes, row
shapes and scalars, as JSON. That is why a padded batch may hold only dicts, lists and tuples.
"""

from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from resilient_loader.devices import leaves
from resilient_loader.devices.rows import for_rank, tiling
from resilient_loader.errors import ConfigError


def with_mask(sharding: Any, mask_key: str) -> Any:
    """`sharding`, with an entry for the mask if it is a dict that has none."""
    if type(sharding) is not dict or mask_key in sharding:
        return sharding
    shardings: list[Sharding] = jax.tree.leaves(sharding)
    return {**sharding, mask_key: for_rank(max(shardings, key=lambda s: tiling(s).count), 1)}


def count_rows(batch: Any, mask_key: str) -> int:
    """The rows of a batch, which is refused if it cannot be padded."""
    if type(batch) is not dict:
        raise ConfigError(
            f"uneven='pad' needs batches that are dicts, to add the mask {mask_key!r} to; "
            f"got a {type(batch).__name__}"
        )
    if mask_key in batch:
        raise ConfigError(f"the batch has a key {mask_key!r} already; choose another mask_key")
    names = {
        len(leaf): f"batch{jax.tree_util.keystr(path)}"
        for path, leaf in jax.tree_util.tree_leaves_with_path(batch, is_leaf=leaves.is_text)
        if leaves.has_rows(leaf)
    }
    if len(names) != 1:
        found = ", ".join(f"{name} has {rows}" for rows, name in names.items())
        raise ConfigError(
            f"uneven='pad' needs leaves with one number of rows, but {found or 'none has rows'}"
        )
    return next(iter(names))


def form_of(node: Any) -> list[Any]:
    if leaves.is_text(node):
        return ["text", isinstance(node[0], bytes)]
    if type(node) is dict and all(isinstance(key, str | int) for key in node):
        return ["dict", [[key, form_of(child)] for key, child in node.items()]]
    if type(node) in (list, tuple):
        return [type(node).__name__, [form_of(child) for child in node]]
    if node is None:
        return ["none"]
    if not jax.tree_util.all_leaves([node]):
        raise ConfigError(
            f"uneven='pad' cannot pad a {type(node).__name__}; build the batch from lists, "
            "tuples, and dicts whose keys are strings or integers"
        )
    array = leaves.as_array(node) if leaves.has_rows(node) else leaves.as_numeric(node)
    if array is None:
        return ["other", node if isinstance(node, str) else ""]
    # Only the name identifies one of JAX's own dtypes, and only the code gives a string's width.
    dtype = array.dtype.str if leaves.as_numeric(array) is None else array.dtype.name
    if array.ndim:
        return ["array", dtype, array.shape[1:]]
    # A scalar is replicated, so a host without data needs its very bits.
    return ["scalar", dtype, array.astype(dtype).tobytes().hex()]


def _zeros(form: list[Any], rows: int) -> Any:
    match form:
        case ["text", is_bytes]:
            return [b"" if is_bytes else ""] * rows
        case ["dict", children]:
            return {key: _zeros(child, rows) for key, child in children}
        case ["list" | "tuple" as kind, children]:
            return (list if kind == "list" else tuple)(_zeros(child, rows) for child in children)
        case ["array", dtype, shape]:
            return np.zeros((rows, *shape), dtype)
        case ["scalar", dtype, bits]:
            return np.frombuffer(bytearray.fromhex(bits), dtype).reshape(())
        case ["other", text]:
            return text
    return None


def blank(form: list[Any], rows: int, mask_key: str, like: Any) -> dict[Any, Any]:
    """A batch of no valid rows. Leaves without rows come from the batch `like`, if there is one."""
    if like is None:
        batch = _zeros(form, rows)
    else:
        batch = jax.tree.map(
            lambda real, zero: zero if leaves.has_rows(real) else real,
            like,
            _zeros(form_of(like), rows),
            is_leaf=leaves.is_text,
        )
    return {**batch, mask_key: np.zeros(rows, bool)}


def pad(batch: dict[Any, Any], rows: int, mask_key: str) -> dict[Any, Any]:
    """`batch` with zeros up to `rows` rows, and with its mask."""
    valid = count_rows(batch, mask_key)

    def extend(leaf: Any) -> Any:
        if not leaves.has_rows(leaf):
            return leaf
        if leaves.is_text(leaf):
            return leaf + [leaf[0][:0]] * (rows - valid)
        return np.concatenate([leaf, np.zeros((rows - valid, *leaf.shape[1:]), leaf.dtype)])

    if valid < rows:
        batch = jax.tree.map(extend, batch, is_leaf=leaves.is_text)
    return {**batch, mask_key: np.arange(rows) < valid}
