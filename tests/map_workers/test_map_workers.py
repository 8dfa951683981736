"""Map workers on this host, as real processes."""

import functools
import os
import re
import signal
import sys
import time

import grain
import pytest
from support import heavy, tables
from support.heavy import numbers, slow, until_elsewhere, where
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
from support.stages import Splits, document, ex

from resilient_loader import (
    ConfigError,
    Fault,
    FaultKind,
    Recovery,
    ResilientLoader,
    Skipped,
    WorkerFailedError,
)

pytestmark = pytest.mark.keeps_sockets


def map_pids(iterator, count):
    def find():
        pids = [one.pid for one in iterator.stats().map_workers]
        return len(pids) == count and all(map(is_alive, pids)) and pids

    return wait_for(find, f"{count} map workers")


class Slow(grain.transforms.RandomMap):
    def __init__(self, folder):
        self.flag = str(folder / "elsewhere")

    def random_map(self, number, rng):
        if heavy.is_map_worker():
            open(self.flag, "w").close()
        return slow(number) + int(rng.integers(100))


def mixture(folder):
    paths = grain.MapDataset.source(tables.write(folder, [300] * 4))
    sources = {"files": tables.interleaved(paths, cycle_length=2), "range": numbers(count=900)}
    rows = ex.WindowShuffleIterDataset(
        grain.IterDataset.mix(sources, {"files": 2, "range": 1}), window_size=50, seed=0
    )
    pieces = ex.FlatMapIterDataset(rows.random_map(Slow(folder), seed=1).filter(bool), Splits())
    return ex.ConcatThenSplitIterDataset(pieces.map(document), length_struct={"tokens": 9}).batch(4)


def indexed(folder):
    return (
        grain.MapDataset.range(1200).shuffle(seed=1).random_map(Slow(folder), seed=1).filter(bool)
    )


def data_loader(folder):
    return grain.DataLoader(
        data_source=range(1200),
        sampler=grain.samplers.IndexSampler(1200, shuffle=True, seed=1, num_epochs=1),
        operations=[Slow(folder), grain.transforms.Batch(8)],
    )


def elastic(folder):
    rows = grain.MapDataset.range(1200).random_map(Slow(folder), seed=1)
    return ex.ElasticIterator(rows, 8, grain.sharding.NoSharding())


