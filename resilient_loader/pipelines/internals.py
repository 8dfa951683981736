"""grain's private classes under one set of names, for every version that is supported."""

from typing import Any

import grain

from resilient_loader.errors import ConfigError

SUPPORTED_VERSIONS = ("0.2.18", "0.2.19")

# Before the imports below, which another version would fail with a less helpful error.
if grain.__version__ not in SUPPORTED_VERSIONS:
    raise ConfigError(
        f"grain {grain.__version__} is not supported; install "
        f"{' or '.join(SUPPORTED_VERSIONS)}, whose streams this library is tested against"
    )

from grain._src.python import data_loader, grain_logging, operations  # noqa: E402
from grain._src.python.dataset import base, dataset, elastic_iterator  # noqa: E402
from grain._src.python.dataset.transformations import (  # noqa: E402
    batch,
    interleave,
    prefetch,
    process_prefetch,
    source,
)
from grain._src.python.dataset.transformations import slice as slicing  # noqa: E402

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
    "operations",
    "prefetch",
    "process_prefetch",
    "random_mapping",
    "set_slice",
    "slicing",
    "source",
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
