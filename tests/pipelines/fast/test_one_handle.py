"""Code that seeks on one handle is never run on two threads at once. Other slow code is."""

import io
import os
import random
import threading
import time

import grain
import numpy as np
import pytest
from support.helpers import loader_warnings

RECORDS, WIDTH = 300, 64


class Slow:
    """Each read waits, and says how many were under way."""

    def __init__(self):
        self.readers = set()

    def __len__(self):
        return RECORDS

    def __getitem__(self, key):
        self.readers.add(threading.get_ident())
        found, at_once = self.read(key), len(self.readers)
        self.readers.discard(threading.get_ident())
        return np.array([key, found, at_once])

    def __getstate__(self):
        return {**vars(self), "readers": set()}

    def read(self, key):
        time.sleep(0.002)
        return key


class OneHandle(Slow):
    def __init__(self, path, opener):
        super().__init__()
        self.path, self.opener, self.file = path, opener, None
        path.write_bytes(np.arange(RECORDS).repeat(WIDTH // 8).tobytes())

    def read(self, key):
        self.file = self.file or self.opener(self.path)
        self.file.seek(key * WIDTH)
        time.sleep(0.002)
        return np.frombuffer(self.file.read(WIDTH), np.int64)[0]


class Descriptor:
    """As a native library has one."""

    def __init__(self, path):
        self.fd = os.open(path, os.O_RDONLY)

    def seek(self, offset):
        os.lseek(self.fd, offset, os.SEEK_SET)

    def read(self, size):
        return os.read(self.fd, size)


class Augmenting(OneHandle):
    def __getitem__(self, key):
        return np.append(super().__getitem__(key), random.getrandbits(30))


def buffered(path):
    return open(path, "rb", buffering=1 << 20)


def in_memory(path):
    return io.BytesIO(path.read_bytes())


def source(data):
    return grain.MapDataset.source(data)


def per_file(path):
    shards = grain.MapDataset.range(1).map(lambda _: source(OneHandle(path, Descriptor)))
    return grain.experimental.InterleaveIterDataset(shards, cycle_length=1)


def two_readers(path):
    rows = source(OneHandle(path, Descriptor))
    return grain.experimental.InterleaveIterDataset([rows[::2], rows[1::2]], cycle_length=2)


PIPELINES = {
    "descriptor": lambda path: source(OneHandle(path, Descriptor)).shuffle(seed=0),
    "buffered, in order": lambda path: source(OneHandle(path, buffered)),
    "no descriptor": lambda path: source(OneHandle(path, in_memory)),
    "batched": lambda path: source(OneHandle(path, Descriptor)).shuffle(seed=0).batch(10),
    "random": lambda path: source(Augmenting(path, Descriptor)),
    "in a map": lambda path: source(range(RECORDS)).map(OneHandle(path, Descriptor).__getitem__),
    "after another": lambda path: grain.MapDataset.concatenate(
        [source(Slow()), source(OneHandle(path, Descriptor))]
    ),
    "made on demand": per_file,
    "after a filter": lambda path: (
        source(range(-9, RECORDS))
        .filter(lambda key: key >= 0)
        .map(OneHandle(path, Descriptor).__getitem__)
    ),
    "in a later map": lambda path: grain.MapDataset.concatenate(
        [source(Slow())[:50], source(range(RECORDS)).map(OneHandle(path, Descriptor).__getitem__)]
    ),
    "in two readers": two_readers,
}


@pytest.mark.sample(
    "descriptor-True",
    "buffered, in order-True",
    "random-True",
    "descriptor-False",
    "after a filter-True",
    "in a later map-True",
    "in two readers-True",
)
@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("name", PIPELINES)
def test_each_record_is_its_own(warm, tmp_path, caplog, name, fast_path):
    rows = np.vstack(list(warm(PIPELINES[name](tmp_path / "data"), fast_path=fast_path)))
    assert len(rows) >= RECORDS and (rows[:, 0] == rows[:, 1]).all()
    assert rows[-RECORDS:, 2].max() == 1
    assert ["read one at a time" in line for line in loader_warnings(caplog)] == [True]


def test_a_source_that_only_waits_gets_threads_and_so_does_one_that_asks(warm, tmp_path, caplog):
    asks = source(OneHandle(tmp_path / "data", in_memory)).to_iter_dataset(grain.ReadOptions(8))
    for pipeline in (source(Slow()), asks.map(lambda row: row[2:])):
        assert any(row[-1] > 1 for row in warm(pipeline))
    assert not loader_warnings(caplog)