@pytest.mark.sample("data_loader")
@pytest.mark.parametrize("build", [mixture, indexed, data_loader, elastic])
def test_the_batches_and_the_states_are_those_without_map_workers(warm, tmp_path, build):
    with warm(build(tmp_path)) as iterator:
        batches, states = zip(*((one, iterator.get_state()) for one in iterator), strict=True)
    assert_same(list(batches), plain_stream(build(tmp_path))[0])
    with warm(build(tmp_path), map_workers=2) as iterator:
        iterator.start_prefetch()
        map_pids(iterator, 2)
        for step, (batch, state) in enumerate(zip(batches, states, strict=True)):
            assert_same([next(iterator)], [batch])
            assert iterator.get_state() == state, step
    assert (tmp_path / "elsewhere").exists()
    with warm(build(tmp_path), map_workers=1) as iterator:
        iterator.set_state(states[len(states) * 2 // 3])
        assert_same(list(iterator), list(batches[len(states) * 2 // 3 + 1 :]))


def test_workers_that_a_state_has_no_lanes_for_become_map_workers(warm):
    with warm(numbers(where), workers=2) as iterator:
        seen, state = [n for n, _ in take(iterator, 10)], iterator.get_state()
    with warm(numbers(where), workers=4) as iterator:
        iterator.set_state(state)
        seen += until_elsewhere(iterator)
        map_pids(iterator, 2)
        assert [one.index for one in iterator.stats().map_workers] == [0, 1]
    assert seen == list(range(len(seen)))


@pytest.mark.sample(0)
@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("crash", FaultKind.DIED, "died of SIGSEGV.*strikes_once"),
        ("hang", FaultKind.STALLED, "stalled for 3 s.*strikes_once"),
        ("leak", FaultKind.MEMORY, "above worker_memory_limit"),
    ],
)
def test_a_map_worker_that_fails_costs_only_its_run(warm, tmp_path, fault, kind, words):
    rows = numbers(functools.partial(heavy.strikes_once, tmp_path / "flag", fault), where)
    recovery = Recovery(stall_timeout=3 if fault == "hang" else 300, worker_memory_limit=200 << 20)
    with warm(rows, map_workers=2, recovery=recovery) as iterator:
        seen, lane, before = until_elsewhere(iterator), worker_pid(iterator), map_pids(iterator, 2)
        (tmp_path / "flag").touch()
        while not warm.seen(Fault):
            seen.append(next(iterator)[0])
        seen += [number for number, _ in take(iterator, 1500)]
        wait_for(lambda: len({*before, *map_pids(iterator, 2)}) == 3)
        assert worker_pid(iterator) == lane and sum(map(is_alive, before)) == 1
        assert sum(one.restarts for one in iterator.stats().map_workers) == 1
    assert seen == list(range(len(seen)))
    (event,) = warm.seen(Fault)
    assert event.kind is kind and re.search(f"a map worker of worker 0 .*{words}", event.message)


@pytest.mark.sample("the lane")
@pytest.mark.parametrize("victim", ["the lane", "the template"])
def test_the_stream_goes_on_and_a_stopped_map_worker_is_not_left_behind(warm, victim):
    with warm(numbers(where), map_workers=2) as iterator:
        seen, (stopped, other) = until_elsewhere(iterator), map_pids(iterator, 2)
        if victim == "the lane":
            os.kill(stopped, signal.SIGSTOP)
            strike(iterator, worker_pid(iterator), signal.SIGKILL)
        else:
            strike(iterator, template_pid(iterator), signal.SIGKILL)
            os.kill(stopped, signal.SIGKILL), os.kill(other, signal.SIGKILL)
        wait_for(lambda: not is_alive(stopped) and not is_alive(other))
        seen += [number for number, _ in take(iterator, 3000)] + until_elsewhere(iterator)
        pids = map_pids(iterator, 2)
    assert seen == list(range(len(seen))) and not any(map(is_alive, pids))


@pytest.mark.sample("crash-1")
@pytest.mark.parametrize("skips", [0, 1])
@pytest.mark.parametrize("fault", ["crash", "raise"])
def test_a_bad_record_is_named_and_can_be_skipped(warm, tmp_path, fault, skips):
    rows = numbers(functools.partial(heavy.is_bad, tmp_path, fault), where)
    recovery = Recovery(max_skipped_records=skips, max_attempts=2)
    with warm(rows, map_workers=4, recovery=recovery) as iterator:
        seen = until_elsewhere(iterator)
        (tmp_path / str(bad := len(seen) + 6000)).touch()
        if skips:
            seen += [number for number, _ in take(iterator, 6100)]
            assert seen == [n for n in range(len(seen) + 1) if n != bad]
        else:
            with pytest.raises((KeyError, WorkerFailedError)) as raised:
                seen.extend(number for number, _ in iterator)
            assert seen == list(range(bad))
            assert isinstance(raised.value, KeyError) == (fault == "raise")
            raised.match(f"record {bad}")
            assert "is_bad" in f"{raised.value} {raised.value.__cause__}"
    assert any("a map worker" in one.message for one in warm.seen(Fault)) == (fault == "crash")


class Counts:
    def __init__(self, first):
        self.first, self.count = first, 0

    def __call__(self, number):
        self.count += number >= self.first
        return slow(self.count), heavy.is_map_worker()


def test_code_that_keeps_state_stays_in_the_lane_and_the_user_is_told(warm, caplog):
    with warm(numbers(Counts(0)), map_workers=2) as iterator:
        iterator.start_prefetch()
        map_pids(iterator, 2)
        assert take(iterator, 300) == [(n + 1, False) for n in range(300)]
    assert any(
        "does not use its map workers" in text and "'count'" in text
        for text in loader_warnings(caplog)
    )


def test_a_light_chain_stays_in_the_lane(warm):
    with warm(numbers(abs).batch(100).map(lambda _: os.getpid()), map_workers=1) as iterator:
        iterator.start_prefetch()
        map_pids(iterator, 1)
        assert set(take(iterator, 300)) == {worker_pid(iterator)}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"map_workers": -1}, "at least 0"),
        ({"map_workers": "many"}, "'auto'"),
        ({"map_workers": 10**6}, "the limit is 1024"),
        ({"ray_options": {}}, "needs a number of map_workers"),
        ({"map_workers": 2, "ray_options": {"address": "local"}}, "a running cluster"),
        ({"map_workers": 2, "ray_options": {"lifetime": "detached"}}, "cannot have"),
        ({"map_workers": 2, "ray_options": {}}, r"resilient-loader\[ray\]"),
    ],
)
def test_bad_options_are_refused(monkeypatch, options, words):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ConfigError, match=words):
        ResilientLoader(numbers(), **options)


def test_a_skip_beneath_a_chain_enters_the_state_at_its_own_step(warm, tmp_path):
    (tmp_path / "900").touch()
    bad = numbers(functools.partial(heavy.is_bad, tmp_path, "raise"), count=1000)
    rows, found = ex.LimitIterDataset(bad, 9999).map(slow).batch(10), []
    for count in (0, 2):
        with warm(rows, map_workers=count, recovery=Recovery(max_skipped_records=1)) as iterator:
            found.append([iterator.get_state() for _ in iterator])
    assert found[0] == found[1] and [event.step for event in warm.seen(Skipped)] == [90, 90]


def never(number):
    return time.sleep(0.4)


@pytest.mark.slow
def test_a_slow_filter_that_drops_everything_is_still_a_stall(warm):
    rows = numbers().filter(lambda n: slow(n) < 400 or never(n))
    recovery = Recovery(stall_timeout=1, max_attempts=1)
    iterator = warm(rows, map_workers=4, recovery=recovery)
    with iterator, pytest.raises(WorkerFailedError, match="stalled"):
        list(iterator)
