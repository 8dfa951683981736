"""Measure a pipeline under ResilientLoader and under plain grain.

The trainer does nothing but read a byte of every page of each batch, so the rates are the most that
loading can give. CPU and memory cover the trainer and every process that it starts. The
spread is how far the rate strayed in each third of a run; if it is large, raise --seconds.
"first s" is the time to the first batch. "wait ms" and "p99 ms" are the median and the 99th
percentile of the time spent in one `next`.
"""

import argparse
import contextlib
import dataclasses
import gc
import json
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from resilient_loader.cli import stages
from resilient_loader.cli.arguments import TARGET_HELP, UsageError, at_least, load_pipeline, seconds
from resilient_loader.stats import StageStats
from resilient_loader.system import kernel

if TYPE_CHECKING:
    from tqdm import tqdm

Row = dict[str, Any]

_BUILT_IN = "resilient_loader.cli.sample:tokens"
_OURS, _PLAIN = "resilient_loader", "grain"
# Heading, key, scale and format.
_COLUMNS = (
    ("workers", "workers", 1, ".0f"),
    ("map workers", "map_workers", 1, ".0f"),
    ("batches/s", "batches_per_second", 1, ",.1f"),
    ("spread %", "spread", 100, ".0f"),
    ("MB/s", "bytes_per_second", 1e-6, ",.1f"),
    ("first s", "first_batch_seconds", 1, ".2f"),
    ("wait ms", "median_wait_seconds", 1e3, ".2f"),
    ("p99 ms", "p99_wait_seconds", 1e3, ".2f"),
    ("cores", "cores", 1, ".2f"),
    ("CPU ms/batch", "cpu_seconds_per_batch", 1e3, ".2f"),
    ("memory MB", "memory_bytes", 1e-6, ",.0f"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        nargs="?",
        default=_BUILT_IN,
        metavar="MODULE:FUNCTION",
        help=f"{TARGET_HELP} (default: a built-in workload of 32 x 2048 tokens a batch)",
    )
    parser.add_argument(
        "--workers",
        type=_counts,
        metavar="N,N,...",
        help="worker counts to try, such as 1,2,4 (default: the pipeline's own)",
    )
    parser.add_argument(
        "--map-workers",
        type=_counts,
        metavar="N,N,...",
        help="counts of map workers to try, on the fewest workers (default: the cores left over)",
    )
    parser.add_argument(
        "--seconds", type=seconds, default=5.0, help="how long each run is timed (default: 5)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def run(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    from resilient_loader.pipelines.versions import fast_path_works

    fast_path_works()  # before anything is timed, or takes grain apart
    # Ours goes first, so that a cold page cache is never held against plain grain.
    runs = [(name, count) for count in args.workers or [None] for name in (_OURS, _PLAIN)]
    rows, out = [], sys.stdout
    layout = "{l_bar}{bar}| {elapsed}"
    with (
        contextlib.redirect_stdout(sys.stderr),
        tqdm(total=len(runs) * args.seconds, bar_format=layout, leave=False, disable=None) as bar,
    ):
        for number, (name, count) in enumerate(runs, 1):
            bar.set_description(name if count is None else f"{name}, workers={count}")
            limit = number * args.seconds
            rows.append(_run_one(args, name, count, _advance(bar, limit)))
            if not args.json:
                tqdm.write(f"{_heading()}\n" * (number == 1) + _line(rows[-1]), out)
                out.flush()
            bar.update(limit - bar.n)
            # grain's DataLoader has no close(): its workers end when its iterator is collected.
            gc.collect()
        helped = [min(rows[::2], key=lambda row: row["workers"])]
        spare = kernel.cores() - (workers := helped[0]["workers"])
        for extra in args.map_workers or [spare] * (spare > 0):
            bar.set_description(f"{_OURS}, map_workers={extra}")
            helped.append(_run_one(args, _OURS, args.workers and workers, lambda _: None, extra))
            if not args.json:
                tqdm.write(_line(helped[-1]), out)
    report = {
        "pipeline": args.target,
        "runs": rows,
        "map_worker_runs": helped[1:],
        "recommended_workers": _best(rows[::2], "workers")["workers"],
        "recommended_map_workers": _best(helped, "map_workers")["map_workers"],
    }
    print(json.dumps(report, indent=2) if args.json else _summary(rows, helped))
    return 0


def _counts(text: str) -> list[int]:
    return [at_least(1)(part) for part in text.split(",")]


def _advance(bar: "tqdm[Any]", limit: float) -> Callable[[float], object]:
    return lambda passed: bar.update(min(passed, limit - bar.n))


def _run_one(
    args: argparse.Namespace,
    name: str,
    count: int | None,
    progress: Callable[[float], object],
    map_workers: int = 0,
) -> Row:
    from resilient_loader import ResilientLoader
    from resilient_loader.pipelines.plan.workers import with_workers, worker_count

    pipeline = load_pipeline(args.target)
    if count is not None:
        pipeline = with_workers(pipeline, count)
    workers = worker_count(pipeline) or int(name == _OURS)
    start = time.perf_counter()
    batches: Any = iter(
        ResilientLoader(pipeline, map_workers=map_workers) if name == _OURS else pipeline
    )
    try:
        row = _time(batches, start, args.seconds, max(workers, 1), progress)
        timed = batches.stats().stages if name == _OURS else ()
    finally:
        if hasattr(batches, "close"):
            batches.close()
    if row is None:
        raise UsageError(f"{args.target} ends too soon to be timed; repeat its data")
    return {
        "loader": name,
        "workers": workers,
        "map_workers": map_workers,
        **row,
        "stages": list(map(vars, timed)),
    }


def _time(
    batches: Iterator[Any],
    start: float,
    duration: float,
    workers: int,
    progress: Callable[[float], object],
) -> Row | None:
    from resilient_loader.cli.measure import discard, family, measure, memory_bytes

    if not discard(batches, 0, 1):
        return None
    first = time.perf_counter() - start
    # Workers are gone once the data has ended, and their memory with them.
    early_memory = memory_bytes(family())
    # Get past the slowest worker's start, and all that was made meanwhile. This stretch is timed
    # too, in case the data ends in it.
    discard(batches, 0, workers)
    warm_up = measure(batches, duration / 3, at_least=4 * workers, with_memory=False)
    if warm_up is None:
        return None
    timed = measure(batches, duration, workers=workers, progress=progress)
    if timed is None or (timed.data_ended and timed.batches < warm_up.batches):
        timed = dataclasses.replace(warm_up, data_ended=True)
    row = {"first_batch_seconds": first, **dataclasses.asdict(timed)}
    return row | {"memory_bytes": max(early_memory, timed.memory_bytes)}


def _heading() -> str:
    return "  ".join([f"{'loader':16}", *(f"{column[0]:>7}" for column in _COLUMNS)])


def _line(row: Row) -> str:
    cells = (f"{row[k] * scale:>{max(len(h), 7)}{form}}" for h, k, scale, form in _COLUMNS)
    return "  ".join([f"{row['loader']:16}", *cells])


def _best(rows: list[Row], processes: str) -> Row:
    """The run with the fewest of those that cannot be told from the fastest."""
    ours = sorted(rows, key=lambda row: row[processes])
    fastest = max(ours, key=lambda row: row["batches_per_second"])
    enough = fastest["batches_per_second"] * (1 - min(max(fastest["spread"], 0.05), 0.2))
    return next(row for row in ours if row["batches_per_second"] >= enough)


def _summary(rows: list[Row], helped: list[Row]) -> str:
    lines, best = [""], _best(rows[::2], "workers")
    for ours, plain in zip(rows[::2], rows[1::2], strict=True):
        ratio = ours["batches_per_second"] / plain["batches_per_second"]
        spread = ratio * (ours["spread"] + plain["spread"])
        lines.append(
            f"workers={ours['workers']}: {ratio:.2f} times the rate of plain grain, give or take "
            f"{spread:.2f}"
        )
    if any(row["data_ended"] for row in rows):
        lines.append("The data ended before the time was up. Add .repeat() for steadier figures.")
    count = best["workers"]
    advice = f"Recommended: workers={count}, the fewest that reach the best rate measured."
    if count == max(row["workers"] for row in rows):
        advice += f" To see whether more help, pass --workers {count},{2 * count}."
    if len(helped) > 1:
        own = _best(helped, "map_workers")
        advice += (
            f"\nWith workers={own['workers']}, as a checkpoint may fix it: "
            f"map_workers={own['map_workers']}."
        )
    timed = [StageStats(**stage) for stage in best["stages"]]
    return "\n".join([*lines, advice, "", stages.table(timed)])
