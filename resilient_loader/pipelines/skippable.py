"""Tells whether a failure in a pipeline can be pinned on one record."""

from typing import Any

from grain._src.python import data_loader, operations
from grain._src.python.dataset import dataset
from grain._src.python.dataset.transformations import (
    batch,
    flatmap,
    limit,
    packing,
    packing_concat_then_split,
    prefetch,
    source,
)
from grain._src.python.dataset.transformations import filter as filtering
from grain._src.python.dataset.transformations import map as mapping

from resilient_loader.pipelines.fast.data_loader import kind_of
from resilient_loader.pipelines.fast.stages import TRANSPARENT
from resilient_loader.pipelines.fast.versions import random_mapping

# These ask for a record only when they need it, and keep the order.
_IN_ORDER = (
    *TRANSPARENT,
    mapping.MapIterDataset,
    mapping.MapWithIndexIterDataset,
    random_mapping.RandomMapIterDataset,
    filtering.FilterIterDataset,
    flatmap.FlatMapIterDataset,
    batch.BatchIterDataset,
    limit.LimitIterDataset,
    packing.FirstFitPackIterDataset,
    packing.BestFitPackIterDataset,
    packing_concat_then_split.ConcatThenSplitIterDataset,
)
_CATCH = "catch the error in your own code instead"
_LEGACY = (operations.MapOperation, operations.RandomMapOperation, operations.FilterOperation)


def why_not_skippable(pipeline: Any) -> str | None:
    """Why no record of a `DataLoader` or a lane's `IterDataset` can be singled out, or None."""
    if isinstance(pipeline, data_loader.DataLoader):
        for operation in pipeline._operations:
            if kind_of(operation) is None and type(operation) not in _LEGACY:
                return f"the operation {type(operation).__name__} may hold records back; {_CATCH}"
        return None
    stage = pipeline
    while type(stage) in _IN_ORDER:
        stage = stage._parent
    if type(stage) is prefetch.PrefetchIterDataset:
        return _why_not_one_record(stage._parent)
    name = type(stage).__name__
    parents = getattr(stage, "_parents", ())
    if isinstance(stage, dataset.MapDataset):
        return f"{name} is iterated without to_iter_dataset(); call that first"
    if not parents:
        return f"{name} does not read its records by index; {_CATCH}"
    if len(parents) > 1:
        return f"{name} draws on several datasets after to_iter_dataset(); mix them before it"
    return f"{name} may reorder, repeat or hold back records; do that before to_iter_dataset()"


def _why_not_one_record(node: Any) -> str | None:
    if isinstance(node, batch.BatchMapDataset):
        return (
            "batch() comes before to_iter_dataset(), so an index stands for several records; "
            "write .to_iter_dataset().batch(...)"
        )
    if isinstance(node, flatmap.FlatMapMapDataset):
        return (
            "a flat map comes before to_iter_dataset(), so a record has several indices; "
            "use FlatMapIterDataset after it"
        )
    below = [node._source] if isinstance(node, source.SourceMapDataset) else []
    for parent in (*below, *getattr(node, "_parents", ())):
        if isinstance(parent, dataset.MapDataset) and (reason := _why_not_one_record(parent)):
            return reason
    return None
