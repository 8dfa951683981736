"""The soak's pipelines, with a transform that fails on demand, and their runs under plain grain."""

import contextlib
import ctypes
import dataclasses
import functools
import itertools
import operator
import os
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import grain
import numpy as np
import xxhash

from benchmarks import corpora, pipelines

WORKERS = 3
MEMORY_LIMIT = 100 * 2**20
NEVER = "never"  # the name of an order that is never given
_BAD_RECORD = b"777"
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


class Counter:
    """A stream that ignores its key, and offers its position. Each worker has its own numbers."""

    shard = 0

    @staticmethod
    def choose_shard(index: int, _: int) -> None:
        Counter.shard = index

    def __init__(self) -> None:
        self.count = 0

    def __len__(self) -> int:
        return 10**12

    def __getitem__(self, _: int) -> int:
        self.count += 1
        return self.count * WORKERS + self.shard

    def state_dict(self) -> dict[str, int]:
        return {"count": self.count}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.count = state["count"]


def _document(record: np.ndarray) -> dict[str, np.ndarray]:
    return {"tokens": record[-1 - record[0] % 40 :]}


def _packed(keys: Any, order: Path) -> Any:
    records = keys.random_map(Sabotage(str(order)), seed=0)
    if isinstance(records, grain.MapDataset):
        records = records.to_iter_dataset(pipelines.inline())
    rows = grain.experimental.FirstFitPackIterDataset(
        records.map(_document), length_struct={"tokens": 64}, num_packing_bins=3
    )
    return rows.map(operator.itemgetter("tokens")).batch(2)


def _in_workers(dataset: Any, **more: Any) -> Any:
    return dataset.mp_prefetch(grain.MultiprocessingOptions(num_workers=WORKERS), **more)


def packing_under_thread_prefetch(order: Path) -> Any:
    batches = _packed(grain.MapDataset.range(10_007).shuffle(seed=0).repeat(), order)
    return _in_workers(
        grain.experimental.ThreadPrefetchIterDataset(batches, prefetch_buffer_size=2)
    )


def bookmarked_stream(order: Path) -> Any:
    batches = _packed(grain.MapDataset.source(Counter()), order)
    return _in_workers(batches, worker_init_fn=Counter.choose_shard)


def write_files(folder: Path) -> None:
    """Those of `mixture`. The records are their own keys."""
    for part in range(4):
        keys = range(part * 500, (part + 1) * 500)
        corpora.write_parquet(folder / f"{part}.parquet", {"key": list(keys)}, 100)
        corpora.write_array_record(folder / f"{part}.array_record", (b"%d" % key for key in keys))
    (folder / "bad.parquet").write_text("This upload was cut short.")


def _decode(record: bytes) -> int:
    return ctypes.string_at(0) if record == _BAD_RECORD else int(record)  # type: ignore[return-value]


def mixture(order: Path) -> Any:
    """It has one worker, since plain grain loses Hugging Face rows under more.

    Plain grain gets the good data alone: a filter drops the bad record, and the bad file is empty.
    """
    os.environ["USE_TORCH"] = "0"  # or each worker imports torch, and passes the memory limit
    import datasets

    x, folder, is_plain = grain.experimental, order.parent, order.name == NEVER

    def table(path: Path) -> Any:
        if is_plain and path.stem == "bad":
            return x.ParquetIterDataset(str(path.with_stem("0"))).filter(lambda _: False)
        return x.ParquetIterDataset(str(path))

    tables = grain.MapDataset.source(sorted(folder.glob("*.parquet"))).repeat().map(table)
    records = grain.sources.ArrayRecordDataSource(sorted(map(str, folder.glob("*.array_record"))))
    code = grain.MapDataset.source(records).shuffle(seed=0).repeat()
    code = code.filter(lambda record: record != _BAD_RECORD) if is_plain else code
    rows = datasets.Dataset.from_dict({"key": range(10_007)}).to_iterable_dataset(num_shards=20)
    books = x.RepeatIterDataset(x.HFIterDataset(rows.shuffle(seed=0, buffer_size=100)))
    sources = {
        "books": books.map(operator.itemgetter("key")),
        "code": code.map(_decode).to_iter_dataset(pipelines.inline()),
        "web": x.InterleaveIterDataset(tables, cycle_length=2).map(operator.itemgetter("key")),
    }
    mixed = x.WindowShuffleIterDataset(grain.IterDataset.mix(sources), window_size=50, seed=0)
    return _packed(mixed, order)


def data_loader(order: Path) -> Any:
    source = grain.sources.RangeDataSource(0, 10_007, 1)
    return grain.DataLoader(
        data_source=source,
        sampler=grain.samplers.IndexSampler(len(source), shuffle=True, seed=0),
        operations=[Sabotage(str(order)), grain.transforms.Batch(2)],
        worker_count=WORKERS,
        read_options=pipelines.inline(),
    )


def _slow(document: Any, order: str) -> Any:
    """Worth handing out. Only a map worker takes the order to hang."""
    time.sleep(0.0002)
    if os.access(order, os.F_OK) and "map-worker" not in {t.name for t in threading.enumerate()}:
        with contextlib.suppress(FileNotFoundError):
            os.rename(order, f"{order}.{os.getpid()}")
            FAULTS["hang"]()
    return document


def with_map_workers(order: Path) -> Any:
    """What lies within an interleave stays in the lane, so the other faults strike there."""

    def shard(seed: int) -> Any:
        keys = grain.MapDataset.range(1009).random_map(Sabotage(str(order)), seed=seed)
        return keys.to_iter_dataset(pipelines.inline())

    x = grain.experimental
    records = x.InterleaveIterDataset(
        grain.MapDataset.range(99).repeat().map(shard), cycle_length=1
    )
    documents = records.map(_document).map(functools.partial(_slow, order=f"{order}-of-maps"))
    rows = x.ConcatThenSplitIterDataset(documents, length_struct={"tokens": 64})
    return _in_workers(rows.map(operator.itemgetter("tokens")).batch(2))


PIPELINES = {
    build.__name__: build
    for build in (
        data_loader,
        packing_under_thread_prefetch,
        bookmarked_stream,
        with_map_workers,
        mixture,
    )
}


def digest(batch: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(f"{batch.dtype}{batch.shape}".encode() + batch.tobytes())


def send_reference(pipe: Connection, name: str, never_ordered: Path) -> None:
    """Sends the digests of plain grain's batches, in runs, until the pipe is closed."""
    digests = map(digest, PIPELINES[name](never_ordered))
    try:
        while True:
            pipe.send(list(itertools.islice(digests, 500)))
    except ConnectionError:
        pass
