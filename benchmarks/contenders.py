"""Each way to load a workload, as an endless iterator of batches on two workers."""

import concurrent.futures
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import resilient_loader
from benchmarks import workloads

WORKERS = 2

OURS = "ResilientLoader"
OURS_INLINE = "ResilientLoader, ReadOptions(0, 0)"
OURS_SLOW = "ResilientLoader, ReadOptions(0, 0), fast_path=False"
GRAIN = "grain"
GRAIN_INLINE = "grain, ReadOptions(0, 0)"
TORCH = "torchdata"
BARE = "bare loop"


def open_batches(contender: str, case: str, folder: Path) -> Iterator[Any]:
    """`case` is a workload's name, followed for the Dataset API by "/" and the pipeline's form."""
    name, _, form = case.partition("/")
    work = folder if name == "packing" else getattr(workloads, name)()
    if contender == BARE:
        return _bare_loop(work)
    if contender == TORCH:
        return _torchdata(work)

    from benchmarks import pipelines

    build = pipelines.packing if name == "packing" else getattr(pipelines, form or "data_loader")
    pipeline = build(work, WORKERS, None if contender in (OURS, GRAIN) else pipelines.inline())
    if contender in (GRAIN, GRAIN_INLINE):
        return iter(pipeline)
    return iter(resilient_loader.ResilientLoader(pipeline, fast_path=contender != OURS_SLOW))


class _Examples:
    """The source and its transform as one sequence, with one generator for all records."""

    def __init__(self, work: workloads.Workload) -> None:
        self.source, self.transform = work.source, work.transform
        self.extra = (np.random.default_rng(0),) if work.random else ()

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Any:
        return self.transform(self.source[index], *self.extra)


def _bare_loop(work: workloads.Workload) -> Iterator[Any]:
    """One worker's share with no loader: nothing crosses a process. Slow reads get 16 threads."""
    examples, rng = _Examples(work), np.random.default_rng(0)
    each = concurrent.futures.ThreadPoolExecutor(16).map if work.source.delay else map
    while True:
        for keys in rng.permutation(len(examples)).reshape(-1, work.batch_size).tolist():
            records = list(each(examples.__getitem__, keys))
            yield {name: np.stack([record[name] for record in records]) for name in records[0]}


def _torchdata(work: workloads.Workload) -> Iterator[Any]:
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader

    # Pillow's arrays are read-only, and torch says so.
    warnings.simplefilter("ignore", UserWarning)
    examples = _Examples(work)
    loader = StatefulDataLoader(
        examples,
        batch_size=work.batch_size,
        # One long epoch, so that the workers never pause between epochs.
        sampler=_Shuffled(len(examples)),
        num_workers=WORKERS,
        multiprocessing_context="fork",
        generator=torch.Generator().manual_seed(0),
    )
    return ({name: value.numpy() for name, value in batch.items()} for batch in loader)


class _Shuffled:
    def __init__(self, size: int) -> None:
        self.size = size

    def __iter__(self) -> Iterator[int]:
        for epoch in itertools.count():
            yield from np.random.default_rng(epoch).permutation(self.size).tolist()
