"""`stats().stages` names the stage that takes the time."""

import time

import grain
import numpy as np
import pyarrow.parquet
import pytest
from support.helpers import take
from support.parts import INLINE, Apply, Rows, data_loader

from resilient_loader.stats import NO_CORE, OVERHEAD


def burn(row):
    until = time.thread_time() + 0.002
    while time.thread_time() < until:
        pass
    return row


def cheap(row):
    return row


class SlowDisk(Rows):
    def __getitem__(self, key):
        time.sleep(0.01)
        return super().__getitem__(key)


class Dozing(grain.IterDataset):
    def __iter__(self):
        return DozingIterator(self._parent.__iter__())


class DozingIterator(grain.DatasetIterator):
    def __next__(self):
        time.sleep(0.01)
        return next(self._parent)

    def get_state(self):
        return self._parent.get_state()

    def set_state(self, state):
        self._parent.set_state(state)


@pytest.mark.sample("True")
@pytest.mark.parametrize("fast_path", [True, False])
def test_the_slow_stage_has_the_largest_share_under_the_users_name(warm, fast_path):
    quick, slow = (grain.MapDataset.source(kind(10**5)) for kind in (Rows, SlowDisk))
    cases = [
        ("burn", quick.map(burn).map(cheap).to_iter_dataset(INLINE).batch(8)),
        ("burn", quick.map(cheap).map(burn).to_iter_dataset(grain.ReadOptions(4, 8)).batch(8)),
        ("source (SlowDisk)", slow.map(cheap).to_iter_dataset(INLINE).batch(2)),
        ("source (SlowDisk)", slow.map(cheap).to_iter_dataset(grain.ReadOptions(2, 4)).batch(4)),
        ("DozingIterator", Dozing(quick.map(cheap).to_iter_dataset(INLINE)).batch(2)),
        ("Apply", data_loader(Rows(10**5), Apply(burn), workers=1, batch=8)),
    ]
    for name, pipeline in cases:
        with warm(pipeline, fast_path=fast_path) as iterator:
            take(iterator, 30)
            stages = iterator.stats().stages
        assert sum(stage.share for stage in stages) == pytest.approx(1)
        # How long it waits for a core depends on what else this machine is doing.
        working = [stage.name for stage in stages if stage.name != NO_CORE]
        assert working[0] == name
        assert OVERHEAD in working


def slowest(iterator, batches):
    take(iterator, batches)
    return next(stage.name for stage in iterator.stats().stages if stage.name != NO_CORE)


def test_a_slow_stage_is_found_beneath_one_that_reads_in_bursts(warm):
    rows = grain.MapDataset.range(10**5).map(burn).to_iter_dataset(INLINE)
    window = grain.experimental.WindowShuffleIterDataset(rows, window_size=128, seed=0)
    with warm(window.batch(8)) as iterator:
        assert slowest(iterator, 160) == "burn"


@pytest.mark.keeps_sockets
def test_a_hugging_face_stream_is_a_source(warm):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"id": range(1000)}).to_iterable_dataset().map(burn)
    with warm(grain.experimental.HFIterDataset(rows).batch(8)) as iterator:
        assert slowest(iterator, 30) == "source (HFIterDataset)"


@pytest.mark.parametrize("fast_path", [True, False])
def test_the_reading_of_parquet_files_has_its_share(warm, tmp_path, fast_path):
    path, rng = str(tmp_path / "wide.parquet"), np.random.default_rng(0)
    table = pyarrow.table({"values": list(rng.integers(99, size=(64, 50_000)))})
    pyarrow.parquet.write_table(table, path, row_group_size=4, compression="gzip")
    files = grain.MapDataset.source([path]).repeat().map(grain.experimental.ParquetIterDataset)
    rows = grain.experimental.InterleaveIterDataset(files, cycle_length=2).map(len)
    with warm(rows.batch(8), fast_path=fast_path) as iterator:
        assert slowest(iterator, 30) == "source (ParquetIterDataset)"


def test_a_stage_has_the_time_of_the_native_threads_that_it_waits_for(warm):
    table = pyarrow.table({"key": np.random.default_rng(0).integers(0, 10**5, 200_000)})

    def tokenize(_):
        chunks = pyarrow.Table.from_batches(table.to_batches(10_000))
        return chunks.group_by("key", use_threads=True).aggregate([]).num_rows

    with warm(
        grain.MapDataset.range(10**5).to_iter_dataset(INLINE).map(tokenize).batch(2)
    ) as batches:
        assert slowest(batches, 30) == "tokenize"
