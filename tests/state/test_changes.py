"""Other weights, files or batch sizes are refused by name, and so is data that changes in a run."""

import json
import os
import shutil
import signal

import grain
import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordWriter
from support import streamed, tables
from support.helpers import assert_same, plain_stream, strike, take, wait_for, worker_pid
from support.parts import INLINE, Rows, prefetched

from resilient_loader import Recovery, StateError, WorkerFailedError
from resilient_loader.pipelines.kinds import adapt

pytestmark = pytest.mark.keeps_sockets
ex = grain.experimental


def part(start):
    return grain.MapDataset.range(start, start + 500)


def state_of(warm, pipeline, steps=3):
    with warm(pipeline) as iterator:
        take(iterator, steps)
        return json.dumps(iterator.get_state())


def check_refused(warm, state, pipeline, message):
    for allowed in (False, True):
        with pytest.raises(StateError, match=message):
            warm(pipeline, allow_changed_pipeline=allowed).set_state(state)


def hugging_face_mixture(weights):
    import datasets
    from support.keepers import hugging_face

    streams, shares = [hugging_face(0, 50), hugging_face(50, 99)], np.divide(weights, sum(weights))
    return ex.HFIterDataset(datasets.interleave_datasets(streams, shares.tolist(), seed=0))


@pytest.mark.parametrize(
    ("mix", "shown"),
    [
        (lambda w: grain.MapDataset.mix([part(0), part(1000)], w), "75%, 25%"),
        (
            lambda w: ex.RepeatIterDataset(
                grain.IterDataset.mix(
                    {"web": part(0).to_iter_dataset(), "code": part(1000).to_iter_dataset()},
                    dict(zip(("web", "code"), w, strict=True)),
                )
            ),
            "code 25%, web 75%",
        ),
        pytest.param(hugging_face_mixture, "75%, 25%", marks=pytest.mark.hugging_face),
    ],
)
def test_other_weights_are_refused_and_the_same_shares_are_not(warm, mix, shown):
    state = state_of(warm, mix([1, 1]))
    check_refused(warm, state, mix([3, 1]), f"its mixture is .*50%, and here it is {shown}\\.")
    iterator = warm(mix([0.5, 0.5]))
    iterator.set_state(state)
    assert_same(take(iterator, 5), plain_stream(mix([1, 1]), 8)[0][3:])


def streamed_files(paths):
    return ex.HFIterDataset(streamed.load(paths, f"{os.path.dirname(paths[0])}/cache"))


STREAMS = [
    ex.ParquetIterDataset,
    lambda paths: ex.InterleaveIterDataset(list(map(ex.ParquetIterDataset, paths)), cycle_length=2),
    lambda paths: ex.InterleaveIterDataset(
        grain.MapDataset.source(paths).map(ex.ParquetIterDataset), cycle_length=2
    ),
    pytest.param(streamed_files, marks=pytest.mark.hugging_face),
]


@pytest.mark.sample(1, 3)
@pytest.mark.parametrize("make", STREAMS)
def test_other_files_are_refused_by_name_and_a_copy_elsewhere_is_not(warm, tmp_path, make):
    paths = streamed.write_files(tmp_path / "here", [10] * 4)
    state = state_of(warm, make(paths[:3]))
    gained = make([paths[3], *paths[:3]])
    check_refused(warm, state, gained, r"list of files has gained \['part-003.parquet'\]")
    check_refused(warm, state, make(paths[1:]), r"has lost \['part-000.parquet'\]")
    check_refused(warm, state, make(paths[2::-1]), "list of files is in another order")
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    iterator = warm(make([path.replace("here", "there") for path in paths[:3]]))
    iterator.set_state(state)
    assert_same(take(iterator), plain_stream(make(paths[:3]))[0][3:])


def test_files_of_one_name_are_told_apart_by_their_folders(warm, tmp_path):
    paths = [streamed.write_files(tmp_path / name, [10])[0] for name in ("de", "fr")]
    state = state_of(warm, STREAMS[1](paths))
    with pytest.raises(StateError, match="list of folders is de, fr, and here it is fr, de"):
        warm(STREAMS[1](paths[::-1])).set_state(state)


def test_a_state_stays_small_however_many_files_there_are():
    paths = [f"gs://bucket/corpus/{number:06}.parquet" for number in range(100_000)]
    facts = adapt(STREAMS[2](paths)).identity.facts
    assert len(json.dumps(facts)) < 1000
    assert facts != adapt(STREAMS[2]([paths[0], paths[2], paths[1], *paths[3:]])).identity.facts


