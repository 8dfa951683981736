"""Replays are checked: pipelines whose state is not the whole truth still go on exactly."""

import contextlib
import json
import os
import signal
import tempfile
import time

import grain
import numpy as np
import pytest
from support import streamed
from support.helpers import (
    assert_same,
    loader_warnings,
    plain_stream,
    strike,
    take,
    wait_for,
    worker_pid,
)
from support.keepers import Counts, Own
from support.parts import INLINE, ONE_THREAD, Apply, Rows, Streaming, data_loader, unseeded
from support.shapes import ragged

from resilient_loader import (
    DivergenceError,
    FastForward,
    FaultKind,
    Recovery,
    ResilientLoader,
    WorkerFailedError,
    merge_states,
    plain_state,
)
from resilient_loader.state.records import read_joined

pytestmark = pytest.mark.keeps_sockets
PROBE_READS = 8


def streaming(*operations, read=ONE_THREAD, workers=0, **source):
    return data_loader(Streaming(**source), *operations, read=read, workers=workers)


def packing():
    from grain._src.python.experimental.example_packing.packing import PackAndBatchOperation

    pack = PackAndBatchOperation({"tokens": 12}, 2)
    return data_loader(Rows(300), Apply(ragged), pack, batch=0, workers=0, read=ONE_THREAD)


def kill_a_worker_that_is_needed(iterator):
    """One that has just finished a probe is replaced anyway, and its death is no fault.

    A fault is counted before the next worker shows, so a new one with no count is such a case.
    """
    restarts, killed = iterator.stats().restarts, set()

    def has_struck():
        pid = iterator.stats().workers[0].pid
        if iterator.stats().restarts > restarts:
            return True
        if pid and pid not in killed:
            killed.add(pid)
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return False

    wait_for(has_struck, "a kill to be noticed")


def check_exact_after_any_fault(make, **options):
    expected, grain_states = plain_stream(make())
    assert len(expected) > 24
    with iter(ResilientLoader(make(), **options)) as iterator:
        batches, states = [], [iterator.get_state()]
        while len(batches) < len(expected):
            batches.append(next(iterator))
            states.append(iterator.get_state())
            if len(batches) <= 18:
                kill_a_worker_that_is_needed(iterator)
        assert_same(batches + take(iterator), expected)
        assert iterator.stats().restarts == 18
        for step in (0, 1, 2, 7, 16, len(expected) - 1, len(expected)):
            iterator.set_state(states[step])
            assert_same(take(iterator, 5), expected[step : step + 5])
        assert iterator.stats().inexact_recoveries == 0
        iterator.set_state(grain_states[9])
        from_grains = take(iterator, 3)
        strike(iterator, worker_pid(iterator), signal.SIGKILL)
        return from_grains + take(iterator), expected[9:]


@pytest.mark.parametrize("make", [lambda: streaming(per_stream=130), packing])
def test_state_that_grain_omits_is_made_again(make):
    assert_same(*check_exact_after_any_fault(make))


@pytest.mark.slow
@pytest.mark.hugging_face
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_hugging_face_stream_goes_on_exactly(tmp_path, shuffled):
    files = [str(tmp_path / f"{shard}.jsonl") for shard in range(3)]
    for shard, name in enumerate(files):
        with open(name, "w") as file:
            file.writelines(json.dumps({"id": shard * 40 + i}) + "\n" for i in range(40))

    def make():
        stream = streamed.load(files, tmp_path / "cache")
        stream = stream.shuffle(seed=1, buffer_size=16) if shuffled else stream
        return grain.experimental.HFIterDataset(stream).batch(4)

    # grain's own state lacks the shuffle buffer, and even from that the stream goes on exactly.
    assert_same(*check_exact_after_any_fault(make))


def test_hosts_that_share_a_shard_still_merge_after_one_has_recovered():
    class SaysWhetherRestored(Counts):
        restored = False

        def get_state(self):
            return {"at": self.at, "restored": self.restored}

        def set_state(self, state):
            self.at, self.restored = state["at"], True

    def factory(_):
        return Own(SaysWhetherRestored, saves=True, start=-1).batch(2)

    with iter(ResilientLoader(factory)) as iterator:
        take(iterator, 60)
        early = iterator.get_state()
        take(iterator, 50)
        undisturbed = iterator.get_state()
        iterator.set_state(early)
        take(iterator, 50)
        recovered = iterator.get_state()
        shards = [read_joined(state).shards[0] for state in (undisturbed, recovered)]
        assert plain_state(shards[0]) != plain_state(shards[1])
        iterator.set_state(merge_states([recovered, undisturbed]))
        assert next(iterator).tolist() == [220, 221]
        assert iterator.stats().inexact_recoveries == 0


