"""What a slow import costs, with the module in `preload=`: a recovery, a later pass, and memory."""

import functools
import importlib
import itertools
import os
import signal
import time
from collections.abc import Iterator
from typing import Any

import grain

from resilient_loader import ResilientLoader
from resilient_loader.cli import measure

_WORKERS, _ROUNDS, _BATCHES = 2, 3, 400


def _using(module: str, key: int) -> int:
    importlib.import_module(module)
    return key


def _wait_until_quiet() -> None:
    """As in a real run, where the last recovery is long over."""
    before = -1.0
    # The sum falls when a worker exits.
    while abs((now := sum(sum(p.cpu_times()[:2]) for p in measure.family())) - before) > 0.1:
        before = now
        time.sleep(2)


def _seconds_for(batches: Iterator[Any], count: int, expected: Iterator[Any]) -> float:
    start = time.perf_counter()
    seen = list(itertools.islice(batches, count))
    seconds = time.perf_counter() - start
    if seen != list(itertools.islice(expected, count)):
        raise RuntimeError("the stream is not plain grain's")
    return seconds


def row(module: str) -> dict[str, Any]:
    rows = grain.MapDataset.range(_BATCHES).map(functools.partial(_using, module))
    pipeline = rows.to_iter_dataset().mp_prefetch(grain.MultiprocessingOptions(_WORKERS))
    base, plain = measure.memory_bytes(measure.family()), iter(pipeline)
    expected = list(itertools.islice(plain, _WORKERS))
    plain_bytes = measure.memory_bytes(measure.family()) - base
    expected += plain
    plain.close()

    loader, kills, passes = ResilientLoader(pipeline, preload=[module]), [], []
    batches, wanted = iter(loader), iter(expected)
    first = _seconds_for(batches, _WORKERS, wanted)
    for kill in range(_ROUNDS):
        _wait_until_quiet()
        our_bytes = measure.memory_bytes(measure.family()) - base
        worker = batches.stats().workers[kill % _WORKERS]
        os.kill(worker.pid, signal.SIGKILL)
        kills.append(_seconds_for(batches, _WORKERS * (worker.buffered + 2), wanted))
    if batches.stats().restarts != _ROUNDS:
        raise RuntimeError("a worker was not replaced")
    for _ in range(_ROUNDS):
        _seconds_for(batches, _BATCHES, wanted)
        _wait_until_quiet()
        batches, wanted = iter(loader), iter(expected)
        passes.append(_seconds_for(batches, _WORKERS, wanted))
    batches.close()
    return {
        "module": module,
        "first pass, s": first,
        "recovery, s": max(kills),
        "later pass, s": max(passes),
        "MB": our_bytes / 1e6,
        "grain's MB": plain_bytes / 1e6,
    }
