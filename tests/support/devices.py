"""Pipelines for the tests of global arrays, and a way to run them without worker processes.

Starting a supervisor costs seconds on every host. Tests of what happens above the host's own
stream therefore put plain grain, in this process, in its place.
"""

import dataclasses
import json
import os
import signal

import grain
import jax
import numpy as np
import pytest
from grain.sharding import ShardOptions
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from resilient_loader.core.feed import END, Item
from resilient_loader.devices import DeviceOptions, GlobalOpener
from resilient_loader.state.parsing import count, parse

NO_THREADS = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)


def record(number):
    return {"id": np.int64(number), "tokens": np.arange(8, dtype=np.int32) + 100 * number}


def records(total, rows, *, make=record, drop_remainder=False):
    """A factory whose shards take turns with the records 1 to `total`."""

    def factory(shard):
        numbers = grain.MapDataset.source(range(1, total + 1))
        own = numbers[shard.shard_index :: shard.shard_count]
        return own.map(make).batch(rows, drop_remainder=drop_remainder).to_iter_dataset(NO_THREADS)

    return factory


def given(*batches):
    return grain.MapDataset.source(batches).to_iter_dataset(NO_THREADS)


def reference(factory, shards):
    """The global batches, from plain grain in this one process."""
    streams = [factory(ShardOptions(index, shards)) for index in range(shards)]
    steps = zip(*streams, strict=False)
    return [jax.tree.map(lambda *parts: np.concatenate(parts), *step) for step in steps]


def on_mesh(shape, *spec, order=None):
    """A sharding on a "data" x "model" mesh of all devices."""
    devices = np.array(jax.devices())
    devices = devices if order is None else devices[list(order)]
    return NamedSharding(Mesh(devices.reshape(shape), ("data", "model")), PartitionSpec(*spec))


def assert_holds(batch, expected):
    """Every device of this host has its own part of `expected`."""
    assert jax.tree.structure(batch) == jax.tree.structure(expected)
    for array, whole in zip(jax.tree.leaves(batch), jax.tree.leaves(expected), strict=True):
        assert isinstance(array, jax.Array)
        assert array.shape == whole.shape
        for shard in array.addressable_shards:
            np.testing.assert_array_equal(shard.data, whole[shard.index])


def assert_stream(batches, expected):
    batches = list(batches)
    assert len(batches) == len(expected) > 0
    for batch, whole in zip(batches, expected, strict=True):
        assert_holds(batch, whole)


def assert_next_raises(batches, kind, pattern):
    with pytest.raises(kind, match=pattern):
        next(batches)


@dataclasses.dataclass(frozen=True)
class _Mark:
    step: int
    text: str
    skips = ()

    def state(self):
        return json.loads(self.text)


class _GrainFeed:
    def __init__(self, iterator):
        self._iterator = iterator
        self._item = None
        self.first_position = self._position()

    def _position(self):
        state = self._iterator.get_state()
        return _Mark(state["next_index"], json.dumps(state))

    def peek(self):
        if self._item is None:
            self._item = Item(next(self._iterator, END), self._position())
        return self._item

    def first_of_each_lane(self):
        return []

    def advance(self, item):
        self._item = None

    def start(self):
        pass

    def close(self):
        pass


class _GrainStream:
    state_is_bytes = False

    def __init__(self, pipeline, shards_here=1):
        self._pipeline = pipeline

    def open(self):
        return _GrainFeed(iter(self._pipeline))

    def restore(self, state, skip=0):
        iterator = iter(self._pipeline)
        iterator.set_state({"next_index": count(parse(state), "next_index")})
        for _ in range(skip):
            next(iterator, None)
        return _GrainFeed(iterator)


class Inline:
    """An iterator over the real `GlobalOpener`, with plain grain beneath it."""

    def __init__(self, pipeline, sharding, *, data_shards=None, uneven="stop", mask_key="valid"):
        options = DeviceOptions(
            sharding=sharding,
            data_shards=data_shards,
            uneven=uneven,
            mask_key=mask_key,
            device_prefetch=2,
        )
        self._opener = GlobalOpener(
            pipeline, is_factory=callable(pipeline), options=options, host_opener=_GrainStream
        )
        self._feed = self._opener.open()
        self._position = self._feed.first_position

    def __iter__(self):
        return self

    def __next__(self):
        item = self._feed.peek()
        self._position = item.position
        if item.batch is END:
            raise StopIteration
        self._feed.advance(item)
        return item.batch

    def start_prefetch(self):
        self._feed.start()

    def get_state(self):
        return self._position.state()

    def set_state(self, state):
        old, self._feed = self._feed, self._opener.restore(state)
        self._position = self._feed.first_position
        old.close()

    def close(self):
        self._feed.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def with_workers(factory, workers=2):
    options = grain.multiprocessing.MultiprocessingOptions(num_workers=workers)
    return lambda shard: factory(shard).mp_prefetch(options)


def data_loaders(total, rows, *, workers=1):
    """A factory of shuffling `DataLoader`s, whose states are bytes and record their shard."""

    def factory(shard):
        sampler = grain.samplers.IndexSampler(total, shard, shuffle=True, num_epochs=1, seed=7)
        return grain.DataLoader(
            data_source=grain.sources.RangeDataSource(1, total + 1, 1),
            sampler=sampler,
            operations=[_MakeRecord(), grain.transforms.Batch(rows)],
            worker_count=workers,
            read_options=NO_THREADS,
        )

    return factory


class _MakeRecord(grain.transforms.Map):
    def map(self, number):
        return record(number)


def kill(iterator, what):
    """Kill a worker or the supervisor."""
    stats = iterator.stats()
    pids = [stats.supervisor_pid] if what == "supervisor" else [w.pid for w in stats.workers]
    os.kill(next(filter(None, pids)), signal.SIGKILL)


@jax.jit
def train(weight, batch):
    """A step that sums over all hosts, and whose result depends on the order of rows and steps."""
    tokens = batch["tokens"]
    places = jax.numpy.arange(1, tokens.size + 1).reshape(tokens.shape)
    return (31 * weight + (tokens * places % 1009).sum()) % 1_000_003


def train_through_faults(iterator, expected, faults):
    """Check each batch and train on it, with the processes in `faults` killed at their steps."""
    weight = alone = 0
    for step, whole in enumerate(expected):
        if step in faults:
            restarts = iterator.stats().restarts
            kill(iterator, faults[step])
        batch = next(iterator)
        assert_holds(batch, whole)
        weight, alone = int(train(weight, batch)), int(train(alone, whole))
        if step - 20 in faults:
            assert iterator.stats().restarts > restarts
    assert weight == alone
