"""A lane that resumes at a bookmark goes on as plain grain's undisturbed one does."""

import itertools
import json
import subprocess
import sys
import textwrap
import threading

import cloudpickle
import grain
import numpy as np
import pytest
from grain._src.python import operations
from grain._src.python.dataset import base, dataset
from grain._src.python.dataset.transformations import prefetch
from support import streamed
from support.helpers import TESTS, assert_same, take
from support.quick import Assembled, unmarked
from support.streamed import (
    LENGTH,
    PositionedStream,
    Stream,
    Tally,
    Tokenize,
    data_loader,
    tokenize,
)

from resilient_loader.core.adapter import CutShort
from resilient_loader.core.reading import ReaderOptions, RecordObserver
from resilient_loader.pipelines.plan.stages import offers_position
from resilient_loader.pipelines.sources import hf_stages, keyed, places
from resilient_loader.state.lossless import dumps, loads

x = grain.experimental
pytestmark = pytest.mark.keeps_sockets


def assembled(dataset, lane=None, *, indexed=False):
    reading = ReaderOptions(
        index=lane.index if lane else 0,
        count=lane.count if lane else 1,
        fast=bool(lane and lane.fast),
        indexed=lane.indexed if lane else indexed,
        observer=RecordObserver(),
    )
    lane = Assembled(dataset, reading)
    return lane.marks, lane


