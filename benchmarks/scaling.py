"""Memory with a large source, shared memory, growth with size and steps, idle CPU and start-up."""

import statistics
import sys
import time
from typing import Any

from benchmarks import pipelines, record, workloads
from resilient_loader import ResilientLoader
from resilient_loader.cli import measure
from resilient_loader.cli.arguments import at_least

Targets = list[dict[str, Any]]

_WINDOW_BYTES = 2049 * 4
_IDLE_SECONDS = 5


def main() -> int:
    parser = record.parser(__doc__)
    parser.add_argument("--megabytes", type=at_least(10), default=1000, help="the large source")
    parser.add_argument("--steps", type=at_least(100), default=10_000, help="the short run")
    args = parser.parse_args()
    windows = args.megabytes * 10**6 // _WINDOW_BYTES
    targets = [
        *_large_source(windows),
        *_shared_memory(),
        *_growth(windows, args.steps),
        *_idle(),
        *_first_batch(),
    ]
    return record.finish("scaling", args.output, {}, targets)


def _open(work: workloads.Workload, workers: int) -> Any:
    return iter(ResilientLoader(pipelines.data_loader(work, workers)))


def _added_bytes(work: workloads.Workload, workers: int) -> int:
    """What a loader adds to the trainer's memory, once every record has been read."""
    before = measure.memory_bytes(measure.family())
    with _open(work, workers) as batches:
        measure.discard(batches, 1, len(work.source) // work.batch_size + workers)
        return measure.memory_bytes(measure.family()) - before


def _large_source(windows: int) -> Targets:
    fixed = _added_bytes(workloads.tokens(64), 8)
    added = _added_bytes(workloads.tokens(windows), 8)
    size = windows * _WINDOW_BYTES
    name = (
        f"copies of a {size / 1e6:,.0f} MB source that 8 workers add ({added / 1e6:,.0f} MB in "
        f"all, less the {fixed / 1e6:,.0f} MB that they add with a tiny source)"
    )
    return [record.target(name, (added - fixed) / size, "at most", 1.2)]


def _shared_memory() -> Targets:
    targets = []
    for make, most in (workloads.tokens, 20), (workloads.images, 8):
        with _open(make(), 2) as batches:
            size = measure.touch(next(batches))
            measure.discard(batches, 1, 200)
            time.sleep(1)  # Let the buffers fill.
            held = batches.stats().shared_bytes / size / 2
        name = f"{make.__name__}: shared memory for each worker"
        targets.append(record.target(name, held, "at most", most, " batches"))
    return targets


def _stretch(batches: Any, steps: int) -> tuple[float, int]:
    """The median seconds a batch over five parts of `steps` batches, and the memory after them."""
    parts = [measure.measure(batches, 0, at_least=steps // 5, workers=2) for _ in range(5)]
    return statistics.median(1 / p.batches_per_second for p in parts), parts[-1].memory_bytes


def _growth(windows: int, steps: int) -> Targets:
    def settled(count: int, again_after: int = 0) -> list[tuple[float, int]]:
        # The source is in memory twice: the trainer's copy, and the one that the workers share.
        source = 2 * count * _WINDOW_BYTES
        stretches = []
        with _open(workloads.tokens(count), 2) as batches:
            for skipped in filter(None, (count // 32 + 2, again_after)):
                measure.discard(batches, 0, skipped)
                seconds, memory = _stretch(batches, steps)
                stretches.append((seconds, memory - source))
        return stretches

    small, late = settled(windows // 10, again_after=9 * steps)
    [large] = settled(windows)
    targets = []
    for what, (seconds, memory) in {"source's size": large, "step count": late}.items():
        when = f"at ten times the {what}"
        targets += [
            record.target(f"time a batch {when}", seconds / small[0], "at most", 1.25, "x"),
            record.target(
                f"memory beside the source {when}", memory / small[1], "at most", 1.1, "x"
            ),
        ]
    return targets


def _idle() -> Targets:
    with _open(workloads.tokens(), 2) as batches:
        measure.discard(batches, 1, 100)
        time.sleep(1)
        family = measure.family()
        before = measure.cpu_seconds(family)
        time.sleep(_IDLE_SECONDS)
        share = (measure.cpu_seconds(family) - before) / _IDLE_SECONDS
    return [record.target("CPU of an idle loader", 100 * share, "under", 1, "% of a core")]


def _first_batch() -> Targets:
    times: dict[int, list[float]] = {1: [], 8: []}
    for workers in [1, 8] * 9:
        work = workloads.tokens(512)
        start = time.perf_counter()
        with _open(work, workers) as batches:
            measure.discard(batches, 0, workers)
            times[workers].append(time.perf_counter() - start)
    one, eight = map(statistics.median, times.values())
    name = f"a first batch from each of 8 workers ({eight:.2f} s) against 1 ({one:.2f} s)"
    return [record.target(name, eight / one, "at most", 1.25, "x")]


if __name__ == "__main__":
    sys.exit(main())
