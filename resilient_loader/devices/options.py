"""The arguments of `ResilientLoader` that concern devices and other hosts."""

import dataclasses
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from resilient_loader.errors import ConfigError
from resilient_loader.options import check_choice, check_count
from resilient_loader.state.parsing import brief


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    """Where batches go, and how the data is split between hosts."""

    sharding: Any
    data_shards: int | None
    uneven: str
    mask_key: str
    device_prefetch: int

    def __post_init__(self) -> None:
        if self.data_shards is not None:
            check_count("data_shards", self.data_shards, 1)
        check_choice("uneven", self.uneven, "stop", "pad")
        check_count("device_prefetch", self.device_prefetch, 1)
        if not isinstance(self.mask_key, str) or not self.mask_key:
            raise ConfigError(f"mask_key must be a string that is not empty, got {self.mask_key!r}")
        if self.sharding is not None:
            _check_shardings(self.sharding)

    def check(self, is_factory: bool) -> None:
        """Refuse the options that would do nothing for this kind of pipeline."""
        if self.data_shards is not None and not is_factory:
            raise ConfigError(
                "data_shards needs a factory, a function from grain's ShardOptions to a pipeline; "
                "a ready pipeline has its shard already"
            )
        if self.uneven == "pad" and self.sharding is None and not is_factory:
            raise ConfigError("uneven='pad' needs a sharding or a factory")


def _check_shardings(tree: Any) -> None:
    leaves = jax.tree_util.tree_leaves_with_path(tree)
    if not leaves:
        raise ConfigError(f"sharding holds no Sharding: {brief(tree)}; for NumPy batches give None")
    for path, leaf in leaves:
        name = f"sharding{jax.tree_util.keystr(path)}"
        if not isinstance(leaf, Sharding):
            raise ConfigError(
                f"{name} must be a jax.sharding.Sharding, such as NamedSharding(mesh, P('data')), "
                f"or a pytree of them and None; got {brief(leaf)}"
            )
        if isinstance(leaf, NamedSharding) and isinstance(leaf.mesh, AbstractMesh):
            raise ConfigError(f"{name} has an AbstractMesh; give it a Mesh, which has devices")
    spans = sorted({tuple(sorted({d.process_index for d in s.device_set})) for _, s in leaves})
    if len(spans) > 1:
        raise ConfigError(
            f"all shardings must span the same hosts, but one spans {brief(spans[0])} and another "
            f"{brief(spans[1])}"
        )
