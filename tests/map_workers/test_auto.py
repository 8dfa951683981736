"""`map_workers="auto"`."""

import collections
import itertools
import time

import grain
import psutil
import pytest
from support.heavy import numbers, until_elsewhere, where
from support.helpers import is_alive, wait_for

from resilient_loader.system import kernel
from resilient_loader.worker import scaling
from resilient_loader.worker.scaling import Demand, Usage


def sizes(size, looks, usage, lanes=1):
    demand = Demand(lanes)
    return [size := demand.size(size, usage(size)) for _ in range(looks)]


def test_they_double_while_the_trainer_waits_up_to_the_room_that_the_host_has():
    assert sizes(0, 7, lambda n: Usage(True, 0, n, 11 - n)) == [1, 2, 4, 8, 11, 11, 11]


@pytest.mark.parametrize(
    "usage",
    [Usage(False, 0, 0, 9), Usage(True, 0.2, 2, 9), Usage(True, 0, 0.5, 9), Usage(True, 0, 2, 0)],
)
def test_none_is_added_for_light_work_a_slow_trainer_a_busy_lane_or_a_full_host(usage):
    assert sizes(2, 5, lambda _: usage) == [2] * 5


def test_idle_ones_go_after_a_while_and_those_that_are_needed_stay():
    found = sizes(6, 60, lambda n: Usage(True, 0.6, min(n, 2.5), 9))
    assert found[:19] == [6] * 19 and found[-1] == 3


def with_a_free_host(*_):
    times = collections.namedtuple("times", "idle")
    psutil.cpu_times, kernel.cores = lambda: times(2 * time.monotonic()), lambda: 1000
    scaling._LOOK_SECONDS, scaling._SPARE_LOOKS = 0.1, 3


def test_real_ones_come_while_the_trainer_waits_and_go_when_it_pauses(warm):
    options = grain.MultiprocessingOptions(1, per_worker_buffer_size=200)
    pipeline = numbers(where).mp_prefetch(options, worker_init_fn=with_a_free_host)
    with warm(pipeline, map_workers="auto") as iterator:
        seen = until_elsewhere(iterator)
        pids = wait_for(
            lambda: (
                seen.append(next(iterator)[0]) or [one.pid for one in iterator.stats().map_workers]
            )
        )
        wait_for(lambda: not iterator.stats().map_workers and not any(map(is_alive, pids)))
        seen += [number for number, _ in itertools.islice(iterator, 500)]
        assert iterator.stats().restarts == 0
    assert seen == list(range(len(seen)))
