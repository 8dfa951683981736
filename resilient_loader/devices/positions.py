"""Positions in the global stream, and the states that they are saved as and restored from."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from resilient_loader.core.feed import Position
from resilient_loader.core.positions import PipelinePosition, Skip, skips_of_shards
from resilient_loader.errors import StateError
from resilient_loader.state import merge, records
from resilient_loader.state.records import MAX_SHARDS, Padding, SavedShards, Shard, State


@dataclasses.dataclass(frozen=True)
class GlobalPosition:
    """A `Position` over this host's pipelines, whose own positions are `parts`.

    Attributes:
        rows: What each pipeline's batch is padded to: the most seen so far. None if not padding.
        shards: The indices of the pipelines among a factory's `total`. None for a ready pipeline.
    """

    step: int
    parts: tuple[Position, ...]
    rows: int | None
    shards: tuple[int, ...] | None = None
    total: int = 1

    @property
    def skips(self) -> Sequence[Skip]:
        return skips_of_shards(part.skips for part in self.parts)

    @property
    def pipelines(self) -> Sequence[PipelinePosition]:
        return [one for part in self.parts for one in part.pipelines]

    def state(self) -> dict[str, Any]:
        states = [part.state() for part in self.parts]
        if self.shards is not None:
            shards = dict(zip(self.shards, states, strict=True))
            return SavedShards(self.step, self.total, self.rows or 0, shards).write()
        (state,) = states
        if self.rows is not None:
            records.add_padding(state, Padding(self.step - self.parts[0].step, self.rows))
        return state


def _by_label(labels: list[Shard], hosts: list[State]) -> dict[int, State]:
    """One state for each shard. A factory runs a shard once, so its hosts must have agreed."""
    groups: dict[Shard, list[State]] = {}
    for label, host in zip(labels, hosts, strict=True):
        groups.setdefault(label, []).append(host)
    for (index, total), states in groups.items():
        if difference := merge.data_difference(states):
            raise StateError(
                f"{len(states)} hosts have shard {index} of {total} and differ in {difference}, so "
                f"they are not one data shard of a factory. Restore the state on {len(hosts)} "
                "hosts, each with the ready pipeline that it had"
            )
    return {index: states[0] for (index, _), states in groups.items()}


def read_shards(state: State, total: int, own_shard: int | None) -> SavedShards:
    """Read any state as a factory's.

    Args:
        state: A parsed state.
        total: The loader's shard count, for states that record none.
        own_shard: The shard that a single state of that sort is taken for, if that is certain.
    """
    if isinstance(joined := records.read_joined(state), SavedShards):
        return joined
    hosts = merge.hosts_of(state)
    step = records.step_of(hosts[0]) or 0
    rows = max([records.remove_padding(host).rows for host in hosts])
    if merge.is_elastic(hosts[0]):
        return SavedShards(step, total, rows, dict.fromkeys(range(total), hosts[0]))
    labels = [
        shard for shard in map(records.shard_of, hosts) if shard and 1 < shard.total <= MAX_SHARDS
    ]
    if len(labels) == len(hosts):
        return SavedShards(step, labels[0].total, rows, _by_label(labels, hosts))
    if len(hosts) == total:
        return SavedShards(step, total, rows, dict(enumerate(hosts)))
    if joined is None and own_shard is not None:
        return SavedShards(step, total, rows, {own_shard: state})
    raise StateError(
        f"the state is of {len(hosts)} ready pipeline(s) that do not record their shards, and this "
        f"loader has {total} data shards. If each host ran the shard of its own index, join all "
        "their states with merge_states, and set data_shards to their number"
    )
