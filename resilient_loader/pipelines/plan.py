"""Takes the user's pipeline apart, without changing it: what workers run, and what stays here."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import grain

from resilient_loader.core.messages import LaneSpec, LayoutKind
from resilient_loader.errors import ConfigError, StateError
from resilient_loader.pipelines import fast, graph, identity, user_code
from resilient_loader.pipelines import internals as g
from resilient_loader.pipelines.blueprint import Blueprint, loader_lane, worker_dataset
from resilient_loader.state.parsing import brief

_PIPELINE_TYPES = (
    grain.DataLoader,
    grain.IterDataset,
    grain.MapDataset,
    g.elastic_iterator.ElasticIterator,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """A pipeline, ready to be run.

    Attributes:
        blueprint: What workers build their lanes from.
        geometry: The lanes of a run from the start.
        identity: The facts that a state must match.
        lane: The dataset of one lane, before slicing.
        loader: The user's `DataLoader`, if that is what the pipeline is.
        buffer_size: Batches that grain would let each worker keep ready.
        worker_init_fn: As `mp_prefetch` takes it.
        downstream: Given a dataset to stand for `mp_prefetch`, returns the stages after it.
    """

    blueprint: Blueprint
    spec: LaneSpec
    identity: dict[str, str]
    lane: Any
    loader: Any = None
    buffer_size: int = 1
    worker_init_fn: Callable[[int, int], None] | None = None
    downstream: Callable[[Any], Any] | None = None

    @functools.cached_property
    def start_state(self) -> Any:
        """grain's own state of an unsliced lane that has read nothing."""
        iterator = copy.copy(self.lane).__iter__()
        try:
            return copy.deepcopy(iterator.get_state() or {})
        finally:
            iterator.close()

    @functools.cached_property
    def loader_reprs(self) -> dict[str, str]:
        """What grain checks a `DataLoader`'s state against."""
        return {
            "sampler": repr(self.loader._sampler),
            "data_source": g.data_loader._source_repr(self.loader._data_source),
        }

    def validate_as_subclass(self, state: dict[str, Any]) -> None:
        """Run the check of a `DataLoader` that brings its own."""
        if type(self.loader)._validate_state is not grain.DataLoader._validate_state:
            try:
                self.loader._validate_state(state)
            except ValueError as error:
                raise StateError(f"{type(self.loader).__name__} refused it: {error}") from error

    @property
    def loader_shard(self) -> tuple[int, int]:
        shard = self.loader._shard_options
        return shard.shard_index, shard.shard_count

    @property
    def stride(self) -> int:
        """How far each element moves a state that is one index."""
        elastic = self.blueprint.elastic
        return 1 if elastic is None else elastic[0] * int(elastic[1].shard_count)

    def lane_length(self, spec: LaneSpec, number: int) -> int | None:
        """The most that `next_index` can be in a lane's state, if it reads one `MapDataset`."""
        node = self.lane
        while not isinstance(node, grain.MapDataset):
            if len(node.parents) != 1 or not type(node).__module__.startswith("grain."):
                return None
            node = node._parent
        return len(node) if spec.sequential else len(range(number, len(node), spec.lanes))

    def why_not_skippable(self) -> str | None:
        if self.blueprint.elastic is not None:
            return "an ElasticIterator cannot drop a record; catch the error in your own transform"
        if isinstance(self.lane, grain.MapDataset):
            return fast.why_not_skippable(self.lane.to_iter_dataset())
        return fast.why_not_skippable(self.lane if self.loader is None else self.loader)

    def known_loss(self) -> str | None:
        """A way in which grain itself is known to lose or repeat rows of this pipeline."""
        lanes = self.spec.lanes
        for node in graph.sliced_nodes(self.lane) if lanes > 1 else ():
            if type(node).__name__ != "HFIterDataset":
                continue
            harm = f"cannot shard this HFIterDataset, so each of {lanes} workers repeats every row"
            if hasattr(node._hf_ds, "shard"):
                harm = (
                    f"shards an HFIterDataset twice under {lanes} workers, and silently loses rows"
                )
            return (
                f"grain {grain.__version__} {harm}; the stream here is the same as grain's. "
                "Use one worker, or interleave one HFIterDataset for each shard."
            )
        return None


def is_pipeline(value: object) -> bool:
    return isinstance(value, _PIPELINE_TYPES)


def make_plan(pipeline: Any, workers: int | None) -> Plan:
    if isinstance(pipeline, g.elastic_iterator.ElasticIterator):
        return _of_elastic(pipeline, workers)
    if isinstance(pipeline, grain.DataLoader):
        return _of_loader(pipeline, workers)
    if isinstance(pipeline, grain.IterDataset | grain.MapDataset):
        return _of_dataset(pipeline, workers)
    raise ConfigError(
        "the pipeline must be a grain DataLoader, IterDataset, MapDataset or ElasticIterator, or "
        f"a function from ShardOptions to one; got {type(pipeline).__name__}: {brief(pipeline)}"
    )


def _worker_count(own: int, workers: int | None) -> int:
    if own and workers not in (None, own):
        raise ConfigError(
            f"workers={workers} was given for a pipeline that sets {own} workers itself, which "
            "fixes its stream; leave workers= out, or change the pipeline"
        )
    return own or (int(workers) if workers and workers > 1 else 0)


