"""Swaps the stages of an `IterDataset` for ones that do the same without grain's bookkeeping.

A stage is swapped by changing its class, since the stage above may hold it under any name. The
iterators inherit their state from grain's, and replace only `__next__`.
"""

import itertools
from typing import Any

from grain._src.python.dataset.transformations import (
    batch,
    prefetch,
)
from grain._src.python.dataset.transformations import filter as filtering
from grain._src.python.dataset.transformations import map as mapping

from resilient_loader.core.reading import ReaderOptions
from resilient_loader.pipelines.fast.batching import deferred_batch
from resilient_loader.pipelines.fast.bins import use_quicker_bins
from resilient_loader.pipelines.fast.compiled import compile_dataset, through_grain
from resilient_loader.pipelines.fast.concatenating import ConcatThenSplitStage
from resilient_loader.pipelines.fast.generators import Resettable
from resilient_loader.pipelines.fast.reader import Names, Reader, can_read
from resilient_loader.pipelines.stages.internals import random_mapping
from resilient_loader.pipelines.stages.plan import Stage


def swap(stage: Stage, *, is_last: bool) -> None:
    """Put the twin of its row in a stage's place.

    A last stage that is a default batch then has `Stack` leaves, which must be written before the
    next element is asked for.
    """
    node = stage.node
    if stage.row.twin == "bins":
        use_quicker_bins(node)
    else:
        node.__class__ = _TWINS.get(stage.row.twin, type(node))
    if is_last and type(node) is _BatchStage and node._batch_fn is batch.make_batch:
        node._batch_fn = deferred_batch


def swap_reader(node: Any, reading: ReaderOptions, names: Names, *, is_last: bool) -> None:
    if type(node) is prefetch.PrefetchIterDataset and can_read(node._read_options, reading):
        node.__class__, node.reading, node.names, node.last = ReaderStage, reading, names, is_last


def take_batch(elements: Any, size: int, drop_remainder: bool) -> list[Any]:
    """The elements of the next batch. As in grain, a StopIteration from anywhere cuts it short."""
    values = list(map(next, itertools.repeat(elements, size)))
    if len(values) < (size if drop_remainder else 1):
        raise StopIteration
    return values


class ReaderStage(prefetch.PrefetchIterDataset):  # type: ignore[misc]
    reading: ReaderOptions
    names: Names
    last: bool

    def __iter__(self) -> Any:
        return self.open(Reader)

    def open(self, kind: Any) -> Any:
        return kind(
            self._parent,
            (compile_dataset if self.reading.fast else through_grain)(self._parent),
            options=self._read_options,
            allow_nones=self._allow_nones,
            reading=self.reading,
            names=self.names,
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


_TWINS: dict[str, type] = {
    "mapped": _MapStage,
    "mapped_at_random": _RandomMapStage,
    "filtered": _FilterStage,
    "batched": _BatchStage,
    "concatenated": ConcatThenSplitStage,
}
