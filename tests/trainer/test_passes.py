"""A loader's processes serve every pass, and go when nothing needs them."""

import gc
import pickle
import signal

import grain
import psutil
import pytest
from support.helpers import (
    assert_same,
    is_alive,
    loader_warnings,
    plain_stream,
    strike,
    take,
    template_pid,
    wait_for,
    worker_pid,
)
from support.parts import INLINE, FailsAt, Keep, Rows, Streaming, data_loader, prefetched
from support.shapes import not_a_third, rows

from resilient_loader import ConfigError, Recovery, ResilientLoader, StateError
from resilient_loader.system import kernel
from resilient_loader.trainer import client


class Epochs(Rows):
    epoch = 0

    def __getitem__(self, key):
        return super().__getitem__(key) + 100 * self.epoch


@pytest.mark.cold
def test_each_pass_has_fresh_workers_and_the_pipeline_as_it_is_now():
    source = Epochs(40)
    loader, seen = ResilientLoader(grain.MapDataset.source(source).batch(2)), []
    for source.epoch in range(3):
        iterator = iter(loader)
        assert next(iterator)[0, 0] == 100 * source.epoch
        seen.append((iterator.stats().supervisor_pid, template_pid(iterator), worker_pid(iterator)))
        if source.epoch:
            assert len(list(iterator)) == 19
        del iterator
        wait_for(lambda: not is_alive(seen[-1][2]))
    assert [len(set(pids)) for pids in zip(*seen, strict=True)] == [1, 1, 3]
    assert len(pickle.loads(pickle.dumps(loader))) == 20
    loader.close()
    assert not any(map(psutil.pid_exists, seen[-1]))
    assert len(list(loader)) == 20


@pytest.mark.cold
def test_live_iterators_share_processes_until_the_last_is_closed():
    loader = ResilientLoader(rows(400).batch(2))
    one, other = iter(loader), iter(loader)
    batches = take(other, 2)
    next(one)
    supervisor = one.stats().supervisor_pid
    assert other.stats().supervisor_pid == supervisor
    strike(one, worker_pid(one), signal.SIGKILL)
    assert other.stats().restarts == 0
    one.close()
    loader.close()
    batches += take(other, 20)
    assert other.stats().supervisor_pid == supervisor
    assert_same(batches, plain_stream(rows(400).batch(2), 22)[0])
    other.close()
    assert not psutil.pid_exists(supervisor)


@pytest.mark.cold
def test_warm_processes_end_with_their_loader_after_an_idle_time_and_on_a_new_environment(
    monkeypatch,
):
    def supervisor_of_a_pass():
        iterator = iter(loader)
        assert len(list(iterator)) == 4
        return iterator.stats().supervisor_pid

    loader = ResilientLoader(rows(4))
    first = supervisor_of_a_pass()
    monkeypatch.setenv("TEST_CHANGED", "1")
    second = supervisor_of_a_pass()
    assert not psutil.pid_exists(first)
    with monkeypatch.context() as patch:
        patch.setattr(client, "_IDLE_SECONDS", 0.1)
        wait_for(lambda: not psutil.pid_exists(second))
    third = supervisor_of_a_pass()
    assert psutil.pid_exists(third)
    loader = None
    gc.collect()
    assert not psutil.pid_exists(third)


def test_len_is_the_number_of_batches_where_that_is_known():
    stream = rows(34).to_iter_dataset()
    elastic = grain.experimental.ElasticIterator(rows(35), 8, grain.sharding.ShardOptions(1, 2))
    known = [
        rows(34).batch(4),
        stream.map(abs).batch(4, drop_remainder=True),
        elastic,
        data_loader(Rows(34), workers=0, num_epochs=3),
    ]
    for pipeline in known:
        assert len(ResilientLoader(pipeline)) == len(plain_stream(pipeline)[0])
    assert len(ResilientLoader(prefetched(stream.batch(16)))) == 4  # 16, 16, 1 and 1 records
    unknown = [
        rows().repeat().batch(4),
        rows().filter(not_a_third),
        stream.filter(not_a_third),
        data_loader(Rows(8), num_epochs=None),
        data_loader(Rows(8), Keep(not_a_third)),
        data_loader(Streaming()),
        lambda shard: rows(),
    ]
    for pipeline in unknown:
        with pytest.raises(TypeError, match="no length"):
            len(ResilientLoader(pipeline))
        assert ResilientLoader(pipeline)
    assert ResilientLoader(rows(4)[:0])


