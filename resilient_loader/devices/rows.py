"""Which rows of the global batch each host holds, worked out from the shardings alone."""

import collections
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import NamedSharding, Sharding

from resilient_loader.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A sharding cuts axis 0 into `count` equal tiles. `held` gives each host's, in order."""

    count: int
    held: Mapping[int, tuple[int, ...]]
    shared: frozenset[int]


@functools.lru_cache(maxsize=64)
def tiling(sharding: Sharding) -> Tiling:
    size = len(sharding.device_set)
    rank = max(1, len(sharding.spec)) if isinstance(sharding, NamedSharding) else 1
    rows = sharding.shard_shape((size,) * rank)[0]
    held = collections.defaultdict(set)
    indices: Mapping[Any, Any] = sharding.devices_indices_map((size,) * rank)
    for device, index in indices.items():
        held[device.process_index].add((index[0].start or 0) // rows)
    holders = collections.Counter(tile for tiles in held.values() for tile in tiles)
    return Tiling(
        size // rows,
        {host: tuple(sorted(tiles)) for host, tiles in held.items()},
        frozenset(tile for tile, hosts in holders.items() if hosts > 1),
    )


@functools.lru_cache(maxsize=64)
def host_with_other_rows(one: Sharding, other: Sharding) -> int | None:
    """A host that holds other fractions of axis 0 under one sharding than under the other."""
    tilings = tiling(one), tiling(other)
    parts = math.lcm(*(t.count for t in tilings))

    def held(t: Tiling, host: int) -> list[int]:
        width = parts // t.count
        return [tile * width + part for tile in t.held[host] for part in range(width)]

    hosts = sorted(tilings[0].held)
    return next((h for h in hosts if held(tilings[0], h) != held(tilings[1], h)), None)


def for_rank(sharding: Sharding, rank: int) -> Sharding:
    """`sharding` without the axes that a leaf of this rank lacks."""
    if isinstance(sharding, NamedSharding) and len(sharding.spec) > rank:
        spec: Any = sharding.spec
        return sharding.update(spec=type(spec)(*spec[:rank]))
    return sharding


@dataclasses.dataclass(frozen=True)
class Shards:
    """Of a factory's `total` data shards, this host runs `own`, and others run `shared` too."""

    total: int
    own: tuple[int, ...]
    shared: frozenset[int]


class HostRows:
    """The hosts that a pytree of shardings spans. Without one, this host holds every row."""

    def __init__(self, sharding: Any) -> None:
        self._tilings = [tiling(leaf) for leaf in jax.tree.leaves(sharding)]
        # Asking JAX would start its backend, which a loader of NumPy batches must not do.
        self.host = jax.process_index() if self._tilings else 0
        self.hosts = tuple(sorted(self._tilings[0].held)) if self._tilings else (0,)
        if self.host not in self.hosts:
            raise ConfigError(
                f"the sharding has no device of this host, {self.host}; "
                f"only hosts {list(self.hosts)} can iterate over this loader"
            )

    def groups(self) -> int:
        """How many groups of hosts hold the same rows."""
        return len({tuple(t.held[host] for t in self._tilings) for host in self.hosts})

    def shards(self, total: int) -> Shards:
        """The shards that make this host's rows, if the global batch joins `total` of them."""
        if len(self.hosts) == 1:
            return Shards(total, tuple(range(total)), frozenset())
        runs = {host: self._shards_of(host, total) for host in self.hosts}
        runners = collections.Counter(shard for shards in runs.values() for shard in shards)
        own = tuple(sorted(runs[self.host]))
        return Shards(total, own, frozenset(shard for shard in own if runners[shard] > 1))

    def _shards_of(self, host: int, total: int) -> set[int]:
        return {
            shard
            for t in self._tilings
            for tile in t.held[host]
            for shard in range(tile * total // t.count, -(-(tile + 1) * total // t.count))
        }

    def row_multiple(self, shards: Shards | None) -> int:
        """What a pipeline's batch size must be a multiple of, to divide over the devices."""
        if shards is None:
            return math.lcm(*(len(t.held[self.host]) for t in self._tilings))
        return math.lcm(*(t.count // math.gcd(t.count, shards.total) for t in self._tilings))
