"""Each way to load a workload, as an endless iterator of batches on two workers."""

import concurrent.futures
import functools
import itertools
import multiprocessing
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks import real_files, workloads

WORKERS = 2

OURS = "ResilientLoader"
OURS_SLOW = "ResilientLoader, ReadOptions(0, 0), fast_path=False"
OURS_SAVING = "ResilientLoader, get_state at every step"
OURS_SHARDED = "ResilientLoader, sharding="
OURS_THEN_PUT = "ResilientLoader, then jax.device_put"
OURS_LOCAL = "ResilientLoader, from local files"
SPDL = "SPDL"
GRAIN = "grain"
GRAIN_INLINE = "grain, ReadOptions(0, 0)"
TORCH = "torchdata"
TORCH_NUMPY = "torchdata, NumPy collation"
ZEPHON = "Zephon"
BARE = "bare loop"

_SPDL_BUFFER = 3  # its default


def open_batches(contender: str, case: str) -> Iterator[Any]:
    """`case` is a workload's name, followed for the Dataset API by "/" and the pipeline's form.

    After "files/" comes the name of a workload on real files, and then any label.
    """
    name, form, *_ = *case.split("/"), ""
    if contender == ZEPHON:
        return real_files.zephon()
    work = None if name == "files" else getattr(workloads, name)()
    loop = functools.partial(_bare_loop, work) if work else real_files.ByHand(form)
    if contender == BARE:
        return loop()
    if contender == SPDL:
        return _spdl(loop)
    if contender in (TORCH, TORCH_NUMPY):
        return _torchdata(work, real_files.stacked if contender == TORCH_NUMPY else None)

    from benchmarks import pipelines
    from resilient_loader import ResilientLoader

    read = pipelines.inline() if contender in (OURS_SLOW, GRAIN_INLINE) else None
    form = form.replace("bucket", "tokenizer") if contender == OURS_LOCAL else form
    build = getattr(pipelines, form or "data_loader") if work else real_files.pipeline
    pipeline = build(work or form, WORKERS, read)
    if contender in (GRAIN, GRAIN_INLINE):
        return iter(pipeline)
    if contender in (OURS_SHARDED, OURS_THEN_PUT):
        return _on_devices(pipeline, by_the_loader=contender == OURS_SHARDED)
    batches = iter(ResilientLoader(pipeline, fast_path=contender != OURS_SLOW))
    return (
        _Stepping(batches, lambda _: batches.get_state()) if contender == OURS_SAVING else batches
    )


class _Stepping:
    """A loader's iterator, and what the trainer does with each batch."""

    def __init__(self, batches: Any, step: Callable[[Any], Any]) -> None:
        self._batches, self._step, self.stats = batches, step, batches.stats

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> None:
        self._step(next(self._batches))


def _on_devices(pipeline: Any, *, by_the_loader: bool) -> Iterator[Any]:
    import jax

    from resilient_loader import ResilientLoader

    jax.config.update("jax_num_cpu_devices", 4)
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "data"), jax.P("data"))
    if by_the_loader:
        return _Stepping(iter(ResilientLoader(pipeline, sharding=rows)), jax.block_until_ready)
    batches = iter(ResilientLoader(pipeline))
    return _Stepping(batches, lambda batch: jax.block_until_ready(jax.device_put(batch, rows)))


class _Examples:
    """The source and its transform as one sequence, with one generator for all records."""

    def __init__(self, work: workloads.Workload) -> None:
        self.source, self.transform = work.source, work.transform
        self.extra = (np.random.default_rng(0),) if work.random else ()

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Any:
        return self.transform(self.source[index], *self.extra)


def _bare_loop(work: workloads.Workload, seed: int = 0) -> Iterator[Any]:
    """One worker's share with no loader: nothing crosses a process. Slow reads get 16 threads."""
    examples, rng = _Examples(work), np.random.default_rng(seed)
    each = concurrent.futures.ThreadPoolExecutor(16).map if work.source.delay else map
    while True:
        for keys in rng.permutation(len(examples)).reshape(-1, work.batch_size):
            yield real_files.stacked(list(each(examples.__getitem__, keys.tolist())))


def _spdl(loop: Callable[..., Iterator[Any]]) -> Iterator[Any]:
    """The bare loop in SPDL's subprocesses, over its shared memory: no state and no recovery."""
    from spdl.pipeline import SharedMemorySegmentPool, iterate_in_subprocess

    # In a process of its own, since a fork would lose the threads that reading has started.
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        nbytes = pool.submit(_batch_bytes, loop).result()
    workers = [
        iterate_in_subprocess(
            functools.partial(loop, seed),
            buffer_size=_SPDL_BUFFER,
            mp_context="fork",
            arena=SharedMemorySegmentPool(
                nbytes + 4096, count=_SPDL_BUFFER + 3, acquire_timeout=3600
            ),
        )
        for seed in range(WORKERS)
    ]
    yield from map(next, itertools.cycle([iter(worker) for worker in workers]))


def _batch_bytes(loop: Callable[..., Iterator[Any]]) -> int:
    return sum(leaf.nbytes for leaf in next(loop()).values())


def _torchdata(work: workloads.Workload, collate: Any) -> Iterator[Any]:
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
        collate_fn=collate,
        num_workers=WORKERS,
        multiprocessing_context="fork",
        generator=torch.Generator().manual_seed(0),
    )
    return ({name: np.asarray(value) for name, value in batch.items()} for batch in loader)


class _Shuffled:
    def __init__(self, size: int) -> None:
        self.size = size

    def __iter__(self) -> Iterator[int]:
        for epoch in itertools.count():
            yield from np.random.default_rng(epoch).permutation(self.size).tolist()
