"""Whatever changes above the sources, and whenever, each token comes once."""

import collections
import contextlib
import dataclasses
import functools
import json
import os
import random
import signal

import grain
import numpy as np
import pytest
from support import keepers, tables
from support.helpers import take, wait_for
from support.parts import INLINE

x = grain.experimental
pytestmark = pytest.mark.keeps_sockets

RECORDS, MOST_TOKENS = 300, 100
DIVISIBLE = ("indexed", "nested", "repeated", "parquet", "lines", "chunked files", "repeated files")
NAMES = (*DIVISIBLE, "positioned", "own", "hf")


def document(number):
    """Each token of each record is another number."""
    number = int(number)
    return {"tokens": 1 + MOST_TOKENS * number + np.arange(1 + number * 7 % 23)}


class Chunks(x.FlatMapTransform):
    max_fan_out = 3

    def flat_map(self, row):
        tokens = row["tokens"]
        return [{"tokens": tokens[start : start + 9]} for start in range(0, len(tokens), 9)]


def numbers(start, stop):
    return grain.MapDataset.range(start, stop).shuffle(seed=1).to_iter_dataset(INLINE)


def read_file(kind, first, path):
    return tables.READERS[kind](path).map(tables.number).map(lambda n: first + in_order(n))


def in_order(number):
    file, row = divmod(int(number), 1000)
    return 30 * file + row


def keeps(dropped, is_random, row):
    number = row["tokens"][0] // MOST_TOKENS
    if number % 10:  # only every tenth is ever dropped
        return True
    return np.random.default_rng().random() < 0.5 if is_random else number // 10 % 5 != dropped


@dataclasses.dataclass(frozen=True)
class Run:
    files: dict
    weights: dict
    workers: int = 1
    has_chunks: bool = False
    dropped: int = 0
    is_random: bool = False
    counts: bool = False
    cycle_length: int = 2
    has_thread: bool = False
    window: int = 0
    packer: str = "split"
    row_length: int = 24
    bins: int = 3
    window_of_rows: int = 0
    batch_size: int = 2

    def source(self, name):
        first = NAMES.index(name) * RECORDS
        middle, stop = first + RECORDS // 2, first + RECORDS
        if name in DIVISIBLE[3:]:
            kind = "parquet" if name == "parquet" else "lines"
            read = functools.partial(read_file, kind, first)
            files = grain.MapDataset.source(self.files[kind]).shuffle(seed=0).map(read)
            files = files.map(lambda rows: rows.map(document))
            if name == "chunked files":
                files = files.map(lambda rows: x.FlatMapIterDataset(rows, Chunks()))
            rows = x.InterleaveIterDataset(files, cycle_length=self.cycle_length)
            return x.RepeatIterDataset(rows, 2) if name == "repeated files" else rows
        if name == "nested":
            halves = grain.IterDataset.mix([numbers(first, middle), numbers(middle, stop)])
            rows = x.WindowShuffleIterDataset(halves, window_size=40, seed=0)
        elif name == "repeated":
            rows = x.RepeatIterDataset(numbers(first, first + 30), 3)
        elif name == "positioned":
            stream = grain.MapDataset.source(keepers.Positioned(stop=RECORDS))
            rows = stream.map(lambda n: first + n % RECORDS).to_iter_dataset(INLINE)
        elif name == "own":
            rows = keepers.Own(keepers.Counts, saves=True, start=first - 1, stop=stop - 1)
        elif name == "hf":
            stream = keepers.hugging_face(first, stop).shuffle(seed=0, buffer_size=20)
            rows = x.HFIterDataset(stream).map(lambda row: row["id"])
        else:
            rows = numbers(first, stop)
        return rows.map(document)

    def build(self):
        rows = grain.IterDataset.mix({n: self.source(n) for n in self.weights}, self.weights)
        rows = rows.filter(functools.partial(keeps, self.dropped, self.is_random))
        if self.counts:
            rows = rows.random_map(lambda row, _: row, seed=0)
        if self.has_chunks:
            rows = x.FlatMapIterDataset(rows, Chunks())
        if self.has_thread:
            rows = x.ThreadPrefetchIterDataset(rows, prefetch_buffer_size=5)
        if self.window:
            rows = x.WindowShuffleIterDataset(rows, window_size=self.window, seed=3)
        lengths = {"tokens": self.row_length}
        if self.packer == "split":
            rows = x.ConcatThenSplitIterDataset(rows, length_struct=lengths)
        else:
            packer = getattr(x, f"{self.packer}PackIterDataset")
            rows = packer(rows, length_struct=lengths, num_packing_bins=self.bins)
        rows = rows.map(lambda row: row["tokens"])
        if self.window_of_rows:
            rows = x.WindowShuffleIterDataset(rows, window_size=self.window_of_rows, seed=1)
        return rows.batch(self.batch_size)


