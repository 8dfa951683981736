"""A state is restored only where that is exact. Otherwise the lane fast-forwards, or raises."""

import json
import os
import random
import signal

import grain
import numpy as np
import pytest
from support import keepers as k
from support.helpers import (
    assert_same,
    loader_warnings,
    plain_stream,
    strike,
    take,
    wait_for,
    worker_pid,
)
from support.keepers import Own
from support.parts import INLINE, ONE_THREAD, prefetched

from resilient_loader import DivergenceError, FastForward, Recovery, StateError, plain_state

pytestmark = pytest.mark.keeps_sockets
ex = grain.experimental


def numbers(count=600):
    return grain.MapDataset.range(count).to_iter_dataset(INLINE)


def read(source, options=INLINE):
    return grain.MapDataset.source(source).to_iter_dataset(options)


def rarely(dataset):
    return grain.IterDataset.mix([numbers(), dataset], [39, 1])


def with_repeats():
    return numbers().map(k.repeats_late)


def shuffled_shards():
    def shard(n):
        rows = k.hugging_face(100 * n, 100 * n + 90).shuffle(seed=0, buffer_size=16)
        return ex.HFIterDataset(rows).map(lambda row: row["id"])

    return ex.InterleaveIterDataset([shard(n) for n in range(4)], cycle_length=2)


def last_is_stateless(number):
    return Own(k.Counts, saves=number < 8, start=100 * number, stop=100 * number + 30)


def one_is_keyless(number):
    return read(k.Keyless(stop=200) if number == 1 else list(range(90)))


def on_demand(make, count):
    return ex.InterleaveIterDataset(grain.MapDataset.range(count).map(make), cycle_length=count)


def seeds_first(row):
    np.random.seed(row)
    return np.random.randint(1000)


def kill(iterator):
    wait_for(lambda: iterator.stats().buffer_fill == 1)
    strike(iterator, worker_pid(iterator), signal.SIGKILL)


def through_a_kill_and_a_restore(warm, make, **options):
    with warm(make(), **options) as iterator:
        batches = take(iterator, 23)
        kill(iterator)
        batches += take(iterator, 29)
        state, inexact = json.dumps(iterator.get_state()), iterator.stats().inexact_recoveries
    with warm(make(), **options) as iterator:
        iterator.set_state(state)
        return batches + take(iterator), inexact + iterator.stats().inexact_recoveries


def case(name, make, *rest, marks=()):
    return pytest.param(lambda: make().batch(4), *rest, id=name, marks=marks)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        case("a rare iterator", lambda: rarely(Own(k.Counts, saves=False)), "iterator of Own"),
        case("a rare stream", lambda: rarely(read(k.Keyless())), "'Keyless' alone"),
        case("a buffer", lambda: rarely(Own(k.Buffers, numbers(), saves=False)), "iterator of Own"),
        case("an iterator's memory", lambda: Own(k.Remembers, with_repeats()), "adding to 'seen'"),
        case("made on demand", lambda: on_demand(last_is_stateless, 9), "iterator of Own"),
        case("not sampled", lambda: on_demand(one_is_keyless, 9), "has no state_dict"),
        case("a filter", lambda: with_repeats().filter(k.IsNew()), "IsNew keeps changing 'seen'"),
        case(
            "a library's object", lambda: with_repeats().filter(k.InANamespace()), "'kept', which"
        ),
        case("a database", lambda: with_repeats().filter(k.InADatabase()), "only from its start"),
        case("a source's generator", lambda: read(k.DrawsRarely()), "keeps changing 'rng'"),
        case("a closure", lambda: with_repeats().filter(k.is_new_by_closure()), "changing 'seen'"),
        case(
            "a filter on reader threads",
            lambda: (
                grain.MapDataset.range(600).map(k.repeats_late).filter(k.IsNew())
            ).to_iter_dataset(ONE_THREAD),
            "'seen', which no state holds. If that cannot change a batch",
        ),
        case(
            "a filter above a bookmark",
            lambda: read(k.Positioned(k.repeats_late)).filter(k.IsNew()),
            "IsNew keeps changing 'seen'",
        ),
        case(
            "a Hugging Face filter",
            lambda: ex.HFIterDataset(
                k.hugging_face(0, 600)
                .map(lambda row: {"id": k.repeats_late(row["id"])})
                .filter(k.IsNew(), input_columns="id")
            ),
            "IsNew keeps changing 'seen'",
            marks=pytest.mark.hugging_face,
        ),
    ],
)
def test_what_no_state_holds_is_made_again_and_the_reason_is_given_once(warm, caplog, make, reason):
    batches, inexact = through_a_kill_and_a_restore(warm, make)
    assert_same(batches, plain_stream(make())[0])
    assert inexact == 0
    (line,) = (line for line in loader_warnings(caplog) if "fast-forwards" in line)
    assert reason in line


