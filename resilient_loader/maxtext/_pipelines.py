"""What stands in for the `dataloader` and `local_iterator` of MaxText's iterator on one host."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import grain
from grain.experimental import ElasticIterator
from maxtext.input_pipeline import grain_data_processing

from resilient_loader import ResilientIterator, ResilientLoader, plain_state

_INDEX = "global_next_index"


class Supervised:
    """A pipeline with one iterator for life, so that `reset` starts no new interpreter."""

    def __init__(self, pipeline: Any, options: Mapping[str, Any]) -> None:
        self._options = options
        self._open(pipeline)

    def _open(self, pipeline: Any) -> None:
        self._loader = ResilientLoader(pipeline, **self._options)
        self.batches: ResilientIterator = iter(self._loader)
        self._start = self.batches.get_state()

    def __iter__(self) -> Any:
        if self.has_moved():
            self.batches.set_state(self._start)
        return self.batches

    def has_moved(self) -> bool:
        return bool(self.batches.get_state() != self._start)

    def close(self) -> None:
        self.batches.close()
        self._loader.close()


class SupervisedElastic(Supervised, ElasticIterator):  # type: ignore[misc]
    """MaxText's checkpoints and snapshots test for this base class, and expect one bare index."""

    def __init__(self, pipeline: Any, options: Mapping[str, Any]) -> None:
        grain.DatasetIterator.__init__(self)
        Supervised.__init__(self, pipeline, options)

    def __iter__(self) -> Self:
        return self  # as grain's does, so `reset` does not rewind it

    def __next__(self) -> Any:
        return next(self.batches)

    def get_state(self) -> dict[str, int]:
        return {_INDEX: plain_state(self.batches.get_state())[_INDEX]}

    def set_state(self, state: Mapping[str, int]) -> None:
        self.batches.set_state(state)

    def __del__(self) -> None:
        """`batches` frees itself, and is missing if `__init__` did not finish."""


class SupervisedPadded(SupervisedElastic):
    """MaxText's elastic iterator whose batches end in blank rows.

    Its state counts real records. The iterator beneath it counts rows, blank ones included, of a
    dataset that begins `offset` records in, where `offset` is less than one batch.
    """

    def __init__(self, padded: Any, options: Mapping[str, Any]) -> None:
        self._padded = padded
        self._records: int = padded._logical_batch_size
        self._rows: int = padded._global_batch_size
        self._offset = 0
        super().__init__(self._beneath(), options)

    def _beneath(self) -> Any:
        dataset = copy.copy(self._padded._padded_ds)
        dataset.offset = self._offset
        return ElasticIterator(
            dataset,
            self._rows,
            self._padded._shard_options,
            read_options=self._padded._read_options,
            multiprocessing_options=self._padded._multiprocessing_options,
        )

    def has_moved(self) -> bool:
        return self.get_state()[_INDEX] > 0

    def get_state(self) -> dict[str, int]:
        steps = super().get_state()[_INDEX] // self._rows
        return {_INDEX: self._offset + steps * self._records}

    def set_state(self, state: Mapping[str, int]) -> None:
        steps, offset = divmod(int(state[_INDEX]), self._records)
        if offset != self._offset:  # workers hold a copy of the dataset, with the old offset
            self.close()
            self._offset = offset
            self._open(self._beneath())
        super().set_state({_INDEX: steps * self._rows})


def supervise(host_iterator: Any, options: Mapping[str, Any]) -> Supervised:
    """Take over a new `MultiHostDataLoadIterator`. grain starts no worker until it is read."""
    kind: type[Supervised] = Supervised
    if type(host_iterator.local_iterator) is grain_data_processing._PaddedElasticIterator:
        kind = SupervisedPadded
    elif isinstance(host_iterator.local_iterator, ElasticIterator):
        kind = SupervisedElastic
    supervised = kind(host_iterator.dataloader, options)
    host_iterator.dataloader, host_iterator.local_iterator = supervised, iter(supervised)
    return supervised
