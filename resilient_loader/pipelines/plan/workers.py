"""grain's own workers: how a pipeline asks for them, and what they do to it."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import grain

from resilient_loader.errors import ConfigError
from resilient_loader.pipelines.plan import fixes
from resilient_loader.pipelines.plan import internals as g
from resilient_loader.pipelines.plan.stages import Plan, Stage, replace_inputs

_Options = grain.multiprocessing.MultiprocessingOptions
RUNNING_ITERATORS = ("base_iterator", "_default_iterator")
"""Where an `ElasticIterator` that has begun keeps its own, in each version of grain."""

_HOLD_OPTIONS = (grain.DataLoader, g.elastic_iterator.ElasticIterator)


def is_mp_prefetch(stage: Stage) -> bool:
    """Whether this is the interleaving of worker processes that `mp_prefetch` builds."""
    return (
        stage.kind == "InterleaveIterDataset"
        and bool(stage.inputs)
        and all(
            type(worker.node) is g.process_prefetch.ProcessPrefetchIterDataset
            and hasattr(worker.node._parent, "_mp_context")
            for worker in stage.inputs
        )
    )


class MpPrefetch(NamedTuple):
    """An `mp_prefetch` stage, with the `lane` on which it was called and its arguments."""

    stage: Stage
    lane: Stage
    workers: int
    buffer_size: int
    sequential: bool
    worker_init_fn: Callable[[int, int], None] | None

    @classmethod
    def find(cls, plan: Plan) -> "MpPrefetch | None":
        found = list(filter(is_mp_prefetch, plan.stages))
        if len(found) > 1:
            raise ConfigError(
                f"the pipeline has {len(found)} mp_prefetch stages, and only one can be "
                "supervised; mix or join the datasets first, and call mp_prefetch once on the "
                "result"
            )
        return cls.of(found[0]) if found else None

    @classmethod
    def of(cls, stage: Stage) -> "MpPrefetch":
        worker = stage.inputs[0]
        lane, sequential = worker.inputs[0].inputs[0], False
        if isinstance(lane.node, g.process_prefetch._LazyWorkerSliceIterDataset):
            lane, sequential = lane.inputs[0], lane.node._sequential_slice
        # grain lists its own set-up first, then the user's, bound to the worker's index and count.
        _, *bound = worker.node._worker_init_fn.args[0]
        # Nested partials are flattened, so any arguments before the last two are the user's own.
        init = (functools.partial(one.func, *one.args[:-2], **one.keywords) for one in bound)
        size = worker.node._buffer_size
        return cls(stage, lane, len(stage.inputs), size, sequential, next(init, None))

    def replaced(self, plan: Plan, new: Any, on_copy: Callable[[Stage], None] | None = None) -> Any:
        """Copy the stages above and beside it, with `new` in its place. Nothing is changed."""
        copies, below = {id(self.stage.node): new}, set(self.stage.below())

        for stage in plan.stages:
            is_above = any(id(one.node) in copies for one in stage.inputs)
            if stage not in below and (is_above or (stage.kind and stage.inputs)):
                copied = copies[id(stage.node)] = copy.copy(stage.node)
                replace_inputs(copied, copies)
                if on_copy is not None:
                    on_copy(Stage(copied, stage.inputs))
        return copies[id(plan.top.node)]


def below_annotations(stage: Stage) -> Stage:
    """The first stage that does more than attach options or a seed."""
    while stage.row.keys == "pass" and not (stage.row.holds_back or stage.is_indexed):
        (stage,) = stage.inputs
    return stage


def placing_function(stage: Stage) -> Any:
    """The function of the map in grain's `device_put`, between its two prefetches; or None."""
    function = vars(stage.node).get(stage.row.function)
    module = getattr(function, "__module__", "") or ""
    return function if module.startswith("grain.") and module.endswith(".device_put") else None


def without_device_put(plan: Plan) -> tuple[Plan, tuple[Callable[[Any], Any], int] | None]:
    """The plan beneath a last `device_put`, with its function and how far it runs ahead."""
    is_prefetched = plan.top.kind == "ThreadPrefetchIterDataset"
    last = plan.top.inputs[0] if is_prefetched else plan.top
    if (place := placing_function(last)) is None:
        return plan, None
    depth = plan.top.node._prefetch_buffer_size if is_prefetched else 1
    return Plan(last.inputs[0].inputs[0].node), (place, depth)


def worker_count(pipeline: Any) -> int:
    """How many processes plain grain starts for it."""
    if isinstance(pipeline, _HOLD_OPTIONS):
        return int((pipeline._multiprocessing_options or _Options()).num_workers)
    return found.workers if (found := MpPrefetch.find(Plan(pipeline))) else 0


def with_workers(pipeline: Any, count: int) -> Any:
    """A copy on `count` workers. A dataset without `mp_prefetch` gains one at its end."""
    if isinstance(pipeline, _HOLD_OPTIONS):
        resized, options = copy.copy(pipeline), pipeline._multiprocessing_options or _Options()
        resized._multiprocessing_options = dataclasses.replace(options, num_workers=count)
        for cached in ("_local_num_workers", "_global_num_workers", *RUNNING_ITERATORS):
            vars(resized).pop(cached, None)
        if isinstance(resized, grain.DataLoader):
            resized._dataset = resized._create_dataset()
        return resized
    if old := MpPrefetch.find(plan := Plan(pipeline)):
        new = old.lane.node.mp_prefetch(
            _Options(num_workers=count, per_worker_buffer_size=old.buffer_size),
            worker_init_fn=old.worker_init_fn,
            sequential_slice=old.sequential,
        )
        return old.replaced(plan, new)
    rows = pipeline.to_iter_dataset() if plan.top.is_indexed else pipeline
    return rows.mp_prefetch(_Options(num_workers=count))


def whole_mp_prefetch(interleave: Any) -> Any:
    """What `mp_prefetch` returned, around a copy of the interleave within it."""
    options = g.prefetch.get_dataset_options(interleave._datasets[0])
    return g.dataset.WithOptionsIterDataset(copy.copy(interleave), options)


def data_loader_iterator(loader: Any, dataset: Any) -> Any:
    """grain's own kind of iterator for a `DataLoader`, over another dataset that checks states."""
    stand_in = copy.copy(loader)
    stand_in._dataset = dataset
    return g.data_loader.DataLoaderIterator(stand_in, state=None, validate_state=False)


def enter_worker(number: int, total: int) -> None:
    """Tell grain what its own worker processes would."""
    fixes.fix_process()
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


def stop_using_named_memory(node: Any) -> None:
    """Undo the switch to grain's named segments, which `mp_prefetch` makes in the last stage."""
    stack = getattr(node, "_batch_fn", None)
    if isinstance(stack, functools.partial) and stack.func is g.batch.make_batch:
        node._batch_fn = g.batch.make_batch
    elif isinstance(stack, g.batch._MakeBatchParallel):
        stack._output_to_shared_memory = False
