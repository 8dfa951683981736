"""The time from a worker's death to its next batch, early and late in a run, beside plain grain.

Batches that the worker made before it died would flatter the figure, so the clock runs until more
batches have arrived than the loader buffers. Each of them is compared with plain grain's.
"""

import itertools
import logging
import os
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from benchmarks import pipelines, record, slow_imports, workloads
from resilient_loader import ResilientLoader
from resilient_loader.cli import measure
from resilient_loader.cli.arguments import at_least

_WORKERS = 2
_EARLY = 100
_LEAD_IN = 8  # Batches read between going back to the step and the kill.
_FOLLOW = 24
_PATIENCE_SECONDS = 30


def main() -> int:
    parser = record.parser(__doc__)
    parser.add_argument("--late", type=at_least(200), default=80_050, help="the later step")
    parser.add_argument("--kills", type=at_least(1), default=200, help="kills at each step")
    parser.add_argument("--grain-kills", type=at_least(1), default=3, help="the same, for grain")
    parser.add_argument("--imports", nargs="*", default=["torch", "tensorflow"], help="slow ones")
    args = parser.parse_args()
    logging.getLogger("resilient_loader").setLevel(logging.ERROR)
    pipeline = pipelines.data_loader(workloads.tokens(512), _WORKERS, pipelines.inline())
    rows, position, places = [], 0, {}
    with iter(ResilientLoader(pipeline)) as batches:
        for step in (_EARLY, args.late):
            measure.discard(batches, 0, step - _LEAD_IN - position)
            state, position = batches.get_state(), step - _LEAD_IN
            places[step] = (state, *_plain_grain(pipeline, state, args.grain_kills))
        ours: dict[int, list[float]] = {step: [] for step in places}
        for kill in tqdm(range(args.kills), disable=None):
            for step, (state, expected, _) in places.items():
                ours[step].append(_kill(batches, state, kill % _WORKERS, expected))
    for step, (_, _, theirs) in places.items():
        rows += [
            _row("ResilientLoader", step, ours[step]),
            _row("grain and set_state", step, theirs),
        ]
    figures = {"rows": rows, "imports": list(map(slow_imports.row, args.imports))}
    print(tables(figures))
    early, late = rows[0], rows[2]
    targets = [
        record.target(f"{name} at step {row['step']:,}", row[key], "under", bound, " ms")
        for row in (early, late)
        for name, key, bound in (("median", "median_ms", 100), ("99th percentile", "p99_ms", 250))
    ]
    growth = late["median_ms"] / early["median_ms"]
    targets.append(record.target("late median against early", growth, "at most", 1.25, "x"))
    targets += [
        record.target(f"{row['module']}: slowest {name}", row[f"{name}, s"], "under", 1, " s")
        for row in figures["imports"]
        for name in ("recovery", "later pass")
    ]
    return record.finish("recovery", args.output, figures, targets)


def _take(batches: Iterator[Any], count: int) -> list[bytes]:
    return [
        b["inputs"].tobytes() + b["targets"].tobytes() for b in itertools.islice(batches, count)
    ]


def _kill(batches: Any, state: bytes, worker: int, expected: list[bytes]) -> float:
    batches.set_state(state)
    _take(batches, _LEAD_IN)
    time.sleep(0.02)  # A trainer's step, in which the buffers fill.
    before = batches.stats().workers[worker]
    if before.buffered + 2 > _FOLLOW // _WORKERS:
        raise RuntimeError(f"a worker buffers {before.buffered} batches: raise _FOLLOW")
    start = time.perf_counter()
    os.kill(before.pid, signal.SIGKILL)
    seen = _take(batches, _FOLLOW)
    seconds = time.perf_counter() - start
    if batches.stats().workers[worker].pid in (None, before.pid):
        raise RuntimeError("the worker was not replaced")
    if seen != expected:
        raise RuntimeError("the stream after the kill is not plain grain's")
    return seconds


def _plain_grain(pipeline: Any, state: bytes, kills: int) -> tuple[list[bytes], list[float]]:
    """The batches that follow the step, and the times that the manual workaround takes."""
    batches = iter(pipeline)
    batches.set_state(state)
    expected = _take(batches, _LEAD_IN + _FOLLOW)[_LEAD_IN:]
    times = []
    for _ in range(kills):
        time.sleep(0.2)
        workers = [p for p in measure.family()[1:] if "--multiprocessing-fork" in p.cmdline()]
        signal.alarm(_PATIENCE_SECONDS * 4)  # grain can hang on a dead worker's lock: then stop.
        start = time.perf_counter()
        workers[0].kill()
        _work_around(batches)
        times.append(time.perf_counter() - start)
        signal.alarm(0)
    return expected, times


def _work_around(batches: Any) -> None:
    """`get_state` before each step, and `set_state` after the failure."""
    for _ in range(_FOLLOW):
        state = batches.get_state()
        try:
            next(batches)
        except RuntimeError:
            batches.set_state(state)
            _take(batches, _WORKERS)
            return
    raise RuntimeError("plain grain did not notice the kill")


def _row(loader: str, step: int, seconds: list[float]) -> dict[str, Any]:
    median, p99 = (1e3 * float(value) for value in np.percentile(seconds, [50, 99]))
    return {
        "loader": loader,
        "step": step,
        "kills": len(seconds),
        "median_ms": median,
        "p99_ms": p99,
    }


def tables(result: dict[str, Any]) -> str:
    headings = ["loader", "step", "kills", "median ms", "99th percentile ms"]
    parts = [
        (headings, result["rows"]),
        *((list(row), result["imports"]) for row in result["imports"][:1]),
    ]
    return "\n\n".join(record.table(top, [list(r.values()) for r in rows]) for top, rows in parts)


if __name__ == "__main__":
    sys.exit(main())
