"""The quicker window, mixture and interleave against grain's, with a restore at every step."""

import copy
import functools
import tempfile
import types
from pathlib import Path

import grain
import numpy as np
import pyarrow.parquet
import pytest
from grain._src.python.dataset.transformations import mix
from hypothesis import strategies as st
from support import mixture
from support.quick import accelerate
from support.searches import searched
from test_fast_path import INLINE, frozen, tuning

from resilient_loader.pipelines.engine import files as file_rows
from resilient_loader.pipelines.engine import mix as mixing

x = grain.experimental
STEPS = 12


def until_the_end(iterator, count):
    found = []
    for _ in range(count):
        element = next(iterator, None)
        found.append((frozen(element), copy.deepcopy(iterator.get_state())))
        if element is None:
            break
    return found


def assert_as_grain(build):
    plain, fast = iter(build()), iter(accelerate(build(), tuning()))
    expected = until_the_end(plain, STEPS)
    assert until_the_end(fast, STEPS) == expected
    for step, (_, state) in enumerate(expected[:-1], 1):
        fresh = iter(accelerate(build(), tuning()))
        for iterator in (fast, fresh):
            iterator.set_state(copy.deepcopy(state))
            later = expected[step : step + 2]
            assert [b for b, _ in until_the_end(iterator, len(later))] == [b for b, _ in later]
        fresh.close()
    plain.close(), fast.close()


def tables(folder, sizes):
    paths = []
    for number, (rows, group_rows) in enumerate(sizes):
        ids = np.arange(rows) + 100 * number
        columns = {"id": ids, "tokens": [np.full(1 + n % 5, n, np.int32) for n in ids]}
        paths.append(str(folder / f"{number}.parquet"))
        pyarrow.parquet.write_table(pyarrow.table(columns), paths[-1], row_group_size=group_rows)
    return paths


def in_a_window(rows, size):
    return x.WindowShuffleIterDataset(rows, window_size=size, seed=5) if size else rows


@searched(
    40,
    sizes=st.lists(st.tuples(st.integers(1, 40), st.integers(1, 12)), min_size=1, max_size=4),
    cycle=st.integers(0, 3),
    weights=st.tuples(st.integers(1, 4), st.integers(0, 3)),
    named=st.booleans(),
    windows=st.tuples(*[st.sampled_from([0, 0, 1, 17])] * 2),
    packed=st.booleans(),
)
def test_a_mixture_of_files_gives_grains_batches_and_states(
    sizes, cycle, weights, named, windows, packed
):
    def build(paths):
        rows = x.ParquetIterDataset(paths)
        if cycle:
            files = grain.MapDataset.source(paths).map(x.ParquetIterDataset)
            rows = x.InterleaveIterDataset(files, cycle_length=cycle)
        rows = in_a_window(rows, windows[0])
        if weights[1]:
            other = grain.MapDataset.range(99).map(lambda n: {"id": n, "tokens": np.int32([-n])})
            sources = [rows, other.to_iter_dataset(INLINE)]
            given = (dict(zip("ba", one, strict=True)) for one in (sources, weights))
            rows = grain.IterDataset.mix(*(given if named else (sources, weights)))
        rows = in_a_window(rows, windows[1])
        if packed:
            rows = rows.map(lambda row: {"tokens": row["tokens"]})
            return x.ConcatThenSplitIterDataset(rows, length_struct={"tokens": 7}).batch(3)
        return rows.batch(7, batch_fn=list)

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(file_rows, "_RUN_ROWS", 3)
        assert_as_grain(functools.partial(build, tables(Path(folder), sizes)))


@searched(
    200,
    weights=st.lists(st.integers(0, 10**6), min_size=1, max_size=9).filter(any),
    start=st.one_of(st.integers(0, 10**4), st.integers(0, 2**62)),
)
def test_sources_are_chosen_as_grain_chooses_them(weights, start):
    chosen = (mix._dataset_and_key_of_next_element(k, weights)[0] for k in range(start, start + 50))
    assert mixing._choices(tuple(weights), start, 50) == list(chosen)


@pytest.mark.parametrize("size", [100, 1000, 20_000])
def test_a_large_window_has_grains_order(size):
    def build():
        return in_a_window(grain.MapDataset.range(size + 150).to_iter_dataset(INLINE), size)

    assert list(accelerate(build(), tuning())) == list(build())


def test_array_record_files_are_read_as_by_grain(tmp_path):
    paths = mixture.write(tmp_path)["code"]
    parts = [
        types.SimpleNamespace(filename=path, skip=7, take=100, examples_in_shard=120)
        for path in paths
    ]
    for given in (paths, parts):
        source = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(given))
        rows = source.shuffle(seed=0).to_iter_dataset(INLINE)
        assert list(accelerate(rows, tuning())) == list(rows)


def test_empty_row_groups_give_grains_states(tmp_path):
    table = pyarrow.table({"id": [1, 2]})
    paths = [str(tmp_path / f"{number}.parquet") for number in range(3)]
    for path, sizes in zip(paths, ([2, 0], [0, 0], [0, 2, 0, 2]), strict=True):
        with pyarrow.parquet.ParquetWriter(path, table.schema) as writer:
            for size in sizes:
                writer.write_table(table[:size])
    assert_as_grain(lambda: x.ParquetIterDataset(paths).batch(1, batch_fn=list))


class SharedCursor(grain.IterDataset):
    def __init__(self):
        super().__init__()
        self.cursor = [0]

    def __iter__(self):
        return CursorIterator(self.cursor)


class CursorIterator(grain.DatasetIterator):
    def __init__(self, cursor):
        super().__init__()
        self.cursor = cursor

    def __next__(self):
        self.cursor[0] += 1
        return self.cursor[0]

    def get_state(self):
        return {"at": self.cursor[0]}

    def set_state(self, state):
        self.cursor[0] = state["at"]


def test_two_branches_that_share_a_stream_both_save_where_it_is():
    stream = SharedCursor()
    mixed = grain.IterDataset.mix([stream.map(abs), stream.map(int)], [3, 1])
    iterator = iter(accelerate(mixed, tuning()))
    for at in range(1, 9):
        assert next(iterator) == at
        assert [state["at"] for state in iterator.get_state()["parents"]] == [at, at]
