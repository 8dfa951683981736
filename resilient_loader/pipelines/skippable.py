"""Tells whether a failure in a pipeline can be pinned on one record."""

from collections.abc import Iterable
from typing import Any

from grain._src.python import operations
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

from resilient_loader.pipelines.internals import OPERATION_KINDS, random_mapping

# These ask for a record only when they need it, and keep the order.
_IN_ORDER = (
    dataset.WithOptionsIterDataset,
    dataset._WithSeedIterDataset,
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


def holding_back(operations: Iterable[Any]) -> Any:
    """The first of a `DataLoader`'s operations that may buffer records, or None."""
    legacy = (op for op in operations if not isinstance(op, OPERATION_KINDS))
    return next((op for op in legacy if type(op) not in _LEGACY), None)


def why_operations_not_skippable(operations: Iterable[Any]) -> str | None:
    if (operation := holding_back(operations)) is None:
        return None
    return f"the operation {type(operation).__name__} may hold records back; {_CATCH}"


def why_not_skippable(stage: Any) -> str | None:
    """Why no record of a lane's `IterDataset` can be singled out, or None."""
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