@pytest.mark.parametrize("kind", ["map", "elastic"])
def test_the_configured_worker_count_wins_where_the_stream_allows(warm, kind, caplog):
    def make():
        dataset = rows(120).shuffle(seed=1)
        if kind == "map":
            return dataset.filter(not_a_third)
        return grain.experimental.ElasticIterator(dataset, 2, grain.sharding.NoSharding())

    expected, state, batches = plain_stream(make())[0], None, []
    for workers in (None, 3, "auto", 1, 4):
        with warm(make(), workers=workers) as iterator:
            if state:
                iterator.set_state(state)
            batches += take(iterator, 7)
            state = iterator.get_state()
            assert len(iterator.stats().workers) == (
                min(kernel.cores(), 16) if workers == "auto" else workers or 1
            )
            assert state["resilient_loader"]["step"] == len(batches)
    assert_same(batches, expected[:35])
    assert not loader_warnings(caplog)


def test_skipped_records_are_kept_on_another_worker_count(warm):
    pipeline, recovery = (
        rows(10).map(FailsAt({3: "kill"})).repeat(2),
        Recovery(max_skipped_records=1),
    )
    iterator = warm(pipeline, recovery=recovery)
    take(iterator, 5)
    resumed = warm(pipeline, recovery=recovery, workers=3)
    resumed.set_state(iterator.get_state())
    assert [int(row[0]) for row in resumed] == [6, 7, 8, 9, 0, 1, 2, 4, 5, 6, 7, 8, 9]
    assert (resumed.stats().skipped_records, resumed.stats().restarts) == (1, 0)


def test_auto_is_refused_where_the_count_changes_the_stream():
    for pipeline in (rows().to_iter_dataset(INLINE), data_loader(Rows(8), workers=0)):
        with pytest.raises(ConfigError, match="depends on its worker count"):
            ResilientLoader(pipeline, workers="auto")


class NamedEpochs(Epochs):
    def __repr__(self):
        return f"epoch {self.epoch}"


def test_a_state_describes_the_source_as_its_own_pass_has_it():
    source = NamedEpochs(40)
    loader = ResilientLoader(data_loader(source, workers=0))
    first = iter(loader)
    before = first.get_state()
    source.epoch = 1
    with first, iter(loader) as second:
        assert first.get_state() == before
        with pytest.raises(StateError, match="is epoch 0, and here it is epoch 1"):
            second.set_state(before)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("length", [8, 16])
def test_a_sampler_whose_length_changed_after_its_loader_was_built_is_refused(length, workers):
    sampler = grain.samplers.IndexSampler(12, num_epochs=1)
    loader = ResilientLoader(
        grain.DataLoader(data_source=Rows(16), sampler=sampler, worker_count=workers)
    )
    vars(sampler).update(vars(grain.samplers.IndexSampler(length, num_epochs=1)))
    with pytest.raises(ConfigError, match=f"had 12 records .* has {length} now; build the"):
        iter(loader)


def test_every_pass_starts_where_an_elastic_iterator_stood_when_it_was_wrapped():
    elastic = grain.experimental.ElasticIterator(rows(40), 4, grain.sharding.NoSharding())
    running = iter(elastic)
    next(running)
    loader = ResilientLoader(elastic)
    expected = take(running, 3)
    with iter(loader) as batches:
        assert_same(take(batches, 3), expected)


def test_a_seed_mismatch_shows_the_users_seeds(warm):
    one, other = (warm(rows().seed(seed).shuffle()) for seed in (41, 42))
    with pytest.raises(StateError, match=r"pipeline: its seed is 41, and here it is 42\. "):
        other.set_state(one.get_state())
