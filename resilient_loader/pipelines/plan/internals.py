"""grain's private classes under one set of names, for every version that is tested."""

from collections.abc import Callable
from typing import Any

from grain._src.python import data_loader, grain_logging, operations
from grain._src.python.dataset import base, dataset, elastic_iterator
from grain._src.python.dataset.sources import parquet_dataset
from grain._src.python.dataset.transformations import (
    batch,
    interleave,
    mix,
    prefetch,
    process_prefetch,
    source,
)
from grain._src.python.dataset.transformations import filter as filtering
from grain._src.python.dataset.transformations import slice as slicing
from grain._src.python.experimental.index_shuffle.python.index_shuffle_module import index_shuffle

__all__ = [
    "OPERATION_KINDS",
    "base",
    "batch",
    "data_loader",
    "dataset",
    "elastic_iterator",
    "filter_check",
    "grain_logging",
    "index_shuffle",
    "interleave",
    "kind_of",
    "mix",
    "operations",
    "parquet_dataset",
    "prefetch",
    "process_prefetch",
    "set_slice",
    "slicing",
    "source",
    "thread_count",
]

set_slice: Any = getattr(dataset, "set_slice", None) or prefetch._set_slice_iter_dataset

# In the order in which a `DataLoader` tries them, which decides for an operation of two kinds.
OPERATION_KINDS = (
    data_loader.transforms.Map,
    data_loader.transforms.RandomMap,
    data_loader.transforms.TfRandomMap,
    data_loader.transforms.FlatMap,
    data_loader.transforms.Filter,
    data_loader.transforms.Batch,
)


def kind_of(operation: Any) -> Any:
    """Which of grain's transforms a `DataLoader` takes it for; None for a legacy operation."""
    return next((kind for kind in OPERATION_KINDS if isinstance(operation, kind)), None)


def thread_count(options: Any) -> int:
    """The threads that grain reads on with these `ReadOptions`, or 0.

    A small buffer is no limit: with one place in it, two reads still run at once.
    """
    return int(options.num_threads) if options.prefetch_buffer_size > 0 else 0


def filter_check(name: str, options: Any) -> Callable[[Any], None]:
    """grain's check that a filter does not drop nearly everything. It is told of each element."""
    limits = options.filter_warn_threshold_ratio, options.filter_raise_threshold_ratio
    return filtering.FilterThresholdChecker(name, *limits).check  # type: ignore[no-any-return]
