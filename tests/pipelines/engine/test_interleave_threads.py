"""Which datasets of an interleave get a thread of their own."""

import threading
import time

import grain
from support.quick import Assembled
from support.stages import INLINE, ex

from resilient_loader.core.reading import ReaderOptions, RecordObserver


def threads_of_each_dataset(count, rows, before_row):
    threads = [set() for _ in range(count)]

    def dataset(number):
        def read(row):
            before_row(number, row)
            threads[number].add(threading.current_thread())
            return row

        return grain.MapDataset.range(rows).to_iter_dataset(INLINE).map(read)

    datasets = grain.MapDataset.range(count).map(dataset)
    told = ReaderOptions(index=0, count=1, fast=True, indexed=True, observer=RecordObserver())
    iterator = iter(Assembled(ex.InterleaveIterDataset(datasets, cycle_length=4), told))
    assert len(list(iterator)) == count * rows
    iterator.close()
    return threads


def test_a_slow_dataset_stays_on_its_thread_and_later_ones_get_their_own():
    first, *others = threads_of_each_dataset(8, 40, lambda *_: time.sleep(0.003))
    assert first == {threading.current_thread()}
    assert all(len(own) == 1 and own != first for own in others)


def test_the_first_rows_of_a_cycle_are_read_at_the_same_time():
    all_have_begun = threading.Barrier(4)
    threads_of_each_dataset(4, 2, lambda _, row: row or all_have_begun.wait(30))
    assert not all_have_begun.broken