def array_records(folder, sizes):
    paths = [str(folder / f"{number}.array_record") for number in range(len(sizes))]
    for number, (path, size) in enumerate(zip(paths, sizes, strict=True)):
        writer = ArrayRecordWriter(path, "group_size:1")
        for row in range(size):
            writer.write(b"%d %d" % (number, row))
        writer.close()
    return paths


def test_array_record_files_in_another_order_are_refused(warm, tmp_path):
    paths = array_records(tmp_path, [5, 5])
    one, other = (grain.sources.ArrayRecordDataSource(p) for p in (paths, paths[::-1]))
    with pytest.raises(StateError, match="list of files is in another order"):
        warm(grain.MapDataset.source(other)).set_state(state_of(warm, grain.MapDataset.source(one)))


def in_a_window(dataset, size=4):
    return ex.WindowShuffleIterDataset(dataset, window_size=size, seed=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda size: part(0).batch(size).shuffle(seed=0),
        lambda size: prefetched(part(0).batch(size).to_iter_dataset()),
        lambda size: ex.RebatchIterDataset(part(0).to_iter_dataset().batch(size), 3),
    ],
)
def test_a_new_batch_size_is_refused_where_a_state_counts_batches(warm, make):
    check_refused(
        warm, state_of(warm, make(4)), make(8), r"batch size is \[?4.*, and here it is \[?8"
    )


@pytest.mark.sample(0)
@pytest.mark.parametrize("wrap", [lambda d: d, in_a_window, lambda d: prefetched(d, workers=1)])
def test_a_new_batch_size_goes_on_at_the_same_record_elsewhere(warm, wrap):
    rows = wrap(part(0).shuffle(seed=0).to_iter_dataset(INLINE))
    iterator = warm(rows.batch(8), allow_changed_pipeline=True)
    iterator.set_state(state_of(warm, rows.batch(5)))
    assert np.concatenate(take(iterator)).tolist() == plain_stream(rows)[0][15:]


def test_another_window_size_is_refused(warm):
    rows = part(0).to_iter_dataset()
    with pytest.raises(StateError, match="window size is 4, and here it is 9"):
        warm(in_a_window(rows, 9)).set_state(state_of(warm, in_a_window(rows)))


class Lines:
    """Reads its file once in each process. Its `where` is no path."""

    def __init__(self, path):
        self.where, self.lines = {"path": path}, None

    def __getstate__(self):
        return {**vars(self), "lines": None}

    def __len__(self):
        self.lines = self.lines or self.where["path"].read_text().split()
        return len(self.lines)

    def __getitem__(self, key):
        return int(self.lines[key]) if len(self) else 0


class NamedLines(Lines):
    def __init__(self, path):
        super().__init__(path)
        self.path = path


def killed_after(warm, pipeline, change):
    iterator = warm(pipeline)
    take(iterator, 5)
    wait_for(lambda: iterator.stats().buffer_fill == 1)
    change()
    strike(iterator, worker_pid(iterator), signal.SIGKILL)
    return iterator


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        (Lines, "7 " * 310, "the source Lines had 300 records, and has 310 now"),
        (NamedLines, "7 " * 299 + "1234", "rows.txt has been changed or replaced"),
        (NamedLines, "1 " * 299 + "22", "rows.txt has been changed or replaced"),
    ],
)
def test_a_new_worker_names_the_source_that_has_changed(warm, tmp_path, kind, text, message):
    path = tmp_path / "rows.txt"
    path.write_text("7 " * 300)
    pipeline = grain.MapDataset.source(kind(path)).shuffle(seed=0).batch(4)
    with pytest.raises(WorkerFailedError, match=message):
        take(killed_after(warm, pipeline, lambda: path.write_text(text)))


@pytest.mark.sample(0, 4)
@pytest.mark.parametrize("make", [*STREAMS, None])
def test_a_new_worker_names_the_file_that_was_replaced(warm, tmp_path, make):
    (tmp_path / "new").mkdir()
    if make is None:
        paths, others = (
            array_records(folder, [90, 900]) for folder in (tmp_path, tmp_path / "new")
        )
        pipeline = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(paths))
    else:
        paths, others = (streamed.write_files(tmp_path / n, [90, 900]) for n in ("old", "new"))
        pipeline = make(paths)
    with pytest.raises(WorkerFailedError, match=f"{paths[0]} has been changed or replaced"):
        take(killed_after(warm, pipeline, lambda: os.replace(others[1], paths[0])))


def test_a_log_that_a_source_writes_is_no_change(warm, tmp_path):
    (log := tmp_path / "reads").write_text("an earlier run\n")
    pipeline = grain.MapDataset.source(Rows(200, log=log)).batch(4)
    assert_same(take(killed_after(warm, pipeline, int)), plain_stream(pipeline)[0][5:])


