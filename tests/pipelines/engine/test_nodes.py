"""Each node, and each pair of nodes, against grain's own stages. No process is started."""

import copy
import gc
import itertools
import json
import pickle
import random
import threading
import weakref

import grain
import pytest
from grain._src.python.dataset.transformations import rebatch
from support import tables
from support.helpers import wait_for
from support.quick import Assembled
from support.stages import INLINE, STAGES, ex

from resilient_loader.core.reading import ReaderOptions, RecordObserver
from resilient_loader.pipelines.plan.fixes import _RebatchDatasetIterator, fix_state
from resilient_loader.state.marks import hold_the_same, take_out

UPPER = {name: stage for name, stage in STAGES.items() if "Iter" in name}
END = "the end"


@pytest.fixture(autouse=True)
def mended_rebatch(monkeypatch):
    monkeypatch.setattr(rebatch, "_RebatchDatasetIterator", _RebatchDatasetIterator)


def indexed(folder, draw):
    rows = grain.MapDataset.range(1, draw.randint(2, 30)).shuffle(seed=draw.randint(0, 9))
    return rows.filter(lambda n: n % 7).to_iter_dataset(INLINE)


def sizes(draw):
    return [draw.randint(1, 16) for _ in range(draw.randint(1, 4))]


def parquet(folder, draw):
    return ex.ParquetIterDataset(tables.write(folder, sizes(draw))).map(tables.number)


def interleaved(kind):
    def build(folder, draw):
        paths = grain.MapDataset.source(tables.write(folder, sizes(draw), kind))
        return tables.interleaved(paths, kind, draw.randint(1, 3))

    return build


def one_file(kind):
    def build(folder, draw):
        (path,) = tables.write(folder, [draw.randint(1, 20)], kind)
        return tables.READERS[kind](path).map(tables.number)

    return build


SOURCES = {
    "indexed": indexed,
    "parquet": parquet,
    **{f"one {kind} file": one_file(kind) for kind in ("parquet", "tfrecord", "lines")},
    **{f"interleaved {kind}": interleaved(kind) for kind in tables.READERS},
}


def ours(build, fast):
    """Its top node can look back, as beneath a packer."""
    told = ReaderOptions(index=0, count=1, fast=fast, indexed=True, observer=RecordObserver())
    return iter(Assembled(build(), told, lambda scope: scope.build(scope.plan.top, True)))


def plainly(state):
    """Without our counts. grain's interleave leaves flags set after a repeat, so those go too."""
    take_out(state := pickle.loads(pickle.dumps(state)))
    return json.loads(json.dumps(state), object_hook=lambda node: {**node, "exhausted": None})


def check(build, fast):
    plain, iterator, steps = iter(build()), ours(build, fast), []
    assert plainly(iterator.get_state()) == plainly(plain.get_state())
    while not steps or steps[-1][0] is not END:
        before = iterator.get_state()
        steps.append((next(iterator, END), state := iterator.get_state()))
        assert steps[-1][0] == next(plain, END)
        assert plainly(state) == plainly(plain.get_state())
        assert iterator.node.state_before() == before
    for step, (_, state) in enumerate(steps[:-1], 1):
        fix_state(state := json.loads(json.dumps(state)))
        for restored in (iterator, ours(build, not fast)):
            restored.set_state(copy.deepcopy(state))
            assert hold_the_same(state, restored.get_state()), step
            later = [element for element, _ in steps[step:-1]][:4]
            assert list(itertools.islice(restored, 4)) == later, step
        restored.close()
    plain.close(), iterator.close()


@pytest.mark.sample("indexed", "parquet", "interleaved lines")
@pytest.mark.parametrize("name", SOURCES)
def test_each_source_gives_grains_records_and_states_beneath_each_node(tmp_path, name):
    for seed, upper in enumerate(UPPER):
        print(upper)
        (folder := tmp_path / upper).mkdir()
        check(lambda: UPPER[upper](SOURCES[name](folder, random.Random(seed))), seed % 2 == 0)  # noqa: B023


@pytest.mark.sample("MixedIterDataset", "FilterIterDataset")
@pytest.mark.parametrize("lower", UPPER)
def test_each_pair_of_nodes_gives_grains_elements_and_states(lower):
    for seed, upper in enumerate(UPPER):
        print(upper)
        check(lambda: UPPER[upper](UPPER[lower](indexed(None, random.Random(seed)))), seed % 2 == 0)  # noqa: B023


@pytest.mark.parametrize("name", UPPER)
def test_an_error_comes_after_the_same_elements_as_in_grain(name):
    def until_the_error(iterator):
        found = []
        with pytest.raises(ZeroDivisionError):
            found.extend(iterator)
        return found

    def build():
        rows = grain.MapDataset.range(-4, 9).to_iter_dataset(INLINE)
        return UPPER[name](rows.map(lambda n: abs(12 // n)))

    assert until_the_error(ours(build, True)) == until_the_error(iter(build()))


def test_an_iterator_that_a_stage_of_the_users_lets_go_leaves_no_thread(tmp_path):
    class Heads(grain.IterDataset):
        def __iter__(self):
            firsts = grain.MapDataset.range(40).map(lambda _: next(iter(self._parent)))
            return iter(firsts.to_iter_dataset(INLINE))

    paths = grain.MapDataset.source(tables.write(tmp_path, [50] * 3, "lines"))
    before, iterator = (
        threading.active_count(),
        ours(lambda: Heads(tables.interleaved(paths, "lines")), True),
    )
    assert list(iterator) == [0] * 40
    wait_for(lambda: gc.collect() >= 0 and threading.active_count() <= before + 2)


def test_a_source_that_fills_one_buffer_again_meets_each_map_in_grains_order():
    buffer = [0]

    def fill(number):
        buffer[0] = number
        return buffer

    rows = grain.MapDataset.range(500).map(fill).to_iter_dataset(INLINE).map(sum).batch(50)
    assert tables.flat(ours(lambda: rows.map(list), True)) == list(range(500))


def test_a_dataset_that_has_been_read_is_let_go_although_a_window_holds_its_records():
    alive = weakref.WeakSet()

    class Loaded:
        def __len__(self):
            return 5

        def __getitem__(self, key):
            return key

    def load(_):
        alive.add(records := Loaded())
        return grain.MapDataset.source(records).to_iter_dataset(INLINE)

    rows = ex.InterleaveIterDataset(grain.MapDataset.range(99).map(load), cycle_length=2)
    iterator = ours(lambda: ex.WindowShuffleIterDataset(rows, window_size=400, seed=0), True)
    next(iterator)
    wait_for(lambda: gc.collect() >= 0 and len(alive) <= 4)
    iterator.close()
