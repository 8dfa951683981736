"""A mixture of files names its bad data, and gets past it if it is allowed to."""

import json
import os
import signal
from pathlib import Path

import grain
import pyarrow.parquet
import pytest
from support import mixture, streamed
from support.helpers import assert_same, plain_stream, strike, take, wait_for, worker_pid
from support.mixture import FIRST, GROUP, ROWS, Mixture, ids_in
from support.parts import INLINE, ONE_THREAD, prefetched
from support.streamed import PositionedStream, Stream

from resilient_loader import ConfigError, Fault, Recovery, Skipped, WorkerFailedError

x = grain.experimental
BAD = frozenset({17, FIRST["web"] + 130, FIRST["logs"] + 45})
QUICK = {"max_attempts": 2, "retry_for": 0.3}
pytestmark = [pytest.mark.keeps_sockets, pytest.mark.shares(recovery=Recovery(**QUICK))]


@pytest.fixture
def files(tmp_path):
    return Mixture(mixture.write(tmp_path))


def disturbed(warm, make, count, recovery, **options):
    """The batches of a run that is killed and resumed after it has met the bad data."""
    iterator = warm(make(), recovery=recovery, **options)
    batches = take(iterator, count // 2)
    strike(iterator, worker_pid(iterator), signal.SIGKILL)
    batches += take(iterator, count // 4)
    state, iterator = json.dumps(iterator.get_state()), warm(make(), recovery=recovery, **options)
    iterator.set_state(state)
    return batches + take(iterator, count - len(batches)), iterator.stats()


@pytest.mark.sample(0)
@pytest.mark.parametrize(
    "decodes", ["in each file", "in each source", "after the mixture", "after the window"]
)
def test_bad_records_are_dropped_wherever_they_are_decoded(warm, files, decodes):
    files = files.but(decodes=decodes)
    expected = plain_stream(prefetched(files.but(without=BAD).build(), 2), 240)[0]
    recovery = Recovery(max_skipped_records=3, **QUICK)
    batches, stats = disturbed(warm, files.but(bad=BAD).build, 240, recovery, workers=2)
    assert_same(batches, expected)
    assert stats.skipped_records == 3 and stats.inexact_recoveries == 0
    web, logs = files.paths["web"], files.paths["logs"]
    keys = {"17 of source code", f"10 of {web[1]}", f"45 of {logs[0]}"}
    assert {event.key for event in warm.seen(Skipped)} == keys


@pytest.mark.hugging_face
def test_a_record_of_a_hugging_face_stream_that_segfaults_is_dropped(warm, files):
    files, bad = files.but(weights=(("books", 1), ("web", 1))), frozenset({FIRST["books"] + 4})
    expected = plain_stream(files.but(without=bad).build(), 48)[0]
    recovery = Recovery(max_skipped_records=1, **QUICK)
    batches, stats = disturbed(warm, files.but(bad=bad).build, 48, recovery)
    assert_same(batches, expected)
    assert stats.skipped_records == 1


@pytest.mark.sample(0, 3)
@pytest.mark.parametrize("kind", [Stream, PositionedStream])
@pytest.mark.parametrize("read", [INLINE, ONE_THREAD])
def test_a_record_of_a_streaming_source_is_dropped(warm, kind, read):
    def make(bad=(), without=()):
        rows = grain.MapDataset.source(kind(10**6)).filter(lambda row: row["id"] not in without)
        rows = rows.map(lambda row: mixture.decode(row, bad)).to_iter_dataset(read)
        return mixture.PACKERS["first fit"](rows).batch(2)

    bad = {row["id"] for row in take(map(kind(99).__getitem__, range(99)), 40)[20::19]}
    recovery = Recovery(max_skipped_records=2, **QUICK)
    batches, stats = disturbed(warm, lambda: make(bad), 40, recovery)
    assert_same(batches, plain_stream(make(without=bad), 40)[0])
    assert stats.skipped_records == 2


def spoil(files, name, number=1):
    """Returns the ids that can no longer be read. Size and time stay, as in a bucket."""
    path = Path(files.paths[name][number])
    data, first = bytearray(path.read_bytes()), FIRST[name] + number * ROWS
    if name == "web":
        group = pyarrow.parquet.ParquetFile(path).metadata.row_group(1).column(0)
        start = group.dictionary_page_offset
        data[start : start + 60], good = b"\xff" * 60, GROUP
    elif name == "logs":
        data, good = data[: 22 * 50 + 5], 50
    else:
        data, good = data[:50], 0
    path.write_bytes(data)
    return frozenset(range(first + good, first + ROWS))


def notes_of(error):
    return " ".join(error.value.__notes__)


@pytest.mark.parametrize(("name", "row"), [("web", GROUP), ("logs", 50)])
def test_an_error_names_the_source_the_file_and_the_row(warm, files, name, row):
    spoil(files, name)
    with pytest.raises((OSError, ValueError)) as caught:
        take(warm(files.build()), 200)
    assert f"source {name!r}, file {files.paths[name][1]}, row {row}." in notes_of(caught)
    assert "max_skipped_files" in notes_of(caught)


def test_a_transforms_error_names_the_file_of_an_array_record(warm, files):
    with pytest.raises(ValueError, match="decoded") as caught:
        take(warm(files.but(bad={ROWS + 1}, decodes="after the mixture").build()), 200)
    assert f"source 'code', file {files.paths['code'][1]}, row 1." in notes_of(caught)


@pytest.mark.hugging_face
def test_a_hugging_face_file_is_named(warm, files):
    pipeline = files.but(weights=(("books", 1), ("web", 1))).build()
    spoil(files, "books")
    with pytest.raises(ValueError) as caught:
        take(warm(pipeline), 200)
    assert f"source 'books', file {files.paths['books'][1]}" in notes_of(caught)
    assert "max_skipped_files" in notes_of(caught)


def test_a_bad_file_loses_only_its_unread_rest(warm, files):
    lost = spoil(files, "web") | spoil(files, "logs", 2)
    recovery = Recovery(max_skipped_files=2, **QUICK)
    batches, stats = disturbed(warm, files.build, 240, recovery, workers=2)
    assert (stats.skipped_files, stats.skipped_records) == (2, 0)
    assert {e.key for e in warm.seen(Skipped)} == {files.paths["web"][1], files.paths["logs"][2]}
    with pytest.raises(WorkerFailedError, match="2 files always fail, and max_skipped_files is 1"):
        take(warm(files.build(), recovery=Recovery(max_skipped_files=1, **QUICK)), 240)
    mixture.write(Path(files.paths["code"][0]).parent)
    assert_same(batches, plain_stream(prefetched(files.but(without=lost).build(), 2), 240)[0])


@pytest.mark.sample(0)
@pytest.mark.parametrize("name", ["code", "web"])
def test_a_file_that_is_gone_is_skipped_once_the_time_is_up(warm, files, name):
    pipeline, first = files.build(), FIRST[name] + ROWS
    lost = frozenset(range(first, first + ROWS))
    expected = plain_stream(files.build(), 100)[0]
    os.remove(files.paths[name][1])
    batches = take(warm(pipeline, recovery=Recovery(max_skipped_files=1, **QUICK)), 200)
    seen = {one for batch in batches for row in ids_in(batch) for one in row}
    assert seen >= {one for batch in expected for row in ids_in(batch) for one in row} - lost
    assert not seen & lost and len(warm.seen(Skipped)) == 1


def test_an_outage_uses_no_skip_up(warm, files):
    pipeline, folder = files.build(), Path(files.paths["web"][0]).parent
    expected = plain_stream(files.build(), 60)[0]
    os.rename(files.paths["web"][1], away := folder / "away")
    (iterator := warm(pipeline, recovery=Recovery(max_skipped_files=99))).start_prefetch()
    wait_for(lambda: len(warm.seen(Fault)) > 5)
    os.rename(away, files.paths["web"][1])
    assert_same(take(iterator, 60), expected)
    assert not warm.seen(Skipped)


@pytest.mark.sample(0)
@pytest.mark.parametrize("name", ["web", "code"])
def test_a_source_that_is_away_for_good_is_an_error_and_no_skip(warm, files, name):
    pipeline = files.build()
    for path in files.paths[name]:
        os.remove(path)
    with pytest.raises((FileNotFoundError, RuntimeError)):
        next(warm(pipeline, recovery=Recovery(max_skipped_files=99, **QUICK)))
    assert not warm.seen(Skipped)


def test_a_crash_names_its_record_without_skipping(warm, tmp_path):
    (path,) = streamed.write_files(tmp_path, [50])
    rows = x.ParquetIterDataset(path).map(lambda row: mixture.decode(row, {22})["tokens"][0])
    with pytest.raises(WorkerFailedError, match=f"record 22 of {path}.*max_skipped_records"):
        take(warm(rows.batch(5)))


def test_one_source_of_a_map_dataset_mixture_does_not_vouch_for_another(warm, files):
    paths = files.paths["code"]
    parts = [grain.sources.ArrayRecordDataSource(half) for half in (paths[:2], paths[2:])]
    rows = grain.MapDataset.mix([grain.MapDataset.source(part).repeat() for part in parts])
    for path in paths[2:]:
        os.remove(path)
    recovery = Recovery(max_skipped_files=99, max_skipped_records=99, **QUICK)
    with pytest.raises(RuntimeError, match="code-2"):
        next(warm(rows.map(int).to_iter_dataset().batch(8), recovery=recovery))
    assert not warm.seen(Skipped)


def test_a_file_counts_once_however_many_data_shards_meet_it(warm, files):
    def factory(shard):
        rows = grain.MapDataset.source(source)[shard.shard_index :: shard.shard_count]
        return rows.map(int).to_iter_dataset().batch(10)

    source = grain.sources.ArrayRecordDataSource(files.paths["code"])
    os.remove(files.paths["code"][1])
    iterator = warm(factory, data_shards=2, recovery=Recovery(max_skipped_files=1, **QUICK))
    assert len(take(iterator)) == 18 and iterator.stats().skipped_files == 1


class RaisesAtFive(PositionedStream):
    def __getitem__(self, key):
        if (row := super().__getitem__(key))["id"] == 5:
            raise ValueError("it cannot be parsed")
        return row["id"]


def test_a_record_that_a_stream_raises_for_is_dropped_unless_the_stream_is_repeated(warm):
    rows = grain.MapDataset.source(RaisesAtFive(40)).to_iter_dataset(INLINE)
    everything = grain.MapDataset.source(PositionedStream(40)).to_iter_dataset(INLINE)
    recovery = Recovery(max_skipped_records=1, **QUICK)
    assert take(warm(rows, recovery=recovery)) == [r["id"] for r in everything if r["id"] != 5]
    with pytest.raises(ConfigError, match="may not rewind"):
        next(warm(x.RepeatIterDataset(rows), recovery=recovery))
