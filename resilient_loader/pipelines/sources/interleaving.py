"""Lets a lane prepare each dataset of an interleave as it is opened."""

from collections.abc import Callable
from typing import Any

import grain
from grain._src.python.dataset.sources import parquet_dataset

from resilient_loader.errors import ConfigError
from resilient_loader.pipelines.stages.internals import iterate_with
from resilient_loader.pipelines.stages.plan import Stage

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
    if not len(node._datasets):
        raise ConfigError(
            f"source {name} has no files left for this worker; give it at least one for each "
            "worker of each shard, or use fewer workers"
        )
    node._datasets = _Datasets(node._datasets, prepare, node._iter_buffer_size)


class _Datasets:
    def __init__(self, datasets: Any, prepare: Prepare, ahead: int) -> None:
        self._datasets, self._prepare, self._ahead = datasets, prepare, ahead

    def __len__(self) -> int:
        return len(self._datasets)

    def __getitem__(self, number: int) -> Any:
        if (dataset := self._datasets[number]) is None:
            return None
        return _Prepared(self._prepare(dataset, number, self._ahead))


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
