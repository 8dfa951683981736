"""A `grain.DataLoader`: a sampler, a source and a list of operations."""

import dataclasses
import functools
from typing import Any

import grain

from resilient_loader.core.positions import LaneSpec
from resilient_loader.errors import ConfigError, StateError
from resilient_loader.pipelines.engine import operations
from resilient_loader.pipelines.engine.node import Node
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.kinds.adapter import BaseAdapter, Workers, refuse_overrides
from resilient_loader.pipelines.kinds.formats import Bare, Format, Interleave, Lanes, lane_length
from resilient_loader.pipelines.lane import user_code
from resilient_loader.pipelines.lane.recipe import Recipe
from resilient_loader.pipelines.plan import identity
from resilient_loader.pipelines.plan import internals as g
from resilient_loader.pipelines.plan.stages import Plan
from resilient_loader.pipelines.plan.workers import MpPrefetch
from resilient_loader.replay.hidden_state import Findings
from resilient_loader.state.equality import without_addresses
from resilient_loader.state.parsing import brief, count, expect, field
from resilient_loader.state.records import MAX_WORKERS, State

_VERSION = 2  # grain's own


class DataLoaderAdapter(BaseAdapter):
    wraps = grain.DataLoader
    state_is_bytes = True

    def __init__(self, loader: Any, workers: Workers) -> None:
        fix = "wrap a plain DataLoader, and make your change around the ResilientLoader"
        refuse_overrides(loader, grain.DataLoader, ("__iter__", "_create_dataset"), fix)
        if type(loader._dataset) is not g.data_loader._DataLoaderPipelineMarkerIterDataset:
            raise ConfigError(f"{type(loader).__name__} has replaced its own dataset; {fix}")
        options = loader.multiprocessing_options
        named_copy = g.data_loader.CopyNumPyArrayToSharedMemory
        total = self.worker_count(options.num_workers, workers)
        steps = [op for op in loader._operations if type(op) is not named_copy]
        arguments = {
            "data_source": loader._data_source,
            "sampler": loader._sampler,
            "operations": steps,
            "shard_options": loader._shard_options,
            "read_options": loader._read_options,
        }
        self.recipe = _LoaderRecipe(
            arguments=arguments, parallel=total > 0, split_by_us=total > options.num_workers
        )
        self.identity, self.plan = identity.of_loader(loader), Plan(_lane_of(loader))
        _refuse_resized_sampler(loader, self.plan)
        self.buffer_size = options.per_worker_buffer_size
        if loader._use_native_dataset_checkpointing:
            self.spec = LaneSpec(Interleave.name if total else Bare.name, total)
            self.formats = self.dataset_formats()
        else:
            self.spec = LaneSpec(_LoaderFormat.name, total)
            self.formats = (_LoaderFormat(loader, self.plan),)


def _lane_of(loader: Any) -> Any:
    """The dataset that each of a `DataLoader`'s workers runs a slice of."""
    node = loader._dataset._parent
    if isinstance(node, g.data_loader._DataLoaderStateIterDataset):
        node = node._parent
    has_workers = loader.multiprocessing_options.num_workers
    return found.lane.node if has_workers and (found := MpPrefetch.find(Plan(node))) else node


