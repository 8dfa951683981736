"""Random pipelines of grain's public stages give plain grain's stream through a kill and restores.

`RANDOM_PIPELINES=1000` makes a longer search.
"""

import contextlib
import json
import os
import random
import signal

import grain
import numpy as np
import pytest
from support import keepers
from support.helpers import assert_same, plain_stream, take
from support.parts import Apply, Jitter, Keep, Rows, Split, prefetched
from support.shapes import jitter, not_a_third

from resilient_loader import ConfigError, Fault

COUNT = int(os.environ.get("RANDOM_PIPELINES", 60))
MOST_BATCHES = 150
RESTORES = 5
ex = grain.experimental
READS = (None, grain.ReadOptions(0, 0), grain.ReadOptions(1, 3), grain.ReadOptions(3, 7))


class Reversed(grain.MapDataset):
    def __len__(self):
        return len(self._parent)

    def __getitem__(self, index):
        if isinstance(index, slice):
            return self.slice(index)
        return self._parent[len(self) - 1 - index % len(self)]


class Running(grain.IterDataset):
    """Adds a count of its elements to each. Its state has that count unless it `hides` it."""

    def __init__(self, parent, hides):
        super().__init__(parent)
        self.hides = hides

    def __iter__(self):
        return RunningIterator(self._parent.__iter__(), self.hides)


class RunningIterator(grain.DatasetIterator):
    def __init__(self, parent, hides):
        super().__init__(parent)
        self.hides, self.count = hides, 0

    def __next__(self):
        row = next(self._parent)
        self.count += 1
        return row + self.count

    def get_state(self):
        return {"parent": self._parent.get_state(), "count": 0 if self.hides else self.count}

    def set_state(self, state):
        self._parent.set_state(state["parent"])
        self.count = state["count"]


def map_dataset(rng, depth=0):
    dataset = grain.MapDataset.source(Rows(rng.randint(8, 70), width=3))
    stages = [
        lambda d: d.shuffle(seed=rng.randrange(99)),
        lambda d: d.seed(rng.randrange(99)).shuffle(),
        lambda d: d.repeat(rng.randint(1, 3)),
        lambda d: d[rng.randrange(2) :: rng.randint(1, 2)],
        lambda d: d.map(np.negative),
        lambda d: d.map_with_index(lambda index, row: row + index % 5),
        lambda d: d.random_map(jitter, seed=rng.randrange(99)),
        lambda d: d.filter(not_a_third),
        lambda d: ex.FlatMapMapDataset(d, Split()),
        Reversed,
        lambda d: (
            d if depth else grain.MapDataset.mix([d, map_dataset(rng, 1)], [1, rng.randint(1, 3)])
        ),
        lambda d: d if depth else grain.MapDataset.concatenate([d, map_dataset(rng, 1)]),
    ]
    for stage in rng.choices(stages, k=rng.randint(0, 4)):
        dataset = stage(dataset)
    return dataset


def packed(rng, dataset):
    ragged = dataset.map(lambda row: {"tokens": np.resize(row, 1 + abs(int(row[0])) % 6)})
    if rng.random() < 0.3:
        rows = ex.ConcatThenSplitIterDataset(ragged, length_struct={"tokens": 8})
    else:
        packer = rng.choice((ex.FirstFitPackIterDataset, ex.BestFitPackIterDataset))
        bins, shuffle = rng.randint(1, 4), rng.random() < 0.5
        rows = packer(
            ragged, length_struct={"tokens": 8}, num_packing_bins=bins, shuffle_bins=shuffle
        )
    return rows.map(lambda row: row["tokens"][:3])


def row_of(number):
    return np.full(3, number, np.int32)


def stream(rng):
    """An `IterDataset` that reads no `MapDataset` by index, and that workers cannot divide."""
    start, kind = rng.randrange(500), rng.choice(("own", "keyless", "hugging face"))
    stop = start + rng.randint(10, 60)
    if kind == "own" or not hasattr(ex, "HFIterDataset"):
        saves = rng.random() < 0.5
        return keepers.Own(keepers.Counts, saves=saves, start=start, stop=stop, shape=row_of)
    if kind == "keyless":
        source = rng.choice((keepers.Keyless, keepers.Positioned))(row_of, stop - start)
        return grain.MapDataset.source(source).to_iter_dataset(READS[1])
    rows = keepers.hugging_face(start, stop, rng.randint(1, 3))
    rows = rows.shuffle(seed=1, buffer_size=rng.randint(2, 9)) if rng.random() < 0.7 else rows
    return ex.HFIterDataset(rows).map(lambda row: row_of(row["id"]))


def rebatched(rng, dataset):
    batches = ex.RebatchIterDataset(dataset.batch(rng.randint(1, 6)), rng.randint(1, 4))
    return batches.map(lambda batch: np.resize(batch[:, 0], 3) + len(batch))


