"""Sources and transforms for tests. Workers import this, so it must stay light."""

import ctypes
import os
import signal
import sys
import threading
import time
from pathlib import Path

import grain
import numpy as np

INLINE = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
ONE_THREAD = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)


class Rows:
    """Record i is `width` copies of i. With `log`, each key read is appended to that file."""

    def __init__(self, length, width=8, log=None):
        self.length, self.width, self.log = length, width, log

    def __len__(self):
        return self.length

    def __getitem__(self, key):
        if self.log:
            with open(self.log, "a") as log:
                log.write(f"{key}\n")
        return np.full(self.width, key, np.int32)

    def __repr__(self):
        return f"Rows({self.length})"


class Streaming:
    """Ignores its key, and chooses its stream by the reader thread's name."""

    def __init__(self, per_stream=10_000, delay=0.0):
        self.per_stream, self.delay, self.counts = per_stream, delay, {}

    def __len__(self):
        return 10**9

    def __getitem__(self, key):
        stream = int(threading.current_thread().name.split("_")[1])
        count = self.counts[stream] = self.counts.get(stream, -1) + 1
        if count >= self.per_stream:
            raise StopIteration
        time.sleep(self.delay)
        return np.array([stream, count], np.int64)

    def __repr__(self):
        return "Streaming()"


class Apply(grain.transforms.Map):
    def __init__(self, function):
        self.function = function

    def map(self, element):
        return self.function(element)


class Keep(grain.transforms.Filter):
    def __init__(self, function):
        self.function = function

    def filter(self, element):
        return self.function(element)


class Jitter(grain.transforms.RandomMap):
    def random_map(self, element, rng):
        return element + rng.integers(1000, size=element.shape, dtype=element.dtype)


class Split(grain.experimental.FlatMapTransform):
    max_fan_out = 3

    def flat_map(self, element):
        return [element * 10 + i for i in range(int(element[0]) % 4)]


def unseeded(element):
    return {"record": element, "noise": np.random.random(2)}


def _raise(error):
    raise error


FAULTS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "segfault": lambda: ctypes.string_at(0),
    "os_exit": lambda: os._exit(0),
    "sys_exit": lambda: sys.exit(3),
    "hang": lambda: time.sleep(3600),
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "os_error": lambda: _raise(OSError("the disk is away")),
    "value_error": lambda: _raise(ValueError("bad record")),
}


class Trap:
    """Springs once for each time that it is armed, in whichever worker gets there first."""

    def __init__(self, directory):
        self.path = Path(directory) / "armed"

    def arm(self, stage, fault):
        draft = self.path.with_name("draft")
        draft.write_text(fault)
        draft.rename(f"{self.path}.{stage}")

    @property
    def armed(self):
        return any(self.path.parent.glob("armed.*"))

    def pass_by(self, stage):
        sprung = self.path.with_name(f"sprung.{os.getpid()}.{threading.get_ident()}")
        try:
            os.rename(f"{self.path}.{stage}", sprung)
        except FileNotFoundError:
            return
        FAULTS[sprung.read_text()]()


class FailsAt(grain.transforms.Map):
    """Always meets a fault at some records of `Rows`."""

    def __init__(self, faults):
        self.faults = faults

    def map(self, element):
        if fault := self.faults.get(int(element[0])):
            FAULTS[fault]()
        return element


def data_loader(source, *operations, workers=2, batch=4, read=INLINE, shard=None, **sampler):
    """A `DataLoader` over the whole of a source: one epoch, in order, unless told otherwise."""
    sampler = {"num_epochs": 1, "seed": 7, **sampler}
    return grain.DataLoader(
        data_source=source,
        sampler=grain.samplers.IndexSampler(len(source), **sampler),
        operations=[*operations, *([grain.transforms.Batch(batch)] if batch else [])],
        worker_count=workers,
        shard_options=shard or grain.sharding.NoSharding(),
        read_options=read,
    )


def prefetched(dataset, workers=2, **options):
    return dataset.mp_prefetch(grain.MultiprocessingOptions(num_workers=workers), **options)