@pytest.mark.parametrize(
    ("make", "is_random"),
    [
        case("a complete source", lambda: rarely(Own(k.Counts, saves=True)), False),
        case("a complete buffer", lambda: Own(k.Buffers, numbers(), saves=True), False),
        case("shuffled shards", shuffled_shards, False, marks=pytest.mark.hugging_face),
        case("a lazy load", lambda: numbers().map(k.LoadsLazily()), False),
        case("a seed for each record", lambda: numbers().map(seeds_first), False),
        case("a declared cache", lambda: numbers().map(k.Caches()), False),
        case("a rebatch", lambda: ex.RebatchIterDataset(numbers().batch(6), 1), False),
        case("a source that augments", lambda: read(k.Augments()), True),
        case(
            "a random iterator",
            lambda: Own(k.Counts, saves=True, start=0, stop=600, shape=k.noisy),
            True,
        ),
        case("above a bookmark", lambda: read(k.Positioned()).map(k.noisy), True),
    ],
)
def test_good_code_restores_at_once(warm, make, is_random):
    batches, inexact = through_a_kill_and_a_restore(warm, make)
    expected = plain_stream(make())[0]
    assert_same(*([batch.astype(int) for batch in one] for one in (batches, expected)))
    assert inexact == 2 * is_random
    assert not warm.seen(FastForward)


def test_a_random_filter_above_a_bookmark_repeats_no_record(warm):
    def make():
        # A replay draws the same batch of n records once in 3**n times.
        return read(k.Positioned(stop=3600)).filter(lambda _: np.random.random() < 0.5).batch(16)

    batches, inexact = through_a_kill_and_a_restore(warm, make)
    rows = np.concatenate(batches)
    assert np.diff(rows).min() > 0 and np.diff(rows).max() < 40 and rows[-1] > 3560
    assert inexact == 2


def test_a_seeded_generator_that_is_seldom_seen_is_made_again(warm):
    def make():
        rng = np.random.default_rng(0)
        return numbers().map(lambda row: -row if rng.random() < 0.02 else row).batch(4)

    assert_same(through_a_kill_and_a_restore(warm, make)[0], plain_stream(make())[0])


def draws_rarely(row):
    return -row if np.random.random() < 0.02 else row


def seldom_draws(row):
    return row if row % 60 else -np.random.randint(1, 10**6)


@pytest.mark.parametrize(("function", "size"), [(draws_rarely, 4), (seldom_draws, 40)])
def test_a_seeded_global_generator_is_made_again(warm, function, size):
    def make():
        rows = numbers(150 * size).map(abs).map(int).map(function).batch(size)
        return prefetched(rows, workers=1, worker_init_fn=lambda *_: np.random.seed(0))

    batches, inexact = through_a_kill_and_a_restore(warm, make)
    assert_same(batches, take(warm(make())))
    assert not inexact and min(np.concatenate(batches)) < 0


def test_no_recovery_is_exact_where_an_unseeded_generator_is_seldom_seen(warm, caplog):
    def make():
        return numbers().map(lambda row: row + (np.random.random() > 2)).batch(4)

    assert through_a_kill_and_a_restore(warm, make)[1] == 2
    assert not warm.seen(FastForward) and "fast-forwards" not in "".join(loader_warnings(caplog))


def test_state_is_reported_when_it_is_found_with_its_cost_and_the_way_out(warm, caplog):
    take(warm(with_repeats().filter(k.IsNew()).batch(4)), 20)
    (line,) = loader_warnings(caplog)
    assert all(words in line for words in ("each resume", "IsNew", "'seen'", "__getstate__"))


def test_a_stream_that_augments_and_mentions_its_key_keeps_its_place(warm):
    batches, _ = through_a_kill_and_a_restore(warm, lambda: read(k.MentionsKey(k.noisy)).batch(4))
    assert np.concatenate(batches)[:, 0].astype(int).tolist() == list(range(1, 601))


def test_a_stream_that_never_repeats_raises_unless_a_fast_forward_is_asked_for(warm):
    pipeline = read(k.Keyless(k.noisy)).batch(4)
    iterator = warm(pipeline)
    take(iterator, 10)
    iterator.set_state(state := iterator.get_state())
    with pytest.raises(DivergenceError, match=r'other records each time.*replay="from_start"'):
        next(iterator)
    iterator = warm(pipeline, recovery=Recovery(replay="from_start"))
    iterator.set_state(state)
    assert next(iterator)[:, 0].astype(int).tolist() == [41, 42, 43, 44]


def test_a_stream_whose_filter_was_edited_goes_on_where_it_stood(warm):
    iterator = warm(read(k.Keyless()).filter(lambda row: row % 2).batch(4))
    take(iterator, 10)
    edited = warm(read(k.Keyless()).filter(lambda row: row % 3).batch(4))
    edited.set_state(iterator.get_state())
    assert next(edited).tolist() == [80, 82, 83, 85]


def test_an_index_alone_does_not_start_a_stream_again(warm):
    elastic = ex.ElasticIterator(
        grain.MapDataset.source(k.Keyless()), 4, grain.sharding.NoSharding(), read_options=INLINE
    )
    iterator = warm(elastic)
    iterator.set_state({"global_next_index": 40})
    with pytest.raises(DivergenceError, match="one index"):
        next(iterator)


