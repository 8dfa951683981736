"""Positions in the global stream, and the states that they are saved as and restored from."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from resilient_loader.core.feed import Position
from resilient_loader.core.messages import Skip
from resilient_loader.errors import StateError
from resilient_loader.state import merge
from resilient_loader.state.merge import State
from resilient_loader.state.parsing import KEY, check_seal, count, field, our_node, seal

# Far above any real count. It keeps a damaged state from making us lay out billions.
MAX_SHARDS = 1 << 20


@dataclasses.dataclass(frozen=True)
class GlobalPosition:
    """A `Position` over this host's pipelines, which have `marks`.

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
        return [skip for part in self.parts for skip in part.skips]

    def state(self) -> dict[str, Any]:
        states = [part.state() for part in self.parts]
        if self.shards is not None:
            shards = dict(zip(self.shards, states, strict=True))
            return merge.shards_state(self.step, self.total, self.rows or 0, shards)
        (state,) = states
        if self.rows is not None and (node := our_node(state)) is not None:
            blank = self.step - self.parts[0].step
            node[KEY]["padded"] = {"steps": blank, "rows": self.rows}
            if node is state:
                node[KEY]["step"] += blank
            seal(node)
        return state


class Padded(NamedTuple):
    """How many blank batches followed a ready pipeline's last, and the rows of each batch."""

    steps: int = 0
    rows: int = 0


def remove_padding(state: State) -> Padded:
    """Turn a ready pipeline's state back into what its own stream gave, in place."""
    node = our_node(state)
    if node is None or "padded" not in field(node, KEY, dict):
        return Padded()
    check_seal(node)
    record = field(node[KEY], "padded", dict)
    padded = Padded(count(record, "steps"), count(record, "rows"))
    del node[KEY]["padded"]
    if node is state:
        node[KEY]["step"] = count(node[KEY], "step", padded.steps) - padded.steps
    seal(node)
    return padded


class Saved(NamedTuple):
    """What a state holds for a factory. `step` is None if it does not record one."""

    step: int | None
    total: int
    rows: int
    shards: dict[int, State]


def _by_label(labels: list[tuple[int, int]], hosts: list[State]) -> dict[int, State]:
    """One state for each shard. A factory runs a shard once, so its hosts must have agreed."""
    groups: dict[tuple[int, int], list[State]] = {}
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


def read_shards(state: State, total: int, own_shard: int | None) -> Saved:
    """Read any state as a factory's.

    Args:
        state: A parsed state.
        total: The loader's shard count, for states that record none.
        own_shard: The shard that a single state of that sort is taken for, if that is beyond doubt.
    """
    kind = merge.kind_of(state)
    if kind == "shards":
        body = state[KEY]
        total, rows = count(body, "data_shards", 1, MAX_SHARDS), count(body, "padded_rows")
        return Saved(count(body, "step"), total, rows, merge.shards_of(state))
    hosts = merge.hosts_of(state) if kind else [state]
    step = merge.step_of(hosts[0])
    rows = max([remove_padding(host).rows for host in hosts])
    if merge.is_elastic(hosts[0]):
        return Saved(step, total, rows, dict.fromkeys(range(total), hosts[0]))
    labels = [label for label in map(merge.shard_of, hosts) if label and 1 < label[1] <= MAX_SHARDS]
    if len(labels) == len(hosts):
        return Saved(step, labels[0][1], rows, _by_label(labels, hosts))
    if len(hosts) == total:
        return Saved(step, total, rows, dict(enumerate(hosts)))
    if kind is None and own_shard is not None:
        return Saved(step, total, rows, {own_shard: state})
    raise StateError(
        f"the state is of {len(hosts)} ready pipeline(s) that do not record their shards, and this "
        f"loader has {total} data shards. If each host ran the shard of its own index, join all "
        "their states with merge_states, and set data_shards to their number"
    )
