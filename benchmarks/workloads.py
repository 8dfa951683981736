"""The user's side of each workload: a source and a transform. No loader is imported here."""

import dataclasses
import io
import time
from collections.abc import Callable
from typing import Any

import numpy as np

# grain's shuffle of a few thousand keys is far slower than usual, which would flatter ours.
RECORDS = 400_000


class Records:
    """An in-memory source of `length` keys, which go round the stored `records`.

    Each read first waits `delay` seconds, as a remote store would.
    """

    def __init__(self, records: Any, length: int = RECORDS, delay: float = 0) -> None:
        self.records, self.length, self.delay = records, length, delay
        self.stored = len(records)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        if self.delay:
            time.sleep(self.delay)
        return self.records[index % self.stored]

    def __repr__(self) -> str:
        return f"Records({len(self)})"


@dataclasses.dataclass(frozen=True)
class Workload:
    """`transform` takes a record, and a random generator too if `random`."""

    source: Records
    transform: Callable[..., Any]
    batch_size: int
    random: bool = False


def shift(window: np.ndarray) -> dict[str, np.ndarray]:
    return {"inputs": window[:-1], "targets": window[1:]}


def crop(image: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    top, left = rng.integers(33, size=2)
    return {"image": image[top : top + 224, left : left + 224]}


def decode(jpeg: bytes) -> dict[str, np.ndarray]:
    from PIL import Image

    return {"image": np.asarray(Image.open(io.BytesIO(jpeg)).resize((224, 224)))}


def named(document: np.ndarray) -> dict[str, np.ndarray]:
    return {"tokens": document}


def tokens(count: int | None = None, delay: float = 0) -> Workload:
    """With a `count`, there are that many records, and all are stored."""
    windows = np.random.default_rng(0).integers(50_000, size=(count or 4096, 2049), dtype=np.int32)
    return Workload(Records(windows, count or RECORDS, delay), shift, 32)


def remote() -> Workload:
    return tokens(delay=0.005)


def packing() -> Workload:
    rng = np.random.default_rng(0)
    lengths = rng.integers(20, 621, size=4096)
    documents = [rng.integers(50_000, size=length, dtype=np.int32) for length in lengths]
    return Workload(Records(documents), named, 8)


def huge() -> Workload:
    """Batches of 200 MB."""
    return Workload(Records(np.ones((2, 6_250_000), np.uint8)), named, 32)


def images() -> Workload:
    pixels = np.random.default_rng(0).integers(256, size=(512, 256, 256, 3), dtype=np.uint8)
    return Workload(Records(pixels), crop, 64, random=True)


def jpeg() -> Workload:
    from PIL import Image

    rng, files = np.random.default_rng(0), []
    for _ in range(64):
        # Enlarged noise compresses about as a photograph does.
        noise = Image.fromarray(rng.integers(256, size=(48, 64, 3), dtype=np.uint8))
        noise.resize((500, 375)).save(file := io.BytesIO(), "JPEG", quality=85)
        files.append(file.getvalue())
    return Workload(Records(files), decode, 32)