@pytest.mark.parametrize("skip", [0, 3])
def test_a_queue_loses_no_record_to_a_probe(warm, tmp_path, skip):
    iterator = warm(read(k.Queue(tmp_path, 100), ONE_THREAD).batch(4))
    iterator.skip(skip)
    assert np.concatenate(take(iterator)).tolist() == list(range(4 * skip, 100))


def test_a_queue_is_not_drained_by_a_replay(warm, tmp_path):
    iterator = warm(read(k.Queue(tmp_path, 500)).batch(4))
    take(iterator, 50)
    kill(iterator)
    with pytest.raises(DivergenceError, match="as a queue"):
        take(iterator)
    assert len(os.listdir(tmp_path)) > 150


def test_a_state_that_records_no_hidden_state_gets_it_back(warm):
    def make():
        return with_repeats().filter(k.IsNew()).batch(10)

    expected, states = plain_stream(make())
    iterator = warm(make())
    iterator.set_state(states[20])
    assert_same(take(iterator), expected[20:])


def test_state_that_is_declared_harmless_later_stops_the_fast_forwards(warm):
    class Undeclared(k.Caches):
        __getstate__ = object.__getstate__

    iterator = warm(numbers().map(Undeclared()).batch(4))
    take(iterator, 10)
    declared = warm(numbers().map(k.Caches()).batch(4))
    declared.set_state(iterator.get_state())
    next(declared)
    assert warm.seen(FastForward)
    warm.events.clear()
    declared.set_state(declared.get_state())
    assert next(declared).tolist() == [45, 46, 47, 48]
    assert not warm.seen(FastForward)


@pytest.mark.hugging_face
@pytest.mark.parametrize("make", [lambda: ex.HFIterDataset(k.Iterates()), shuffled_shards])
def test_plain_grains_state_of_a_stream_loses_no_batch(warm, make):
    expected, states = plain_stream(make().batch(4))
    iterator = warm(make().batch(4))
    for step in (1, 6):
        iterator.set_state(json.dumps(states[step]))
        assert_same(take(iterator), expected[step:])


class Stamped(k.Counts):
    def get_state(self):
        return {"at": self.at, "saved_by": os.getpid()}

    def set_state(self, state):
        pass


def test_a_plain_state_that_is_never_reached_is_refused(warm):
    iterator = warm(Own(Stamped, saves=False, stop=None))
    iterator.set_state({"at": 10**6 + 5, "saved_by": os.getpid()})
    with pytest.raises(StateError, match=r"no batch ends at that state.*'saved_by'"):
        next(iterator)


def lanes(count=120):
    return prefetched(numbers(count), workers=1)


@pytest.mark.parametrize("saves", [False, True])
def test_an_iterator_after_mp_prefetch_restores_and_skips_exactly(warm, caplog, saves):
    expected = list(Own(k.Buffers, numbers(120), saves=saves))
    iterator = warm(Own(k.Buffers, lanes(), saves=saves))
    take(iterator, 30)
    state = json.dumps(iterator.get_state())
    iterator.skip(2)
    assert_same(take(iterator, 3), expected[32:35])
    for saved in (state, plain_state(state)):
        iterator.set_state(saved)
        assert_same(take(iterator), expected[30:])
    assert sum("fast-forward" in line for line in loader_warnings(caplog)) == (not saves)


def test_a_filter_after_mp_prefetch_is_made_again_or_refused(warm):
    def make():
        return lanes(600).map(k.repeats_late).filter(k.IsNew()).batch(10)

    iterator = warm(make())
    take(iterator, 20)
    state = json.dumps(iterator.get_state())
    with pytest.raises(StateError, match="cannot be set back: IsNew keeps changing 'seen'"):
        iterator.set_state(state)
    expected = list(with_repeats().filter(k.IsNew()).batch(10))[20:]
    assert_same(take(iterator), expected)
    restarted = warm(make())
    restarted.set_state(state)
    assert_same(take(restarted), expected)
    unvouched = warm(make())
    unvouched.set_state(plain_state(state))
    with pytest.raises(StateError, match="does not say what a stage after mp_prefetch had kept"):
        next(unvouched)


def beside(dataset):
    return grain.IterDataset.mix([dataset, with_repeats().filter(k.IsNew())])


def sampled(dataset):
    rng = random.Random(0)
    return dataset.filter(lambda _: rng.random() < 0.5)


class KeepsATuple(k.Buffers):
    def get_state(self):
        return {**super().get_state(), "pair": (1, 2)}

    def set_state(self, state):
        hash(state["pair"])
        super().set_state(state)


@pytest.mark.parametrize("stage", [beside, sampled, lambda d: Own(KeepsATuple, d, saves=True)])
def test_other_stages_in_the_trainer_resume_exactly_in_a_restarted_job(warm, stage):
    iterator = warm(stage(lanes(600)).batch(10))
    take(iterator, 20)
    restarted = warm(stage(lanes(600)).batch(10))
    restarted.set_state(iterator.get_state())
    assert_same(take(restarted), list(stage(numbers()).batch(10))[20:])
