"""Reader threads are added while that helps, and never where the user has set their number."""

import gc
import threading
import time

import grain
import pytest
from support.helpers import wait_for
from support.quick import accelerate
from test_fast_path import MAIN, Logged, one_epoch, read_until, tuning

from resilient_loader.pipelines.fast.read_pool import MOST_THREADS, ReadPool, ThreadCount


def counts(size, latency, *, waited=True, reads=5000):
    """The count at each read, from a store whose latency depends on it."""
    seen = []
    for _ in range(reads):
        seen.append(size.count)
        size.saw(latency(size.count), waited=waited)
    return seen


def test_threads_are_added_up_to_the_cap_only_while_reads_are_waited_for():
    assert set(counts(ThreadCount(16, 64), lambda _: 0.005, waited=False)) == {16}
    seen = counts(ThreadCount(16, 64), lambda _: 0.005)
    assert seen == sorted(seen)
    assert seen[-1] == 64


def test_a_store_that_serves_32_at_a_time_is_seldom_asked_for_more():
    seen = counts(ThreadCount(16, 64), lambda count: max(count / 32, 1), reads=50_000)
    assert seen.count(32) > 0.95 * len(seen)


def test_threads_are_given_up_when_the_store_slows_under_them():
    size = ThreadCount(16, 64)
    counts(size, lambda _: 1)
    assert counts(size, lambda count: count / 16, reads=1000)[-1] == 16


class Fixed(ThreadCount):
    def saw(self, seconds, *, waited):
        pass


def test_threads_beyond_the_count_rest_and_all_end_on_close():
    def read(ticket):
        together.wait()
        time.sleep(0.001)
        return threading.current_thread()

    def readers(count):
        return list(map(pool.result, [pool.submit(n) for n in range(count)]))

    size, together = Fixed(4, 4), threading.Barrier(4, timeout=60)
    pool = ReadPool(read, size)
    threads = readers(4)
    size.count, together = 2, threading.Barrier(1)
    # A thread that was already waiting takes one more read before it rests.
    later = [thread.name for thread in readers(40)]
    assert max(later.count(f"grain-prefetch_{number}") for number in (2, 3)) <= 1
    pool.close()
    wait_for(lambda: not any(thread.is_alive() for thread in threads))


def test_slow_reads_get_more_threads_than_grain_s_default():
    source = Logged(10**9, lambda key: time.sleep(0.02))
    iterator = iter(accelerate(one_epoch(source), tuning(0, 1000)))
    read_until(iterator, lambda: f"grain-prefetch_{MOST_THREADS // 2 - 1}" in source.threads())
    iterator.close()


@pytest.mark.parametrize(
    ("options", "indexed"), [(grain.ReadOptions(16, 400), True), (grain.ReadOptions(), False)]
)
def test_a_stream_and_the_user_s_own_options_keep_their_threads(options, indexed):
    source = Logged(600, lambda key: time.sleep(0.005))
    assert list(accelerate(one_epoch(source, options), tuning(indexed=indexed))) == [*range(600)]
    assert source.threads() - {MAIN} == {f"grain-prefetch_{number}" for number in range(16)}


def test_a_source_that_picks_a_handle_by_its_threads_name_keeps_grains_threads():
    def pick(key):
        names.add(threading.current_thread().name)
        time.sleep(0.02)

    names, source = set(), Logged(1000, pick)
    assert list(accelerate(one_epoch(source), tuning(0, 1000))) == [*range(1000)]
    assert names == {f"grain-prefetch_{number}" for number in range(16)}


def test_a_reader_that_is_dropped_leaves_no_thread():
    source = Logged(100, lambda key: threads.add(threading.current_thread()))
    threads, iterator = (
        set(),
        iter(accelerate(one_epoch(source, grain.ReadOptions(3, 9)), tuning())),
    )
    next(iterator)
    del iterator
    gc.collect()
    wait_for(lambda: not any(thread.is_alive() for thread in list(threads)))
