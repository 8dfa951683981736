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
from support.stages import INLINE, STAGES, Splits, ex, numbers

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
    for name in ("_ENOUGH_TIMED", "_WORTH_SECONDS", "_SECONDS_A_BYTE"):
        monkeypatch.setattr(handout, name, 0)
    monkeypatch.setattr(handout, "_MOST_CHEAP_RUNS", 10**9)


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
        for batch in map(next, [lane] * 150):
            counts = lane.new_counts(), lane.read_to()
            found.append(
                (fingerprint(batch), lane.take()[0], lane.keys(), counts, lane._samples.known)
            )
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
    assert last == expected[-1] or len(expected) > 150
    if len(expected) > 2:
        state = expected[len(expected) // 2 - 1][1]
        again = [[one[:2] for one in steps(build, w, state)[:-1]] for w in (workers, None)]
        assert again[0] == again[1]
    return workers


def rows():
    return grain.MapDataset.range(1, 70).shuffle(seed=1).to_iter_dataset(INLINE)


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
        dataset = STAGES[name](numbers().repeat(14)).to_iter_dataset(INLINE)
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
        sampler = grain.samplers.IndexSampler(400, shuffle=True, seed=3, num_epochs=1)
        operations = [Odd(), Noise(), Odd(), Noise(), grain.transforms.Batch(2)]
        return grain.DataLoader(data_source=range(400), sampler=sampler, operations=operations)

    assert check(build).has_answered


@pytest.mark.parametrize("place", ["in the chain", "beneath it"])
def test_an_error_comes_at_its_own_record(place):
    def build():
        failing = grain.MapDataset.range(-30, 9).to_iter_dataset(INLINE).map(lambda n: 90 // n)
        return failing if place == "in the chain" else ex.LimitIterDataset(failing, 99).map(abs)

    assert check(build).has_answered


def test_buffers_that_are_filled_again_reach_each_map_with_their_own_contents():
    def build():
        return ex.LimitIterDataset(rows().map(Refills()), 999).map(Refills()).map(int_of)

    def int_of(buffer):
        return int(buffer[0])

    adapter = adapt(build())
    lane = adapter.recipe.open(adapter.spec, told(map_workers=(workers := Elsewhere(build, 0))))
    assert list(iter(lane.__next__, None)) == [n + 2 for n in rows()] and workers.has_answered


def test_a_dataset_that_two_branches_share_gets_each_ones_own_maps():
    def build():
        shared = rows()
        return grain.IterDataset.mix([shared.map(lambda n: -n), shared, shared.map(str)])

    assert check(build).has_answered


def test_epochs_beneath_a_chain_are_counted_as_they_are_taken():
    def build():
        short = grain.MapDataset.range(5).to_iter_dataset(INLINE)
        return ex.RepeatIterDataset(short, 20).map(abs)

    assert check(build).has_answered


class Ends:
    def __len__(self):
        return 99

    def __getitem__(self, key):
        if key == 41:
            raise StopIteration
        return key


def test_a_source_that_stops_early_ends_the_data():
    assert check(
        lambda: grain.MapDataset.source(Ends()).to_iter_dataset(INLINE).batch(2)
    ).has_answered


def test_a_rare_source_and_its_filter_are_watched_in_the_lane_before_they_are_handed_out():
    def build():
        seen = set()
        rare = grain.MapDataset.source(Ends())[:30].filter(
            lambda n: n // 2 not in seen and not seen.add(n // 2)
        )
        return grain.MapDataset.mix([numbers(100).repeat(), rare], [9, 1]).to_iter_dataset(INLINE)

    workers = Elsewhere(build, 0)
    assert steps(build, workers) == steps(build) and workers.has_answered


class Refills:
    """It says that its buffer is no state."""

    buffer = None

    def __call__(self, value):
        self.buffer = np.zeros(1) if self.buffer is None else self.buffer
        return np.add(np.ravel(value), 1, out=self.buffer)

    def __getstate__(self):
        return {"buffer": None}


SKIP = object()


def test_pieces_layouts_and_sentinels_arrive_as_they_were():
    def build():
        pieces = ex.FlatMapIterDataset(rows(), Splits()).map(Refills())
        arrays = ex.LimitIterDataset(pieces, 999).map(
            lambda a: np.full((2, 3, 4), a[0]).transpose(2, 0, 1)
        )
        marked = arrays.map(lambda a: SKIP if a[0, 0, 0] % 7 == 0 else a)
        return ex.LimitIterDataset(marked, 999).map(lambda a: a is SKIP or (a.strides, a.sum()))

    assert check(build).has_answered
