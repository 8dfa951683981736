"""Whether the reader is right to try threads on heavy reads, and to give them up again."""

import statistics
import sys
import time
import zlib
from typing import Any

import grain
import numpy as np

from benchmarks import record
from resilient_loader import ResilientLoader

_DATA = np.random.default_rng(0).integers(0, 16, 20_000, np.uint8).tobytes()
_ROUNDS, _BATCHES = 5, 60
_READS = {"tuned": None, "none": grain.ReadOptions(0, 0), "sixteen": grain.ReadOptions(16, 499)}


def frees_the_gil(key: int) -> int:
    return len(zlib.compress(_DATA, 9)) + key


def holds_the_gil(key: int) -> int:
    return sum(byte * byte for byte in _DATA) + key


def _rates(work: Any) -> dict[str, float]:
    """Batches a second with each choice of threads, which take turns."""
    rows = grain.MapDataset.range(10**6).map(work)
    loaders = {
        name: ResilientLoader(rows.to_iter_dataset(r).batch(32)) for name, r in _READS.items()
    }
    rates: dict[str, list[float]] = {name: [] for name in loaders}
    for _ in range(_ROUNDS):
        for name, loader in loaders.items():
            batches = iter(loader)
            next(batches)
            start = time.perf_counter()
            for _ in range(_BATCHES):
                next(batches)
            rates[name].append(_BATCHES / (time.perf_counter() - start))
            del batches
    return {name: statistics.median(values) for name, values in rates.items()}


def main() -> int:
    args = record.parser(__doc__).parse_args()
    free, held = _rates(frees_the_gil), _rates(holds_the_gil)
    targets = [
        record.target(
            "GIL freed, against no threads", free["tuned"] / free["none"], "above", 1.25, "x"
        ),
        record.target(
            "GIL held, against 16 threads", held["tuned"] / held["sixteen"], "above", 1, "x"
        ),
        record.target(
            "GIL held, against no threads", held["tuned"] / held["none"], "above", 0.9, "x"
        ),
    ]
    return record.finish("reader_threads", args.output, {"free": free, "held": held}, targets)


if __name__ == "__main__":
    sys.exit(main())
