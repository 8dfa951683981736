"""Swaps the stages of an `IterDataset` for ones that do the same without grain's bookkeeping.

The iterators keep their state in the attributes of grain's.
"""

import functools
import itertools
from typing import Any

from grain._src.python.dataset.transformations import (
    batch,
)
from grain._src.python.dataset.transformations import filter as filtering
from grain._src.python.dataset.transformations import map as mapping

from resilient_loader.pipelines.fast import concatenating
from resilient_loader.pipelines.fast.batching import deferred_batch
from resilient_loader.pipelines.fast.bins import use_quicker_bins
from resilient_loader.pipelines.fast.generators import Resettable
from resilient_loader.pipelines.fast.interleaving import DirectInterleave
from resilient_loader.pipelines.fast.mixing import Mixture
from resilient_loader.pipelines.fast.window import WindowShuffle
from resilient_loader.pipelines.plan.internals import iterate_with, random_mapping
from resilient_loader.pipelines.plan.stages import Stage


def swap(stage: Stage, *, is_last: bool) -> None:
    """Put the twin of its row in a stage's place.

    A last stage that is a default batch then has `Stack` leaves, which must be written before the
    next element is asked for.
    """
    node, twin, own = stage.node, stage.row.twin, type(stage.node).__iter__

    def quicker(dataset: Any) -> Any:
        iterator = own(dataset)
        if issubclass(_TWINS[twin], type(iterator)):  # one Parquet file is no interleave
            iterator.__class__ = _TWINS[twin]
        return iterator

    if twin == "bins":
        use_quicker_bins(node)
    elif twin and (twin != "concatenated" or concatenating.covers(node._config)):
        iterate_with(node, quicker)
    if is_last and twin == "batched" and node._batch_fn is batch.make_batch:
        node._batch_fn = deferred_batch


def take_batch(elements: Any, size: int, drop_remainder: bool) -> list[Any]:
    """The elements of the next batch. As in grain, a StopIteration from anywhere cuts it short."""
    values = list(map(next, itertools.repeat(elements, size)))
    if len(values) < (size if drop_remainder else 1):
        raise StopIteration
    return values


class _Map(mapping._MapDatasetIterator):  # type: ignore[misc]
    def __next__(self) -> Any:
        element = next(self._parents[0])
        return None if element is None else self._map_fn(element)


class _RandomMap(random_mapping._RandomMapDatasetIterator):  # type: ignore[misc]
    @functools.cached_property
    def _random(self) -> Resettable:
        return Resettable(self._rng.bit_generator)

    def __next__(self) -> Any:
        element = next(self._parents[0])
        if element is not None:
            lane, random = self._ctx.mp_context, self._random
            random.counter[3] = lane.process_index + self._index_for_rng * lane.process_count
            element = self._map_fn(element, random.reset())
        self._index_for_rng += 1
        return element


class _Filter(filtering._FilterDatasetIterator):  # type: ignore[misc]
    def __next__(self) -> Any:
        while True:
            element = next(self._parents[0])
            passed = self._filter_fn(element)
            self._threshold_checker.check(passed)
            if passed:
                return element


class _Batch(batch._BatchDatasetIterator):  # type: ignore[misc]
    def __next__(self) -> Any:
        return self._batch_fn(take_batch(self._parents[0], self._batch_size, self._drop_remainder))


_TWINS: dict[str, type] = {
    "mapped": _Map,
    "mapped_at_random": _RandomMap,
    "filtered": _Filter,
    "batched": _Batch,
    "windowed": WindowShuffle,
    "mixed": Mixture,
    "interleaved": DirectInterleave,
    "concatenated": concatenating.ConcatThenSplit,
}