@pytest.mark.sample(1, 5, 8)
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("files", "steps"), [(1, 3), (4, 9), (4, None)])
@pytest.mark.parametrize("kind", ["parquet", "lines"])
def test_files_that_are_appended_are_read(warm, tmp_path, kind, files, steps, workers):
    paths = tables.write(tmp_path, [20] * 7, kind)

    def make(count):
        rows = tables.interleaved(grain.MapDataset.source(paths[:count]), kind, cycle_length=2)
        return warm(in_a_window(rows, 15).batch(3), workers=workers)

    seen = take(first := make(files), steps)
    (iterator := make(7)).set_state(json.dumps(first.get_state()))
    expected = [1000 * file + row for file in range(7) for row in range(20)]
    assert sorted(tables.flat(seen + take(iterator))) == expected


@pytest.mark.parametrize("order", [lambda d: d.shuffle(seed=0), lambda d: d.repeat()])
def test_files_cannot_be_appended_to_a_list_in_another_order(warm, tmp_path, order):
    paths = tables.write(tmp_path, [20] * 4)
    old, new = (tables.interleaved(order(grain.MapDataset.source(p))) for p in (paths[:3], paths))
    check_refused(warm, state_of(warm, old), new, "neither shuffled nor repeated")


@pytest.mark.sample(1, 4)
@pytest.mark.parametrize("window", [1, 50])
@pytest.mark.parametrize("kind", tables.READERS)
def test_a_restore_names_a_file_with_other_contents_and_ignores_its_time(
    warm, tmp_path, kind, window
):
    paths = tables.write(tmp_path, [30, 30, 30], kind)
    rows = tables.interleaved(grain.MapDataset.source(paths), kind)
    pipeline = in_a_window(rows, window).batch(4)
    expected, state = plain_stream(pipeline)[0], state_of(warm, pipeline, 9)
    for path in paths:
        os.utime(path, (1e9, 1e9))
    (iterator := warm(pipeline)).set_state(state)
    assert_same(take(iterator), expected[9:])
    shutil.copy(paths[2], paths[1])
    iterator.set_state(state)
    with pytest.raises(WorkerFailedError, match=f"{paths[1]} has been changed or replaced"):
        next(iterator)
    (trusting := warm(pipeline, recovery=Recovery(replay="state"))).set_state(state)
    assert len(take(trusting)) == len(expected[9:])


def test_a_file_that_has_not_been_used_may_be_replaced(warm, tmp_path):
    paths = tables.write(tmp_path, [30, 30, 9])
    pipeline = tables.interleaved(grain.MapDataset.source(paths)).batch(4)
    state = state_of(warm, pipeline, 7)
    shutil.copy(paths[2], paths[1])
    (iterator := warm(pipeline)).set_state(state)
    assert tables.flat(take(iterator)) == [28, 29, *[*range(2000, 2009)] * 2]


def test_array_record_files_with_other_counts_are_refused(warm, tmp_path):
    def make(sizes):
        source = grain.sources.ArrayRecordDataSource(array_records(tmp_path, sizes))
        return grain.MapDataset.source(source)

    state = state_of(warm, make([5, 5]))
    with pytest.raises(StateError, match=r"records in each file is \[5, 5\]"):
        warm(make([4, 6])).set_state(state)


class Shifted:
    def __init__(self, first, streams=False):
        self.first, self.streams, self.read = first, streams, 0

    def __len__(self):
        return 500

    def __getitem__(self, key):
        self.read += 1
        return self.first + (self.read - 1 if self.streams else key)


def test_a_source_of_the_users_that_gives_other_records_raises(warm):
    old, new = (grain.MapDataset.source(Shifted(n)).shuffle(seed=0).batch(4) for n in (0, 1))
    (iterator := warm(new)).set_state(state_of(warm, old))
    with pytest.raises(WorkerFailedError, match="Shifted gives other records for the same keys"):
        next(iterator)


def test_one_stream_among_many_sources_of_its_class_keeps_its_place(warm):
    sources = (grain.MapDataset.source(Shifted(1000 * n, n == 10)) for n in range(12))
    pipeline = grain.IterDataset.mix([one.to_iter_dataset(INLINE) for one in sources]).batch(4)
    (iterator := warm(pipeline)).set_state(state_of(warm, pipeline, 31))
    expected = [1000 * n + key for key in range(20) for n in range(12)]
    assert tables.flat(take(iterator, 20)) == expected[124:204]
