"""A lane that hands its chains out, against one that does not. No process is started."""

import itertools
import pickle
import random
from concurrent.futures import Future

import grain
import numpy as np
import pytest
from support import tables
from support.helpers import described
from support.stages import INLINE, STAGES, ex, numbers

from resilient_loader.core.reading import ReaderOptions, RecordObserver
from resilient_loader.pipelines.engine import handout
from resilient_loader.pipelines.kinds import adapt
from resilient_loader.transport.fingerprint import fingerprint

UPPER = {name: stage for name, stage in STAGES.items() if "Iter" in name}
CHAINED = [
    name for name in UPPER if name.removesuffix("IterDataset").endswith(("Map", "Index", "Filter"))
]


@pytest.fixture(autouse=True)
def every_chain_pays(monkeypatch):
    for name in ("_MOST_TIMED", "_WORTH_SECONDS", "_SECONDS_A_BYTE"):
        monkeypatch.setattr(handout, name, 0)


def told(**options):
    return ReaderOptions(
        index=0, count=1, fast=True, indexed=True, observer=RecordObserver(), **options
    )


class Elsewhere:
    """Map workers in this process, on a pipeline of their own. They lose some runs."""

    ready, is_local, is_needed, has_answered = 2, True, False, False

    def __init__(self, build, seed):
        adapter, self.draw, self.waiting, self.problems = (
            adapt(build()),
            random.Random(seed),
            {},
            [],
        )
        self.answer = adapter.recipe.open_chains(adapter.spec, told(is_map_worker=True))

    def submit(self, run, *, is_urgent=False):
        self.waiting[future := Future()] = run
        return future

    def wait(self, future):
        if not future.done():
            answer = self.answer(pickle.loads(pickle.dumps(self.waiting.pop(future))))
            self.problems += filter(None, [answer.problem])
            future.set_result(None if self.draw.random() < 0.2 else answer)


def steps(build, workers=None, state=None):
    adapter = adapt(build())
    lane = adapter.recipe.open(adapter.spec, told(map_workers=workers))
    if state:
        lane.set_state(pickle.loads(pickle.dumps(state)))
    found = []
    try:
        for batch in map(next, [lane] * 60):
            counts = lane.new_counts(), lane.read_to()
            found.append((fingerprint(batch), lane.take()[0], lane.keys(), counts))
    except ZeroDivisionError as error:
        return [*found, described(error.args)]
    finally:
        lane._iterator.close()
    return [*found, lane.take()[0]]


def check(build, seed=0, *, counts=True):
    workers, expected = Elsewhere(build, seed), steps(build)
    kept = slice(None if counts else 3)
    *found, last = steps(build, workers)
    assert [one[kept] for one in found] == [one[kept] for one in expected[:-1]]
    assert last == expected[-1] or len(expected) > 60
    if len(expected) > 2:
        state = expected[len(expected) // 2 - 1][1]
        again = [[one[:2] for one in steps(build, w, state)[:-1]] for w in (workers, None)]
        assert again[0] == again[1]
    return workers


def rows():
    return grain.MapDataset.range(1, 40).shuffle(seed=1).to_iter_dataset(INLINE)


@pytest.mark.sample("FlatMapIterDataset", "RandomMapIterDataset", "MixedIterDataset")
@pytest.mark.parametrize("middle", UPPER)
def test_each_stage_between_two_transforms_gives_the_same_batches_states_keys_and_counts(middle):
    for seed, (lower, upper) in enumerate(itertools.product(CHAINED, CHAINED)):
        print(lower, upper)
        stages = UPPER[lower], UPPER[middle], UPPER[upper], UPPER["ConcatThenSplitIterDataset"]

        def build(stages=stages[: 3 + seed % 2]):
            dataset = rows()
            for stage in stages:
                dataset = stage(dataset)
            return dataset

        # What lies beneath these may be counted a little ahead.
        is_exact = not middle.startswith(("Thread", "Rebatch", "Cache", "Zip"))
        workers = check(build, seed, counts=is_exact)
        assert workers.has_answered and not workers.problems


@pytest.mark.parametrize("name", [name for name in STAGES if "Iter" not in name])
def test_each_stage_of_a_map_dataset_is_read_elsewhere(name):
    def build():
        dataset = STAGES[name](numbers().repeat(5)).to_iter_dataset(INLINE)
        return UPPER["RandomMapIterDataset"](dataset)

    assert check(build).has_answered


@pytest.mark.parametrize("kind", tables.READERS)
def test_a_mixture_of_files_is_read_ahead_and_counted_as_before(tmp_path, kind):
    paths = tables.write(tmp_path, [9, 20, 14], kind)

    def build():
        files = tables.interleaved(grain.MapDataset.source(paths), kind, 2)
        return grain.IterDataset.mix({"a": files, "b": rows()}, {"a": 2, "b": 1}).map(abs).batch(3)

    assert check(build).has_answered


class Noise(grain.transforms.RandomMap):
    def random_map(self, number, rng):
        return number + int(rng.integers(1000))


class Odd(grain.transforms.Filter):
    def filter(self, number):
        return number % 2


def test_a_data_loader_draws_the_same_numbers():
    def build():
        sampler = grain.samplers.IndexSampler(90, shuffle=True, seed=3, num_epochs=1)
        operations = [Odd(), Noise(), Odd(), Noise(), grain.transforms.Batch(2)]
        return grain.DataLoader(data_source=range(90), sampler=sampler, operations=operations)

    assert check(build).has_answered


@pytest.mark.parametrize("place", ["in the chain", "beneath it"])
def test_an_error_comes_at_its_own_record(place):
    def build():
        failing = grain.MapDataset.range(-30, 9).to_iter_dataset(INLINE).map(lambda n: 90 // n)
        return failing if place == "in the chain" else ex.LimitIterDataset(failing, 99).map(abs)

    assert check(build).has_answered


def test_buffers_that_are_filled_again_reach_each_map_with_their_own_contents():
    def filling():
        buffer = np.zeros(1, int)
        return lambda value: np.add(np.ravel(value), 1, out=buffer)

    def build():
        return ex.LimitIterDataset(rows().map(filling()), 99).map(filling()).map(int_of)

    def int_of(buffer):
        return int(buffer[0])

    adapter = adapt(build())
    lane = adapter.recipe.open(adapter.spec, told(map_workers=Elsewhere(build, 0)))
    assert list(iter(lane.__next__, None)) == [n + 2 for n in rows()]
