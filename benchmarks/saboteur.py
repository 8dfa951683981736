"""The soak's pipeline, with a transform that fails on demand, and its run under plain grain."""

import ctypes
import dataclasses
import itertools
import os
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import grain
import numpy as np
import xxhash

from benchmarks import pipelines

WORKERS = 3
MEMORY_LIMIT = 100 * 2**20
_leaked: list[bytes] = []

FAULTS = {
    "segfault": lambda: ctypes.string_at(0),
    "os._exit(0)": lambda: os._exit(0),
    "sys.exit": lambda: sys.exit(3),
    "hang": lambda: threading.Event().wait(),
    "transient OSError": lambda: os.read(-1, 1),
    "memory leak": lambda: _leaked.append(b"x" * (MEMORY_LIMIT + 2**20)),
}


@dataclasses.dataclass
class Sabotage(grain.transforms.RandomMap):
    """Makes a random record. If `order` exists, one worker takes it and commits the fault named."""

    order: str

    def random_map(self, key: int, rng: np.random.Generator) -> np.ndarray:
        if os.access(self.order, os.F_OK):
            self._obey()
        return np.append(rng.integers(2**31, size=63), key)

    def _obey(self) -> None:
        taken = Path(f"{self.order}.{os.getpid()}")
        try:
            os.rename(self.order, taken)
        except FileNotFoundError:
            return
        FAULTS[taken.read_text()]()


def build(order: Path) -> Any:
    source = grain.sources.RangeDataSource(0, 10_007, 1)
    return grain.DataLoader(
        data_source=source,
        sampler=grain.samplers.IndexSampler(len(source), shuffle=True, seed=0),
        operations=[Sabotage(str(order)), grain.transforms.Batch(2)],
        worker_count=WORKERS,
        read_options=pipelines.inline(),
    )


def digest(batch: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(f"{batch.dtype}{batch.shape}".encode() + batch.tobytes())


def send_reference(pipe: Connection, never_ordered: Path) -> None:
    """Sends the digests of plain grain's batches, in runs, until the pipe is closed."""
    digests = map(digest, build(never_ordered))
    try:
        while True:
            pipe.send(list(itertools.islice(digests, 500)))
    except ConnectionError:
        pass
