"""Several lanes give between them the records that the pipeline gives by itself."""

import json
import os
import signal

import grain
import pytest
from support import tables
from support.helpers import plain_stream, strike, take, worker_pid
from support.keepers import hugging_face
from support.parts import INLINE, ONE_THREAD, FailsAt, prefetched
from support.streamed import PositionedStream
from support.tables import flat

from resilient_loader import ConfigError, Recovery, StateError, plain_state

x = grain.experimental


def numbers(length=100):
    return grain.MapDataset.range(length).to_iter_dataset(INLINE)


def read_with_restores(batches, count):
    seen = take(batches, count // 3)
    batches.set_state(json.dumps(batches.get_state()))
    seen += take(batches, count // 3)
    strike(batches, worker_pid(batches), signal.SIGKILL)
    seen += take(batches, count - len(seen))
    assert batches.stats().inexact_recoveries == 0
    return flat(seen)


@pytest.mark.sample("parquet", "lines")
@pytest.mark.parametrize("kind", tables.READERS)
def test_the_rows_of_one_repeated_file_are_divided(warm, tmp_path, kind):
    paths = grain.MapDataset.source(tables.write(tmp_path, [90], kind)).shuffle(seed=0).repeat()
    batches = warm(tables.interleaved(paths, kind).batch(5), workers=3)
    seen = read_with_restores(batches, 36)
    assert sorted(seen[:90]) == sorted(seen[90:]) == list(range(90))
    with pytest.raises(StateError, match="divides the data between workers in another way"):
        plain_state(batches.get_state())


@pytest.mark.parametrize(
    ("kind", "sizes"), [("parquet", [1, 22]), ("parquet", [9]), ("tfrecord", [9])]
)
def test_grains_files_are_divided_if_there_are_fewer_than_lanes(warm, tmp_path, kind, sizes):
    paths = tables.write(tmp_path, sizes, kind)
    rows = tables.READERS[kind](paths if sizes[1:] else paths[0]).map(tables.number)
    assert sorted(warm(prefetched(rows, 3))) == sorted(rows)


@pytest.mark.parametrize(
    "choose",
    [
        lambda paths: paths.filter(lambda path, kept=paths[0]: path == kept).repeat(),
        lambda paths: paths.repeat()[::2],
    ],
)
def test_one_file_that_a_filter_or_a_slice_leaves_is_divided(warm, tmp_path, choose):
    paths = choose(grain.MapDataset.source(tables.write(tmp_path, [20, 20])))
    rows = x.InterleaveIterDataset(paths.map(x.ParquetIterDataset), cycle_length=1)
    assert sorted(take(warm(rows.map(tables.number), workers=2), 20)) == list(range(20))


def test_the_rows_of_a_divided_file_keep_their_indices(warm, tmp_path):
    def numbered(path):
        return x.ParquetIterDataset(path).map_with_index(lambda index, _: index)

    files = grain.MapDataset.source(tables.write(tmp_path, [7])).map(numbered)
    assert sorted(warm(x.InterleaveIterDataset(files, cycle_length=1), workers=3)) == [*range(7)]


def test_a_skipped_row_does_not_shift_the_division(warm, tmp_path):
    paths = grain.MapDataset.source(tables.write(tmp_path, [20])).repeat(2)
    rows = tables.interleaved(paths).map(lambda n: [n]).map(FailsAt({7: "value_error"}))
    batches = warm(rows, workers=2, recovery=Recovery(max_skipped_records=2))
    assert sorted(flat(batches)) == sorted([n for n in range(20) if n != 7] * 2)


def shared():
    rows = numbers()
    return x.ZipIterDataset([rows, rows.map(lambda n: -n)]).map(lambda pair: pair[0] - pair[1])


ALIKE = {
    "limit": lambda: x.LimitIterDataset(numbers(), 31).batch(4),
    "limit below the lanes": lambda: x.LimitIterDataset(numbers(), 2),
    "limit above the data": lambda: x.LimitIterDataset(numbers(10), 31),
    "index": lambda: numbers().map_with_index(lambda index, n: 1000 * index + n),
    "read twice": shared,
}


@pytest.mark.parametrize("name", ALIKE)
def test_three_lanes_give_the_pipelines_own_records(warm, name):
    assert sorted(flat(warm(ALIKE[name](), workers=3))) == sorted(flat(ALIKE[name]()))


def test_a_limit_on_endless_data_counts_for_all_lanes_and_under_mp_prefetch_for_each(warm):
    rows = grain.MapDataset.range(99).repeat().to_iter_dataset(INLINE).filter(lambda n: n % 5)
    assert len(list(warm(x.LimitIterDataset(rows, 31), workers=2))) == 31
    own = prefetched(x.LimitIterDataset(rows, 31))
    assert list(warm(own)) == plain_stream(own)[0]


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda odd: x.LimitIterDataset(odd, 20), "put the limit after the ResilientLoader"),
        (lambda odd: x.ZipIterDataset([odd, numbers(50)]), "be paired otherwise"),
    ],
)
def test_what_cannot_be_divided_is_refused(warm, make, said):
    with pytest.raises(ConfigError, match=said):
        next(warm(make(numbers().filter(lambda n: n % 2)), workers=2))