def with_stages(rng, dataset, *, streams, depth=0, joins=True):
    def other():
        return iter_dataset(rng, streams=streams, depth=1)

    stages = [
        lambda d: d.map(np.abs),
        lambda d: d.map_with_index(lambda index, row: row + index % 5),
        lambda d: d.random_map(jitter, seed=rng.randrange(99)),
        lambda d: d.filter(not_a_third),
        lambda d: ex.FlatMapIterDataset(d, Split()),
        lambda d: ex.WindowShuffleIterDataset(d, window_size=rng.randint(2, 9), seed=1),
        lambda d: ex.RepeatIterDataset(d, 2),
        lambda d: ex.LimitIterDataset(d, rng.randint(10, 90)),
        lambda d: ex.ThreadPrefetchIterDataset(d, prefetch_buffer_size=rng.randint(1, 4)),
        lambda d: Running(d, hides=rng.random() < 0.5),
        lambda d: keepers.Own(keepers.Buffers, d, saves=rng.random() < 0.5),
        lambda d: packed(rng, d),
        lambda d: rebatched(rng, d),
    ]
    if joins and not depth:
        stages += 2 * [
            lambda d: grain.IterDataset.mix([d, other()], [rng.choice((1, 3, 20)), 1]),
            lambda d: ex.InterleaveIterDataset([d, other(), other()], cycle_length=2),
        ]
    for stage in rng.choices(stages, k=rng.randint(0, 3)):
        dataset = stage(dataset)
    return dataset


def iter_dataset(rng, *, streams, depth=0):
    if streams and rng.random() < 0.4:
        dataset = stream(rng)
    else:
        dataset = map_dataset(rng, depth).to_iter_dataset(rng.choice(READS))
    return with_stages(rng, dataset, streams=streams, depth=depth)


def loader(rng, workers):
    source = Rows(rng.randint(20, 90), width=3)
    choices = [Apply(np.negative), Jitter(), Keep(not_a_third), Split()]
    sampler = grain.samplers.IndexSampler(
        len(source), shuffle=rng.random() < 0.5, seed=3, num_epochs=2
    )
    return grain.DataLoader(
        data_source=source,
        sampler=sampler,
        operations=[
            *rng.choices(choices, k=rng.randint(0, 3)),
            grain.transforms.Batch(rng.randint(1, 4)),
        ],
        worker_count=workers,
        shard_options=rng.choice((grain.sharding.NoSharding(), grain.sharding.ShardOptions(1, 2))),
        read_options=rng.choice(READS),
    )


def build(seed, *, plain=False):
    """A pipeline, and the options of its loader."""
    rng = random.Random(seed)
    options = {"fast_path": rng.random() < 0.7}
    # Plain grain's workers are slow, so few pipelines have any.
    workers = 2 * (rng.random() < 0.04)
    kind = rng.choice(("map", "elastic", "loader", "later", "later", *["iter"] * 5))
    if kind == "loader":
        return loader(rng, workers), options
    if kind in ("map", "elastic"):
        dataset = map_dataset(rng)
        if kind == "elastic":
            dataset = ex.ElasticIterator(
                dataset, 4, grain.sharding.ShardOptions(rng.randrange(2), 2)
            )
        return dataset, {**options, "workers": rng.choice((None, 2, 3))}
    dataset = iter_dataset(rng, streams=not workers and kind == "iter")
    if kind == "later":
        # One worker gives the stream that none does.
        dataset = dataset if plain and not workers else prefetched(dataset, workers or 1)
        dataset, workers = with_stages(rng, dataset, streams=False, joins=False), 0
    dataset = dataset.batch(rng.randint(1, 4), drop_remainder=rng.random() < 0.5)
    if rng.random() < 0.3:
        dataset = ex.ThreadPrefetchIterDataset(dataset, prefetch_buffer_size=2)
    return prefetched(dataset, workers) if workers else dataset, options


def compare(warm, seed, expected):
    rng = random.Random(seed)
    pipeline, options = build(seed)
    kill_at, batches, states = rng.randint(0, len(expected)), [], []
    with warm(pipeline, **options) as iterator:
        for step in range(len(expected) + 1):
            states.append(iterator.get_state())
            for worker in iterator.stats().workers if step == kill_at else ():
                with contextlib.suppress(ProcessLookupError, TypeError):  # it has made all
                    os.kill(worker.pid, signal.SIGKILL)
            batches += take(iterator, step < MOST_BATCHES)
        assert_same(batches, expected)
        assert iterator.stats().inexact_recoveries == 0
    with warm(build(seed)[0], **options) as iterator:
        for step in rng.sample(range(len(states)), min(RESTORES, len(states))):
            state = states[step]
            iterator.set_state(state if isinstance(state, bytes) else json.dumps(state))
            assert_same(take(iterator, MOST_BATCHES - step), expected[step:])
        assert iterator.stats().inexact_recoveries == 0


@pytest.mark.keeps_sockets
@pytest.mark.sample(0)
@pytest.mark.parametrize("first", range(0, COUNT, 10))
def test_a_random_pipeline_gives_grains_stream_through_a_kill_and_restores(warm, first):
    failures, compared = {}, 0
    for seed in range(first, first + 10):
        try:
            expected, _ = plain_stream(build(seed, plain=True)[0], MOST_BATCHES)
        except (ValueError, AttributeError, ZeroDivisionError):
            continue  # grain itself refuses these stages together
        try:
            with (
                contextlib.suppress(ConfigError),
                warm(build(seed)[0], **build(seed)[1]) as iterator,
            ):
                take(iterator, 1)
                compared += 1
                try:
                    compare(warm, seed, expected)
                except ConfigError as error:
                    raise AssertionError("refused after its first batch") from error
        except Exception as error:
            failures[seed] = repr(error)[:300]
    assert failures == {}
    assert compared > 8
    assert len(warm.seen(Fault)) > 3
