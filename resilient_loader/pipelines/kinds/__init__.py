"""Each kind of pipeline, taken apart, and its state formats."""

from typing import Any

from resilient_loader.errors import ConfigError
from resilient_loader.pipelines.kinds.adapter import BaseAdapter, Workers
from resilient_loader.pipelines.kinds.data_loader import DataLoaderAdapter
from resilient_loader.pipelines.kinds.elastic import ElasticAdapter
from resilient_loader.pipelines.kinds.iter_dataset import IterDatasetAdapter
from resilient_loader.pipelines.kinds.map_dataset import MapDatasetAdapter
from resilient_loader.state.parsing import brief

# In grain 0.2.18 an `ElasticIterator` is an `IterDataset` too, so it comes first.
_KINDS = (DataLoaderAdapter, ElasticAdapter, MapDatasetAdapter, IterDatasetAdapter)
_FROM_ELSEWHERE = {
    "torch": "; for a torch dataset, wrap grain.MapDataset.source(dataset).batch(size, "
    "batch_fn=...), where batch_fn does what collate_fn did",
    "datasets": "; for a Hugging Face Dataset, wrap grain.MapDataset.source(dataset).batch(size, "
    "batch_fn=...), and for a streaming one, grain.experimental.HFIterDataset(dataset)",
}


def is_pipeline(value: object) -> bool:
    return any(isinstance(value, kind.wraps) for kind in _KINDS)


def adapt(pipeline: Any, workers: Workers = None) -> BaseAdapter:
    for adapter in _KINDS:
        if isinstance(pipeline, adapter.wraps):
            return adapter(pipeline, workers)
    kind = type(pipeline)
    name = f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")
    libraries = (cls.__module__.partition(".")[0] for cls in kind.__mro__)
    advice = next(filter(None, map(_FROM_ELSEWHERE.get, libraries)), f": {brief(pipeline)}")
    raise ConfigError(
        "the pipeline must be a grain DataLoader, IterDataset, MapDataset or ElasticIterator, or "
        f"a function from ShardOptions to one; got {name}{advice}"
    )
