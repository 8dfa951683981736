"""Bad records cost no process, any reader's file can be skipped, and a skip outlives a move."""

import gzip
import json
import os
import signal
from pathlib import Path

import grain
import pytest
from support import streamed, tables
from support.helpers import strike, take, wait_for, worker_pid
from support.parts import INLINE
from support.tables import flat

from resilient_loader import Fault, Recovery, Skipped, WorkerFailedError

x = grain.experimental
QUICK = {"max_attempts": 2, "retry_for": 0.3}
pytestmark = [pytest.mark.keeps_sockets, pytest.mark.shares(recovery=Recovery(**QUICK))]


def is_good(number):
    return number % 10 != 7


def decode(number, *_):
    if not is_good(number):
        raise ValueError(f"record {number} is corrupt")
    return number


class Pieces(x.FlatMapTransform):
    max_fan_out = 3

    def __init__(self, first=int):
        self.first = first

    def flat_map(self, number):
        return [self.first(number), number + 1000, number + 2001]


def window(rows):
    return x.WindowShuffleIterDataset(rows, window_size=300, seed=0)


def numbers():
    return grain.MapDataset.range(400).shuffle(seed=0).repeat(2)


# Each is given a function that puts a filter in front of the stage that fails, or does not.
PLACES = {
    "in the reader": lambda keep: window(keep(numbers()).map(decode).to_iter_dataset()),
    "in a map": lambda keep: window(keep(numbers().to_iter_dataset()).map(decode)),
    "after a window": lambda keep: keep(window(numbers().to_iter_dataset())).map(decode),
    "in a random map": lambda keep: keep(numbers().to_iter_dataset()).random_map(decode, seed=1),
    "in a flat map": lambda keep: x.FlatMapIterDataset(
        keep(numbers().to_iter_dataset()), Pieces(decode)
    ),
    "in a piece": lambda keep: keep(
        x.FlatMapIterDataset(numbers().to_iter_dataset(), Pieces())
    ).map(decode),
}


@pytest.mark.parametrize("place", PLACES)
def test_records_that_raise_are_dropped_with_no_new_process(warm, place):
    expected = flat(PLACES[place](lambda rows: rows.filter(is_good)))
    pipeline = PLACES[place](lambda rows: rows).batch(8)
    batches = warm(pipeline, recovery=Recovery(max_skipped_records=1000))
    seen = take(batches, 30)
    assert batches.stats().restarts == 0 < batches.stats().skipped_records
    strike(batches, worker_pid(batches), signal.SIGKILL)
    seen += take(batches, 20)
    batches.set_state(json.dumps(batches.get_state()))
    assert flat(seen + take(batches)) == expected
    stats = batches.stats()
    assert (stats.skipped_records, stats.inexact_recoveries) == (120 if "piece" in place else 40, 0)


@pytest.mark.parametrize("place", ["in the reader", "in a map"])
def test_a_record_that_raised_only_once_stays_dropped_in_a_replay(warm, tmp_path, place):
    def once(number):
        if number == 5 and not os.path.exists(tmp_path / "raised"):
            (tmp_path / "raised").touch()
            raise ValueError("just this once")
        return number

    rows = grain.MapDataset.range(600)
    rows = (
        rows.map(once).to_iter_dataset() if "reader" in place else rows.to_iter_dataset().map(once)
    )
    batches = warm(window(rows).batch(8), recovery=Recovery(max_skipped_records=1))
    seen = take(batches, 5)
    batches.set_state(batches.get_state())
    assert sorted(flat(seen + take(batches))) == [n for n in range(600) if n != 5]
    assert batches.stats().inexact_recoveries == 0


