"""Recovery and resume, against the step, of a Hugging Face stream and of a mixture of files.

Each clock runs until the first batch that the new worker has made, and the batches after it are
compared with those of an undisturbed run of plain grain. A resume is a new loader, so it includes
starting processes and importing grain and `datasets`. Plain grain resumes within this process.
"""

import copy
import itertools
import logging
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grain

from benchmarks import record, streaming_data
from benchmarks.corpora import Corpus
from resilient_loader import Recovery, ResilientLoader
from resilient_loader.cli.arguments import at_least

_COMPARED = 60
_DOCUMENTS_A_BATCH = 60
_WAYS = {
    "recovery": "recovery from a bookmark",
    "resume": "resume from a bookmark",
    "fast_forward": "full fast-forward",
    "grain": "plain grain's set_state",
    "grain_start": "its start with a worker",
}


def _take(batches: Iterator[Any], count: int) -> list[bytes]:
    return [batch["tokens"].tobytes() for batch in itertools.islice(batches, count)]


def _resume(batches: Any, state: Any, start: float) -> tuple[float, list[bytes]]:
    batches.set_state(state)
    first = _take(batches, 1)
    return time.perf_counter() - start, first + _take(batches, _COMPARED - 1)


def _recover(batches: Any, state: Any) -> tuple[float, list[bytes]]:
    batches.set_state(state)
    seen = _take(batches, 1)
    while batches.stats().buffer_fill < 1:
        time.sleep(0.01)
    worker, start = batches.stats().workers[0], time.perf_counter()
    os.kill(worker.pid, signal.SIGKILL)
    seen += _take(batches, worker.buffered + 1)
    return time.perf_counter() - start, seen + _take(batches, _COMPARED - len(seen))


def _turn(
    pipeline: Any, ours: Any, theirs: Any, expected: list[bytes], *, with_fast_forward: bool
) -> dict[str, float]:
    """The seconds that each way takes from one step, and how many of grain's batches are wrong."""
    results, start = {}, time.perf_counter()
    with iter(ResilientLoader(pipeline)) as batches:
        results["resume"] = _resume(batches, ours, start)
        results["recovery"] = _recover(batches, ours)
    if with_fast_forward:
        start, recovery = time.perf_counter(), Recovery(replay="from_start")
        with iter(ResilientLoader(pipeline, recovery=recovery)) as batches:
            results["fast_forward"] = _resume(batches, ours, start)
    for way, (_, seen) in results.items():
        if seen != expected:
            raise RuntimeError(f"the stream after a {_WAYS[way]} is not plain grain's")
    own, state = copy.deepcopy((pipeline, theirs))  # plain grain's set_state changes the dataset
    start = time.perf_counter()
    results["grain"] = _resume(iter(own), state, start)
    wrong = sum(one != other for one, other in zip(results["grain"][1], expected, strict=True))
    start = time.perf_counter()
    next(fresh := iter(copy.deepcopy(pipeline).mp_prefetch(grain.MultiprocessingOptions(1))))
    results["grain_start"] = time.perf_counter() - start, []
    fresh.close()
    return {**{way: seconds for way, (seconds, _) in results.items()}, "grain_wrong": wrong}


def _row(step: int, turns: list[dict[str, float]]) -> dict[str, Any]:
    medians = {way: statistics.median(t[way] for t in turns if way in t) for way in _WAYS}
    return {"step": step, **medians, "grain_wrong": turns[-1]["grain_wrong"]}


def _rows(pipeline: Any, steps: list[int], runs: int) -> list[dict[str, Any]]:
    plain, done, points = iter(copy.deepcopy(pipeline)), 0, []
    with iter(ResilientLoader(pipeline)) as batches:
        for before, step in zip([0, *steps], steps, strict=False):
            batches.skip(step - before)
            sum(1 for _ in itertools.islice(plain, step - done))
            states = batches.get_state(), copy.deepcopy(plain.get_state())
            points.append((*states, _take(plain, _COMPARED)))
            done = step + _COMPARED
    plain.close()
    turns: dict[int, list[dict[str, float]]] = {step: [] for step in steps}
    for run in range(runs):
        for step, point in zip(steps, points, strict=True):
            turns[step].append(_turn(pipeline, *point, with_fast_forward=run == 0))
    return [_row(step, turns[step]) for step in steps]


def _targets(name: str, rows: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    slowest = max(row["recovery"] for row in rows)
    yield record.target(f"{name}: slowest recovery", slowest, "under", 1, " s")
    ratio = statistics.median(row["resume"] / row["grain_start"] for row in rows)
    yield record.target(f"{name}: a resume against grain's fresh start", ratio, "at most", 1, "x")
    growth = rows[-1]["resume"] / rows[0]["resume"]
    yield record.target(f"{name}: the last resume against the first", growth, "at most", 1.25, "x")


def main() -> int:
    parser = record.parser(__doc__)
    parser.add_argument("--last", type=at_least(10_000), default=10_000, help="the latest step")
    parser.add_argument("--runs", type=at_least(1), default=5, help="of each way, at each step")
    args = parser.parse_args()
    logging.getLogger("resilient_loader").setLevel(logging.ERROR)
    steps = [args.last // 100, args.last // 10, args.last]
    with tempfile.TemporaryDirectory() as name:
        files = streaming_data.write_corpus(Path(name), (args.last + 1000) * _DOCUMENTS_A_BATCH)
        cache, corpus = Path(name) / "cache", Corpus(Path(name) / "corpus").write()
        pipelines = {
            "stream": streaming_data.pipeline(files, cache),
            "mixture": streaming_data.mixture(files, cache, corpus),
        }
        rows = {name: _rows(pipeline, steps, args.runs) for name, pipeline in pipelines.items()}
    print(tables({"rows": rows}))
    targets = [target for name in rows for target in _targets(name, rows[name])]
    return record.finish("streaming", args.output, {"rows": rows}, targets)


def tables(result: dict[str, Any]) -> str:
    headings = [
        *("pipeline", "step"),
        *(f"{way}, s" for way in _WAYS.values()),
        f"grain's wrong batches, of {_COMPARED}",
    ]
    rows = [[name, *row.values()] for name, own in result["rows"].items() for row in own]
    return record.table(headings, rows)


def draw(result: dict[str, Any], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7.5, 3.6), layout="constrained")
    rows = result["rows"]["mixture"]
    for way, color in zip(_WAYS, ("tab:blue", "tab:cyan", "tab:orange", "tab:gray"), strict=False):
        wrong = way == "grain" and any(row["grain_wrong"] for row in rows)
        label = _WAYS[way] + " (wrong batches)" * wrong
        axes.plot(
            [row["step"] for row in rows],
            [row[way] for row in rows],
            "o--" if wrong else "o-",
            color=color,
            label=label,
        )
    axes.set(xscale="log", ylim=(0, None), xlabel="step", ylabel="seconds to the next batch")
    figure.suptitle("A shuffled, packed mixture of ArrayRecord, Parquet and Hugging Face files")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    sys.exit(main())
