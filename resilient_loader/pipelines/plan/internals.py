"""grain's private classes under one set of names, for every version that is tested."""

from collections.abc import Callable
from typing import Any

from grain._src.python import data_loader, grain_logging, operations
from grain._src.python.dataset import base, dataset, elastic_iterator
from grain._src.python.dataset.transformations import (
    batch,
    interleave,
    mix,
    prefetch,
    process_prefetch,
    source,
)
from grain._src.python.dataset.transformations import slice as slicing

try:
    from grain._src.python.dataset.transformations import random_map as random_mapping
except ImportError:  # grain 0.2.18
    from grain._src.python.dataset.transformations import map as random_mapping

__all__ = [
    "OPERATION_KINDS",
    "base",
    "batch",
    "data_loader",
    "dataset",
    "elastic_iterator",
    "grain_logging",
    "interleave",
    "iterate_with",
    "mix",
    "operations",
    "prefetch",
    "process_prefetch",
    "random_mapping",
    "set_slice",
    "slicing",
    "source",
    "thread_count",
    "wrap_iterators",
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


def thread_count(options: Any) -> int:
    """The threads that grain reads on with these `ReadOptions`, or 0.

    A small buffer is no limit: with one place in it, two reads still run at once.
    """
    return int(options.num_threads) if options.prefetch_buffer_size > 0 else 0


def iterate_with(node: Any, make: Callable[[Any], Any]) -> None:
    """Have a worker's own dataset get its iterators from `make(node)`.

    Its class is changed, since the stage above may hold it under any name.
    """
    node.__class__ = type(type(node).__name__, (type(node),), {"__iter__": make})


def wrap_iterators(node: Any, wrap: Callable[[Any], Any]) -> None:
    """Have a worker's own dataset give `wrap(iterator)` for each of its iterators."""
    own = type(node).__iter__
    iterate_with(node, lambda dataset: wrap(own(dataset)))