@pytest.mark.parametrize(
    ("records", "error", "said"),
    [
        (10**6, ZeroDivisionError, "looks like a bug"),
        (9, WorkerFailedError, "no batch could be made"),
    ],
)
def test_a_bug_that_fails_every_record_stops_the_run(warm, records, error, said):
    rows = grain.MapDataset.range(records).to_iter_dataset().map(lambda n: n // 0).batch(4)
    with pytest.raises(error, match=said):
        next(warm(rows, recovery=Recovery(max_skipped_records=10**6)))
    assert not warm.seen(Skipped)


@pytest.mark.parametrize("is_in_the_reader", [False, True])
def test_so_does_one_that_fails_every_record_of_short_epochs(warm, is_in_the_reader):
    rows, fail = grain.MapDataset.range(9).repeat(), lambda n: n // 0
    rows = (
        rows.map(fail).to_iter_dataset() if is_in_the_reader else rows.to_iter_dataset().map(fail)
    )
    with pytest.raises(WorkerFailedError, match="no record left but those that were skipped"):
        next(warm(rows, recovery=Recovery(max_skipped_records=99)))


class Generated:
    rows = None

    def __len__(self):
        return 10**9

    def __getitem__(self, _):
        self.rows = self.rows or (decode(number) for number in range(99))
        return next(self.rows)


@pytest.mark.parametrize("is_in_the_reader", [False, True])
def test_a_bad_record_that_only_an_edit_brings_into_a_window_is_dropped(warm, is_in_the_reader):
    def make(keep):
        rows = grain.MapDataset.source([*map(str, range(25)), "bad", *map(str, range(26, 90))])
        rows = rows.map(int) if is_in_the_reader else rows
        rows = rows.to_iter_dataset(INLINE).map(int).filter(keep)
        batches = x.WindowShuffleIterDataset(rows, window_size=20, seed=0).batch(4)
        return warm(batches, recovery=Recovery(max_skipped_records=1))

    with make(lambda n: True) as batches:
        seen, state = flat(take(batches, 2)), json.dumps(batches.get_state())
    with make(lambda n: n % 2) as batches:
        batches.set_state(state)
        seen += flat(take(batches))
        assert batches.stats().skipped_records == 1
    assert sorted(n for n in seen if n % 2) == [n for n in range(1, 90, 2) if n != 25]


def test_a_generator_that_dies_of_its_error_does_not_look_like_the_end_of_the_data(warm):
    rows = grain.MapDataset.source(Generated()).to_iter_dataset(INLINE)
    batches = warm(rows, recovery=Recovery(max_skipped_records=9))
    assert take(batches, 7) == list(range(7))
    with pytest.raises(WorkerFailedError, match="ended right after it had raised"):
        next(batches)


@pytest.mark.parametrize("is_repeated", [False, True])
def test_a_failure_by_its_index_costs_one_record_in_one_epoch(warm, is_repeated):
    rows = grain.MapDataset.range(10).repeat(1 if is_repeated else 4).to_iter_dataset()
    rows = x.RepeatIterDataset(rows, 4) if is_repeated else rows
    rows = rows.map_with_index(lambda index, n: n + 0 // (index - 14)).batch(3)
    batches = warm(rows, recovery=Recovery(max_skipped_records=9, replay="from_start"))
    seen = take(batches, 7)
    batches.set_state(batches.get_state())
    assert flat(seen + take(batches)) == [index % 10 for index in range(40) if index != 14]
    assert batches.stats().inexact_recoveries == 0


def test_a_bug_in_the_map_of_each_short_file_stops_the_run(warm, tmp_path):
    paths = grain.MapDataset.source(tables.write(tmp_path, [30] * 6, "lines"))
    files = paths.map(lambda path: tables.Lines(path).map(lambda line: 1 // (int(line) < 1000)))
    with pytest.raises(ZeroDivisionError, match="looks like a bug"):
        take(
            warm(
                x.InterleaveIterDataset(files, cycle_length=1),
                recovery=Recovery(max_skipped_records=999),
            )
        )


class Passing(grain.IterDataset):
    def __iter__(self):
        return PassingIterator(self._parent.__iter__())


class PassingIterator(grain.DatasetIterator):
    def __next__(self):
        return next(self._parent)

    def get_state(self):
        return self._parent.get_state()

    def set_state(self, state):
        self._parent.set_state(state)


def test_a_skip_beneath_a_stage_of_the_users_hits_no_other_record_after_a_restore(warm, tmp_path):
    (path,) = tables.write(tmp_path, [60], "lines")
    rows = Passing(tables.Lines(path).map(lambda line: int(line) + 0 // (int(line) - 5))).batch(4)
    batches = warm(rows, recovery=Recovery(max_skipped_records=1))
    seen = take(batches, 6)
    batches.set_state(batches.get_state())
    assert flat(seen + take(batches)) == [n for n in range(60) if n != 5]


def test_an_error_that_pickles_without_its_notes_still_names_its_row(warm, tmp_path):
    Path(path := tables.write(tmp_path, [9], "lines")[0]).write_text("1\n{\n")
    rows = x.InterleaveIterDataset(
        grain.MapDataset.source([path]).map(tables.Lines), cycle_length=1
    )
    with pytest.raises(json.JSONDecodeError, match=f"file {path}, row 1"):
        take(warm(rows.map(json.loads)))


def test_a_missing_file_is_skipped_though_the_trial_would_read_it(warm, tmp_path):
    paths = tables.write(tmp_path, [20] * 5, "lines")
    os.remove(paths[4])
    rows = tables.interleaved(grain.MapDataset.source(paths).repeat(2), "lines").batch(5)
    assert len(flat(warm(rows, recovery=Recovery(max_skipped_files=1, **QUICK)))) == 160


def test_an_outage_of_some_records_is_waited_out(warm, tmp_path):
    def fetch(number):
        if number % 16 == 3 and not os.path.exists(tmp_path / "up"):
            raise TimeoutError("read timed out")
        return number

    rows = grain.MapDataset.range(80).map(fetch).to_iter_dataset(INLINE).batch(8)
    (
        batches := warm(rows, recovery=Recovery(max_skipped_records=5, max_attempts=2))
    ).start_prefetch()
    wait_for(lambda: len(warm.seen(Fault)) > 4)
    (tmp_path / "up").touch()
    assert flat(batches) == list(range(80))


def files(folder, kind):
    paths = grain.MapDataset.source(sorted(map(str, Path(folder).iterdir()))).repeat(2)
    return x.WindowShuffleIterDataset(
        tables.interleaved(paths, kind, 2), window_size=9, seed=0
    ).batch(5)


@pytest.mark.parametrize("kind", ["lines", "list"])
def test_any_readers_records_are_named_by_path_and_row(warm, tmp_path, kind):
    paths = tables.write(tmp_path, [20, 20], kind)
    batches = warm(files(tmp_path, kind))
    batch = take(batches, 3)[-1].tolist()
    assert batches.record_keys() == [(paths[n // 1000], n % 1000) for n in batch]
    Path(paths[1]).write_text("1000\n1001\nbroken\n")
    with pytest.raises(ValueError) as caught:
        take(warm(files(tmp_path, kind)))
    assert f"'InterleaveIterDataset', file {paths[1]}, row 2." in " ".join(caught.value.__notes__)


@pytest.mark.parametrize("kind", tables.READERS)
def test_a_first_file_that_is_broken_stays_skipped_after_the_data_has_moved(warm, tmp_path, kind):
    (old := tmp_path / "old").mkdir()
    Path(tables.write(old, [20] * 4, kind)[0]).write_bytes(b"\xff" * 9)
    recovery = Recovery(max_skipped_files=1, **QUICK)
    batches = warm(files(old, kind), recovery=recovery)
    seen, state, expected = take(batches, 3), json.dumps(batches.get_state()), take(batches)
    assert sorted(flat(seen + expected)) == sorted(
        [1000 * f + n for f in (1, 2, 3) for n in range(20)] * 2
    )
    batches = warm(files(old.rename(tmp_path / "new"), kind), recovery=recovery)
    batches.set_state(state)
    assert flat(batches) == flat(expected)
    assert (batches.stats().skipped_files, batches.stats().restarts) == (1, 0)


def test_a_state_restores_though_the_first_of_several_parquet_files_is_broken(warm, tmp_path):
    Path((paths := tables.write(tmp_path, [20] * 3))[0]).write_bytes(b"cut short")
    rows = x.ParquetIterDataset(paths).map(tables.number).batch(4)
    batches = warm(rows, recovery=Recovery(max_skipped_files=1, **QUICK))
    _, state, expected = take(batches, 3), batches.get_state(), flat(batches)
    batches.set_state(state)
    assert flat(batches) == expected


@pytest.mark.hugging_face
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_broken_shard_of_a_hugging_face_stream_is_skipped(warm, tmp_path, is_shuffled):
    paths = [tmp_path / f"{part}.jsonl.gz" for part in range(4)]
    for part, path in enumerate(paths):
        data = gzip.compress("".join(f'{{"id": {50 * part + n}}}\n' for n in range(50)).encode())
        path.write_bytes(data[:30] if part == 2 else data)
    rows = streamed.load(list(map(str, paths)), tmp_path / "cache")
    rows = x.HFIterDataset(rows.shuffle(seed=0, buffer_size=8) if is_shuffled else rows)
    batches = warm(
        rows.map(tables.number).batch(10), recovery=Recovery(max_skipped_files=1, **QUICK)
    )
    seen = take(batches, 12)
    batches.set_state(batches.get_state())
    assert sorted(flat(seen + take(batches))) == [*range(100), *range(150, 200)]
    assert [event.key for event in warm.seen(Skipped)] == [str(paths[2])]
