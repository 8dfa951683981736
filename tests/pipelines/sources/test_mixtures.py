"""A mixture of files resumes at once, names its records, and counts each source."""

import itertools
import json
import signal

import grain
import pytest
from support import mixture, streamed
from support.helpers import assert_same, loader_warnings, plain_stream, strike, take, worker_pid
from support.mixture import FIRST, ROWS, Mixture, ids_in
from support.parts import INLINE, ONE_THREAD, Rows, prefetched
from support.streamed import PositionedStream, Stream, Tally

from resilient_loader import ConfigError, FastForward, plain_state

x = grain.experimental
pytestmark = pytest.mark.keeps_sockets
WITH_BOOKS = (("code", 1), ("web", 2), ("logs", 1), ("books", 0.2))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return Mixture(mixture.write(tmp_path_factory.mktemp("mixture")))


def kill_and_resume(warm, make, expected, **options):
    """Returns the iterator that resumed."""
    iterator, third = warm(make(), **options), len(expected) // 3
    batches = take(iterator, third)
    strike(iterator, worker_pid(iterator), signal.SIGKILL)
    batches += take(iterator, third)
    state, iterator = json.dumps(iterator.get_state()), warm(make(), **options)
    iterator.set_state(state)
    assert_same(batches + take(iterator, len(expected) - len(batches)), expected)
    assert iterator.stats().inexact_recoveries == 0
    return iterator


@pytest.mark.hugging_face
@pytest.mark.sample(0)
@pytest.mark.parametrize("packer", ["split", "first fit"])
def test_a_mixture_with_hugging_face_resumes_with_no_fast_forward(warm, files, packer):
    make = files.but(weights=WITH_BOOKS, packer=packer).build
    iterator = kill_and_resume(warm, make, plain_stream(make(), 150)[0])
    assert not warm.seen(FastForward) and not iterator.stats().resume_fast_forwards


def interleaved(make, *, listed):
    parts = list(map(make, range(5))) if listed else grain.MapDataset.range(5).map(make)
    rows = x.WindowShuffleIterDataset(
        x.InterleaveIterDataset(parts, cycle_length=2), window_size=11, seed=0
    )
    return rows.map(lambda row: row["id"]).batch(7)


def positioned(number):
    return grain.MapDataset.source(PositionedStream(40 + number)).to_iter_dataset(INLINE)


@pytest.mark.parametrize("listed", [True, False])
def test_an_interleave_carries_the_bookmarks_of_streams_with_a_state_dict(warm, listed):
    def make():
        return interleaved(positioned, listed=listed)

    kill_and_resume(warm, make, plain_stream(make())[0])
    assert not warm.seen(FastForward)


@pytest.mark.hugging_face
@pytest.mark.sample(0)
@pytest.mark.parametrize("listed", [True, False])
def test_an_interleave_carries_the_bookmarks_of_hugging_face_streams(warm, files, tmp_path, listed):
    rows = streamed.load(files.paths["books"][:1], tmp_path)

    def make():
        def shuffled(seed):
            return x.HFIterDataset(rows.shuffle(seed=seed, buffer_size=20))

        return interleaved(shuffled, listed=listed)

    kill_and_resume(warm, make, plain_stream(make())[0])
    assert not warm.seen(FastForward)


def test_one_stream_that_an_interleave_reads_twice_is_not_trusted_to_its_bookmarks(warm):
    # grain's threads race for its records, so there is no reference to compare the batches with.
    source = grain.MapDataset.source(PositionedStream(300))[:40]
    parts = grain.MapDataset.range(5).map(lambda _: source.to_iter_dataset(INLINE))
    iterator = warm(x.InterleaveIterDataset(parts, cycle_length=1).map(lambda row: row["id"]))
    take(iterator, 50)
    assert iterator.stats().resume_fast_forwards


class Forgetful(grain.IterDataset):
    """Its iterator's state says nothing."""

    def __iter__(self):
        return ForgetfulIterator()


class ForgetfulIterator(grain.DatasetIterator):
    def __init__(self):
        super().__init__()
        self.rows = map(streamed.row, itertools.count(7000))

    def __next__(self):
        return next(self.rows)

    def get_state(self):
        return {}

    def set_state(self, state):
        pass


NO_BOOKMARK = {
    "keyless": lambda: grain.MapDataset.source(Stream(10**6)).to_iter_dataset(ONE_THREAD),
    "own iterator": Forgetful,
}