def _refuse_overrides(pipeline: Any, base: type, methods: Iterable[str], fix: str) -> None:
    """Workers run the parts of the pipeline, so its own versions of `methods` would be ignored."""
    for name in methods:
        module = getattr(getattr(pipeline, name, None), "__module__", "grain.")
        if not module.startswith("grain."):
            raise ConfigError(
                f"{type(pipeline).__name__} overrides {base.__name__}.{name}, which workers would "
                f"not call; {fix}"
            )


def _of_loader(loader: Any, workers: int | None) -> Plan:
    fix = "wrap a plain DataLoader, and make your change around the ResilientLoader"
    _refuse_overrides(loader, grain.DataLoader, ("__iter__", "_create_dataset"), fix)
    if type(loader._dataset) is not g.data_loader._DataLoaderPipelineMarkerIterDataset:
        raise ConfigError(f"{type(loader).__name__} has replaced its own dataset; {fix}")
    options = loader.multiprocessing_options
    count = _worker_count(options.num_workers, workers)
    layout: LayoutKind = "loader"
    if loader._use_native_dataset_checkpointing:
        layout = "interleave" if count else "bare"
    named_copy = g.data_loader.CopyNumPyArrayToSharedMemory
    arguments = {
        "data_source": loader._data_source,
        "sampler": loader._sampler,
        "operations": [op for op in loader._operations if type(op) is not named_copy],
        "shard_options": loader._shard_options,
        "read_options": loader._read_options,
    }
    return Plan(
        blueprint=Blueprint(
            loader=arguments, parallel=count > 0, split_by_us=count > options.num_workers
        ),
        spec=LaneSpec(layout, count),
        identity=identity.of_loader(loader),
        lane=loader_lane(loader),
        loader=loader,
        buffer_size=options.per_worker_buffer_size,
    )


def _of_elastic(elastic: Any, workers: int | None) -> Plan:
    _refuse_overrides(
        elastic,
        g.elastic_iterator.ElasticIterator,
        ("__iter__", "__next__", "get_state", "set_state"),
        "wrap a plain ElasticIterator, and make your change around the ResilientLoader",
    )
    if not isinstance(elastic._ds, grain.MapDataset):
        raise ConfigError("an ElasticIterator can be wrapped only if it is over a MapDataset")
    shard, options = elastic._shard_options, elastic._multiprocessing_options
    batch_size, remainder = divmod(elastic._global_batch_size, shard.shard_count)
    if remainder or batch_size < 1:
        raise ConfigError(
            f"the ElasticIterator's global batch size, {elastic._global_batch_size}, is not a "
            f"multiple of its shard count, {shard.shard_count}"
        )
    own = options.num_workers if options else 0
    running = vars(elastic).get("base_iterator") or vars(elastic).get("_default_iterator")
    base = running._global_next_index if running else 0
    return Plan(
        blueprint=Blueprint(
            dataset=elastic._ds,
            elastic=(batch_size, shard, elastic._read_options),
            parallel=own > 0,
            split_by_us=_worker_count(own, workers) > own,
        ),
        spec=LaneSpec("elastic", _worker_count(own, workers), base=base),
        identity=identity.of_dataset(graph.walk(elastic._ds)),
        lane=elastic._ds,
        buffer_size=options.per_worker_buffer_size if options else 1,
    )


def _of_dataset(pipeline: Any, workers: int | None) -> Plan:
    nodes = graph.walk(pipeline)
    found = [node for node in nodes if graph.is_mp_prefetch(node)]
    if len(found) > 1:
        raise ConfigError(
            f"the pipeline has {len(found)} mp_prefetch stages, and only one can be supervised; "
            "mix or join the datasets first, and call mp_prefetch once on the result"
        )
    facts = identity.of_dataset(nodes)
    if found:
        return _of_mp_prefetch(pipeline, found[0], workers, facts)
    count = _worker_count(0, workers)
    layout: LayoutKind = "counter" if isinstance(pipeline, grain.MapDataset) else "interleave"
    if layout == "counter":
        methods = ("__iter__", "to_iter_dataset") if count else ("__iter__",)
        _refuse_overrides(pipeline, grain.MapDataset, methods, "wrap the IterDataset that it makes")
    if count and any(type(n).__name__ == "HFIterDataset" for n in graph.sliced_nodes(pipeline)):
        raise ConfigError(
            f"with workers={workers}, an HFIterDataset would lose or repeat rows, as it does under "
            "mp_prefetch; leave workers= out, or interleave one HFIterDataset for each shard"
        )
    return Plan(
        blueprint=Blueprint(dataset=pipeline, split_by_us=count > 0),
        spec=LaneSpec(layout if count else "bare", count),
        identity=facts,
        lane=pipeline,
    )


def _of_mp_prefetch(pipeline: Any, node: Any, workers: int | None, facts: dict[str, str]) -> Plan:
    first, lane = node._datasets[0], worker_dataset(node)
    sequential = getattr(first._parent._parent, "_sequential_slice", False)
    at_the_end = graph.below_annotations(pipeline) is node
    options = g.prefetch.get_dataset_options(pipeline)
    later_stages = functools.partial(
        graph.with_replaced, pipeline, node, on_copy=user_code.guard_stage
    )
    return Plan(
        blueprint=Blueprint(dataset=lane, options=options, parallel=True),
        spec=LaneSpec("interleave", _worker_count(len(node._datasets), workers), sequential),
        identity=facts,
        lane=lane,
        buffer_size=first._buffer_size,
        worker_init_fn=graph.user_init_fn(first),
        downstream=None if at_the_end else later_stages,
    )
