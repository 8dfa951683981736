"""A loader is an `IterDataset`: grain's stages can follow it, and their states restore."""

import json
import signal
import weakref

import grain
import numpy as np
import pytest
from support.helpers import assert_same, plain_stream, strike, take, worker_pid
from support.parts import INLINE, Rows, data_loader

from resilient_loader import ConfigError, ResilientLoader, plain_state

x = grain.experimental


def rows():
    return grain.MapDataset.source(Rows(48)).shuffle(seed=1)


KINDS = {
    "DataLoader": lambda: data_loader(Rows(48), workers=0),
    "MapDataset": lambda: rows().batch(4),
    "IterDataset": lambda: rows().to_iter_dataset(INLINE).batch(4),
}


class Negated(grain.IterDataset):
    def __iter__(self):
        return NegatingIterator(iter(self._parent))


class NegatingIterator(grain.DatasetIterator):
    def __next__(self):
        return -next(self._parent)

    def get_state(self):
        return {"inner": self._parent.get_state()}

    def set_state(self, state):
        self._parent.set_state(state["inner"])


def packed(dataset):
    documents = dataset.map(lambda batch: {"tokens": batch.ravel()[:4]})
    return x.ConcatThenSplitIterDataset(documents, length_struct={"tokens": 8})


STAGES = {
    "map": lambda one: one().map(np.negative),
    "mix": lambda one: grain.IterDataset.mix([one(), one().map(np.negative)], [2, 1]),
    "named mix": lambda one: grain.IterDataset.mix({"a": one(), "b": one()}, {"a": 1, "b": 2}),
    "interleave": lambda one: x.InterleaveIterDataset([one(), one()], cycle_length=2),
    "repeat": lambda one: x.RepeatIterDataset(one(), 2),
    "thread": lambda one: x.ThreadPrefetchIterDataset(one(), prefetch_buffer_size=2),
    "rebatch": lambda one: x.RebatchIterDataset(one(), 8),
    "pack": lambda one: packed(one()),
    "own": lambda one: Negated(one()),
}


@pytest.mark.sample("map-DataLoader", "mix-DataLoader", "rebatch-MapDataset", "pack-IterDataset")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stage", STAGES)
def test_stages_follow_a_loader_and_restore(warm, kind, stage):
    made, _ = plain_stream(KINDS[kind]())
    expected = list(STAGES[stage](lambda: grain.MapDataset.source(made).to_iter_dataset(INLINE)))
    dataset = STAGES[stage](lambda: warm.loader(KINDS[kind]()))
    batches = iter(dataset)
    seen = [(batch, json.dumps(batches.get_state())) for batch in batches]
    assert_same([batch for batch, _ in seen], expected)
    batches.close()
    for step in (1, 2, len(seen)):
        batches = iter(dataset)
        batches.set_state(json.loads(seen[step - 1][1]))
        assert_same(take(batches), expected[step:])
        batches.close()


def test_a_data_loaders_own_state_stays_bytes_once_a_stage_has_followed_it(warm):
    loader = warm.loader(KINDS["DataLoader"]())
    assert isinstance(loader, grain.IterDataset)
    assert type(iter(loader.map(abs)).get_state()) is dict
    assert type(iter(loader).get_state()) is bytes


def test_the_state_of_mixed_loaders_goes_back_to_plain_grain(warm):
    batches = iter(STAGES["mix"](lambda: warm.loader(KINDS["IterDataset"]())))
    take(batches, 5)
    state = plain_state(batches.get_state())
    assert_same(plain_stream(STAGES["mix"](KINDS["IterDataset"]), state=state)[0], take(batches))


@pytest.mark.cold
def test_a_stage_leaves_the_loader_its_processes_for_the_next_pass():
    loader = ResilientLoader(rows().repeat().batch(4))
    dataset, supervisors = loader.map(abs), set()
    for _ in range(2):
        batches = iter(dataset)
        seen = take(batches, 2)
        strike(batches._parent, worker_pid(batches._parent), signal.SIGKILL)
        assert_same(seen + take(batches, 30), take(iter(rows().repeat().batch(4).map(abs)), 32))
        supervisors.add(batches._parent.stats().supervisor_pid)
        batches.close()
    assert len(supervisors) == 1
    loader.close()


def test_a_loop_over_a_loader_keeps_none_of_the_trainers_variables_alive(warm):
    class Trainer:
        def train(self):
            weights = np.zeros(1)
            first = weakref.ref(weights)
            for _ in warm.loader(rows()[:2]):
                weights = weights + 1
                assert first() is None

    Trainer().train()


def test_the_element_spec_is_the_pipelines():
    pipeline = grain.MapDataset.range(64).to_iter_dataset().batch(4, drop_remainder=True)
    ours = ResilientLoader(pipeline).batch(2, drop_remainder=True)
    assert x.get_element_spec(ours) == x.get_element_spec(pipeline.batch(2, drop_remainder=True))
    with pytest.raises(NotImplementedError, match="take it from the first batch"):
        x.get_element_spec(ResilientLoader(KINDS["DataLoader"]()))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda loader: loader.mp_prefetch(), "cannot be sliced"),
        (lambda loader: loader.set_slice(slice(0, None, 2)), "cannot be sliced"),
        (lambda loader: loader[::2], "cannot be sliced"),
        (ResilientLoader, "wrap it once"),
        (lambda loader: ResilientLoader(loader.map(abs)), "wrap it once"),
    ],
)
def test_what_cannot_follow_a_loader_is_refused(use, message):
    with pytest.raises(ConfigError, match=message):
        use(ResilientLoader(rows()))


@pytest.mark.parametrize("name", ["get_state", "set_state", "stats"])
def test_the_loader_says_that_the_state_is_the_iterators(name):
    loader = ResilientLoader(rows())
    assert not hasattr(loader, name)
    with pytest.raises(AttributeError, match=rf"is the iterator's.*batches\.{name}"):
        getattr(loader, name)


@pytest.mark.skipif(not hasattr(x, "get_next_index"), reason="new in grain 0.2.19")
def test_grains_next_index_is_got_and_set_on_one_worker():
    def use(pipeline):
        batches = iter(pipeline)
        seen = [next(batches), x.get_next_index(batches)]
        x.set_next_index(batches, 7)
        seen += [x.get_next_index(batches), next(batches), x.get_next_index(batches)]
        state = batches.get_state()
        next(batches), batches.set_state(state)
        return [*seen, x.get_next_index(batches), next(batches), x.get_next_index(batches)]

    lane = KINDS["IterDataset"]()
    loader = ResilientLoader(lane.mp_prefetch(grain.MultiprocessingOptions(1)))
    assert_same(use(loader), use(lane))
    assert_same(use(loader.map(abs)), use(lane))
    with pytest.raises(NotImplementedError, match="on one worker"):
        x.get_next_index(iter(ResilientLoader(lane, workers=2)))