@pytest.mark.parametrize("kind", NO_BOOKMARK)
def test_a_stream_with_no_bookmark_is_read_again_alone(warm, tmp_path, caplog, kind):
    indexed, later = Tally(tmp_path / "indexed"), Tally(tmp_path / "later")

    def note(row):
        later.add(row["id"])
        return row["id"]

    def make():
        table = grain.MapDataset.source(Rows(10**5, log=str(tmp_path / "indexed")))
        table = table.map(lambda row: streamed.row(int(row[0]))).to_iter_dataset(INLINE)
        rows = grain.IterDataset.mix(
            {"table": table, "rare": NO_BOOKMARK[kind]()}, {"table": 30, "rare": 1}
        )
        return x.WindowShuffleIterDataset(rows.map(note), window_size=20, seed=0).batch(10)

    expected, states = plain_stream(make(), 300)
    state = (iterator := kill_and_resume(warm, make, expected[:270])).get_state()
    assert plain_state(state) == states[270]
    iterator.close()
    indexed.drain(), later.drain()
    (iterator := warm(make())).set_state(state)
    assert_same(take(iterator, 30), expected[270:])
    assert len(later.drain()) < 1500 and len(indexed.drain()) < 1500  # of 3,000
    (told,) = [text for text in loader_warnings(caplog) if "fast-forwards" in text]
    assert "'rare' alone" in told and iterator.stats().resume_fast_forwards


def test_a_few_batches_are_skipped_without_a_replay(warm):
    def make():
        return NO_BOOKMARK["keyless"]().map(lambda row: row["id"]).batch(5)

    iterator, expected = warm(make()), plain_stream(make(), 100)[0]
    take(iterator, 50)
    pid = worker_pid(iterator)
    iterator.skip(1)
    iterator.skip(40)
    assert_same(take(iterator, 9), expected[91:])
    assert worker_pid(iterator) == pid and iterator.stats().batches == 59


def id_by_key(files, key):
    number, key = key
    name = sorted(dict(files.weights))[number]
    if name == "code":
        return key
    return FIRST[name] + files.paths[name].index(key[0]) * ROWS + key[1]


@pytest.mark.sample(0, 2)
@pytest.mark.parametrize("packer", ["split", "first fit", "best fit"])
def test_record_keys_name_the_file_and_the_row(warm, files, packer):
    iterator = warm(files.but(packer=packer).build(), workers=2)
    for steps in (1, 1, 37):
        batch = take(iterator, steps)[-1]
        keys = iterator.record_keys()
        assert [[id_by_key(files, key) for key in row] for row in keys] == ids_in(batch)


def test_a_streams_key_is_its_number_and_costs_the_others_nothing(warm):
    numbers = grain.MapDataset.range(500, 900).shuffle(seed=0).to_iter_dataset()
    streams = [make().map(lambda row: row["id"]) for make in NO_BOOKMARK.values()]
    iterator = warm(grain.IterDataset.mix([numbers, *streams]).batch(3))
    batch = take(iterator, 21)[-1]
    assert iterator.record_keys() == [(0, batch[0]), (1, 20), (2, 20)]


def test_each_source_is_counted_across_restarts(warm, files):
    make = files.but(packer="none", window=0).build
    expected = plain_stream(prefetched(make(), 2), 60)[0]
    stats = kill_and_resume(warm, make, expected, workers=2).stats()
    assert [(s.name, s.records) for s in stats.sources] == [
        ("code", 60),
        ("logs", 60),
        ("web", 120),
    ]
    assert stats.as_dict()["source_web/records"] == 120


def test_the_sources_of_a_mixed_map_dataset_are_counted(warm):
    parts = [grain.MapDataset.range(50).repeat(), grain.MapDataset.source([-1] * 9).repeat()]
    iterator = warm(grain.MapDataset.mix(parts, [3, 1]).batch(8))
    take(iterator, 10)
    iterator.skip(1000)
    found = [(source.name, source.records) for source in iterator.stats().sources]
    assert found == [("RangeMapDataset", 6060), ("list", 2020)]


def test_a_worker_with_no_files_gets_a_clear_error(warm, files):
    rows = x.InterleaveIterDataset(
        grain.MapDataset.source(files.paths["web"])
        .filter(files.paths["web"][::2].__contains__)
        .map(x.ParquetIterDataset),
        cycle_length=1,
    )
    with pytest.raises(ConfigError, match="no files left for this worker"):
        take(warm(rows, workers=2))