def _refuse_resized_sampler(loader: Any, plan: Plan) -> None:
    """grain keeps the length of when the `DataLoader` was built, and workers build theirs anew."""
    sampled = g.data_loader._SamplerMapDataset
    built = len(next(stage.node for stage in plan.stages if type(stage.node) is sampled))
    now = len(sampled(loader._data_source, loader._sampler, loader._shard_options))
    if now != built:
        raise ConfigError(
            f"the sampler had {built} records for this shard when the DataLoader was built, and "
            f"has {now} now; build the DataLoader again"
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _LoaderRecipe(Recipe):
    """The recipe of a `DataLoader`. `arguments` are its own, less its worker count."""

    arguments: dict[str, Any]

    @functools.cached_property
    def _loader(self) -> Any:
        return grain.DataLoader(**self.arguments, worker_count=0)

    def parts(self) -> list[tuple[str, Any]]:
        parts = [
            ("the data source", self.arguments["data_source"]),
            ("the sampler", self.arguments["sampler"]),
            *((f"operation {i}", op) for i, op in enumerate(self.arguments["operations"])),
        ]
        return [(f"{role} ({type(part).__name__})", part) for role, part in parts]

    def unsliced(self, spec: LaneSpec) -> Any:
        return _lane_of(self._loader)

    def guarded(self, spec: LaneSpec, findings: Findings) -> Plan:
        loader = self._loader
        if isinstance(loader._data_source, grain.MapDataset):
            user_code.guard(Plan(loader._data_source), findings)
        loader._operations = [user_code.guard_operation(op, findings) for op in loader._operations]
        loader._dataset = loader._create_dataset()
        return Plan(self.unsliced(spec))

    def build(self, scope: Scope) -> Node:
        return operations.build(self._loader, scope)


class _LoaderFormat(Format):
    """The last index that each worker took from the sampler."""

    name = "loader"

    def __init__(self, loader: Any, plan: Plan) -> None:
        self._loader, self._plan = loader, plan
        self._shard = loader._shard_options.shard_index, loader._shard_options.shard_count

    @functools.cached_property
    def _reprs(self) -> dict[str, str]:
        """What grain checks a state against."""
        return {
            "sampler": repr(self._loader._sampler),
            "data_source": g.data_loader._source_repr(self._loader._data_source),
        }

    def facts(self, state: State) -> list[tuple[str, str, str]]:
        field(state, "last_seen_indices", dict)  # the plainest sign of another kind of state
        return [
            (name, without_addresses(field(state, name, str)), without_addresses(now))
            for name, now in self._reprs.items()
        ]

    def write(self, lanes: Lanes, batches: int) -> State:
        (shard, shards), total = self._shard, len(lanes.states)
        read = [state["next_index"] if state else 0 for state in lanes.states]
        return {
            "version": _VERSION,
            "last_seen_indices": {
                str(i): int(shard + (i + (n - 1) * total) * shards) for i, n in enumerate(read)
            },
            "last_worker_index": lanes.turn - 1,
            "worker_count": lanes.spec.workers,
            **self._reprs,
        }

    def read(self, state: State, *, strict: bool) -> Lanes:
        seen = field(state, "last_seen_indices", dict)
        count(state, "version", _VERSION, _VERSION)
        spec = LaneSpec(self.name, count(state, "worker_count", most=MAX_WORKERS))
        total = spec.lanes
        if set(seen) != {str(i) for i in range(total)}:
            raise StateError(
                f"the state has 'worker_count' {spec.workers}, but 'last_seen_indices' for "
                f"workers {brief(list(seen))}"
            )
        if type(self._loader)._validate_state is not grain.DataLoader._validate_state:
            try:
                self._loader._validate_state(state)
            except ValueError as error:
                raise StateError(f"{type(self._loader).__name__} refused it: {error}") from error
        states = [self._lane_state(spec, i, seen[str(i)], strict=strict) for i in range(total)]
        turn = (count(state, "last_worker_index", -1, total - 1) + 1) % total
        return Lanes(spec, turn, states, [False] * total)

    def _lane_state(self, spec: LaneSpec, i: int, seen: Any, *, strict: bool) -> State | None:
        (shard, shards), total = self._shard, spec.lanes
        index = expect(f"'last_seen_indices' of worker {i}", seen, int)
        rounds, misfit = divmod(index - shard - i * shards, total * shards)
        if misfit and strict:
            raise StateError(
                f"the state is of another shard: worker {i} last saw index {brief(index)}, which "
                f"belongs to shard {index % shards} and worker {index // shards % total}, and "
                f"this pipeline is shard {shard} of {shards}"
            )
        most = lane_length(self._plan, spec, i) or 0
        if not -1 <= rounds < most:
            raise StateError(
                f"'last_seen_indices' of worker {i} in the state is {brief(index)}, which is "
                f"{brief(rounds + 1)} records into a share of {most}"
            )
        return {"next_index": rounds + 1} if rounds >= 0 else None
