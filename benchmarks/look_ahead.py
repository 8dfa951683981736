"""The two sides of look-ahead: enough to ride out a slow record, and little for huge batches."""

import contextlib
import threading
import time
from typing import Any

import psutil

from benchmarks import record, workloads
from benchmarks.contenders import GRAIN_INLINE, OURS, WORKERS
from benchmarks.trainers import Contender

_LANES, _BATCH_SIZE = 4, 8
_USUAL_SECONDS, _SLOW_SECONDS, _SLOW_ONE_IN = 0.008, 0.4, 200


def stragglers(seconds: float) -> list[dict[str, Any]]:
    """The ideal is the time that the busiest worker slept, which no ordered loader can beat."""
    import grain

    from benchmarks import pipelines
    from resilient_loader import ResilientLoader

    keys = grain.MapDataset.range(workloads.RECORDS).shuffle(0)
    dataset = keys.map(_sleep).to_iter_dataset(pipelines.inline()).batch(_BATCH_SIZE)
    slept = [0.0] * _LANES
    with iter(ResilientLoader(dataset, workers=_LANES)) as batches:
        for _ in range(_LANES):
            next(batches)
        began = time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            slept = [before + float(next(batches).sum()) for before in slept]
    even = 100 * sum(slept) / _LANES / elapsed
    name = f"stragglers: against the ideal ({even:.0f}% if slow records fell evenly on the workers)"
    return [record.target(name, 100 * max(slept) / elapsed, "at least", 95, "%")]


def _sleep(key: int) -> float:
    began = time.perf_counter()
    time.sleep(_USUAL_SECONDS if key % _SLOW_ONE_IN else _SLOW_SECONDS)
    return time.perf_counter() - began


def huge_batches() -> list[dict[str, Any]]:
    targets = []
    both = zip(_memory_bytes(OURS), _memory_bytes(GRAIN_INLINE), strict=True)
    for when, (ours, grains) in zip(("at its peak", "with full buffers"), both, strict=True):
        name = f"huge: memory {when} ({ours / 1e6:,.0f} MB) against grain's ({grains / 1e6:,.0f})"
        targets.append(record.target(name, ours / grains, "at most", 1.2, "x"))
    return targets


def _memory_bytes(name: str) -> tuple[int, int]:
    """Private memory, and the growth of the machine's shared memory, mapped or not.

    Returns the highest sample and the last. Each turn ends with a pause in which buffers fill.
    """
    shared_before, samples, done = psutil.virtual_memory().shared, [], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            with contextlib.suppress(psutil.NoSuchProcess):
                sizes = [process.memory_info() for process in contender.family()]
                private = sum(size.rss - size.shared for size in sizes)
                samples.append(private + psutil.virtual_memory().shared - shared_before)

    with contextlib.closing(Contender(name, "huge/batch_last")) as contender:
        (watcher := threading.Thread(target=watch)).start()
        try:
            contender.wait_until_ready()
            for _ in range(3):
                contender.time(0.5, 2 * WORKERS)
        finally:
            done.set()
            watcher.join()
    return max(samples), samples[-1]
