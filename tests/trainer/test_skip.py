"""`skip(n)` leaves an iterator exactly where `n` calls of `next` would."""

import json
import os
import signal

import grain
import jax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support.helpers import assert_same, plain_stream, run_script, take, worker_pid
from support.parts import INLINE, ONE_THREAD, FailsAt, Rows, Streaming, data_loader, prefetched
from support.shapes import SHAPES, jitter, not_a_third, rows

from resilient_loader import ConfigError, FastForward, Fault, Recovery
from resilient_loader.state.parsing import extras, nodes, parse


def where(iterator):
    """The state, less the kind of source that the probe found, which only a skip has needed.

    After a restore, as a long skip is, a lane that had ended finds that out again at its turn.
    """
    state = parse(iterator.get_state())
    for node in nodes(state):
        node.pop("exhausted", None)
    for extra in extras(state):
        extra.pop("checksum")
        for lane in extra.get("lanes", ()):
            lane.pop("source"), lane.pop("ended"), lane.pop("history")
            lane["milestones"] = [one.partition("/")[0] for one in lane["milestones"].split()]
    return json.dumps(state, default=str)


def check(warm, make, skips, **options):
    with warm(make(), **options) as stepping, warm(make(), **options) as skipping:
        for count in skips:
            take(stepping, count)
            skipping.skip(count)
            assert where(skipping) == where(stepping), count
            expected = jax.device_get(take(stepping, 1))
            assert_same(jax.device_get(take(skipping, 1)), expected)
        assert skipping.stats().batches <= len(skips)
        assert skipping.stats().inexact_recoveries == 0


def test_a_skip_gives_the_state_and_the_batch_of_as_many_steps(warm):
    for name, make in SHAPES.items():
        print(name)
        check(warm, make, (1, 0, 4, 1000))
    check(warm, lambda: rows(3000).filter(not_a_third), (5, 1500, 1000), workers=3)
    check(
        warm,
        lambda: rows(900).to_iter_dataset().random_map(jitter, seed=1).batch(7),
        (70, 3, 54),
        workers=2,
    )
    check(warm, lambda: data_loader(Streaming(), read=ONE_THREAD, workers=0), (20, 7))


def test_a_skip_over_an_index_reads_a_few_batches_however_far_it_goes(warm, tmp_path):
    log = tmp_path / "reads"
    dataset = grain.MapDataset.source(Rows(1000, log=log)).shuffle(seed=1).repeat().batch(2)
    for workers in (None, 2):
        log.write_text("")
        with warm(dataset, workers=workers) as iterator:
            iterator.skip(10**9)
            assert iterator.get_state()["resilient_loader"]["step"] == 10**9
            batches = take(iterator, 3)
        # A batch for each power of two, and grain's read-ahead if the reads went to threads.
        assert len(log.read_text().split()) < 40 * 500 * (workers or 1)
        assert_same(batches, [dataset[10**9 + i] for i in range(3)])


def test_a_skip_reports_progress_and_survives_a_kill_and_a_bad_record(warm, tmp_path):
    def kill_once(row):
        if row[0] == 301 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return row

    pipeline = (
        rows(900).map(kill_once).map(FailsAt({500: "segfault"})).to_iter_dataset(INLINE).batch(2)
    )
    iterator = warm(pipeline, recovery=Recovery(max_skipped_records=1))
    iterator.skip(400)
    assert next(iterator)[:, 0].tolist() == [801, 802]
    assert "SIGKILL" in warm.seen(Fault)[0].message
    assert iterator.stats().skipped_records == 1
    assert (warm.seen(FastForward)[-1].done, warm.seen(FastForward)[-1].total) == (399, 399)


def test_a_skip_that_fails_skips_nothing(warm):
    pipeline = prefetched(
        rows(400).filter(not_a_third).map(FailsAt({200: "value_error"})).to_iter_dataset(INLINE)
    )
    iterator = warm(pipeline)
    batches, worker = take(iterator, 3), worker_pid(iterator)
    with pytest.raises(ValueError, match="bad record"):
        iterator.skip(200)
    with pytest.raises(ConfigError, match="at least 0, got -1"):
        iterator.skip(-1)
    assert_same(batches + take(iterator, 9), plain_stream(pipeline, 12)[0])
    assert worker_pid(iterator) == worker


@pytest.mark.parametrize("uneven", ["stop", "pad"])
def test_a_skip_works_with_a_sharding_also_past_the_end_of_a_shard(warm, uneven):
    def factory(shard):
        return rows(60 + 20 * shard.shard_index).map(lambda row: {"row": row}).batch(2)

    sharding = NamedSharding(Mesh(jax.devices()[:1], ("data",)), PartitionSpec("data"))
    check(warm, lambda: factory, (11, 22, 100), sharding=sharding, data_shards=2, uneven=uneven)


class Counts(grain.transforms.Map):
    count = 0

    def map(self, element):
        self.count += 1
        return element + self.count


def test_a_skip_makes_every_batch_of_a_stage_that_keeps_a_count(warm):
    pipeline = rows(400).map(Counts()).to_iter_dataset(INLINE).batch(2)
    iterator = warm(pipeline)
    iterator.skip(50)
    assert_same(take(iterator, 3), plain_stream(pipeline, 53)[0][50:])
    assert iterator.stats().inexact_recoveries == 0


class Drops:
    """Gives None for some keys, in a way that its code does not show."""

    def __init__(self, keys):
        self.dropped = dict.fromkeys(keys)

    def __len__(self):
        return 3000

    def __getitem__(self, key):
        return self.dropped.get(key, key)


@pytest.mark.parametrize(
    "records",
    [
        grain.MapDataset.source(Drops(range(2, 3000, 500))),
        grain.MapDataset.source(Drops(range(100, 3000, 3))),
        grain.MapDataset.source([None if key == 777 else key for key in range(3000)]),
        grain.MapDataset.range(3000).map(lambda key: None if key == 777 else key),
    ],
    ids=["seen before", "seen on the way", "in a list", "in the code"],
)
def test_a_skip_counts_the_records_that_are_dropped_on_the_way(warm, records):
    for pipeline, workers in ((records.to_iter_dataset(INLINE).batch(4), None), (records, 2)):
        with warm(pipeline, workers=workers) as iterator:
            take(iterator, 3)
            iterator.skip(450 if workers is None else 1500)
            step = iterator.get_state()["resilient_loader"]["step"]
            assert step == (453 if workers is None else 1503)
            assert_same(take(iterator, 2), plain_stream(pipeline)[0][step : step + 2])


def test_a_none_in_a_source_that_is_sliced_in_sequence_is_not_jumped_over(warm):
    numbers = grain.MapDataset.source([None if n == 100 else n for n in range(4000)])
    workers = grain.MultiprocessingOptions(2)
    pipeline = numbers.to_iter_dataset(INLINE).batch(4).mp_prefetch(workers, sequential_slice=True)
    iterator = warm(pipeline)
    iterator.skip(200)
    assert_same(take(iterator, 4), plain_stream(pipeline, 204)[0][200:])


def test_a_loader_of_numpy_batches_never_starts_jaxs_backend(tmp_path):
    script = """
        import grain
        from jax._src import xla_bridge
        from resilient_loader import ResilientLoader

        with iter(ResilientLoader(grain.MapDataset.range(999).batch(2))) as batches:
            batches.skip(20), next(batches), batches.skip(2), batches.set_state(batches.get_state())
            print(next(batches)[0], batches.stats().batches, xla_bridge.backends_are_initialized())
    """
    assert run_script(tmp_path, script).stdout.split() == ["46", "2", "False"]
