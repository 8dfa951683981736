"""Batches a second, CPU and memory: ResilientLoader beside SPDL, grain, torch and a bare loop."""

import argparse
import contextlib
import importlib.util
import math
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from benchmarks import bucket, look_ahead, real_files, record
from benchmarks.contenders import (
    BARE,
    GRAIN,
    GRAIN_INLINE,
    OURS,
    OURS_LOCAL,
    OURS_SAVING,
    OURS_SHARDED,
    OURS_SLOW,
    OURS_THEN_PUT,
    SPDL,
    TORCH,
    TORCH_NUMPY,
    WORKERS,
    ZEPHON,
)
from benchmarks.trainers import Contender
from resilient_loader.cli.arguments import at_least, seconds

Figures = dict[str, dict[str, Any]]

_WITH_GRAIN = (OURS, GRAIN_INLINE)
_WITH_BARE = (*_WITH_GRAIN, BARE)
_ON_FILES = (OURS, SPDL, GRAIN_INLINE, BARE)
_WITH_ALL = (OURS, SPDL, GRAIN, GRAIN_INLINE, TORCH, TORCH_NUMPY, BARE)
# For each case: its contenders, and the least ratio of the first one's rate to some of the others'.
_IN_TWO_SIZES: dict[str, tuple[tuple[str, ...], dict[str, float]]] = {
    "array_record": (_ON_FILES, {SPDL: 1.4}),
    "parquet": (_ON_FILES, {SPDL: 1.25}),
    "mixture": (_ON_FILES, {SPDL: 1.2}),
    "tokenizer": (_WITH_BARE, {BARE: 0.92}),
    "hugging_face": (_WITH_BARE, {BARE: 0.9}),
    "jsonl": (_WITH_BARE, {GRAIN_INLINE: 5}),
    "fine_tuning": (_WITH_BARE, {GRAIN_INLINE: 5}),
    "bucket": ((OURS, OURS_LOCAL, GRAIN_INLINE), {OURS_LOCAL: 0.8}),
    "mixture/sharded": ((OURS_SHARDED, OURS_THEN_PUT), {OURS_THEN_PUT: 1 / 1.1}),
    "mixture/saving": ((OURS_SAVING, OURS), {OURS: 0.85}),
}
CASES: dict[str, tuple[tuple[str, ...], dict[str, float]]] = {
    **{f"files/{size}{n}": own for n, own in _IN_TWO_SIZES.items() for size in ("", "large_")},
    "files/parquet": ((*_ON_FILES, ZEPHON), {SPDL: 1.25}),
    "files/first_fit_mixture": (_WITH_BARE, {GRAIN_INLINE: 6}),
    "files/500_sources": (_WITH_GRAIN, {}),
    "tokens": ((*_WITH_ALL, OURS_SLOW), {SPDL: 1.5}),
    "images": (_WITH_ALL, {SPDL: 1.5}),
    "jpeg": ((OURS, SPDL, GRAIN_INLINE, TORCH_NUMPY, BARE), {SPDL: 0.97}),
    "remote": ((OURS, GRAIN), {GRAIN: 2.5}),
    "packing/first_fit": (_WITH_GRAIN, {GRAIN_INLINE: 5}),
    "packing/best_fit": (_WITH_GRAIN, {GRAIN_INLINE: 5}),
    "packing/concat_then_split": (_WITH_GRAIN, {GRAIN_INLINE: 2}),
    "tokens/batch_last": (_WITH_GRAIN, {GRAIN_INLINE: 2}),
    "images/batch_first": (_WITH_GRAIN, {GRAIN_INLINE: 2}),
}
_MEMORY = {"memory_bytes": ("memory", 1.2)}
_AT_MOST = {
    "files/parquet": _MEMORY,
    "files/large_parquet": _MEMORY,
    "files/500_sources": {"cpu_seconds_per_batch": ("CPU for each batch", 1.0)},
}
_COLUMNS = (GRAIN_INLINE, SPDL, BARE)
_ALL = [*CASES, "stragglers", "huge"]
_QUEUED = 6  # More batches than a peer queues for a worker.
_READ_AHEAD = 500  # Records that grain's default options read ahead in each worker.


def main() -> int:
    parser = record.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=_ALL, help="workloads")
    parser.add_argument("--files", action="store_true", help="those on real files, not in memory")
    parser.add_argument("--rounds", type=at_least(1), default=5, help="turns for each contender")
    parser.add_argument("--seconds", type=seconds, default=0.8, help="the length of a turn")
    parser.add_argument(
        "--brief", action="store_true", help="run only the peers that a target names"
    )
    args = parser.parse_args()
    if not all(map(importlib.util.find_spec, ("spdl", "torchdata", "matplotlib"))):
        parser.error("a package is missing: pip install -r benchmarks/requirements.txt")

    args.only = args.only or [case for case in _ALL if case.startswith("files/") == args.files]
    with tempfile.TemporaryDirectory() as folder, bucket.serving(folder):
        if any(case.startswith("files/") for case in args.only):
            real_files.write(Path(folder))
        return _run(args)


