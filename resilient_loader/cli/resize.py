"""Copy a pipeline with another worker count, to measure it. The copy's stream is another one."""

import copy
import dataclasses
from typing import Any

import grain

from resilient_loader.errors import ConfigError
from resilient_loader.pipelines import graph
from resilient_loader.pipelines.internals import process_prefetch

_Options = grain.multiprocessing.MultiprocessingOptions
_HOLD_OPTIONS = (grain.DataLoader, grain.experimental.ElasticIterator)


def worker_count(pipeline: Any) -> int:
    """How many processes plain grain starts for it."""
    if isinstance(pipeline, _HOLD_OPTIONS):
        return int((pipeline._multiprocessing_options or _Options()).num_workers)
    return len(graph.inputs(_prefetch_node(pipeline)))


def with_workers(pipeline: Any, count: int) -> Any:
    """A copy that runs on `count` workers. A dataset without `mp_prefetch` gains one at its end."""
    if isinstance(pipeline, _HOLD_OPTIONS):
        return _with_options(pipeline, count)
    if (node := _prefetch_node(pipeline)) is not None:
        return graph.with_replaced(pipeline, node, _prefetch_again(graph.inputs(node)[0], count))
    if isinstance(pipeline, grain.MapDataset):
        pipeline = pipeline.to_iter_dataset()
    return pipeline.mp_prefetch(_Options(num_workers=count))


def _with_options(pipeline: Any, count: int) -> Any:
    resized = copy.copy(pipeline)
    options = pipeline._multiprocessing_options or _Options()
    resized._multiprocessing_options = dataclasses.replace(options, num_workers=count)
    for cached in (
        "_local_num_workers",
        "_global_num_workers",
        "base_iterator",
        "_default_iterator",
    ):
        vars(resized).pop(cached, None)
    if isinstance(resized, grain.DataLoader):
        resized._dataset = resized._create_dataset()
    return resized


def _prefetch_node(pipeline: Any) -> Any:
    nodes = list(filter(graph.is_mp_prefetch, graph.walk(pipeline)))
    if len(nodes) > 1:
        raise ConfigError("the pipeline has several mp_prefetch stages; keep one")
    return nodes[0] if nodes else None


def _prefetch_again(worker: Any, count: int) -> Any:
    body, sequential = worker._parent._parent, False
    if type(body) is process_prefetch._LazyWorkerSliceIterDataset:
        body, sequential = body._parent, body._sequential_slice
    return body.mp_prefetch(
        _Options(num_workers=count, per_worker_buffer_size=worker._buffer_size),
        worker_init_fn=graph.user_init_fn(worker),
        sequential_slice=sequential,
    )
