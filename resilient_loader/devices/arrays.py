"""Making one global batch from the batches of this host's pipelines.

This runs off the trainer's thread, so it must start no collective. `jax.device_put` does for a
sharding that spans hosts; `jax.make_array_from_callback` touches only this host's devices.
"""

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.experimental
import numpy as np
import xxhash
from jax.sharding import Sharding
from numpy.typing import NDArray

from resilient_loader.devices import leaves
from resilient_loader.devices.rows import Shards, for_rank, host_with_other_rows, tiling
from resilient_loader.errors import ConfigError
from resilient_loader.state.parsing import brief

FIX_SHORT = "If this is a short last batch, batch with drop_remainder=True or set uneven='pad'"

# JAX 0.7 has it only as an experiment.
_enable_x64 = vars(jax if "enable_x64" in vars(jax) else jax.experimental)["enable_x64"]
_wait: Any = jax.block_until_ready


class Placed(NamedTuple):
    """A global batch, and what other hosts must have too: its shapes, and the rows they share."""

    batch: Any
    shapes: dict[str, str]
    digests: dict[str, str]


class _Block(NamedTuple):
    """Rows of a global leaf from `start` on. `label` names them if another host has them too."""

    start: int
    rows: NDArray[Any]
    label: str | None


class Placer:
    """Places batches on this host's devices. `shards` is None for a ready pipeline."""

    def __init__(self, sharding: Any, shards: Shards | None, host: int, *, x64: bool) -> None:
        self._sharding = sharding
        self._shards = shards
        self._host = host
        self._x64 = x64
        self._structure: Any = None
        self._plan: list[tuple[str, Sharding | None]] = []
        self._as_they_are: tuple[Any, list[Sharding], dict[str, str]] = None, [], {}

    def place(self, batches: Sequence[Any]) -> Placed:
        """Join one batch from each of this host's shards, and wait for the transfer."""
        flat = [jax.tree.flatten(batch, is_leaf=leaves.is_text) for batch in batches]
        structure: Any = flat[0][1]
        for _, other in flat[1:]:
            if other != structure:
                raise ConfigError(
                    f"the data shards make batches of different structures: {structure} and {other}"
                )
        if self._structure is None or structure != self._structure:
            self._plan, self._structure = self._match(batches[0]), structure
        own = flat[0][0] if len(flat) == 1 else ()
        form = structure, [type(one) is np.ndarray and (one.shape, one.dtype) for one in own]
        if form == self._as_they_are[0]:
            with _enable_x64(self._x64), jax.transfer_guard_host_to_device("allow"):
                placed = _wait(jax.device_put(own, self._as_they_are[1]))
            return Placed(structure.unflatten(placed), self._as_they_are[2], {})
        columns = zip(*(values for values, _ in flat), strict=True)
        shapes: dict[str, str] = {}
        hashes: dict[str, xxhash.xxh3_128] = collections.defaultdict(xxhash.xxh3_128)
        # JAX's settings are per thread, and this is not the one that the user set them on.
        with _enable_x64(self._x64), jax.transfer_guard_host_to_device("allow"):
            placed = [
                self._leaf(name, sharding, values, shapes, hashes)
                for (name, sharding), values in zip(self._plan, columns, strict=True)
            ]
        if self._shards is None:
            self._check_aligned(placed)
        for leaf in placed:
            if isinstance(leaf, jax.Array):
                leaf.block_until_ready()
        if own and form[1] == [
            _local_form(leaf) for leaf in placed
        ]:  # so later ones need no checks
            self._as_they_are = form, [leaf.sharding for leaf in placed], shapes
        digests = {label: hasher.hexdigest() for label, hasher in hashes.items()}
        return Placed(structure.unflatten(placed), shapes, digests)

    def _check_aligned(self, placed: list[Any]) -> None:
        """A ready pipeline's rows go where the host's devices are: one place, for all leaves."""
        with_rows = [
            (name, sharding)
            for (name, sharding), leaf in zip(self._plan, placed, strict=True)
            if sharding is not None and isinstance(leaf, jax.Array) and leaf.ndim
        ]
        for (first, one), (second, other) in itertools.pairwise(with_rows):
            if (host := host_with_other_rows(one, other)) is not None:
                raise ConfigError(
                    f"host {host} holds other rows of {first} than of {second}, so a ready "
                    "pipeline's rows would not line up between them. Shard axis 0 of both over the "
                    "hosts alike, or give ResilientLoader a factory (ShardOptions -> pipeline)"
                )

    def _match(self, batch: Any) -> list[tuple[str, Sharding | None]]:
        """Each leaf's name and sharding."""
        prefix: Any
        shardings, prefix = jax.tree.flatten(self._sharding, is_leaf=lambda node: node is None)
        try:
            subtrees = prefix.flatten_up_to(batch)
        except (ValueError, TypeError):
            structure = jax.tree.structure(batch, is_leaf=leaves.is_text)
            raise ConfigError(
                f"sharding must be one Sharding or a pytree prefix of the batch, with None for "
                f"what stays on the host; it is {prefix}, and the batch is {structure}"
            ) from None
        each = [
            sharding
            for sharding, subtree in zip(shardings, subtrees, strict=True)
            for _ in jax.tree.leaves(subtree, is_leaf=leaves.is_text)
        ]
        paths = jax.tree_util.tree_leaves_with_path(batch, is_leaf=leaves.is_text)
        names = [f"batch{jax.tree_util.keystr(path)}" for path, _ in paths]
        return list(zip(names, each, strict=True))

    def _leaf(
        self,
        name: str,
        sharding: Sharding | None,
        values: Sequence[Any],
        shapes: dict[str, str],
        hashes: dict[str, xxhash.xxh3_128],
    ) -> Any:
        if sharding is None:
            return leaves.join(name, values)
        if all(map(leaves.is_key, values)) and (values[0].ndim or self._shards is None):
            words, like = [jax.random.key_data(key) for key in values], values[0]
            placed = self._leaf(name, for_rank(sharding, like.ndim), words, shapes, hashes)
            return jax.random.wrap_key_data(placed, impl=jax.random.key_impl(like))
        numeric = [array for array in map(leaves.as_numeric, values) if array is not None]
        if len(numeric) < len(values):
            _refuse_container(name, values[0])
            return leaves.join(name, values)
        arrays = [leaves.narrow(name, array) for array in numeric]
        sharding = for_rank(sharding, arrays[0].ndim)
        shape, blocks = self._blocks(name, sharding, arrays)
        try:
            sharding.shard_shape(shape)
        except ValueError as error:
            raise ConfigError(
                f"{name}, of global shape {shape}, does not divide over the devices: {error}. "
                f"Choose sizes that do. {FIX_SHORT}"
            ) from None
        shapes[name] = leaves.describe(arrays[0], shape)
        for block in blocks:
            if block.label is not None:
                data = np.ascontiguousarray(block.rows).reshape(-1).view(np.uint8)
                hashes[block.label].update(data.data)
        return jax.make_array_from_callback(shape, sharding, lambda at: _gather(blocks, at, shape))

    def _blocks(
        self, name: str, sharding: Sharding, arrays: list[NDArray[Any]]
    ) -> tuple[tuple[int, ...], list[_Block]]:
        """The global shape of a leaf, and where in it this host's rows go."""
        first, tiles = arrays[0], tiling(sharding)
        for array in arrays[1:]:
            if (array.shape, array.dtype) != (first.shape, first.dtype):
                raise ConfigError(
                    f"{name} is {leaves.describe(first)} in one data shard and "
                    f"{leaves.describe(array)} in another. {FIX_SHORT}"
                )
        if first.ndim == 0:
            label = f"{name}, which has no batch axis" if len(tiles.held) > 1 else None
            return (), [_Block(0, leaves.join(name, arrays), label)]
        if (shards := self._shards) is not None:
            return (len(first) * shards.total, *first.shape[1:]), [
                _Block(s * len(first), array, f"data shard {s}" if s in shards.shared else None)
                for s, array in zip(shards.own, arrays, strict=True)
            ]
        own = tiles.held[self._host]
        size, rest = divmod(len(first), len(own))
        if rest:
            raise ConfigError(
                f"{name} has {len(first)} rows, which do not divide over this host's devices: "
                f"make the batch size a multiple of {len(own)}. {FIX_SHORT}"
            )
        blocks = []
        for number, tile in enumerate(own):
            label = f"rows {tile * size} to {(tile + 1) * size - 1} of {size * tiles.count}"
            rows = first[number * size : (number + 1) * size]
            blocks.append(_Block(tile * size, rows, label if tile in tiles.shared else None))
        return (size * tiles.count, *first.shape[1:]), blocks


def _local_form(leaf: Any) -> tuple[Any, ...] | None:
    is_local = isinstance(leaf, jax.Array) and leaf.is_fully_addressable
    return (leaf.shape, leaf.dtype) if is_local else None


def _refuse_container(name: str, value: object) -> None:
    """A container that JAX does not know looks like one leaf, and would stay on the host."""
    if dataclasses.is_dataclass(value) or isinstance(value, Mapping):
        raise ConfigError(
            f"{name} is a {type(value).__name__}, which JAX cannot look into: {brief(value)}. "
            "Make it a dict, register it as a pytree, or keep it on the host with None in sharding="
        )


def _gather(blocks: list[_Block], index: Any, shape: tuple[int, ...]) -> NDArray[Any]:
    """One device's part of a leaf: a view, unless it spans several blocks."""
    if not shape:
        return blocks[0].rows
    start, stop, _ = index[0].indices(shape[0])
    parts = [
        block.rows[(slice(max(start - block.start, 0), stop - block.start), *index[1:])]
        for block in blocks
        if start == stop or (block.start < stop and start < block.start + len(block.rows))
    ]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