def _run(args: argparse.Namespace) -> int:
    figures, targets = {}, []
    for case in tqdm(args.only, unit="workload", disable=None):
        if case == "stragglers":
            targets += look_ahead.stragglers(10 * args.rounds * args.seconds)
        elif case == "huge":
            targets += look_ahead.huge_batches()
        else:
            names, bounds = CASES[case]
            names = (names[0], *bounds) if args.brief and bounds else names
            figures[case] = _run_case(case, names, args.rounds, args.seconds)
            targets += _targets(case, figures[case])
            tqdm.write(tables({"workloads": {case: figures[case]}}) + "\n")
    file = "real_files" if args.files else "throughput"
    status = record.finish("throughput", args.output, {"workloads": figures}, targets, file=file)
    if figures:
        from benchmarks.chart import draw

        draw(figures, args.output / f"{file}.png")
    return status


def _run_case(case: str, names: tuple[str, ...], rounds: int, length: float) -> Figures:
    turns: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    with contextlib.ExitStack() as stack:
        opened = [stack.enter_context(contextlib.closing(Contender(n, case))) for n in names]
        for contender in opened:
            contender.wait_until_ready()
        for turn in range(rounds):
            first = turn % len(opened)
            for contender in opened[first:] + opened[:first]:
                buffered = _buffered(contender.name, case)
                turns[contender.name].append(contender.time(length, buffered))
        for contender in opened:
            contender.dismiss()
    return {name: _medians(own) for name, own in turns.items()}


def _buffered(name: str, case: str) -> int:
    """The most batches whose work a contender can have done while it was left alone.

    The trainer adds what a `ResilientLoader` says that it holds.
    """
    ahead = math.ceil(_READ_AHEAD / 32) if name == GRAIN or case == "remote" else 0
    return 1 if name == BARE else WORKERS * (_QUEUED + ahead)


def _medians(turns: list[dict[str, float]]) -> dict[str, Any]:
    medians = {name: statistics.median(turn[name] for turn in turns) for name in turns[0]}
    return medians | {"rates": [turn["batches_per_second"] for turn in turns]}


def _ratio(figures: Figures, peer: str) -> float:
    """Turn by turn, so that a slow spell of the machine weighs on both sides of it."""
    pairs = zip(next(iter(figures.values()))["rates"], figures[peer]["rates"], strict=True)
    return statistics.median(ours / theirs for ours, theirs in pairs)


def _targets(case: str, figures: Figures) -> Iterator[dict[str, Any]]:
    for peer, bound in CASES[case][1].items():
        yield record.target(
            f"{case}: against {peer}", _ratio(figures, peer), "at least", bound, "x"
        )
    for name, (label, bound) in _AT_MOST.get(case, {}).items() if GRAIN_INLINE in figures else ():
        ratio = figures[OURS][name] / figures[GRAIN_INLINE][name]
        yield record.target(f"{case}: {label} against grain's", ratio, "at most", bound, "x")


def tables(result: dict[str, Any]) -> str:
    headings = ["workload", "loader", "batches/s", "range", "CPU µs/batch", "in trainer", "MB"]
    rows = [
        [
            case if name == next(iter(figures)) else "",
            name,
            figure["batches_per_second"],
            f"{record.number(min(figure['rates']))} to {record.number(max(figure['rates']))}",
            figure["cpu_seconds_per_batch"] * 1e6,
            "" if name == BARE else figure["trainer_cpu_seconds_per_batch"] * 1e6,
            round(figure["memory_bytes"] / 1e6),
        ]
        for case, figures in result["workloads"].items()
        for name, figure in figures.items()
    ]
    return record.table(headings, rows)


def summary(result: dict[str, Any]) -> str:
    """One row for each workload: our rate, and its ratio to each peer's."""
    cases = result["workloads"]
    peers = [p for p in _COLUMNS if any(p in figures for figures in cases.values())]
    rows = []
    for case, figures in cases.items():
        first, *others = figures
        ratios = {peer: _ratio(figures, peer) for peer in others}
        rest = (
            f"{record.number(r)} \N{MULTIPLICATION SIGN} {peer}"
            for peer, r in ratios.items()
            if peer not in peers
        )
        rate = figures[first]["batches_per_second"]
        rows.append([case, rate, *(ratios.get(peer, "") for peer in peers), "; ".join(rest)])
    return record.table(
        ["workload", "batches/s", *(f"\N{MULTIPLICATION SIGN} {p}" for p in peers), "others"], rows
    )


if __name__ == "__main__":
    sys.exit(main())
