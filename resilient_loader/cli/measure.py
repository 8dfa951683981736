"""Time an iterator, and count the CPU and memory of every process behind it.

`bench` and the project's benchmarks share this code. It imports neither grain nor JAX.
"""

import contextlib
import dataclasses
import mmap
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import psutil

from resilient_loader.system import kernel

memory_bytes = kernel.memory_bytes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measurement:
    """One timed stretch. `cores` and `memory_bytes` cover the trainer and all its descendants.

    `spread` is half the range of the rates in its thirds, as a share of its own rate.
    """

    batches: int
    seconds: float
    batches_per_second: float
    spread: float
    bytes_per_second: float
    median_wait_seconds: float
    p99_wait_seconds: float
    trainer_cpu_seconds_per_batch: float
    cpu_seconds_per_batch: float
    cores: float
    memory_bytes: int
    data_ended: bool


def family(pid: int | None = None) -> list[psutil.Process]:
    """A process, by default this one, and all its descendants."""
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def cpu_seconds(processes: list[psutil.Process]) -> float:
    """The CPU time of these processes, with that of the children that they have reaped."""
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def touch(batch: Any) -> int:
    """Reads a byte of every page, so that no loader gains by leaving work undone. Returns bytes."""
    if isinstance(batch, np.ndarray):
        if batch.dtype.hasobject:
            return sum(map(touch, batch.flat))
        if batch.nbytes:
            batch.ravel("K").view(np.uint8)[:: mmap.PAGESIZE].tobytes()
        return batch.nbytes
    if isinstance(batch, Mapping):
        return sum(map(touch, batch.values()))
    if isinstance(batch, list | tuple):
        return sum(map(touch, batch))
    if isinstance(batch, bytes | str):
        return len(batch)
    if dataclasses.is_dataclass(batch):
        return sum(touch(getattr(batch, field.name)) for field in dataclasses.fields(batch))
    return touch(np.asarray(batch)) if hasattr(batch, "__array__") else 0


def measure(
    batches: Iterator[Any],
    seconds: float,
    *,
    at_least: int = 1,
    workers: int = 1,
    with_memory: bool = True,
    progress: Callable[[float], object] | None = None,
) -> Measurement | None:
    """Reads for `seconds` and for `at_least` batches, or to the end. None if there was no batch.

    Call it straight after `discard` or another measurement, or batches that were made meanwhile
    would count as free. Batches tend to come in bursts, so it stops, as `discard` does, after a
    long wait, and after whole rounds of the `workers`. Memory is read last, since buffers fill
    while that is done.
    """
    start = now = shown = time.perf_counter()
    waits: list[float] = []
    moments = [start]
    size, ended = 0, False
    cpu = cpu_seconds(family())
    trainer_cpu = time.process_time()
    while len(waits) < at_least or len(waits) % workers or not _is_over(moments, seconds):
        try:
            batch = next(batches)
        except StopIteration:
            ended = True
            break
        waits.append(time.perf_counter() - now)
        size += touch(batch)
        moments.append(now := time.perf_counter())
        if progress is not None and now - shown > 0.25:
            progress(now - shown)
            shown = now
    trainer_cpu = time.process_time() - trainer_cpu
    processes = family()
    cpu = max(cpu_seconds(processes) - cpu, trainer_cpu)
    if not waits:
        return None
    elapsed = now - start
    return Measurement(
        batches=len(waits),
        seconds=elapsed,
        batches_per_second=len(waits) / elapsed,
        spread=_spread(moments),
        bytes_per_second=size / elapsed,
        median_wait_seconds=float(np.median(waits)),
        p99_wait_seconds=float(np.percentile(waits, 99)),
        trainer_cpu_seconds_per_batch=trainer_cpu / len(waits),
        cpu_seconds_per_batch=cpu / len(waits),
        cores=cpu / elapsed,
        memory_bytes=memory_bytes(processes) if with_memory else 0,
        data_ended=ended,
    )


def _is_over(moments: list[float], seconds: float) -> bool:
    """Whether the time is up and a burst has just begun, or the time is long past."""
    elapsed = moments[-1] - moments[0]
    if elapsed < seconds or len(moments) < 2:
        return False
    return moments[-1] - moments[-2] >= elapsed / len(moments) or elapsed > 2 * seconds


def _spread(moments: list[float]) -> float:
    edges = np.linspace(moments[0], moments[-1], 4)
    counts = np.diff(np.interp(edges, moments, np.arange(len(moments))))
    return float(np.ptp(counts) / 2 / counts.mean())


def discard(batches: Iterator[Any], seconds: float, at_least: int) -> int:
    """Reads untimed, to get past start-up and what was prefetched. Returns how many it read."""
    moments = [time.perf_counter()]
    for batch in batches:
        touch(batch)
        moments.append(time.perf_counter())
        if len(moments) > at_least and _is_over(moments, seconds):
            break
    return len(moments) - 1
