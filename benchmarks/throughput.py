"""Batches a second, CPU and memory: ResilientLoader beside grain, torchdata and a bare loop."""

import contextlib
import importlib.util
import math
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from tqdm import tqdm

from benchmarks import record
from benchmarks.contenders import (
    BARE,
    GRAIN,
    GRAIN_INLINE,
    OURS,
    OURS_INLINE,
    OURS_SLOW,
    TORCH,
    WORKERS,
)
from benchmarks.trainers import Contender
from resilient_loader.cli.arguments import at_least, seconds

Figures = dict[str, dict[str, Any]]

_WITH_GRAIN = (OURS, GRAIN, GRAIN_INLINE)
_WITH_ALL = (*_WITH_GRAIN, TORCH, BARE)
CASES = {
    "tokens": (*_WITH_ALL, OURS_INLINE, OURS_SLOW),
    "images": (*_WITH_ALL, OURS_INLINE, OURS_SLOW),
    "jpeg": _WITH_ALL,
    "remote": _WITH_ALL,
    "tokens/batch_last": _WITH_GRAIN,
    "images/batch_last": _WITH_GRAIN,
    "tokens/batch_first": _WITH_GRAIN,
    "images/batch_first": _WITH_GRAIN,
    "packing": _WITH_GRAIN,
}
_QUEUED = 6  # More batches than any contender queues for a worker.
_READ_AHEAD = 500  # Elements that grain's default options read ahead in each worker.
_IMAGES_AHEAD_BYTES = WORKERS * _READ_AHEAD * 64 * 224 * 224 * 3


def main() -> int:
    parser = record.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), help="workloads")
    parser.add_argument("--rounds", type=at_least(1), default=7, help="turns for each contender")
    parser.add_argument("--seconds", type=seconds, default=1.25, help="the length of a turn")
    args = parser.parse_args()
    if any(TORCH in CASES[case] for case in args.only) and not importlib.util.find_spec(TORCH):
        parser.error("torchdata is missing: pip install -r benchmarks/requirements.txt")
    if "images/batch_first" in args.only:
        needed = 1.25 * _IMAGES_AHEAD_BYTES
        if psutil.virtual_memory().available < needed:
            parser.error(f"grain needs {needed / 1e9:.0f} GB for images/batch_first; leave it out")

    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        if "packing" in args.only:
            from benchmarks.pipelines import write_text

            write_text(Path(folder))
        for case in tqdm(args.only, unit="workload", disable=None):
            figures[case] = _run_case(case, Path(folder), args.rounds, args.seconds)
            tqdm.write(tables({"workloads": {case: figures[case]}}) + "\n")
    targets = [target for case in figures for target in _targets(case, figures[case])]
    status = record.finish("throughput", args.output, {"workloads": figures}, targets)

    from benchmarks.chart import draw

    draw(figures, args.output / "throughput.png")
    return status


def _run_case(case: str, folder: Path, rounds: int, length: float) -> Figures:
    results: dict[str, list[dict[str, float]]] = {name: [] for name in CASES[case]}
    # Here grain's default options hold 500 whole batches a worker: too much to keep open beside
    # another contender, or to drain before every turn.
    alone = [GRAIN] if case == "images/batch_first" else []
    with _opened([name for name in results if name not in alone], case, folder) as together:
        for turn in range(rounds):
            first = turn % len(together)
            for contender in together[first:] + together[:first]:
                results[contender.name] += contender.time(length, 1, _buffered(case, contender))
    with _opened(alone, case, folder) as singles:
        for contender in singles:
            results[contender.name] += contender.time(length, rounds, _buffered(case, contender))
    return {name: _medians(turns) for name, turns in results.items()}


@contextlib.contextmanager
def _opened(names: list[str], case: str, folder: Path) -> Iterator[list[Contender]]:
    with contextlib.ExitStack() as stack:
        opened = [
            stack.enter_context(contextlib.closing(Contender(n, case, folder))) for n in names
        ]
        for contender in opened:
            contender.wait_until_ready()
        yield opened
        for contender in opened:
            contender.dismiss()


def _buffered(case: str, contender: Contender) -> int:
    """The most batches whose work the contender can have done while it was left alone."""
    if contender.name not in (OURS, GRAIN) or case == "jpeg":  # Its read-ahead does no decoding.
        return WORKERS * _QUEUED
    # The fewest elements of the read-ahead that go into a batch.
    elements = 1 if case.endswith("batch_first") else 250 if case == "packing" else 32
    ahead = math.ceil(_READ_AHEAD / elements)
    return WORKERS * (_QUEUED + ahead)


def _medians(turns: list[dict[str, float]]) -> dict[str, Any]:
    medians = {name: statistics.median(turn[name] for turn in turns) for name in turns[0]}
    return medians | {"rates": [turn["batches_per_second"] for turn in turns]}


def _targets(case: str, figures: Figures) -> Iterator[dict[str, Any]]:
    rate = {name: figure["batches_per_second"] for name, figure in figures.items()}

    def ratio(ours: str, peer: str, theirs: float, relation: str, bound: float) -> dict[str, Any]:
        who = "" if ours == OURS else f" with{ours.removeprefix(OURS + ',')},"
        name = f"{case}:{who} against {peer}"
        return record.target(name, rate[ours] / theirs, relation, bound, "x")

    best_grain = max(rate[GRAIN], rate[GRAIN_INLINE])
    best_peer = max(best_grain, rate.get(TORCH, 0))
    if case in ("tokens", "images"):
        by_default, inline = (6, 1.3) if case == "tokens" else (3, 2)
        yield ratio(OURS, "the fastest peer", best_peer, "at least", by_default)
        for ours in (OURS_INLINE, OURS_SLOW):
            yield ratio(
                ours, "grain with the same read options", rate[GRAIN_INLINE], "at least", inline
            )
    elif case == "jpeg":
        yield ratio(OURS, "the fastest peer", best_peer, "above", 1)
        yield ratio(OURS, "the bare loop", rate[BARE], "at least", 0.9)
    elif case == "remote":
        yield ratio(OURS, "grain's default", rate[GRAIN], "at least", 1)
    else:
        yield ratio(OURS, "the better grain", best_grain, "at least", 1 if case == "packing" else 2)
    if case == "tokens":
        cpu = {name: figure["trainer_cpu_seconds_per_batch"] for name, figure in figures.items()}
        share = cpu[OURS] / min(cpu[GRAIN], cpu[GRAIN_INLINE])
        yield record.target(
            "tokens: trainer CPU against the better grain", share, "under", 0.2, "x"
        )


def tables(result: dict[str, Any]) -> str:
    headings = ["workload", "loader", "batches/s", "range", "cores", "trainer µs/batch", "MB"]
    rows = [
        [
            case if name == OURS else "",
            name,
            figure["batches_per_second"],
            f"{record.number(min(figure['rates']))} to {record.number(max(figure['rates']))}",
            figure["cores"],
            "" if name == BARE else figure["trainer_cpu_seconds_per_batch"] * 1e6,
            round(figure["memory_bytes"] / 1e6),
        ]
        for case, figures in result["workloads"].items()
        for name, figure in figures.items()
    ]
    return record.table(headings, rows)


if __name__ == "__main__":
    sys.exit(main())