CHOICES = {
    "dropped": range(5),
    "is_random": (False, False, True),
    "counts": (False, True),
    "cycle_length": (1, 2, 4),
    "has_thread": (False, False, True),
    "window": (0, 17, 60, 60),
    "packer": ("split", "split", "FirstFit", "BestFit"),
    "row_length": (23, 24, 40),
    "bins": (1, 3, 8),
    "window_of_rows": (0, 0, 7),
    "batch_size": (1, 2, 5),
}


def changed(run, rng, names, count):
    changes = {name: rng.choice(CHOICES[name]) for name in rng.sample(sorted(CHOICES), count)}
    if rng.random() < 0.5:
        changes["weights"] = {n: rng.randint(1, 4) for n in rng.sample(names, rng.randint(1, 3))}
    return dataclasses.replace(run, **changes)


def kill_unless_ended(iterator):
    """A lane that has met the end of a source has no worker."""
    wait_for(lambda: (now := iterator.stats()).buffer_fill == 1 or not now.workers[0].pid)
    if pid := iterator.stats().workers[0].pid:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        wait_for(lambda: iterator.stats().workers[0].pid != pid)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return {
        kind: tables.write(tmp_path_factory.mktemp(kind), [30] * 10, kind)
        for kind in ("parquet", "lines")
    }


@pytest.mark.sample(0, 1)
@pytest.mark.parametrize("seed", range(16))
def test_each_token_comes_once_through_random_changes_kills_and_restores(warm, files, seed):
    rng = random.Random(seed)
    workers, fast_path = rng.choice([1, 2]), rng.random() < 0.8
    names = rng.sample(DIVISIBLE if workers > 1 else NAMES[: 9 + hasattr(x, "HFIterDataset")], 3)
    run = Run(files, {names[0]: 1}, workers, has_chunks=rng.random() < 0.4)
    run, state, seen = changed(run, rng, names, len(CHOICES)), None, []

    def opened(run):
        print(dataclasses.replace(run, files=None))
        iterator = warm(
            run.build(), workers=workers, fast_path=fast_path, allow_changed_pipeline=True
        )
        if state:
            iterator.set_state(state)
        return iterator

    for _ in range(7):
        with opened(run) as iterator:
            seen += take(iterator, count := rng.choice([0, 1, 2, 9]))
            if count and rng.random() < 0.4:
                kill_unless_ended(iterator)
                seen += take(iterator, 8)
            state = json.dumps(iterator.get_state())
        run = changed(run, rng, names, rng.choice([0, 1, 2]))
    for name in names:  # a mixture ends with its first source, so each is read out alone
        with opened(dataclasses.replace(run, weights={name: 1})) as iterator:
            seen += take(iterator)
            state = json.dumps(iterator.get_state())

    found = collections.Counter(np.concatenate([batch.ravel() for batch in seen]).tolist())
    rows = (row["tokens"] for name in names for row in run.source(name))
    expected = collections.Counter(np.concatenate(list(rows)).tolist())
    del found[0]
    assert not found - expected
    assert not [token for token in expected - found if (token - 1) // MOST_TOKENS % 10]
