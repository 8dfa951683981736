"""What is sent to workers, from which each builds its own lane."""

import contextlib
import dataclasses
import functools
from typing import Any

import grain
import jax
import numpy as np

from resilient_loader.core.positions import LaneSpec, SourceKind
from resilient_loader.core.reading import ReaderOptions, RecordObserver
from resilient_loader.errors import ConfigError
from resilient_loader.pipelines import blame, data, graph, keys, mends, streams, trust, user_code
from resilient_loader.pipelines import internals as g
from resilient_loader.pipelines.counting import Regular
from resilient_loader.pipelines.lane import Lane
from resilient_loader.pipelines.streams import division
from resilient_loader.replay.hidden_state import Findings
from resilient_loader.transport.stack import is_flat

_PLACEHOLDER_LENGTH = 10**9  # streaming sources claim a length like this
_INDEXED_TYPES = (
    list,
    tuple,
    range,
    np.ndarray,
    np.memmap,
    g.source.RangeMapDataset,
    grain.sources.RangeDataSource,
    grain.sources.ArrayRecordDataSource,
    grain.sources.SharedMemoryDataSource,
)


def enter_worker(number: int, total: int) -> None:
    """Tell grain what its own worker processes would."""
    mends.mend_process()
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


def doubtful_sources(dataset: Any) -> list[Any]:
    """The sources that may ignore their key, or give another record each time."""
    return [source for source in graph.sources(dataset) if type(source) not in _INDEXED_TYPES]


def seems_to_stream(dataset: Any) -> bool:
    return any(
        not hasattr(source, "__len__")
        or streams.offers_position(source)
        or len(source) >= _PLACEHOLDER_LENGTH
        for source in doubtful_sources(dataset)
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """The `LaneRecipe` of a dataset. Other kinds of pipeline say how they become one.

    Attributes:
        dataset: What the user gave, not yet sliced.
        options: The `DatasetOptions` of the whole pipeline.
        parallel: Whether batches come as they do from grain's worker processes.
        split_by_us: Whether it has several lanes only because of `workers=`.
        found: The sources as they were when it was sent.
    """

    dataset: Any = None
    options: Any = None
    parallel: bool = False
    split_by_us: bool = False
    found: data.Found | None = None

    def stages(self) -> list[tuple[str, Any]]:
        """Its parts by name, each after those that it holds, to find one that does not pickle."""
        return [(_stage_name(node), node) for node in graph.walk(self.dataset)]

    @property
    def root(self) -> Any:
        """A dataset that holds all of its sources."""
        return self.dataset

    def unsliced(self, spec: LaneSpec) -> Any:
        """The `IterDataset` of which each lane is a slice."""
        return self.dataset

    def guarded(self, spec: LaneSpec, findings: Findings) -> Any:
        """The same, made ready for a worker in place."""
        for node in graph.walk(self.dataset):
            _stop_using_named_memory(node)
        return user_code.guard_dataset(self.unsliced(spec), findings)

    def direct(self, reading: ReaderOptions) -> Any:
        """A quicker iterator that bypasses the dataset altogether, if there is one."""
        return None

    @property
    def may_hold_records_back(self) -> bool:
        return False

    @property
    def makes_datasets(self) -> bool:
        return any(map(graph.makes_datasets, graph.walk(self.root)))

    @property
    def known_source_kind(self) -> SourceKind:
        if self.makes_datasets or doubtful_sources(self.root):
            return ""
        return "indexed" if graph.sources(self.root) else "opaque"

    @property
    def gains_from_probe(self) -> bool:
        # A dataset that is made on demand is never taken for indexed.
        threads = 0 if self.makes_datasets else graph.reader_threads(self.unsliced(LaneSpec("", 0)))
        # A probe uses up the records of a queue, so speed is no reason to read what may be one.
        return threads > 0 and not self.seems_to_stream

    @property
    def seems_to_stream(self) -> bool:
        return seems_to_stream(self.root)

    @property
    def divides_sources(self) -> bool:
        leaves = (node for node in graph.sliced_nodes(self.root) if not node.parents)
        return self.split_by_us and any(
            graph.sources(n) for n in leaves if not graph.is_interleave(n)
        )

    def doubtful_sources(self) -> list[Any]:
        return [source for one in self._with_samples for source in doubtful_sources(one)]

    @functools.cached_property
    def _with_samples(self) -> list[Any]:
        return graph.with_samples(self.root)

    @property
    def why_not_restorable(self) -> str:
        return trust.why_not_restorable(self.root)

    @property
    def has_keyless_source(self) -> bool:
        return bool(trust.keyless(self.root))

    @property
    def racing_threads(self) -> int:
        lane = self.unsliced(LaneSpec("", 0))
        readers = (node for node in graph.walk(lane) if "_read_options" in vars(node))
        return max((graph.reader_threads(n) for n in readers if doubtful_sources(n)), default=0)

    @property
    def needs_trial(self) -> bool:
        return self.makes_datasets or bool(trust.unknown_stages(self.root))

    def unknown_stages(self) -> list[Any]:
        return [stage for one in self._with_samples for stage in trust.unknown_stages(one)]

    def check_data(self) -> None:
        if self.found is not None:
            self.found.check(self.root)

    def as_delivered(self, batch: Any) -> Any:
        """grain's workers sort the keys of dicts, and copy an array for each place that it has."""
        if not self.parallel or is_flat(batch):
            return batch
        return jax.tree_util.tree_map(_distinct, batch)

    def record_of(self, error: BaseException) -> str:
        return blame.record_of(error)

    def open(self, spec: LaneSpec, reading: ReaderOptions) -> Lane:
        findings = Findings()
        dataset = self.guarded(spec, findings)
        sources = keys.Sources(dataset) if reading.traced else None
        if reading.observer.alone:
            user_code.before_varying_stage = reading.observer.before_varying_stage
        if reading.count > 1:
            if spec.divides_a_stream:
                division.divide(dataset, reading.index, reading.count)
            g.set_slice(dataset, slice(reading.index, None, reading.count), spec.sequential)
        if sources is not None:
            dataset = keys.trace(dataset, sources, reading.observer)
            reading = dataclasses.replace(reading, fast=False, observer=RecordObserver())
        regular = Regular.of(dataset)
        bookmarks = streams.attach(dataset, indexed=reading.indexed or reading.traced)
        iterator = None if bookmarks.available else self.direct(reading)
        iterator = iterator or self._iterator(dataset, reading)
        return Lane(dataset, iterator, bookmarks, regular, findings)

    def _iterator(self, dataset: Any, reading: ReaderOptions) -> Any:
        if reading.needs_our_reader:
            from resilient_loader.pipelines import fast

            dataset = fast.accelerate(dataset, reading)
        for node in graph.walk(dataset):
            if isinstance(node, g.batch.BatchIterDataset):
                node._batch_fn = reading.observer.before_batching(node._batch_fn)
        context = g.base.MultiprocessingContext(
            process_index=reading.index, process_count=reading.count
        )
        dataset = g.prefetch._MpContextIterDataset(dataset, context)
        options = self.options or g.base.DatasetOptions()
        return g.dataset.WithOptionsIterDataset(dataset, options).__iter__()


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
