"""What is sent to workers, from which each builds its own lane."""

import contextlib
import dataclasses
import functools
from typing import Any, Protocol

import grain
import jax
import numpy as np

from resilient_loader.core.messages import LaneSpec
from resilient_loader.core.reading import ReaderOptions
from resilient_loader.errors import ConfigError
from resilient_loader.pipelines import fast, graph, user_code
from resilient_loader.pipelines import internals as g
from resilient_loader.transport.stack import is_flat

_STANDARD_OPERATIONS = (
    g.data_loader.transforms.Map,
    g.data_loader.transforms.RandomMap,
    g.data_loader.transforms.TfRandomMap,
    g.data_loader.transforms.FlatMap,
    g.data_loader.transforms.Filter,
    g.data_loader.transforms.Batch,
)
_STATELESS_LEGACY_OPERATIONS = (
    g.operations.MapOperation,
    g.operations.RandomMapOperation,
    g.operations.FilterOperation,
)
_INDEXED_TYPES = (
    list,
    tuple,
    range,
    np.ndarray,
    np.memmap,
    g.source.RangeMapDataset,
    grain.sources.RangeDataSource,
    grain.sources.ArrayRecordDataSource,
)


class LaneIterator(Protocol):
    def __next__(self) -> Any: ...
    def get_state(self) -> Any: ...
    def set_state(self, state: Any) -> None: ...


def enter_worker(number: int, total: int) -> None:
    """Tell grain what its own worker processes would."""
    g.process_prefetch._is_in_worker_process = True
    g.grain_logging.set_process_identifier_prefix(f" {number}" if total > 1 else "")
    g.process_prefetch._parse_debug_flags(
        {
            "grain_py_debug_mode": False,
            "grain_py_dataset_visualization_output_dir": None,
            "grain_py_traceback_filtering": "off",
        }
    )
    start_process = g.process_prefetch.ProcessPrefetchIterDataset.__iter__

    def unless_nested(worker: Any) -> Any:
        # This process passes for one of grain's workers, so grain would slice the data twice.
        context = getattr(worker._parent, "_mp_context", None)
        if context is not None and context.process_count > 1:
            raise ConfigError(
                "an mp_prefetch, or a DataLoader with workers, is hidden inside another stage or "
                "made on demand, and would start workers within a worker; remove it, and call "
                "mp_prefetch once, on the whole pipeline"
            )
        return start_process(worker)

    g.process_prefetch.ProcessPrefetchIterDataset.__iter__ = unless_nested


def known_to_be_indexed(source: Any) -> bool:
    return type(source) in _INDEXED_TYPES


def loader_lane(loader: Any) -> Any:
    """The dataset that each of a `DataLoader`'s workers runs a slice of."""
    node = loader._dataset._parent
    if isinstance(node, g.data_loader._DataLoaderStateIterDataset):
        node = node._parent
    inner = graph.below_annotations(node)
    return worker_dataset(inner) if graph.is_mp_prefetch(inner) else node


def worker_dataset(mp_prefetch: Any) -> Any:
    """The dataset on which `mp_prefetch` was called."""
    node = mp_prefetch._datasets[0]._parent._parent
    sliced = isinstance(node, g.process_prefetch._LazyWorkerSliceIterDataset)
    return node._parent if sliced else node


