"""The workloads as grain pipelines, in each of the ways that grain can be written."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import grain
import numpy as np

from benchmarks.workloads import Workload


@dataclasses.dataclass
class _Map(grain.transforms.Map):
    function: Callable[..., Any]

    def map(self, record: Any) -> Any:
        return self.function(record)


@dataclasses.dataclass
class _RandomMap(grain.transforms.RandomMap):
    function: Callable[..., Any]

    def random_map(self, record: Any, rng: np.random.Generator) -> Any:
        return self.function(record, rng)


def inline() -> grain.ReadOptions:
    return grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)


def data_loader(work: Workload, workers: int, read: grain.ReadOptions | None = None) -> Any:
    return grain.DataLoader(
        data_source=work.source,
        sampler=grain.samplers.IndexSampler(len(work.source), shuffle=True, seed=0),
        operations=[_transform(work), grain.transforms.Batch(work.batch_size)],
        worker_count=workers,
        read_options=read,
    )


def batch_last(work: Workload, workers: int, read: grain.ReadOptions | None) -> Any:
    return _prefetch(_mapped(work).to_iter_dataset(read).batch(work.batch_size), workers)


def batch_first(work: Workload, workers: int, read: grain.ReadOptions | None) -> Any:
    return _prefetch(_mapped(work).batch(work.batch_size).to_iter_dataset(read), workers)


def first_fit(work: Workload, workers: int, read: grain.ReadOptions | None) -> Any:
    packer = grain.experimental.FirstFitPackIterDataset
    return _packed(work, workers, read, functools.partial(packer, num_packing_bins=64))


def best_fit(work: Workload, workers: int, read: grain.ReadOptions | None) -> Any:
    packer = grain.experimental.BestFitPackIterDataset
    return _packed(work, workers, read, functools.partial(packer, num_packing_bins=64))


def concat_then_split(work: Workload, workers: int, read: grain.ReadOptions | None) -> Any:
    return _packed(work, workers, read, grain.experimental.ConcatThenSplitIterDataset)


def _packed(work: Workload, workers: int, read: grain.ReadOptions | None, packer: Any) -> Any:
    rows = packer(_mapped(work).to_iter_dataset(read), length_struct={"tokens": 2048})
    return _prefetch(rows.batch(work.batch_size), workers)


def _transform(work: Workload) -> Any:
    return (_RandomMap if work.random else _Map)(work.transform)


def _mapped(work: Workload) -> Any:
    return grain.MapDataset.source(work.source).seed(0).shuffle().repeat().apply(_transform(work))


def _prefetch(dataset: Any, workers: int) -> Any:
    return dataset.mp_prefetch(grain.multiprocessing.MultiprocessingOptions(num_workers=workers))