class Lane:
    """Opens fresh copies of a pipeline as a worker does, with bookmarks or without."""

    fast = False

    def __init__(self, pipeline, *, indexed=False, index=0, count=1):
        if isinstance(pipeline, grain.DataLoader):
            pipeline = pipeline._dataset._parent
            if type(pipeline).__name__ == "_DataLoaderStateIterDataset":
                pipeline = pipeline._parent
        self.pickled = cloudpickle.dumps(pipeline)
        self.indexed, self.index, self.count = indexed, index, count

    def open(self, *, plain=False):
        lane = cloudpickle.loads(self.pickled)
        if self.count > 1:
            set_slice = getattr(dataset, "set_slice", None) or prefetch._set_slice_iter_dataset
            set_slice(lane, slice(self.index, None, self.count))
        marks = None
        if not plain:
            # With one more stage, so that batches are whole.
            marks, lane = assembled(lane.map(lambda batch: batch), self)
        context = base.MultiprocessingContext(process_index=self.index, process_count=self.count)
        return marks, prefetch._MpContextIterDataset(lane, context).__iter__()

    def plain(self, count=None):
        return take(self.open(plain=True)[1], count)

    def run(self, count=None, start=None, progress=None):
        """The batches, and the position before each and after the last, as JSON."""
        marks, iterator = self.open()
        assert marks.available, marks.why_not
        if start is not None:
            marks.resume(iterator.set_state, *loads(start), progress=progress)
        batches, positions = [], [dumps(marks.take(iterator))]
        for batch in itertools.islice(iterator, count):
            batches.append(batch)
            positions.append(dumps(marks.take(iterator)))
        return batches, positions

    def check(self, points=6, stretch=None, steps=()):
        """Resume at evenly spread steps and the last two, and again in half of those runs."""
        expected = self.plain()
        batches, positions = self.run()
        assert_same(batches, expected)
        end = len(expected)
        assert end > points
        for step in {*range(1, end, end // points), 0, end - 1, end, *steps}:
            batches, later = self.run(stretch, positions[step])
            assert_same(batches, expected[step:][:stretch])
            if step % 2:
                again = min(len(batches), step % 5)
                assert_same(self.run(10, later[again])[0], expected[step + again :][:10])
        return positions


@pytest.fixture
def dense(monkeypatch):
    """Entry points lie so close together that small streams have many."""
    monkeypatch.setattr(places, "INTERVAL_RECORDS", 7)


@pytest.fixture(params=["grain", "fast"])
def each_reader(request, monkeypatch):
    monkeypatch.setattr(Lane, "fast", request.param == "fast")


def read(source, threads=None, ahead=16):
    if threads is None:
        threads = 0 if Lane.fast else 1  # the fast reader takes only streams without threads
    if not isinstance(source, grain.MapDataset):
        source = grain.MapDataset.source(source)
    return source.to_iter_dataset(grain.ReadOptions(threads, ahead))


def first_fit(rows):
    return x.FirstFitPackIterDataset(
        rows.map(tokenize), length_struct={"tokens": LENGTH}, num_packing_bins=5
    )


def window(rows, size=45):
    return x.WindowShuffleIterDataset(rows, window_size=size, seed=3)


class Twice(x.FlatMapTransform):
    max_fan_out = 2

    def flat_map(self, record):
        return [record, record][: len(record["text"]) % 3]


class Always(Twice):
    def flat_map(self, record):
        return [record, record]


class IsOdd(grain.transforms.Filter):
    def filter(self, record):
        return record["id"] % 2 == 1


ABOVE = {
    "batch": lambda rows: rows.batch(7),
    "first_fit": lambda rows: first_fit(rows).batch(2),
    "best_fit": lambda rows: x.BestFitPackIterDataset(
        rows.map(tokenize), length_struct={"tokens": LENGTH}, num_packing_bins=4
    ),
    "concat_then_split": lambda rows: x.ConcatThenSplitIterDataset(
        rows.map(tokenize), length_struct={"tokens": LENGTH}
    ).batch(2),
    "window": lambda rows: window(rows).batch(7),
    "window_pack_window": lambda rows: window(first_fit(window(rows)), 20).batch(3),
    "flat_map": lambda rows: x.FlatMapIterDataset(rows, Twice()).batch(5),
    "random_filter_index_limit": lambda rows: x.LimitIterDataset(
        rows.seed(1)
        .filter(IsOdd())
        .random_map(lambda record, rng: record["id"] + rng.random())
        .map_with_index(lambda index, value: (index, value)),
        90,
    ).batch(4),
    "thread_prefetch": lambda rows: x.ThreadPrefetchIterDataset(
        first_fit(rows), prefetch_buffer_size=9
    ),
    "mix": lambda rows: grain.IterDataset.mix([rows, read(PositionedStream(200))], [2, 1]).batch(7),
    "zip": lambda rows: x.ZipIterDataset([rows, read(range(999))], strict=False).batch(7),
}


@pytest.mark.sample(
    "grain-window_pack_window", "fast-first_fit", "fast-mix", "grain-concat_then_split"
)
@pytest.mark.parametrize("above", ABOVE)
@pytest.mark.usefixtures("each_reader")
def test_a_source_with_a_position_resumes_beneath_each_stage(dense, above):
    Lane(ABOVE[above](read(PositionedStream(160)))).check(points=5)


@pytest.mark.sample("1-1")
@pytest.mark.parametrize(("threads", "ahead"), [(0, 0), (1, 1), (1, 110), (16, 0)])
def test_a_source_resumes_however_far_it_is_read_ahead(dense, threads, ahead):
    Lane(read(PositionedStream(100), threads, ahead).batch(3)).check(points=11)


@pytest.mark.sample("fast")
@pytest.mark.usefixtures("each_reader")
def test_a_source_resumes_beneath_the_stages_of_a_map_dataset(dense):
    source = grain.MapDataset.source
    parts = [source(PositionedStream(999, length=150)), source([streamed.row(1)] * 150)]
    mixed = grain.MapDataset.mix(parts).shuffle(seed=1)
    Lane(read(source(mixed).filter(IsOdd())).batch(4), index=1, count=2).check()
    Lane(read(mixed.batch(3))).check()


@pytest.mark.sample("fast")
@pytest.mark.usefixtures("each_reader")
def test_a_source_that_grain_repeats_resumes_in_each_epoch(dense):
    rows = x.RepeatIterDataset(read(PositionedStream(999, length=40)), 3)
    Lane(rows.batch(4)).check(points=29)
    Lane(first_fit(rows)).check()


@pytest.mark.slow
@pytest.mark.usefixtures("each_reader")
def test_stages_that_hold_nothing_may_lie_beneath_a_repeat(dense):
    rows = read(PositionedStream(999, length=40)).filter(IsOdd()).batch(3)
    Lane(window(x.RepeatIterDataset(rows, 3), 4)).check(points=15)


def test_a_bookmark_follows_at_once_on_a_state_without_one(dense):
    lane = Lane(window(read(PositionedStream(99), 0), 30).batch(10))
    marks, iterator = lane.open()
    iterator.set_state(marks.take(iterator)[0])
    take(iterator, 2)
    assert marks.take(iterator)[1]
    assert_same(lane.run(start=dumps(marks.take(iterator)))[0], take(iterator))


@pytest.mark.sample("filter_pack")
@pytest.mark.parametrize(
    "chain",
    [
        lambda: None,
        lambda: [IsOdd(), Tokenize(), x.PackAndBatchOperation({"tokens": LENGTH}, 2, 3)],
        lambda: [Tokenize(), x.PackAndBatchOperation({"tokens": 11}, 2), grain.transforms.Batch(2)],
        lambda: [Twice(), grain.transforms.Batch(6)],
        lambda: [operations.BatchOperation(6)],
    ],
    ids=["pack", "filter_pack", "pack_batch", "flat_map_batch", "legacy_batch"],
)
def test_a_source_resumes_in_a_data_loader(dense, chain):
    Lane(data_loader(PositionedStream(200), chain())).check(points=12)


def test_the_packer_of_a_data_loader_resumes_over_an_indexed_source():
    rows = [streamed.row(i) for i in range(400)]
    Lane(data_loader(rows, threads=4), indexed=True, index=1, count=2).check(points=12)


@pytest.mark.sample("fast")
@pytest.mark.usefixtures("each_reader")
def test_a_lane_with_bookmarks_has_the_states_of_plain_grain(dense):
    lane = Lane(ABOVE["window_pack_window"](read(PositionedStream(250))))
    (marks, ours), (_, theirs) = lane.open(), lane.open(plain=True)
    for _ in zip(ours, theirs, strict=True):
        assert_same([unmarked(marks.take(ours)[0])], [theirs.get_state()])


@pytest.mark.usefixtures("each_reader")
def test_a_resume_reads_a_bounded_number_of_records_and_reports_progress(tmp_path):
    tally, beats = Tally(tmp_path / "read"), []
    lane = Lane(read(PositionedStream(8900, length=8900, read=tally), 0).batch(100))
    expected, positions = lane.run()
    assert len(tally.drain()) == 8900
    assert_same(lane.run(1, positions[88], lambda: beats.append(1))[0], expected[88:])
    assert len(tally.drain()) <= 1100
    assert beats


@pytest.mark.parametrize("shorter", [PositionedStream(57), PositionedStream(99, length=57)])
@pytest.mark.usefixtures("each_reader")
def test_a_source_that_has_shrunk_is_cut_short(shorter):
    _, positions = Lane(read(PositionedStream(99)).batch(10)).run()
    with pytest.raises(CutShort, match="57"):
        Lane(read(shorter).batch(10)).run(start=positions[6])


class Pauses(PositionedStream):
    def __getitem__(self, index):
        self.done += 1
        if self.done == 6:
            raise StopIteration
        return self.done


@pytest.mark.usefixtures("each_reader")
def test_a_source_that_goes_on_after_its_end_resumes_past_that_end():
    lane = Lane(read(Pauses(0), 0).batch(10))
    expected, positions = lane.run(3)
    assert len(expected[0]) == 5
    assert_same(lane.run(2, positions[1])[0], expected[1:])


@pytest.mark.parametrize(
    "bookmark", ["", "{}", '[1,[[["next_index"],0,null]]]', "[2,[]]", '[2,[[["other"],0,null]]]']
)
def test_a_bookmark_that_does_not_fit_is_refused(bookmark):
    marks, iterator = Lane(read(PositionedStream(9))).open()
    with pytest.raises(places.Mismatch, match="does not fit"):
        marks.resume(iterator.set_state, {"next_index": 3}, bookmark)


def test_a_bookmark_from_after_the_state_is_refused(dense):
    lane = Lane(read(PositionedStream(99)).batch(10))
    positions = list(map(loads, lane.run()[1]))
    with pytest.raises(places.Mismatch, match="lies before"):
        lane.run(start=dumps([positions[1][0], positions[8][1]]))


def test_a_position_keeps_its_types():
    value = {1: (b"\xff", [None, 2**100]), "tuple": np.arange(6, dtype="u2").reshape(2, 3)}
    value["scalar"], value["empty"] = np.float32(0.1), np.zeros((0, 2))
    value["no axes"] = np.array(3)

    class Holds:
        def state_dict(self):
            return value

        def load_state_dict(self, state):
            self.loaded = state

    position = keyed.SourcePosition(Holds())
    position.load(json.loads(json.dumps(position.save())), places.Progress())
    assert_same([position.source.loaded], [value])
    assert type(position.source.loaded["no axes"]) is np.ndarray


class Unwritable(PositionedStream):
    def state_dict(self):
        return {"lock": threading.Lock()}


class Large(PositionedStream):
    def state_dict(self):
        return "x" * 100_000


class StartsAgain(PositionedStream):
    def __getitem__(self, index):
        if self.done == self.count:
            self.done = 0
            raise StopIteration
        return super().__getitem__(index)


@pytest.mark.parametrize(
    ("source", "reason"),
    [(Unwritable, "a lock cannot be written"), (Large, "100,000 bytes"), (StartsAgain, "read on")],
)
@pytest.mark.usefixtures("each_reader")
def test_a_position_that_cannot_be_kept_gives_no_bookmark_and_the_same_stream(source, reason):
    lane = Lane(first_fit(read(source(50), 0)))
    marks, iterator = lane.open()
    assert_same(take(iterator, 20), lane.plain(20))
    assert marks.take(iterator)[1] is None
    assert reason in marks.why_not


class Own(grain.IterDataset):
    def __iter__(self):
        return self._parent.__iter__()


class OwnMap(grain.MapDataset):
    def __len__(self):
        return len(self._parent)

    def __getitem__(self, index):
        return self._parent[index]


def shared():
    source = PositionedStream(9)
    return grain.IterDataset.mix([read(source), read(source)])


def repeated(stage):
    return x.RepeatIterDataset(stage(read(PositionedStream(9))), 3)


REFUSED = {
    "Stream has no state_dict": lambda: read(Stream(9)),
    "num_threads=1": lambda: read(PositionedStream(9), 2),
    "stage Own is not known to pass": lambda: Own(read(PositionedStream(9))),
    "stage OwnMap is not known to pass": lambda: read(
        OwnMap(grain.MapDataset.source(PositionedStream(9)))
    ),
    "stage function is not known to pass": lambda: data_loader(
        PositionedStream(9), [lambda records: records]
    ),
    "regroups": lambda: data_loader(
        PositionedStream(9), [Twice(), Tokenize(), x.PackAndBatchOperation({"tokens": LENGTH}, 2)]
    ),
    "stage RebatchIterDataset": lambda: x.RebatchIterDataset(read(PositionedStream(9)).batch(4), 2),
    "the same stream": shared,
    "WindowShuffleIterDataset lies between": lambda: repeated(window),
    "FirstFitPackIterDataset lies between": lambda: repeated(first_fit),
    "LimitIterDataset lies between": lambda: repeated(lambda rows: x.LimitIterDataset(rows, 4)),
    "FlatMapIterDataset lies between": lambda: repeated(lambda r: x.FlatMapIterDataset(r, Twice())),
    "no stream": lambda: read(range(9)),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_lane_that_is_not_covered_says_why_and_is_left_alone(reason):
    lane = Lane(REFUSED[reason]())
    marks, iterator = lane.open()
    assert not marks.available
    assert reason in " ".join([marks.why_not, *marks.rereads.values()])
    state, bookmark = marks.take(iterator)
    assert bookmark is None
    assert_same([unmarked(state)], [lane.open(plain=True)[1].get_state()])


def test_only_a_source_with_both_methods_offers_a_position():
    half = Stream(1)
    half.state_dict = dict
    offers = map(offers_position, [PositionedStream(1), Stream(1), half, [1]])
    assert list(offers) == [True, False, False, False]


class Rows(PositionedStream):
    def __iter__(self):
        return (self[0] for _ in range(self.count - self.done))


@pytest.mark.hugging_face
def test_an_iterable_with_a_position_resumes_by_grains_own_state():
    lane = Lane(first_fit(x.HFIterDataset(Rows(200))))
    marks, iterator = lane.open()
    take(iterator, 23)
    position = marks.take(iterator)
    marks, iterator = lane.open()
    marks.resume(iterator.set_state, *position)
    assert_same(take(iterator), lane.plain()[23:])


# Hugging Face


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Small datasets whose files differ in size, and end within row groups and batches."""
    root = tmp_path_factory.mktemp("data")

    def load(name, sizes, kind, first):
        files = streamed.write_files(root / name, sizes, kind, first=first, group_rows=16)
        return streamed.load(files, root)

    loaded = {
        "parquet": load("a", [70, 1, 48, 95, 33, 53], "parquet", 0),
        "json": load("b", [40, 75, 9, 66], "json", 1000),
    }
    import datasets

    def generate(spans):
        return (streamed.row(i) for span in spans for i in span)

    spans = [range(2000, 2050), range(0), range(2050, 2130)]
    loaded["generator"] = datasets.IterableDataset.from_generator(
        generate, features=loaded["json"].features, gen_kwargs={"spans": spans}
    )
    return cloudpickle.dumps(loaded)


def hf(data, make):
    import datasets
    import datasets.distributed

    return make(datasets, **cloudpickle.loads(data))


def uneven(batch, indices):
    """Its rows depend on where batches begin, and it gives more or fewer than it gets."""
    ids = [i * 1000 + indices[0] for i in batch["id"] for _ in range(i % 3)]
    return {"id": ids, "text": [streamed.row(i)["text"] for i in ids]}


def numbered(record, index):
    return {"id": record["id"] * 1000 + index}


def in_epoch(rows, epoch):
    rows.set_epoch(epoch)
    return rows


def shuffled(rows, size=20, seed=1):
    return rows.shuffle(seed=seed, buffer_size=size)


def node(d, rows, rank, world_size):
    return d.distributed.split_dataset_by_node(rows, rank, world_size)


DATASETS = {
    "parquet": lambda d, parquet, **_: parquet,
    "json": lambda d, json, **_: json,
    "generator": lambda d, generator, **_: shuffled(generator.map(numbered, with_indices=True)),
    "shuffle": lambda d, parquet, **_: shuffled(parquet),
    "shuffle_of_one": lambda d, json, **_: shuffled(json, 1),
    "shuffle_of_all": lambda d, json, **_: shuffled(json, 999),
    "shuffle_twice": lambda d, parquet, **_: shuffled(shuffled(parquet, 31), 9, 2),
    "shuffle_two_files_at_once": lambda d, parquet, **_: parquet.shuffle(
        generator=np.random.Generator(np.random.MT19937(1)),
        buffer_size=16,
        max_buffer_input_shards=2,
    ).map(numbered, with_indices=True),
    "shuffle_map_batched": lambda d, parquet, **_: shuffled(parquet).map(
        uneven, batched=True, batch_size=13, with_indices=True
    ),
    "map_batched_shuffle": lambda d, json, **_: shuffled(
        json.map(uneven, batched=True, batch_size=13, with_indices=True, drop_last_batch=True)
    ),
    "filter": lambda d, parquet, **_: (
        shuffled(parquet)
        .filter(lambda record, index: (record["id"] + index) % 3, with_indices=True)
        .filter(
            lambda batch: [i != batch["id"][0] for i in batch["id"]], batched=True, batch_size=5
        )
    ),
    "skip_take": lambda d, parquet, **_: shuffled(parquet).skip(37).take(200),
    "skip_take_rows": lambda d, generator, **_: shuffled(generator.skip(17).take(99)),
    "skip_take_tables": lambda d, parquet, **_: shuffled(parquet.skip(75).take(190)).with_format(
        "numpy"
    ),
    "arrow_map_filter": lambda d, parquet, **_: (
        shuffled(parquet)
        .with_format("arrow")
        .map(lambda table: table.slice(1), batched=True, batch_size=6)
        .filter(lambda table: table["id"].to_numpy() % 4 > 1, batched=True, batch_size=3)
        .with_format(None)
    ),
    "columns": lambda d, json, **_: (
        shuffled(json).rename_column("text", "words").select_columns(["id"])
    ),
    "node_by_files": lambda d, parquet, **_: node(d, shuffled(parquet), 1, 2),
    "node_by_rows": lambda d, parquet, **_: node(d, shuffled(parquet), 1, 4),
    "node_by_mapped_rows": lambda d, json, **_: node(
        d, json.map(numbered, with_indices=True), 2, 3
    ),
    "interleave": lambda d, parquet, json, **_: d.interleave_datasets([shuffled(parquet), json]),
    "interleave_all": lambda d, generator, json, **_: d.interleave_datasets(
        [shuffled(generator.take(30)), json], stopping_strategy="all_exhausted"
    ),
    "interleave_drawn": lambda d, parquet, json, **_: shuffled(
        d.interleave_datasets([parquet, json], [0.5, 0.5], 5, stopping_strategy="all_exhausted")
    ),
    "interleave_drawn_once": lambda d, generator, json, **_: d.interleave_datasets(
        [generator, json], [0.9, 0.1], 5, stopping_strategy="all_exhausted_without_replacement"
    ),
    "set_epoch": lambda d, parquet, **_: in_epoch(shuffled(parquet), 2),
    "repeat": lambda d, json, **_: shuffled(json).repeat(2),
    "repeat_shuffle": lambda d, json, **_: shuffled(json.repeat(2)),
    "concatenate": lambda d, json, **_: d.concatenate_datasets(
        [shuffled(json, seed=epoch) for epoch in range(2)]
    ),
}


@pytest.mark.sample("parquet", "shuffle_map_batched", "node_by_rows", "interleave_drawn")
@pytest.mark.hugging_face
@pytest.mark.parametrize("name", DATASETS)
def test_a_hugging_face_dataset_resumes(data, monkeypatch, name):
    monkeypatch.setattr(places, "INTERVAL_RECORDS", 1)
    Lane(x.HFIterDataset(hf(data, DATASETS[name]))).check(points=4, stretch=200)


@pytest.mark.sample("interleave_all", "concatenate")
@pytest.mark.hugging_face
@pytest.mark.parametrize("name", DATASETS)
def test_a_pass_has_the_same_trails_wherever_it_was_entered(data, name):
    def make(d, **parts):
        filtered = {n: rows.filter(lambda row: row["id"] % 7) for n, rows in parts.items()}
        return DATASETS[name](d, **filtered)

    def read(address, count=None):
        rows = hf_stages.Pass(hf(data, make), address)
        return [(rows.trail(), rows.address()) for _ in itertools.islice(rows, count)]

    whole = read(None)
    trails = [trail for trail, _ in whole]
    assert all(trails) and len(whole) > 20
    for row in range(0, len(whole), len(whole) // 7):
        assert [trail for trail, _ in read(whole[row][1], 60)] == trails[row:][:60]


@pytest.mark.sample(1)
@pytest.mark.hugging_face
@pytest.mark.parametrize(
    ("name", "ends"), [("parquet", [70, 71, 119]), ("repeat", [190]), ("concatenate", [190])]
)
def test_a_dataset_resumes_around_the_end_of_a_file_or_an_epoch(data, monkeypatch, name, ends):
    monkeypatch.setattr(places, "INTERVAL_RECORDS", 1)
    steps = [end + offset for end in ends for offset in (-1, 0, 1)]
    Lane(x.HFIterDataset(hf(data, DATASETS[name]))).check(points=1, stretch=100, steps=steps)


@pytest.mark.hugging_face
def test_an_interleave_resumes_at_each_step_while_an_input_starts_again(data, monkeypatch):
    def make(d, json, **_):
        parts = [json.take(3), json.skip(10).take(8)]
        return d.interleave_datasets(parts, stopping_strategy="all_exhausted")

    monkeypatch.setattr(places, "INTERVAL_RECORDS", 1)
    Lane(x.HFIterDataset(hf(data, make))).check(points=15)


@pytest.mark.sample("concat_then_split")
@pytest.mark.hugging_face
@pytest.mark.parametrize("above", ["window_pack_window", "concat_then_split", "thread_prefetch"])
def test_a_dataset_resumes_beneath_grains_stages(data, dense, above):
    rows = x.HFIterDataset(hf(data, DATASETS["shuffle_map_batched"]).take(150))
    Lane(ABOVE[above](rows)).check(points=2)


@pytest.mark.sample("batch-2")
@pytest.mark.hugging_face
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("above", ["batch", "first_fit"])
def test_a_dataset_that_grain_slices_and_repeats_resumes_in_each_epoch(data, dense, above, count):
    rows = x.HFIterDataset(hf(data, DATASETS["json"]).map(numbered, with_indices=True))
    Lane(ABOVE[above](x.RepeatIterDataset(rows, 3)), index=count - 1, count=count).check()


@pytest.mark.sample("flat_map")
@pytest.mark.hugging_face
@pytest.mark.parametrize(
    "kept_by",
    [window, lambda rows: window(window(rows)), lambda rows: x.FlatMapIterDataset(rows, Always())],
    ids=["window", "two_windows", "flat_map"],
)
def test_a_stage_that_keeps_the_first_state_resumes_in_a_later_epoch(data, dense, kept_by):
    epoch = kept_by(x.HFIterDataset(hf(data, DATASETS["json"]).take(20)))
    epochs = x.RepeatIterDataset(epoch, 3)
    Lane(epochs).check(points=1, stretch=5, steps=[21, 41])
    Lane(window(epochs, 25)).check(points=1, stretch=5, steps=[30])


@pytest.mark.hugging_face
def test_a_window_beneath_repeat_resumes_in_the_epochs_that_grain_slices_twice(data, dense):
    epoch = window(x.HFIterDataset(hf(data, DATASETS["json"])), 50).batch(20)
    Lane(x.RepeatIterDataset(epoch, 3), count=2).check(points=7)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("name", "host", "hosts"),
    [("parquet", 0, 1), ("shuffle_map_batched", 1, 2), ("concatenate", 0, 1), ("repeat", 2, 5)],
)
def test_maxtexts_source_resumes(data, dense, name, host, hosts):
    source = streamed.HFDataSource(hf(data, DATASETS[name]), host, hosts)
    assert offers_position(source)
    operations = [Tokenize(), x.PackAndBatchOperation({"tokens": LENGTH}, 2)]
    Lane(data_loader(source, operations, ahead=16)).check(points=5)


def hf_lane(rows):
    """Whichever of the two ways to read a dataset this version of grain has."""
    if hasattr(x, "HFIterDataset"):
        return Lane(x.HFIterDataset(rows).batch(100))
    return Lane(data_loader(streamed.HFDataSource(rows), [grain.transforms.Batch(100)], ahead=50))


@pytest.mark.sample("parquet")
@pytest.mark.parametrize("kind", ["parquet", "json"])
def test_the_work_of_a_resume_does_not_grow_with_the_step(tmp_path, kind):
    opened, mapped = Tally(tmp_path / "opened"), Tally(tmp_path / "mapped")
    files = streamed.write_files(tmp_path, [1000] * 24, kind, group_rows=500)
    rows = streamed.load(files, tmp_path, opened)
    rows = rows.shuffle(seed=0, buffer_size=200, max_buffer_input_shards=2)
    lane = hf_lane(rows.map(mapped.rows, batched=True))
    expected, positions = lane.run()
    assert len(mapped.drain()) == 24_000
    assert len(set(opened.drain())) == 24
    assert max(map(len, positions)) < 2000
    for step in (79, 160, 231):
        assert_same(lane.run(1, positions[step])[0], expected[step : step + 1])
        assert 0 < len(mapped.drain()) <= 3000
        assert 0 < len(opened.drain()) <= 6


@pytest.mark.sample("parquet")
@pytest.mark.parametrize("kind", ["parquet", "json"])
def test_a_resume_over_http_fetches_no_finished_file(tmp_path, kind):
    files = streamed.write_files(tmp_path, [2500] * 4, kind, group_rows=1000)
    with streamed.serve(tmp_path) as (url, fetched):
        lane = hf_lane(streamed.load([f"{url}/{f.rpartition('/')[2]}" for f in files], tmp_path))
        expected, positions = lane.plain(), lane.run()[1]
        fetched.clear()
        assert_same(lane.run(start=positions[64])[0], expected[64:])
        assert set(fetched) == {"part-002", "part-003"}


def test_a_dataset_whose_files_have_shrunk_is_cut_short(tmp_path):
    lane = hf_lane(streamed.load(streamed.write_files(tmp_path, [3000]), tmp_path))
    _, positions = lane.run()
    for size in (2300, 1500):  # After the entry point, and before it.
        streamed.write_files(tmp_path, [size])
        with pytest.raises(CutShort):
            lane.run(start=positions[25])


@pytest.mark.hugging_face
def test_plain_grain_goes_on_exactly_from_the_state_of_a_shuffled_dataset(data):
    lane = Lane(first_fit(x.HFIterDataset(hf(data, DATASETS["shuffle"]))))
    expected, positions = lane.run()
    _, plain = lane.open(plain=True)
    plain.set_state(loads(positions[31])[0])
    assert_same(take(plain), expected[31:])


@pytest.mark.hugging_face
def test_a_state_of_plain_grain_is_read_up_to_and_has_bookmarks_at_once(data):
    lane = Lane(x.RepeatIterDataset(x.HFIterDataset(hf(data, DATASETS["json"])), 2).batch(10))
    (marks, ours), (_, theirs) = lane.open(), lane.open(plain=True)
    take(theirs, 5)
    ours.set_state(theirs.get_state())
    assert_same(take(ours, 3), take(theirs, 3))
    assert_same(lane.run(start=dumps(marks.take(ours)))[0], take(theirs))


async def later(record):
    return record


def given_a_state(d, json, **_):
    json.load_state_dict(json.state_dict())
    return json


def peeked(d, json, **_):
    next(iter(json))
    return json


REFUSED_DATASETS = {
    "async": lambda d, json, **_: json.map(later),
    "Horizontally": lambda d, json, parquet, **_: d.concatenate_datasets(
        [json.select_columns("id"), parquet.select_columns("text")], axis=1
    ),
    "load_state_dict": given_a_state,
    "has not been read": peeked,
}


@pytest.mark.hugging_face
@pytest.mark.parametrize("reason", REFUSED_DATASETS)
def test_a_dataset_that_is_not_covered_says_why(data, reason):
    lane = x.RepeatIterDataset(x.HFIterDataset(hf(data, REFUSED_DATASETS[reason])), 2)
    marks, lane = assembled(lane, indexed=True)
    assert not marks.available
    assert reason in " ".join([marks.why_not, *marks.rereads.values()])


@pytest.mark.parametrize("version", ["4.8.5", "5.0.1", "6.0.0"])
def test_another_version_of_datasets_gets_no_bookmark(data, monkeypatch, version):
    lane = hf_lane(hf(data, DATASETS["json"]))
    monkeypatch.setattr("datasets.__version__", version)
    marks, _ = lane.open()
    assert not marks.available
    assert version in marks.why_not


@pytest.mark.slow
def test_a_fresh_process_resumes_and_imports_datasets_only_for_a_dataset(data, dense, tmp_path):
    source = streamed.HFDataSource(hf(data, DATASETS["shuffle_map_batched"]))
    lanes = [Lane(data_loader(PositionedStream(300))), Lane(data_loader(source))]
    jobs = [(lane.pickled, loads(lane.run(9)[1][9])) for lane in lanes]
    (tmp_path / "jobs").write_bytes(cloudpickle.dumps(jobs))
    script = """
        import pathlib, pickle, sys
        from test_bookmarks import assembled
        path, results = pathlib.Path(sys.argv[1]), []
        for pickled, position in pickle.loads(path.read_bytes()):
            assert "datasets" not in sys.modules
            lane = pickle.loads(pickled)
            marks, lane = assembled(lane)
            marks.resume((iterator := lane.__iter__()).set_state, *position)
            results.append(list(iterator))
        path.write_bytes(pickle.dumps(results))
    """
    script = (
        f"import sys; sys.path += {[str(TESTS), str(TESTS / 'pipelines/sources')]}"
        + textwrap.dedent(script)
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "jobs"], check=True)
    results = cloudpickle.loads((tmp_path / "jobs").read_bytes())
    for lane, batches in zip(lanes, results, strict=True):
        assert_same(batches, lane.plain()[9:])
