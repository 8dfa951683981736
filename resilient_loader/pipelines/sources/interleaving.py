"""Lets a lane prepare each dataset of an interleave as it is opened.

grain's state counts the datasets that have passed a filter, and it restores by that count as if it
were an index. So the interleave is given a list of only those that pass.
"""

import array
import copy
import threading
from collections.abc import Callable, Sequence
from typing import Any

import grain
from grain._src.python.dataset.sources import parquet_dataset

from resilient_loader.errors import ConfigError
from resilient_loader.pipelines.plan.internals import iterate_with
from resilient_loader.pipelines.plan.stages import Plan, Stage, is_endless, replace_inputs

_MOST_DROPPED_IN_A_ROW = 1_000_000
_DROPPING = ("fewer", "more")

Prepare = Callable[[Any, int, int], Any]
"""Takes a dataset, its number and how far it may be read ahead; gives the `IterDataset` to read."""


def interleaves(stage: Stage) -> bool:
    is_tables = stage.kind == "ParquetIterDataset" and len(stage.paths) != 1
    return is_tables or stage.kind == "InterleaveIterDataset"


def install(stage: Stage, name: str, prepare: Prepare) -> None:
    node = stage.node
    if not stage.is_interleave:  # as grain's own does
        files = [parquet_dataset.ParquetIterDataset(p, **node._read_kwargs) for p in stage.paths]
        node = grain.experimental.InterleaveIterDataset(
            files, cycle_length=parquet_dataset._CYCLE_LENGTH
        )
        iterate_with(stage.node, lambda _: node.__iter__())
    node._datasets = _Datasets(node._datasets, name, prepare, node._iter_buffer_size)


class _Datasets:
    def __init__(self, datasets: Any, name: str, prepare: Prepare, ahead: int) -> None:
        self._datasets, self._name, self._prepare, self._ahead = datasets, name, prepare, ahead
        self._numbers: Sequence[int] | _Passing = range(len(datasets))
        listing = Plan(datasets)
        if any(one.row.gives in _DROPPING for one in listing.stages):
            marks = without_last_maps(listing.top)
            passing = (n for n in range(len(marks)) if marks[n] is not None)
            self._numbers = _Passing(marks, name) if is_endless(len(marks)) else list(passing)
        if not len(self._numbers):
            raise _none_left(name)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, count: int) -> Any:
        if (dataset := self._datasets[number := self._numbers[count]]) is None:
            raise ConfigError(
                f"a map gives None for a dataset of source {self._name}, so no state could say "
                "which are being read; drop it with a filter"
            )
        return _Prepared(self._prepare(dataset, number, self._ahead))


def _none_left(name: str) -> ConfigError:
    return ConfigError(
        f"source {name} has no files left for this worker; give it at least one for each worker "
        "of each shard, or use fewer workers"
    )


def without_last_maps(stage: Stage) -> Any:
    """The same dataset without the maps after its last filter, which may open files."""
    if stage.row.keys == "map":
        return without_last_maps(stage.inputs[0])
    if stage.row.gives != "same" or not stage.inputs:
        return stage.node
    inputs = {id(one.node): without_last_maps(one) for one in stage.inputs}
    replace_inputs(node := copy.copy(stage.node), inputs)
    return node


class _Passing:
    """The indices of an endless dataset that hold an element, found as they are asked for."""

    def __init__(self, dataset: Any, name: str) -> None:
        self._dataset, self._name = dataset, name
        self._found = array.array("q")
        self._lock = threading.Lock()  # an interleave opens its datasets on threads

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, count: int) -> int:
        with self._lock:
            while len(self._found) <= count:
                start = self._found[-1] + 1 if self._found else 0
                tried = range(start, start + _MOST_DROPPED_IN_A_ROW)
                if (n := next((n for n in tried if self._dataset[n] is not None), None)) is None:
                    raise _none_left(self._name)
                self._found.append(n)
            return self._found[count]


class _Prepared(grain.MapDataset):  # type: ignore[misc]
    """Poses as a `MapDataset`, since grain puts a thread of its own around any other."""

    def __init__(self, dataset: Any) -> None:
        super().__init__()
        self._dataset = dataset

    def to_iter_dataset(self, *_: Any, **__: Any) -> Any:
        return self._dataset

    def __len__(self) -> int:
        raise TypeError("it can only be iterated")

    def __getitem__(self, index: int) -> Any:
        raise TypeError("it can only be iterated")
