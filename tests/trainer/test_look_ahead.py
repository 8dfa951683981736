"""Look-ahead grows after a stall, and shrinks for huge batches, within one budget."""

import itertools
import time

import grain
import numpy as np
from support.helpers import take, wait_for

from resilient_loader import ResilientLoader
from resilient_loader.supervisor.actions import Drop, Lend
from resilient_loader.supervisor.segment_pool import SegmentPool
from resilient_loader.trainer import look_ahead
from resilient_loader.trainer.look_ahead import BUDGET_BYTES, MOST_EXTRA_BATCHES, LookAhead


class Lane(LookAhead):
    now = 1.0

    def make(self, batches=1, *, seconds=0.1, nbytes=1000, lanes=2, running_since=0.5):
        for _ in range(batches):
            self.now += seconds
            self.arrived(nbytes, lanes=lanes, running_since=running_since, now=self.now)
        return self


def test_huge_batches_get_the_user_s_buffer_and_one_more_from_the_start():
    assert Lane(3).depth == Lane(3).make(nbytes=200_000_000).depth == 2
    assert Lane(12).make(nbytes=BUDGET_BYTES).depth == 11
    assert Lane(3).make().depth == 3


def test_depth_stays_within_the_cap_and_the_budget_and_recedes_in_calm():
    small, large = Lane(3).make(), Lane(3).make(nbytes=BUDGET_BYTES // 40, lanes=4)
    for _ in range(10):
        small.deepen()
        large.deepen()
    assert (small.depth, large.depth) == (3 + MOST_EXTRA_BATCHES, 9)
    assert small.make(8000).depth == 3


def test_only_quick_and_light_batches_get_credit_for_bunches():
    assert Lane(3).make(200, seconds=0.001).depth == 16
    assert Lane(3).make(200, seconds=0.001, nbytes=10**7).depth == 3
    assert Lane(3).make(200).depth == 3


def test_start_up_and_a_replay_are_no_stalls():
    assert Lane(3).make(20).make(seconds=1).stalled
    assert not Lane(3).make(20).make(seconds=0.2).stalled
    assert not Lane(3).make(5).make(seconds=1).stalled
    lane = Lane(3).make(20)
    assert not lane.make(seconds=1, running_since=lane.now + 0.5).stalled


def test_segments_that_a_shallower_lane_leaves_unused_are_dropped():
    actions = []
    pool = SegmentPool(itertools.count(), actions, enabled=True)
    pool.grant(0)
    pool.resize(0, 100)
    pool.deliver(None, 100)
    for depth in [30, *[2] * 1100]:
        for _ in range(depth):
            pool.grant(0)
        for lend in actions[-depth:]:
            pool.deliver(lend.segment, 100)
            pool.release(lend.segment)
    made = {action.segment for action in actions if isinstance(action, Lend)} - {None}
    assert len(made) == 30
    assert len(made - {action.segment for action in actions if isinstance(action, Drop)}) == 2


def slow_at_60(number):
    time.sleep(2 if number == 60 else 0)
    return number


def test_a_lane_that_stood_full_during_another_s_stall_goes_deeper():
    numbers = grain.MapDataset.range(400).map(slow_at_60).to_iter_dataset(grain.ReadOptions(0, 0))
    with iter(ResilientLoader(numbers, workers=2)) as iterator:
        batches = take(iterator, 62)
        wait_for(lambda: iterator.stats().buffer_fill == 1)
        assert iterator.stats().workers[1].buffered >= 9
        assert batches + take(iterator) == list(range(400))


def outsize_at_300(number):
    return np.zeros(6 << 20 if number == 300 else 100, np.uint8)


def test_segments_that_one_outsize_batch_has_enlarged_count_against_the_budget(monkeypatch):
    monkeypatch.setattr(look_ahead, "BUDGET_BYTES", 32 << 20)
    rows = grain.MapDataset.range(500).map(outsize_at_300).to_iter_dataset(grain.ReadOptions(0, 0))
    with iter(ResilientLoader(rows)) as iterator:
        take(iterator, 380)
        wait_for(lambda: iterator.stats().buffer_fill == 1)
        assert iterator.stats().workers[0].buffered <= 4


def test_a_lane_that_has_ended_has_no_room_left_to_fill():
    rows = grain.MapDataset.range(100).filter(lambda n: n % 2 == 0 or n == 1)
    loader = ResilientLoader(rows.to_iter_dataset(grain.ReadOptions(0, 0)), workers=2)

    def figures():
        stats = iterator.stats()
        return [(bool(one.pid), one.buffered) for one in stats.workers], stats.buffer_fill

    with iter(loader) as iterator:
        assert next(iterator) == 0
        # A lane's worker has gone a moment before the trainer hears that it has ended.
        wait_for(lambda: figures() == ([(True, 3), (False, 1)], 1), figures)
