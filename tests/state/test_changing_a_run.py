"""A run goes on with other weights, sources, transforms or batch size, and no record repeats."""

import collections
import dataclasses
import functools
import json
import signal

import grain
import numpy as np
import pytest
import support.tables
from support import keepers, streamed
from support.helpers import assert_same, loader_warnings, plain_stream, strike, take, worker_pid
from support.keepers import IsNew
from support.mixture import PACKERS
from support.parts import INLINE, Trap, prefetched

from resilient_loader import (
    DivergenceError,
    FastForward,
    Recovery,
    StateError,
    WorkerFailedError,
    plain_state,
)
from resilient_loader.cli import main

x = grain.experimental
pytestmark = pytest.mark.keeps_sockets
SIZE = 6000
NAMES = ("indexed", "filtered", "tables", "nested", "positioned", "own", "hf")


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    first = NAMES.index("tables") * SIZE
    return streamed.write_files(tmp_path_factory.mktemp("tables"), [SIZE // 60] * 60, first=first)


def numbers(start, stop):
    return grain.MapDataset.range(start, stop).shuffle(seed=1).to_iter_dataset(INLINE)


def source(name, tables):
    """Its elements are ids, which no other source has."""
    first = NAMES.index(name) * SIZE
    if name == "tables":
        files = grain.MapDataset.source(tables).map(x.ParquetIterDataset)
        return x.InterleaveIterDataset(files, cycle_length=2).map(lambda row: row["id"])
    if name == "nested":
        halves = [numbers(start, start + SIZE // 2) for start in (first, first + SIZE // 2)]
        return x.WindowShuffleIterDataset(grain.IterDataset.mix(halves), window_size=300, seed=0)
    if name == "positioned":
        stream = grain.MapDataset.source(keepers.Positioned(stop=SIZE))
        return stream.map(lambda n: first + n % SIZE).to_iter_dataset(INLINE)
    if name == "own":
        return keepers.Own(keepers.Counts, saves=True, start=first, stop=first + SIZE - 1)
    if name == "hf":
        rows = keepers.hugging_face(first, first + SIZE).shuffle(seed=0, buffer_size=20)
        return x.HFIterDataset(rows).map(lambda row: row["id"])
    rows = numbers(first, first + SIZE)
    return rows.filter(lambda number: number % 5) if name == "filtered" else rows


def tokenize(number, edition):
    return streamed.tokenize(streamed.row(int(number)))


@dataclasses.dataclass(frozen=True)
class Run:
    tables: list
    weights: dict
    window: int = 0
    packer: str = "split"
    batch_size: int = 4
    edition: int = 0
    workers: int = 1
    has_thread: bool = False

    def build(self):
        rows = grain.IterDataset.mix(
            {n: source(n, self.tables) for n in self.weights}, self.weights
        )
        rows = rows.map(functools.partial(tokenize, edition=self.edition))
        if self.has_thread:
            rows = x.ThreadPrefetchIterDataset(rows, prefetch_buffer_size=5)
        if self.window:
            rows = x.WindowShuffleIterDataset(rows, window_size=self.window, seed=3)
        return PACKERS[self.packer](rows).batch(self.batch_size)

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def open(self, warm, state=None, *, allowed=False):
        iterator = warm(self.build(), workers=self.workers, allow_changed_pipeline=allowed)
        if state is not None:
            iterator.set_state(state)
        return iterator


def tokens_of(batches):
    found = collections.Counter(np.concatenate([b["tokens"].ravel() for b in batches]).tolist())
    return collections.Counter({token - 1: count for token, count in found.items() if token})


def saved_after(warm, run, steps):
    with run.open(warm) as iterator:
        return take(iterator, steps), json.dumps(iterator.get_state())


@pytest.mark.sample(0)
@pytest.mark.parametrize("packer", ["split", "first fit"])
def test_a_change_is_part_of_the_state_and_then_gives_plain_grains_stream(
    warm, tables, caplog, packer
):
    run = Run(tables, {"indexed": 1, "tables": 1}, window=130, packer=packer)
    _, old = saved_after(warm, run, 11)
    run = run.but(weights={"indexed": 1, "tables": 2, "filtered": 5})
    iterator = run.open(warm, old, allowed=True)
    (line,) = loader_warnings(caplog)
    assert "'filtered' is added" in line and "filtered 62.5%" in line
    assert "filtered after 0 records, indexed after 130 records, tables after 130 rec" in line
    at_once = iterator.get_state()
    with pytest.raises(StateError, match="buffers still hold"):
        plain_state(at_once)
    expected = take(iterator, 200)
    drained = plain_state(iterator.get_state())
    assert_same(take(run.open(warm, old, allowed=True), 200), expected)
    assert_same(take(run.open(warm, json.dumps(at_once)), 200), expected)
    (plain := iter(run.build())).set_state(drained)
    later = take(iterator, 100)
    assert_same(later, take(plain, 100))
    shares = collections.Counter(NAMES[number // SIZE] for number in tokens_of(later))
    assert shares["filtered"] / shares.total() == pytest.approx(0.625, abs=0.02)


@pytest.mark.sample(0)
@pytest.mark.parametrize("name", ["positioned", pytest.param("hf", marks=pytest.mark.hugging_face)])
def test_a_removed_source_goes_on_from_its_place_when_it_returns(warm, tables, name):
    def make(*names):
        return grain.IterDataset.mix({one: source(one, tables) for one in names}).batch(10)

    state, seen = None, []
    for names in (("indexed", name), ("indexed",), ("indexed",), (name, "indexed")):
        with warm(make(*names), allow_changed_pipeline=True) as iterator:
            if state:
                iterator.set_state(state)
            seen += np.concatenate(take(iterator, 20)).tolist()
            state, counts = json.dumps(iterator.get_state()), iterator.stats().sources
    assert [n for n in seen if n >= SIZE] == take(iter(source(name, tables)), 200)
    assert {one.name: one.records for one in counts} == {"indexed": 600, name: 200}
    assert not warm.seen(FastForward)


@pytest.mark.hugging_face
@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_stream_can_be_changed_when_a_lane_has_made_only_one_batch(warm, tables, steps):
    def make(window):
        rows = x.WindowShuffleIterDataset(source("hf", tables), window_size=window, seed=0)
        return warm(rows.batch(500), workers=2, allow_changed_pipeline=True)

    with make(70) as iterator:
        seen, state = take(iterator, steps), json.dumps(iterator.get_state())
        assert not iterator.stats().resume_fast_forwards
    with make(90) as iterator:
        iterator.set_state(state)
        seen += take(iterator)
    assert sorted(np.concatenate(seen)) == sorted(source("hf", tables))


@pytest.mark.parametrize("fault", ["kill", "os_error"])
def test_a_fault_before_the_first_batch_after_a_change_costs_no_record(warm, tmp_path, fault):
    trap = Trap(tmp_path)

    def make(*names):
        sources = {name: source(name, ()) for name in names}
        rows = grain.IterDataset.mix(sources).map(lambda n: trap.pass_by("map") or n)
        rows = x.WindowShuffleIterDataset(rows, window_size=70, seed=0)
        return warm(rows.batch(500), allow_changed_pipeline=True)

    with make("indexed", "filtered") as iterator:
        seen, state = take(iterator, 3), json.dumps(iterator.get_state())
    trap.arm("map", fault)
    with make("indexed") as iterator:
        iterator.set_state(state)
        seen = np.concatenate(seen + take(iterator))
        assert iterator.stats().restarts == 1
    assert sorted(seen[seen < SIZE]) == list(range(SIZE))


def test_a_removed_source_may_have_been_read_beyond_the_length_of_the_one_that_is_left(warm):
    def make(**sources):
        return warm(grain.IterDataset.mix(sources).batch(10), allow_changed_pipeline=True)

    with make(long=numbers(100, 999)) as iterator:
        take(iterator, 9)
        state = json.dumps(iterator.get_state())
    with make(short=numbers(0, 20)) as iterator:
        iterator.set_state(state)
        assert sorted(np.concatenate(take(iterator))) == list(range(20))


@pytest.mark.parametrize("runs", [["a", "ab"], ["ab", "a"], ["a", "b", "ab"]])
def test_a_skip_stays_with_its_source_as_others_come_and_go(warm, runs):
    texts = {"a": ["0", "1", "two", "3"], "b": ["10", "11", "12", "13"]}
    options = {"recovery": Recovery(max_skipped_records=1), "allow_changed_pipeline": True}
    state = None
    for names in runs:
        sources = {n: grain.MapDataset.source(texts[n]).repeat().to_iter_dataset() for n in names}
        with warm(grain.IterDataset.mix(sources).map(int).batch(4), **options) as iterator:
            if state:
                iterator.set_state(state)
            found = set(np.concatenate(take(iterator, 5)))
            state = json.dumps(iterator.get_state())
            assert iterator.stats().skipped_records == 1
        assert found == {int(text) for name in names for text in texts[name] if text != "two"}


def test_after_an_edit_each_source_goes_on_where_it_stood(warm, tables):
    def make(keep):
        sources = {name: source(name, tables) for name in ("own", "positioned")}
        return grain.IterDataset.mix(sources).filter(keep).batch(10)

    everything = take(iter(make(bool).map(list)), 100)
    with warm(make(lambda number: number > 0)) as iterator:
        take(iterator, 50)
        state = iterator.get_state()
    rare = everything[50][3]
    (iterator := warm(make(lambda number: number != rare))).set_state(state)
    rest = [number for batch in everything[50:] for number in batch if number != rare]
    assert np.concatenate(take(iterator, 40)).tolist() == rest[:400]
    assert not warm.seen(FastForward) and not iterator.stats().inexact_recoveries


def test_a_filter_that_remembers_and_is_added_at_a_restart_is_replayed_from_there(warm):
    def rows():
        return grain.MapDataset.source(keepers.Positioned(lambda n: n // 2)).to_iter_dataset(INLINE)

    with warm(rows().filter(lambda _: True).batch(4)) as iterator:
        last = take(iterator, 20)[-1][-1]
        state = iterator.get_state()
    (iterator := warm(rows().filter(keepers.IsNew()).batch(4))).set_state(state)
    batches = take(iterator, 20)
    strike(iterator, worker_pid(iterator), signal.SIGKILL)
    found = np.concatenate(batches + take(iterator, 20))
    assert found[0] - last in (0, 1) and (np.diff(found) == 1).all()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_map_dataset_takes_a_batch_size_that_divides_its_records(warm, workers):
    rows = grain.MapDataset.range(500).shuffle(seed=0)
    with warm(rows.batch(4), workers=workers) as iterator:
        take(iterator, 6)
        state = iterator.get_state()
    (iterator := warm(rows.batch(8), workers=workers, allow_changed_pipeline=True)).set_state(state)
    assert np.concatenate(take(iterator)).tolist() == list(rows)[24:]
    with pytest.raises(StateError, match="24 records so far make no whole number"):
        warm(rows.batch(7), allow_changed_pipeline=True).set_state(state)


def test_packing_bins_change_whether_or_not_they_are_empty(warm):
    def make(bins, size):
        rows = grain.MapDataset.range(900).to_iter_dataset().map(lambda n: tokenize(n, 0))
        packed = x.FirstFitPackIterDataset(
            rows, length_struct={"tokens": 24}, num_packing_bins=bins
        )
        return packed.batch(size)

    with warm(make(4, 2)) as iterator:
        batches, half = take(iterator, 5), iterator.get_state()
        batches, empty = batches + take(iterator, 1), iterator.get_state()
    iterator = warm(make(6, 6), allow_changed_pipeline=True)
    for seen, state in ((batches[:5], half), (batches, empty)):
        iterator.set_state(state)
        assert tokens_of(seen + take(iterator)) == tokens_of(list(make(4, 2)))


def pair(weights=(1, 1), stop=900):
    return grain.IterDataset.mix([numbers(0, 900), numbers(900, 900 + stop)], weights)


def named(*names, stop=900):
    return grain.IterDataset.mix({name: numbers(0, stop if name == "a" else 900) for name in names})


def in_a_window(rows):
    return x.WindowShuffleIterDataset(rows, window_size=200, seed=0)


class Unbatch(x.FlatMapTransform):
    def flat_map(self, batch):
        return list(batch)


REFUSED = {
    "cannot be named": (pair, lambda: grain.IterDataset.mix([numbers(0, 900)] * 3), "no names"),
    "repeated": (
        lambda: x.RepeatIterDataset(pair()),
        lambda: x.RepeatIterDataset(pair((1, 2))),
        "not repeated",
    ),
    "held after mp_prefetch": (
        lambda: in_a_window(prefetched(pair(), 1)),
        lambda: in_a_window(prefetched(pair((1, 2)), 1)),
        "after mp_prefetch",
    ),
    "no mixture": (lambda: numbers(0, 900), lambda: named("a", "b"), "a mixture of one"),
    "cut up again": (
        lambda: in_a_window(x.FlatMapIterDataset(named("a", "b").batch(5), Unbatch())),
        lambda: in_a_window(x.FlatMapIterDataset(named("a").batch(5), Unbatch())),
        "rows or batches are cut up again",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_carried_over_is_refused_with_the_way_forward(warm, case):
    old, new, message = REFUSED[case]
    take(iterator := warm(old()), 5)
    with pytest.raises(StateError, match=message):
        warm(new(), allow_changed_pipeline=True).set_state(iterator.get_state())


def test_a_source_of_an_inner_mixture_can_leave_and_return(warm):
    def make(*names):
        inner = {name: numbers(900 * n, 900 * n + 900) for n, name in enumerate("ab")}
        mixed = grain.IterDataset.mix({name: inner[name] for name in names})
        return in_a_window(grain.IterDataset.mix({"outer": mixed}))

    seen, state = [], None
    for names, count in (("ab", 150), ("a", 150), ("b", None), ("a", None)):
        with warm(make(*names), allow_changed_pipeline=True) as iterator:
            if state:
                iterator.set_state(state)
            seen += take(iterator, count)
            state = json.dumps(iterator.get_state())
    assert sorted(seen) == list(range(1800))


@pytest.mark.parametrize(
    "above",
    [
        lambda rows: x.FlatMapIterDataset(rows.batch(5), Unbatch()),
        lambda rows: x.RebatchIterDataset(rows.batch(5), 1).map(np.sum),
        lambda rows: rows.filter(keepers.IsNew()),
    ],
)
def test_a_lane_that_cannot_be_carried_over_gives_what_it_held_and_then_the_new_shares(warm, above):
    first = warm(in_a_window(above(pair())))
    seen, expected = take(first, 50), list(in_a_window(above(pair())))[:200]
    (iterator := warm(in_a_window(above(pair((1, 9)))))).set_state(first.get_state())
    seen += take(iterator, 200)
    iterator.set_state(json.dumps(iterator.get_state()))
    seen += take(iterator, 150)
    assert seen[:200] == expected and len(set(seen)) == 400
    assert sum(number < 900 for number in seen[200:]) == 20


def test_counts_leave_out_what_a_change_reads_again(warm):
    take(first := warm(in_a_window(pair())), 50)
    (iterator := warm(in_a_window(pair((1, 3))))).set_state(first.get_state())
    seen = take(iterator, 550)
    assert sum(source.records for source in iterator.stats().sources) == 50 + 3 * 200
    assert len(set(seen)) == 550


def test_a_state_stays_small_under_a_large_window(warm):
    def size(window):
        rows = grain.MapDataset.range(10**6).to_iter_dataset().filter(lambda n: n % 9)
        iterator = warm(x.WindowShuffleIterDataset(rows, window_size=window, seed=0).batch(1000))
        take(iterator, 150)
        return len(json.dumps(iterator.get_state()))

    assert size(100_000) - size(1000) < 50_000


def test_other_sources_need_permission_and_are_named(warm):
    take(iterator := warm(named("a", "b")), 5)
    state = iterator.get_state()
    for pipeline, message in [
        (named("a", "b", "c"), r"'c' is added"),
        (named("a"), r"'b' is removed"),
        (
            named("a", "b", stop=800),
            "for source 'a', its dataset length is 900, and here it is 800",
        ),
    ]:
        with pytest.raises(StateError, match=f"{message}.*allow_changed_pipeline"):
            warm(pipeline).set_state(state)
    with pytest.raises(StateError, match="list of sources is a, b, and here it is a, c"):
        warm(named("a", "c"), allow_changed_pipeline=True).set_state(plain_state(state))
    replaying = warm(
        named("a"), allow_changed_pipeline=True, recovery=Recovery(replay="from_start")
    )
    with pytest.raises(StateError, match="making its batches again"):
        replaying.set_state(state)


def test_the_rest_goes_on_once_a_source_that_ran_dry_is_removed(warm):
    def make(**stops):
        return grain.IterDataset.mix({n: numbers(*span) for n, span in stops.items()}).batch(2)

    seen = take(iterator := warm(make(dry=(0, 11), rest=(100, 200)), workers=2))
    state, iterator = (
        iterator.get_state(),
        warm(make(rest=(100, 200)), workers=2, allow_changed_pipeline=True),
    )
    iterator.set_state(state)
    assert sorted(np.concatenate(seen + take(iterator))) == [*range(11), *range(100, 200)]


def test_a_new_batch_size_does_not_hide_another_sampler(warm, caplog):
    def make(size, *, shuffle):
        sampler = grain.samplers.IndexSampler(100, shuffle=shuffle, seed=0)
        batching = [grain.transforms.Batch(size)]
        return grain.DataLoader(data_source=range(100), sampler=sampler, operations=batching)

    take(iterator := warm(make(4, shuffle=False)), 5)
    warm(make(5, shuffle=True), allow_changed_pipeline=True).set_state(iterator.get_state())
    (line,) = loader_warnings(caplog)
    assert "sampler" in line and "may be repeated" in line


def test_a_state_of_plain_grain_can_change_once_each_lane_has_made_a_batch(warm):
    expected, states = plain_stream(in_a_window(pair()), 300)
    (iterator := warm(in_a_window(pair()))).set_state(states[250])
    reweighted = warm(in_a_window(pair((1, 3))))
    with pytest.raises(StateError, match="train a few steps"):
        reweighted.set_state(iterator.get_state())
    next(iterator)
    reweighted.set_state(iterator.get_state())
    later = take(reweighted, 600)
    assert set(expected[251:]) <= set(later) and not set(expected[:251]) & set(later)


def test_inspect_shows_the_phases_of_all_data_shards(warm, tmp_path, capsys):
    def factory(weights, shard):
        rows = grain.MapDataset.range(900)[shard.shard_index :: shard.shard_count]
        sources = {name: rows.map(int).to_iter_dataset(INLINE) for name in weights}
        return grain.IterDataset.mix(sources, weights).batch(4)

    with warm(functools.partial(factory, {"a": 1, "b": 1}), data_shards=2) as iterator:
        take(iterator, 10)
        state = iterator.get_state()
    (iterator := warm(functools.partial(factory, {"a": 3, "b": 1}))).set_state(state)
    take(iterator, 5)
    (path := tmp_path / "state.json").write_text(json.dumps(iterator.get_state()))
    assert main(["inspect", str(path)]) == 0
    text = capsys.readouterr().out
    assert "from step 0: a 50%, b 50%; records: a 40, b 40" in text
    assert "from step 10: a 75%, b 25%; records: a 30, b 10" in text


def test_a_repeated_interleave_reads_all_its_files_in_the_epochs_after_a_change(warm, tmp_path):
    paths = grain.MapDataset.source(support.tables.write(tmp_path, [10] * 6))

    def make(window):
        rows = x.RepeatIterDataset(support.tables.interleaved(paths, cycle_length=2), 3)
        return x.WindowShuffleIterDataset(rows, window_size=window, seed=0)

    seen = take(first := warm(make(8)), 45)
    (iterator := warm(make(9), allow_changed_pipeline=True)).set_state(first.get_state())
    assert sorted(seen + take(iterator)) == sorted(
        [1000 * n + i for n in range(6) for i in range(10)] * 3
    )


@pytest.mark.parametrize("edit", ["beneath", "above", "the contents"])
def test_an_edit_beneath_a_stage_with_no_node_is_refused_under_a_window(warm, edit):
    def make(edit):
        rows = numbers(0, 900).filter(lambda n: n % 20 or edit != "beneath")
        rows = x.RebatchIterDataset(rows.batch(3), 1).map(np.sum)
        rows = rows.filter(lambda n: n % 20 or edit != "above")
        return in_a_window(rows.map(lambda n: n + 0.5 * (edit == "the contents"))).batch(5)

    seen = take(first := warm(make("")), 50)
    (iterator := warm(make(edit))).set_state(first.get_state())
    if edit == "beneath":
        with pytest.raises(DivergenceError, match="RebatchIterDataset is now given other records"):
            next(iterator)
    else:
        found = np.concatenate(seen + take(iterator)).astype(int).tolist()
        assert sorted(n for n in found if n % 20) == [n for n in range(900) if n % 20]


@pytest.mark.parametrize(
    ("above", "message"),
    [
        (lambda rows: PACKERS["split"](x.FlatMapIterDataset(rows, Same())), "flat map cannot be"),
        (lambda rows: rows, "has no packer"),
    ],
)
def test_a_part_of_a_document_needs_the_kind_of_stage_that_cut_it(warm, above, message):
    rows = in_a_window(numbers(0, 900).map(lambda n: {"tokens": np.full(7, n)}))
    take(first := warm(PACKERS["split"](rows)), 1)
    with pytest.raises(StateError, match=message):
        warm(above(rows), allow_changed_pipeline=True).set_state(first.get_state())


class Same(x.FlatMapTransform):
    def flat_map(self, row):
        return [row]


def test_another_order_within_a_dataset_that_is_made_on_demand_raises(warm):
    def make(seed):
        datasets = grain.MapDataset.range(4).map(lambda _: grain.MapDataset.range(99).shuffle(seed))
        return x.InterleaveIterDataset(datasets, cycle_length=2).batch(5)

    take(first := warm(make(0)), 9)
    (iterator := warm(make(1))).set_state(first.get_state())
    with pytest.raises(WorkerFailedError, match="is now read in another order"):
        next(iterator)


def test_a_filter_that_remembers_can_be_removed_and_is_forgotten_only_if_that_is_asked(warm):
    def make(*filters):
        rows = grain.MapDataset.range(600).to_iter_dataset(INLINE).map(lambda n: n // 2)
        return functools.reduce(grain.IterDataset.filter, filters, rows).batch(4)

    last = take(first := warm(make(keepers.IsNew())), 20)[-1][-1]
    (removed := warm(make())).set_state(state := first.get_state())
    assert next(removed).tolist() == [last, last + 1, last + 1, last + 2]

    edited = make(lambda n: n % 7, keepers.IsNew())
    (refusing := warm(edited)).set_state(state)
    with pytest.raises(DivergenceError, match=r'forget what was kept.*replay="state"'):
        next(refusing)
    (forgetting := warm(edited, recovery=Recovery(replay="state"))).set_state(state)
    seen = take(forgetting, 3)
    refusing.set_state(forgetting.get_state())
    found = np.concatenate(seen + take(refusing)).tolist()
    assert [n for n in found if n > last] == [n for n in range(last + 1, 300) if n % 7]


def test_a_change_that_hidden_state_rules_out_names_the_way_to_forget_it(warm):
    def make(size, **options):
        rows = numbers(0, 200).filter(IsNew())
        rows = grain.experimental.WindowShuffleIterDataset(rows, window_size=size, seed=0)
        return warm(rows.batch(5), allow_changed_pipeline=True, **options)

    seen = take(old := make(30), 9)
    with pytest.raises(StateError, match=r'keep its window size\. Or .*replay="state"'):
        make(20).set_state(old.get_state())
    new = make(20, recovery=Recovery(replay="state"))
    new.set_state(old.get_state())
    assert sorted(np.concatenate(seen + take(new))) == list(range(200))