@dataclasses.dataclass(frozen=True, kw_only=True)
class Blueprint:
    """Exactly one of `loader` and `dataset` is set.

    Attributes:
        loader: The arguments of a `DataLoader`, less its worker count.
        dataset: A dataset, not yet sliced.
        options: The `DatasetOptions` of the whole pipeline.
        elastic: The batch size, shard options and read options of an `ElasticIterator`.
        parallel: Whether grain itself would have used worker processes.
        split_by_us: Whether it has several lanes only because of `workers=`.
    """

    loader: dict[str, Any] | None = None
    dataset: Any = None
    options: Any = None
    elastic: tuple[int, Any, Any] | None = None
    parallel: bool = False
    split_by_us: bool = False

    def stages(self) -> list[tuple[str, Any]]:
        """Its parts by name, each after those that it holds, to find one that does not pickle."""
        if self.loader is None:
            return [(_stage_name(node), node) for node in graph.walk(self.dataset)]
        parts = [
            ("the data source", self.loader["data_source"]),
            ("the sampler", self.loader["sampler"]),
            *((f"operation {i}", op) for i, op in enumerate(self.loader["operations"])),
        ]
        return [(f"{role} ({type(part).__name__})", part) for role, part in parts]

    @property
    def makes_datasets(self) -> bool:
        return self.loader is None and any(map(graph.makes_datasets, graph.walk(self.dataset)))

    def sources(self, *, make_datasets: bool = False) -> list[Any]:
        if self.loader is None:
            return graph.sources(self.dataset, make_datasets=make_datasets)
        source = self.loader["data_source"]
        return graph.sources(source) if isinstance(source, grain.MapDataset) else [source]

    def sliced_sources(self) -> list[Any]:
        """The sources of which every lane reads a part."""
        if self.loader is not None:
            return self.sources()
        nodes = graph.sliced_nodes(self.dataset)
        return [
            s
            for n in nodes
            if not n.parents and not graph.is_interleave(n)
            for s in graph.sources(n)
        ]

    @property
    def may_hold_records_back(self) -> bool:
        """Whether it has a legacy operation that may buffer records, which grain's state omits."""
        return self.loader is not None and not all(
            isinstance(op, _STANDARD_OPERATIONS) or type(op) in _STATELESS_LEGACY_OPERATIONS
            for op in self.loader["operations"]
        )

    def as_delivered(self, batch: Any) -> Any:
        """grain's workers sort the keys of dicts, and copy an array for each place that it has."""
        if not self.parallel or is_flat(batch):
            return batch
        return jax.tree_util.tree_map(_distinct, batch)

    def open(self, spec: LaneSpec, tuning: ReaderOptions) -> LaneIterator:
        """Build one lane. This changes the pipeline, so each process may do it once."""
        if self.loader is None:
            lane = user_code.guard_dataset(self._unsliced(spec))
        else:
            loader = user_code.guard_loader(grain.DataLoader(**self.loader, worker_count=0))
            if (direct := fast.direct(loader, tuning)) is not None:
                return direct
            lane = loader_lane(loader)
        if tuning.count > 1:
            g.set_slice(lane, slice(tuning.index, None, tuning.count), spec.sequential)
        lane = fast.accelerate(lane, tuning)
        for node in graph.walk(lane):
            if isinstance(node, g.batch.BatchIterDataset):
                node._batch_fn = tuning.watch.before_batching(node._batch_fn)
        context = g.base.MultiprocessingContext(
            process_index=tuning.index, process_count=tuning.count
        )
        lane = g.prefetch._MpContextIterDataset(lane, context)
        lane = g.dataset.WithOptionsIterDataset(lane, self.options or g.base.DatasetOptions())
        iterator: LaneIterator = lane.__iter__()
        return iterator

    def _unsliced(self, spec: LaneSpec) -> Any:
        for node in graph.walk(self.dataset):
            _stop_using_named_memory(node)
        if self.elastic is not None:
            batch_size, shard, read_options = self.elastic
            rows = self.dataset[spec.base + shard.shard_index :: shard.shard_count]
            return rows.batch(batch_size, drop_remainder=True).to_iter_dataset(read_options)
        if not isinstance(self.dataset, grain.MapDataset):
            return self.dataset
        if spec.layout != "counter":
            return self.dataset.to_iter_dataset()
        # Filtered elements keep their turn, so that the order is that of a single reader.
        rest = g.slicing.SliceMapDataset(self.dataset, slice(spec.base, None))
        return rest.to_iter_dataset(allow_nones=True)


def _distinct(leaf: Any) -> Any:
    return leaf.view() if type(leaf) is np.ndarray else leaf


def _stage_name(node: Any) -> str:
    if any("__str__" in vars(cls) for cls in type(node).__mro__[:-1]):
        # Of a copy, since naming a stage caches the name on it.
        twin = object.__new__(type(node))
        vars(twin).update(vars(node))
        # grain parses a function's source file to name it, and that may have been edited since.
        with contextlib.suppress(Exception):
            return f"the stage {twin}"
    return f"the stage {type(node).__name__}"


def _stop_using_named_memory(node: Any) -> None:
    """`mp_prefetch` switches the last stage to grain's named segments when it is built."""
    stack = getattr(node, "_batch_fn", None)
    if isinstance(stack, functools.partial) and stack.func is g.batch.make_batch:
        node._batch_fn = g.batch.make_batch
    elif isinstance(stack, g.batch._MakeBatchParallel):
        stack._output_to_shared_memory = False
