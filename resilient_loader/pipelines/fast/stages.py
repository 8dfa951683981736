"""Swaps the stages of an `IterDataset` for ones that do the same without grain's bookkeeping.

A stage is swapped by changing its class, since the stage above may hold it under any name. The
iterators inherit their state from grain's, and replace only `__next__`.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from grain._src.python.dataset import dataset
from grain._src.python.dataset.transformations import (
    batch,
    packing,
    packing_concat_then_split,
    prefetch,
)
from grain._src.python.dataset.transformations import filter as filtering
from grain._src.python.dataset.transformations import map as mapping

from resilient_loader.core.reading import ReaderOptions
from resilient_loader.pipelines import graph
from resilient_loader.pipelines.fast.anchored import AnchoredStage
from resilient_loader.pipelines.fast.batching import deferred_batch
from resilient_loader.pipelines.fast.bins import use_quicker_bins
from resilient_loader.pipelines.fast.compiled import compile_dataset, through_grain
from resilient_loader.pipelines.fast.concatenating import ConcatThenSplitStage
from resilient_loader.pipelines.fast.generators import Resettable
from resilient_loader.pipelines.fast.reader import Reader, can_read
from resilient_loader.pipelines.graph import thread_count
from resilient_loader.pipelines.internals import random_mapping
from resilient_loader.pipelines.streams import keyed


def accelerate(lane: Any, reading: ReaderOptions) -> Any:
    """Change a worker's own, sliced `IterDataset` into a quicker one, and return it.

    If its last stage is a default batch, its elements may have `Stack` leaves, which must be
    written before the next element is asked for.
    """
    if not reading.needs_our_reader:
        return lane
    last = graph.below_annotations(lane)
    for stage in list(_iter_stages(lane)):
        kind = type(stage)
        if kind is prefetch.PrefetchIterDataset and can_read(stage._read_options, reading):
            stage.__class__ = _ReaderStage
            stage.reading, stage.last = reading, stage is last
        elif reading.fast and kind is keyed.Stage and not thread_count(stage._read_options):
            stage.__class__, stage.reading = AnchoredStage, reading
        elif reading.fast and kind in _STAGES:
            stage.__class__ = _STAGES[kind]
        elif reading.fast and kind in _BIN_PACKERS:
            use_quicker_bins(stage)
    if type(last) is _BatchStage and last._batch_fn is batch.make_batch:
        last._batch_fn = deferred_batch
    return lane


def take_batch(elements: Any, size: int, drop_remainder: bool) -> list[Any]:
    """The elements of the next batch. As in grain, a StopIteration from anywhere cuts it short."""
    values = list(map(next, itertools.repeat(elements, size)))
    if len(values) < (size if drop_remainder else 1):
        raise StopIteration
    return values


def _iter_stages(stage: Any) -> Iterator[Any]:
    if isinstance(stage, dataset.IterDataset):
        yield stage
        for parent in getattr(stage, "_parents", ()):
            yield from _iter_stages(parent)


class _ReaderStage(prefetch.PrefetchIterDataset):  # type: ignore[misc]
    reading: ReaderOptions
    last: bool

    def __iter__(self) -> Reader:
        compiled = (compile_dataset if self.reading.fast else through_grain)(self._parent)
        return Reader(
            self._parent,
            compiled,
            options=self._read_options,
            allow_nones=self._allow_nones,
            reading=self.reading,
            last=self.last,
        )


class _Map(mapping._MapDatasetIterator):  # type: ignore[misc]
    def __next__(self) -> Any:
        element = next(self._parents[0])
        return None if element is None else self._map_fn(element)


class _MapStage(mapping.MapIterDataset):  # type: ignore[misc]
    def __iter__(self) -> _Map:
        return _Map(self._parent.__iter__(), self._map_fn, self._transform_name)


class _RandomMap(random_mapping._RandomMapDatasetIterator):  # type: ignore[misc]
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._random = Resettable(self._rng.bit_generator)

    def __next__(self) -> Any:
        element = next(self._parents[0])
        if element is not None:
            lane, random = self._ctx.mp_context, self._random
            random.counter[3] = lane.process_index + self._index_for_rng * lane.process_count
            element = self._map_fn(element, random.reset())
        self._index_for_rng += 1
        return element


class _RandomMapStage(random_mapping.RandomMapIterDataset):  # type: ignore[misc]
    def __iter__(self) -> _RandomMap:
        return _RandomMap(self._parent.__iter__(), self._map_fn, self._seed, self._transform_name)


class _Filter(filtering._FilterDatasetIterator):  # type: ignore[misc]
    def __next__(self) -> Any:
        while True:
            element = next(self._parents[0])
            passed = self._filter_fn(element)
            self._threshold_checker.check(passed)
            if passed:
                return element


class _FilterStage(filtering.FilterIterDataset):  # type: ignore[misc]
    def __iter__(self) -> _Filter:
        return _Filter(self._parent.__iter__(), self._filter_fn, self._transform_name)


class _Batch(batch._BatchDatasetIterator):  # type: ignore[misc]
    def __next__(self) -> Any:
        return self._batch_fn(take_batch(self._parents[0], self._batch_size, self._drop_remainder))


class _BatchStage(batch.BatchIterDataset):  # type: ignore[misc]
    def __iter__(self) -> _Batch:
        parent = self._parent.__iter__()
        return _Batch(parent, self._batch_size, self._drop_remainder, self._batch_fn)


_STAGES: dict[type, type] = {
    mapping.MapIterDataset: _MapStage,
    random_mapping.RandomMapIterDataset: _RandomMapStage,
    filtering.FilterIterDataset: _FilterStage,
    batch.BatchIterDataset: _BatchStage,
    packing_concat_then_split.ConcatThenSplitIterDataset: ConcatThenSplitStage,
}
_BIN_PACKERS = (packing.FirstFitPackIterDataset, packing.BestFitPackIterDataset)