def test_a_random_pipeline_goes_on_promptly_and_says_so(tmp_path, caplog):
    log = tmp_path / "reads"
    pipeline = data_loader(Rows(4000, log=log), Apply(unseeded), workers=1)
    with iter(ResilientLoader(pipeline)) as iterator:
        batches = take(iterator, 100)
        wait_for(lambda: iterator.stats().buffer_fill == 1)
        log.write_text("")
        strike(iterator, worker_pid(iterator), signal.SIGKILL)
        batches += take(iterator, 10)
        assert iterator.stats().inexact_recoveries == 1
        state = iterator.get_state()
    assert [int(row[0]) for batch in batches for row in batch["record"]] == list(range(440))
    assert len({batch["noise"].tobytes() for batch in batches}) == len(batches)
    assert len(log.read_text().split()) <= 4 * (2 + 10) + PROBE_READS + 3  # and its samples
    assert sum("inexact" in line for line in loader_warnings(caplog)) == 1

    with iter(ResilientLoader(pipeline, recovery=Recovery(on_divergence="raise"))) as iterator:
        iterator.set_state(state)
        with pytest.raises(DivergenceError, match="worker 0, at step 110"):
            next(iterator)


def test_a_stream_under_a_random_transform_keeps_its_position(caplog):
    with iter(ResilientLoader(streaming(Apply(unseeded)))) as iterator:
        take(iterator, 100)
        strike(iterator, worker_pid(iterator), signal.SIGKILL)
        after = np.concatenate([batch["record"] for batch in take(iterator, 10)])
        assert after[:, 1].tolist() == list(range(400, 440))
    assert sum("inexact" in line for line in loader_warnings(caplog)) == 1


def test_a_stream_that_threads_read_in_no_fixed_order_raises():
    with iter(ResilientLoader(streaming(read=grain.ReadOptions(4, 8), delay=0.001))) as iterator:
        take(iterator, 100)
        with pytest.raises(DivergenceError, match=r"4 threads read its stream.*num_threads=1"):
            for _ in range(10):  # threads may happen to reproduce one batch
                strike(iterator, worker_pid(iterator), signal.SIGKILL)
                take(iterator, 10)


def test_a_fast_forward_outlasts_the_stall_deadline_and_a_second_fault():
    events, moments = [], []

    def note(event):
        moments.append(time.monotonic())
        events.append(event)

    expected, _ = plain_stream(streaming(), 80)
    recovery = Recovery(stall_timeout=1, worker_memory_limit=1)
    loader = ResilientLoader(streaming(delay=0.008), recovery=recovery, on_event=note)
    with iter(loader) as iterator:
        batches = take(iterator, 60)
        strike(iterator, worker_pid(iterator), signal.SIGKILL)
        wait_for(lambda: any(isinstance(event, FastForward) for event in events))
        strike(iterator, worker_pid(iterator), signal.SIGKILL)
        assert_same(batches + take(iterator, 20), expected)
        state = iterator.get_state()
    kinds = [getattr(event, "kind", None) for event in events]
    assert kinds.count(FaultKind.DIED) == 2
    # A busy machine may cause a real stall, but none may come just after a report of progress.
    stalls = [n for n, kind in enumerate(kinds) if n and kind is FaultKind.STALLED]
    assert all(moments[n] - moments[n - 1] > 0.5 for n in stalls)
    assert set(kinds) <= {None, FaultKind.DIED, FaultKind.STALLED}
    assert events[-1].exact
    assert events[-1].seconds > 1.9

    recovery = Recovery(max_fast_forward_seconds=0.1)
    with iter(ResilientLoader(streaming(delay=0.008), recovery=recovery)) as iterator:
        iterator.set_state(state)
        with pytest.raises(WorkerFailedError, match="max_fast_forward_seconds"):
            next(iterator)


class RunningTotal(grain.transforms.Map):
    """State within a library's object, which shows only now and then."""

    def __init__(self):
        self.log = None

    def map(self, element):
        self.log = self.log or tempfile.TemporaryFile()  # noqa: SIM115 (nothing can look into it)
        self.log.write(b".")
        return element + self.log.tell() * (element[0] % 40 == 0)


