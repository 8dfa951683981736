"""One module for each kind of pipeline. Each defines an `Adapter`, and needs no registering."""

import importlib
import pkgutil
from typing import Any

from resilient_loader.errors import ConfigError
from resilient_loader.pipelines.adapter import Adapter, Workers
from resilient_loader.state.parsing import brief

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

_FROM_ELSEWHERE = {
    "torch": "; for a torch dataset, wrap grain.MapDataset.source(dataset).batch(size, "
    "batch_fn=...), where batch_fn does what collate_fn did",
    "datasets": "; for a Hugging Face Dataset, wrap grain.MapDataset.source(dataset).batch(size, "
    "batch_fn=...), and for a streaming one, grain.experimental.HFIterDataset(dataset)",
}


def _adapter_class(pipeline: object) -> type[Adapter] | None:
    adapters = {adapter.wraps: adapter for adapter in Adapter.__subclasses__()}
    return next((adapters[cls] for cls in type(pipeline).__mro__ if cls in adapters), None)


def is_pipeline(value: object) -> bool:
    return _adapter_class(value) is not None


def adapt(pipeline: Any, workers: Workers = None) -> Adapter:
    if (adapter := _adapter_class(pipeline)) is not None:
        return adapter(pipeline, workers)
    kind = type(pipeline)
    name = f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")
    libraries = (cls.__module__.partition(".")[0] for cls in kind.__mro__)
    advice = next(filter(None, map(_FROM_ELSEWHERE.get, libraries)), f": {brief(pipeline)}")
    raise ConfigError(
        "the pipeline must be a grain DataLoader, IterDataset, MapDataset or ElasticIterator, or "
        f"a function from ShardOptions to one; got {name}{advice}"
    )
