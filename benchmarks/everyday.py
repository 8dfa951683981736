"""What an everyday loop pays: later passes, start-up, stage timing, bookmarks and a heavy script.

Shares of throughput are ratios of CPU time within one process, from interleaved stretches.
"""

import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grain
import numpy as np

from benchmarks import record, saboteur
from resilient_loader import ResilientLoader
from resilient_loader.cli import measure
from resilient_loader.core.reading import ReaderOptions, RecordObserver
from resilient_loader.pipelines.kinds import adapt

_HERE = Path(__file__).parent
_LOAD_SECONDS, _LOAD_BYTES = 3.0, 400 << 20


class Rows:
    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, key: int) -> np.ndarray:
        return np.full(2049, key, np.int32)


class SlowToLoad(Rows):
    def __init__(self) -> None:
        self.table = b""

    def __setstate__(self, _: object) -> None:
        self.table = b"x" * _LOAD_BYTES
        time.sleep(_LOAD_SECONDS)


class Plain(saboteur.Counter):
    state_dict = None  # type: ignore[assignment]


def _shift(row: np.ndarray) -> dict[str, np.ndarray]:
    return {"inputs": row[:-1], "targets": row[1:]}


def _later_pass_ms() -> float:
    loader = ResilientLoader(grain.MapDataset.source(Rows())[:640].map(_shift).batch(32))
    times = []
    for _ in range(21):
        start, batches = time.perf_counter(), iter(loader)
        next(batches)
        times.append(time.perf_counter() - start)
        sum(1 for _ in batches)
    loader.close()
    return 1e3 * statistics.median(times[1:])


def _start_up(wrap: Callable[[Any], Any]) -> tuple[float, int]:
    """The seconds until each worker has delivered, and the peak of all memory meanwhile."""
    rows = grain.MapDataset.source(SlowToLoad()).to_iter_dataset().batch(2)
    peak, done, base = [0], threading.Event(), measure.memory_bytes(measure.family())

    def watch() -> None:
        while not done.wait(0.2):
            peak[0] = max(peak[0], measure.memory_bytes(measure.family()))

    (watcher := threading.Thread(target=watch)).start()
    start = time.perf_counter()
    batches = iter(wrap(rows.mp_prefetch(grain.MultiprocessingOptions(num_workers=2))))
    next(batches), next(batches)
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    batches.close()
    return seconds, peak[0] - base


def _lane(dataset: Any, *, indexed: bool, timed: bool) -> Callable[[], None]:
    """What a worker does for a batch, short of sending it."""
    adapter = adapt(dataset)
    reading = ReaderOptions(index=0, count=1, fast=True, indexed=indexed, observer=RecordObserver())
    lane = adapter.recipe.open(adapter.spec, reading)

    def step() -> None:
        if timed:
            lane.begin_batch()
        for leaf in next(lane).values():
            leaf.array()
        lane.take()
        if timed:
            lane.end_batch()

    return step


def _cost_percent(without: Callable[[], None], with_it: Callable[[], None]) -> float:
    ratios = []
    for _ in range(15):
        seconds = []
        for step in (without, with_it):
            start = time.process_time()
            for _ in range(1000):
                step()
            seconds.append(time.process_time() - start)
        ratios.append(seconds[1] / seconds[0])
    return 100 * (statistics.median(ratios) - 1)


def _batches(source: Any, *transforms: Any) -> Any:
    dataset = grain.MapDataset.source(source).repeat()
    for transform in transforms:
        dataset = dataset.map(transform)
    return dataset.map(_shift).to_iter_dataset(grain.ReadOptions(0, 0)).batch(32)


def _run(*arguments: Any) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _example_speed_up() -> float:
    script = _HERE.parent / "examples" / "classify_images.py"
    seconds, weights = {(): 0.0, ("--plain",): 0.0}, set()
    for flags in [*seconds] * 2:
        start = time.perf_counter()
        weights |= set(re.findall(r"weights (\w+)", _run(script, *flags)))
        seconds[flags] += time.perf_counter() - start
    if len(weights) != 1:
        raise RuntimeError(f"the example's weights differ: {weights}")
    return seconds["--plain",] / seconds[()]


def main() -> int:
    args = record.parser(__doc__).parse_args()
    # First, since the lanes that run in this process wrap their sources' classes.
    plain_seconds, plain_peak = _start_up(lambda pipeline: pipeline)
    seconds, peak = _start_up(ResilientLoader)
    later_pass = _later_pass_ms()
    row = Rows().__getitem__
    timing = _cost_percent(*(_lane(_batches(Rows()), indexed=True, timed=t) for t in (False, True)))
    sources = (Plain(), saboteur.Counter())
    bookmarks = _cost_percent(
        *(_lane(_batches(s, row), indexed=False, timed=False) for s in sources)
    )
    recovery = 1e3 * statistics.median(map(float, _run(_HERE / "heavy_script.py").split()))
    targets = [
        record.target("first batch of a later pass", later_pass, "under", 100, " ms"),
        record.target("recovery in a script with Optax and Orbax", recovery, "under", 300, " ms"),
        record.target("cost of timing the stages", timing, "under", 2, "%"),
        record.target("cost of bookmarks on a light stream", bookmarks, "under", 3, "%"),
        record.target(
            "start-up beyond grain's, in loads of a slow source",
            (seconds - plain_seconds) / _LOAD_SECONDS,
            "at most",
            1,
        ),
        record.target(
            "peak memory at that start-up, against grain's", peak / plain_peak, "at most", 1, "x"
        ),
        record.target(
            "speed of the image example, against unwrapped", _example_speed_up(), "above", 1, "x"
        ),
    ]
    return record.finish("everyday", args.output, {}, targets)


if __name__ == "__main__":
    sys.exit(main())