def test_from_start_covers_state_that_shows_in_no_compared_batch():
    def make():
        return data_loader(Rows(200), RunningTotal(), workers=0, read=INLINE)

    expected, _ = plain_stream(make())
    with iter(ResilientLoader(make(), recovery=Recovery(replay="from_start"))) as iterator:
        take(iterator, 15)
        iterator.set_state(iterator.get_state())
        assert_same(take(iterator), expected[15:])
    with iter(ResilientLoader(make())) as iterator:
        take(iterator, 15)
        iterator.set_state(iterator.get_state())
        assert [batch.tolist() for batch in iterator] != [batch.tolist() for batch in expected[15:]]
        assert iterator.stats().inexact_recoveries == 0


def test_one_changed_stage_does_not_make_every_later_replay_inexact():
    with iter(ResilientLoader(data_loader(Rows(400), Apply(np.negative), workers=1))) as iterator:
        take(iterator, 5)
        state = iterator.get_state()
    changed = data_loader(Rows(400), Apply(np.positive), workers=1)  # no digest sees into NumPy
    with iter(ResilientLoader(changed)) as iterator:
        iterator.set_state(state)
        take(iterator, 5)
        iterator.set_state(iterator.get_state())
        assert next(iterator)[0, 0] == 40
        assert iterator.stats().inexact_recoveries == 1


def test_replay_by_state_never_fast_forwards_and_owns_up():
    events = []
    loader = ResilientLoader(streaming(), recovery=Recovery(replay="state"), on_event=events.append)
    with iter(loader) as iterator:
        take(iterator, 15)
        iterator.set_state(iterator.get_state())
        next(iterator)
    assert [event.exact for event in events] == [False]


class Counting(grain.IterDataset):
    """Counts from zero. `keeps` turns its count into a state, or is None for a stub."""

    def __init__(self, keeps):
        super().__init__()
        self.keeps = keeps

    def __iter__(self):
        return CountingIterator(self.keeps)


class CountingIterator(grain.DatasetIterator):
    def __init__(self, keeps):
        super().__init__()
        self.keeps, self.count = keeps, 0

    def __next__(self):
        self.count += 1
        return self.count - 1

    def get_state(self):
        return {"kept": {self.keeps(self.count): b"", 5: np.arange(2)}} if self.keeps else None

    def set_state(self, state):
        if self.keeps:
            (self.count,) = next(key for key in state["kept"] if key != 5)


@pytest.mark.parametrize(
    "keeps, forwards",
    [(None, True), (lambda count: (count,), False), (lambda count: frozenset([count]), True)],
)
def test_a_state_that_is_a_stub_or_not_json_still_restores_exactly(keeps, forwards):
    events = []
    with iter(ResilientLoader(Counting(keeps), on_event=events.append)) as iterator:
        take(iterator, 20)
        iterator.set_state(iterator.get_state())
        assert take(iterator, 3) == [20, 21, 22]
        strike(iterator, worker_pid(iterator), signal.SIGKILL)
        assert take(iterator, 10) == list(range(23, 33))
        assert iterator.stats().inexact_recoveries == 0
    assert any(isinstance(event, FastForward) for event in events) == forwards


def test_a_stream_in_a_dataset_that_is_made_on_demand_keeps_its_position():
    def make(_):
        return grain.MapDataset.source(Streaming()).to_iter_dataset(ONE_THREAD)

    datasets = grain.MapDataset.range(1).map(make)
    pipeline = grain.experimental.InterleaveIterDataset(datasets, cycle_length=1).map(unseeded)
    with iter(ResilientLoader(pipeline)) as iterator:
        take(iterator, 20)
        iterator.set_state(iterator.get_state())
        assert next(iterator)["record"][1] == 20
        assert iterator.stats().inexact_recoveries == 1


@pytest.mark.parametrize("cycle", [1, 2])
def test_plain_grains_state_is_found_in_a_later_one_of_interleaved_streams(cycle):
    def make():
        def file(number):
            stream = grain.MapDataset.source(Streaming(per_stream=9))
            return stream.to_iter_dataset(ONE_THREAD).map(lambda row: row + 100 * number)

        files = grain.MapDataset.range(4).map(file)
        interleaved = grain.experimental.InterleaveIterDataset(files, cycle_length=cycle)
        return grain.experimental.RepeatIterDataset(interleaved, 2)

    expected, states = plain_stream(make())
    with iter(ResilientLoader(make())) as iterator:
        for step in (4, 11, 21, 30, 40, 58):
            iterator.set_state(states[step])
            assert_same(take(iterator, 3), expected[step : step + 3])
        assert iterator.stats().inexact_recoveries == 0
