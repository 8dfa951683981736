"""Where grain's own stages lose or repeat records, the loader does not."""

import json
import signal

import grain
import numpy as np
import pytest
from support import keepers
from support.helpers import (
    assert_same,
    described,
    loader_warnings,
    plain_stream,
    strike,
    take,
    worker_pid,
)
from support.parts import INLINE, prefetched

from resilient_loader import FastForward, StateError, plain_state

pytestmark = pytest.mark.keeps_sockets
ex = grain.experimental


def numbers(start, count):
    return grain.MapDataset.range(start, start + count).to_iter_dataset(INLINE)


def concatenated(rows):
    documents = rows.map(lambda n: {"tokens": np.full(1 + n * 5 % 7, n)})
    return ex.ConcatThenSplitIterDataset(documents, length_struct={"tokens": 8})


def rebatched(rows):
    return ex.RebatchIterDataset(rows.batch(8), 4)


def four_files():
    return ex.InterleaveIterDataset([numbers(100 * n, 2 + n) for n in range(4)], cycle_length=2)


@pytest.mark.sample("False-rebatched", "True-concatenated")
@pytest.mark.parametrize("stage", [concatenated, rebatched])
@pytest.mark.parametrize("later", [False, True])
def test_a_state_that_has_been_through_json_restores_at_every_step(warm, stage, later):
    rows = numbers(1, 24)
    expected, theirs = plain_stream(stage(rows))
    assert any(
        described(plain_stream(stage(rows), state=json.loads(json.dumps(state)))[0])
        != described(expected[n:])
        for n, state in enumerate(theirs)
    ), "grain has mended this itself"
    iterator = warm(stage(prefetched(rows, workers=1) if later else rows))
    for step, state in enumerate([iterator.get_state() for _ in iterator], 1):
        for saved in (state, plain_state(state)):
            iterator.set_state(json.dumps(saved))
            assert_same(take(iterator), expected[step:])
    assert not warm.seen(FastForward)


def test_a_repeated_interleave_reads_every_dataset_in_every_epoch(warm):
    expected = list(four_files()) * 3
    iterator = warm(ex.RepeatIterDataset(four_files(), 3))
    batches, states = zip(*((row, iterator.get_state()) for row in iterator), strict=True)
    assert list(batches) == expected
    for step in range(1, len(expected), 3):
        iterator.set_state(json.dumps(plain_state(states[step - 1])))
        assert take(iterator) == expected[step:]
    theirs = plain_stream(ex.RepeatIterDataset(four_files(), 3))[1]
    for step in range(14, 28):  # in the second epoch, grain's call the datasets exhausted
        iterator.set_state(json.dumps(theirs[step]))
        assert sorted(take(iterator)) == sorted(expected[step:])


def ids(rows):
    return [int(row["id"]) for row in rows]


@pytest.mark.sample("False-files", "True-shuffled", "True-no shard method")
@pytest.mark.hugging_face
@pytest.mark.parametrize(
    "make",
    [
        lambda: keepers.hugging_face(0, 120, shards=7),
        lambda: keepers.hugging_face(0, 120, shards=6).shuffle(seed=0, buffer_size=9),
        lambda: keepers.hugging_face(0, 120, shards=1),
        lambda: keepers.hugging_face(0, 150, shards=6).skip(30),
        lambda: keepers.hugging_face(0, 300, 6).filter(lambda _, i: i < 120, with_indices=True),
        lambda: [{"id": n} for n in range(120)],
    ],
    ids=["files", "shuffled", "too few files", "skip", "indices", "no shard method"],
)
@pytest.mark.parametrize("own_workers", [False, True])
def test_workers_give_every_row_of_a_stream_once(warm, caplog, make, own_workers):
    def iterate():
        rows = ex.HFIterDataset(make())
        pipeline, options = (prefetched(rows), {}) if own_workers else (rows, {"workers": 2})
        return warm(pipeline, **options)

    with iterate() as iterator:
        rows = take(iterator, 11)
        strike(iterator, worker_pid(iterator), signal.SIGKILL)
        rows += take(iterator, 30)
        state = json.dumps(iterator.get_state())
    with iterate() as iterator:
        iterator.set_state(state)
        assert sorted(ids(rows + take(iterator))) == sorted(ids(make()))
    assert not any("grain divided" in line for line in loader_warnings(caplog))
    with pytest.raises(StateError, match="plain grain divides the data"):
        plain_state(state)


def two_features(number):
    rng = np.random.default_rng(number)
    lengths = {"a": rng.integers(1, 12), "b": rng.integers(1, 30)}
    return {name: 100 * number + 1 + np.arange(length) for name, length in lengths.items()}


def test_features_of_unequal_length_give_each_token_once_also_across_a_new_row_length(warm):
    def packed(length):
        documents = grain.MapDataset.range(40).map(two_features).to_iter_dataset(INLINE)
        return ex.ConcatThenSplitIterDataset(documents, length_struct={"a": 8, "b": length})

    def tokens(rows):
        return {name: [n for row in rows for n in row[name].tolist() if n] for name in "ab"}

    expected = tokens(list(map(two_features, range(40))))
    assert len(tokens(take(packed(4), 300))["a"]) > len(expected["a"]), "grain has mended it"
    with warm(packed(4)) as iterator:
        steps = [(row, iterator.get_state()) for row in iterator]
    rows = [row for row, _ in steps]
    assert tokens(rows) == expected
    with warm(packed(6), allow_changed_pipeline=True) as iterator:
        for step in (2, 3, 9, 20):
            iterator.set_state(steps[step - 1][1])
            assert tokens(rows[:step] + list(iterator)) == expected, step
