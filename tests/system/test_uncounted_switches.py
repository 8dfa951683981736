"""Slow reads go to threads also where the kernel counts no context switches."""

import threading
import time

import grain
import pytest
from support.helpers import take

from resilient_loader import ResilientLoader
from resilient_loader.system import kernel


@pytest.mark.parametrize("count", [0, 7])
def test_slow_reads_go_to_threads_though_the_count_stands_still(count):
    class Remote:
        def __len__(self):
            return 1000

        def __getitem__(self, key):
            kernel.voluntary_switches = lambda: count
            time.sleep(0.003)
            return key, threading.current_thread() is not threading.main_thread()

    with iter(ResilientLoader(grain.MapDataset.source(Remote()).to_iter_dataset())) as iterator:
        keys, threaded = zip(*take(iterator, 200), strict=True)
    assert keys == tuple(range(200))
    assert not all(threaded)
    assert sum(threaded) > 100
