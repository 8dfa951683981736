"""Single leaves of a batch: which of them JAX can hold, and how the shards' leaves join."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from resilient_loader.errors import ConfigError
from resilient_loader.state.parsing import brief


def is_text(value: object) -> bool:
    """Whether `value` is a list with a string for each row: one leaf, though JAX sees many."""
    return type(value) is list and bool(value) and all(isinstance(v, str | bytes) for v in value)


def has_rows(value: object) -> bool:
    return is_text(value) or (isinstance(value, np.ndarray | jax.Array) and value.ndim > 0)


@functools.lru_cache(maxsize=256)
def _is_numeric(dtype: np.dtype[Any]) -> bool:
    if dtype.kind in "mM" or dtype.type in (np.longdouble, np.clongdouble):
        return False
    return dtype.kind == "b" or jnp.issubdtype(dtype, jnp.number)


def is_key(value: object) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def as_array(value: object) -> NDArray[Any]:
    if is_key(value):
        raise ConfigError(
            "a PRNG key cannot be padded, nor joined on the host or without rows; have the "
            "pipeline give jax.random.key_data(key), and call wrap_key_data in your step"
        )
    return np.asarray(value)


def as_numeric(value: object) -> NDArray[Any] | None:
    """`value` as an array, or None if JAX cannot hold it."""
    if not isinstance(value, np.ndarray | np.generic | jax.Array | int | float | complex):
        return None
    array = as_array(value)
    return array if _is_numeric(array.dtype) else None


def narrow(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """`array` in the dtype that JAX gives it. JAX itself would wrap integers silently."""
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")))
    if dtype == array.dtype:
        return array
    if dtype.kind in "iu" and array.size:
        limits = np.iinfo(dtype)
        for value in (int(array.min()), int(array.max())):
            if not limits.min <= value <= limits.max:
                raise ConfigError(
                    f"{name} holds the {array.dtype.name} value {value}, which would wrap in "
                    f"JAX's {dtype}. Turn on jax_enable_x64, cast the leaf in the pipeline, or "
                    "keep it on the host with None in sharding="
                )
    return array.astype(dtype)


def join(name: str, values: Sequence[Any]) -> Any:
    """The shards' values of one leaf, row after row. A leaf without rows must be equal in all."""
    first = values[0]
    if len(values) == 1:
        return first
    if all(map(is_text, values)):
        return [row for value in values for row in value]
    if all(map(has_rows, values)):
        arrays = list(map(as_array, values))
        for array in arrays:
            # Strings are as wide as the longest in their batch.
            strings = array.dtype.kind == arrays[0].dtype.kind and array.dtype.kind in "SU"
            same_type = strings or array.dtype == arrays[0].dtype
            if not same_type or array.shape[1:] != arrays[0].shape[1:]:
                raise ConfigError(
                    f"{name} is {describe(arrays[0])} in one data shard and {describe(array)} in "
                    "another, so they cannot be joined; give it one dtype and row shape"
                )
        return np.concatenate(arrays)
    for value in values[1:]:
        if not np.array_equal(as_array(first), value):
            raise ConfigError(
                f"{name} has no batch axis to join the data shards on, and is {brief(first)} in "
                f"one and {brief(value)} in another; give it a value for each row, or drop it"
            )
    return first


def describe(array: NDArray[Any], shape: tuple[int, ...] | None = None) -> str:
    return f"{array.dtype}{list(array.shape if shape is None else shape)}"