@pytest.mark.hugging_face
def test_a_stream_that_is_added_at_a_restart_gives_every_row(warm):
    import datasets

    def pipeline(**more):
        sources = {"web": grain.MapDataset.range(1000, 9000).to_iter_dataset(INLINE), **more}
        return grain.IterDataset.mix(sources, dict.fromkeys(sources, 1)).batch(4)

    first = warm(pipeline(), workers=2)
    take(first, 5)
    rows = datasets.Dataset.from_dict({"id": range(80)}).to_iterable_dataset(num_shards=4)
    grown = pipeline(books=x.HFIterDataset(rows).map(tables.number))
    second = warm(grown, workers=2, allow_changed_pipeline=True)
    second.set_state(first.get_state())
    seen = take(second, 9)
    second.set_state(json.dumps(second.get_state()))
    assert sorted(n for n in flat(seen + take(second)) if n < 1000) == list(range(80))


class Counting:
    """Ignores its key. It reads the shard that a `worker_init_fn` has chosen, if one has."""

    count = 0

    def __len__(self):
        return 10**9

    def __getitem__(self, _):
        self.count += 1
        return 1000 * int(os.environ.get("SHARD", 0)) + self.count


def choose_shard(index, _):
    os.environ["SHARD"] = str(index)


def test_a_keyless_source_is_refused_only_if_the_lanes_read_the_same_records(warm):
    stream = grain.MapDataset.source(Counting()).random_map(lambda n, rng: n + rng.random(), seed=0)
    rows = grain.IterDataset.mix([stream.to_iter_dataset(ONE_THREAD), numbers(999)]).batch(20)
    batches = warm(prefetched(rows))
    next(batches)
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"workers 0 and 1 read the same .*Counting"):
            next(batches)
        batches.set_state(json.dumps(batches.get_state()))
    assert len(set(flat(take(warm(prefetched(rows, worker_init_fn=choose_shard)), 8)))) == 160


def test_a_stream_with_a_position_is_refused_if_workers_read_it_in_step(warm):
    rows = grain.MapDataset.source(PositionedStream(10**6)).to_iter_dataset(ONE_THREAD)
    with pytest.raises(ConfigError, match="read the same records"):
        take(warm(prefetched(rows.map(lambda row: row["id"]).batch(10))), 9)


@pytest.mark.hugging_face
@pytest.mark.keeps_sockets
@pytest.mark.parametrize(
    "repeated",
    [
        lambda rows: x.HFIterDataset(rows.repeat(None)),
        lambda rows: x.RepeatIterDataset(x.HFIterDataset(rows)),
    ],
)
def test_shards_that_repeat_come_equally_often_if_the_lanes_do_not_divide_them(warm, repeated):
    batches = warm(repeated(hugging_face(0, 60, shards=3)).map(tables.number).batch(5), workers=2)
    assert sorted(read_with_restores(batches, 48)) == sorted([*range(60)] * 4)


@pytest.mark.hugging_face
@pytest.mark.keeps_sockets
def test_such_shards_stay_divided_by_rows_when_they_are_given_an_end(warm, caplog):
    def make(epochs):
        rows = x.HFIterDataset(hugging_face(0, 60, shards=3).repeat(epochs))
        return warm(rows.map(tables.number).batch(5), workers=2)

    endless, finite = make(None), make(1)
    seen = take(endless, 4)
    finite.set_state(endless.get_state())
    assert sorted(flat(seen + take(finite))) == list(range(60))
    assert "keeps its share of the rows" in caplog.text
