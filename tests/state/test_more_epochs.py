"""A run that is given more epochs goes on with each record once, wherever it was saved."""

import collections
import json

import grain
import numpy as np
import pytest
from support import tables
from support.helpers import assert_same, plain_stream, take
from support.keepers import hugging_face
from support.parts import INLINE, Rows, data_loader
from support.tables import flat

from resilient_loader import FastForward, StateError

x = grain.experimental
RECORDS = 23


def numbers(epochs, first=1):
    return grain.MapDataset.range(first, first + RECORDS).shuffle(seed=0).repeat(epochs)


def rows(epochs):
    return numbers(epochs).to_iter_dataset(INLINE)


def window(dataset, size=8):
    return x.WindowShuffleIterDataset(dataset, window_size=size, seed=0)


def document(number):
    return {"tokens": 10 * number + np.arange(1 + number % 4)}


def concatenated(dataset):
    return x.ConcatThenSplitIterDataset(dataset.map(document), length_struct={"tokens": 9})


def binned(dataset):
    documents = dataset.map(document)
    return x.FirstFitPackIterDataset(documents, length_struct={"tokens": 9}, num_packing_bins=3)


def tokens(dataset):
    return dataset.map(lambda row: row["tokens"])


class Twice(x.FlatMapTransform):
    max_fan_out = 2

    def flat_map(self, number):
        return [number, -number]


PIPELINES = {
    "MapDataset": lambda epochs: numbers(epochs).batch(4).map(abs),
    "batched first": lambda epochs: numbers(epochs).batch(4).to_iter_dataset(INLINE),
    "batched": lambda epochs: rows(epochs).batch(4),
    "window": lambda epochs: window(rows(epochs)).batch(4),
    "concat": lambda epochs: tokens(concatenated(window(rows(epochs)))).batch(2),
    "window of bins": lambda epochs: window(tokens(binned(rows(epochs))), 3).batch(2),
    "repeat": lambda epochs: x.RepeatIterDataset(window(rows(1)), epochs).batch(4),
    "mixture": lambda epochs: window(grain.IterDataset.mix({"a": rows(epochs)}, {"a": 1})).batch(4),
    "flat map": lambda epochs: x.FlatMapIterDataset(rows(epochs), Twice()).batch(8),
    "rebatch": lambda epochs: x.RebatchIterDataset(rows(epochs).batch(3), 5),
    "prefetch": lambda epochs: x.ThreadPrefetchIterDataset(
        window(rows(epochs)), prefetch_buffer_size=2
    ).batch(4),
}


def counted(batches):
    return collections.Counter(n for n in flat(batches) if n)


def stretches(batches):
    """What had been delivered at the last few states of a pass, the one after its end included."""
    seen, saved = [], []
    for batch in batches:
        seen.append(batch)
        saved.append((seen[:], batches.get_state()))
    return [*saved, (seen, batches.get_state())]


def extend(warm, make, workers, chosen, **options):
    expected = counted(make(3))
    longer = warm(make(3), workers=workers, **options)
    for seen, state in stretches(warm(make(1), workers=workers))[chosen]:
        longer.set_state(state if isinstance(state, bytes) else json.dumps(state))
        for _ in range(3):  # so that the states in between are restored too
            seen = seen + take(longer, 1)
            longer.set_state(longer.get_state())
        assert counted(seen + take(longer)) == expected
    assert longer.stats().inexact_recoveries == 0


@pytest.mark.sample("MapDataset-2", "concat-2", "mixture-1")
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("name", PIPELINES)
def test_each_record_comes_once_in_each_epoch(warm, name, workers):
    extend(warm, PIPELINES[name], workers, slice(-5, None))


@pytest.mark.sample(1)
@pytest.mark.parametrize("cycle_length", [1, 3])
def test_a_lane_that_had_ended_reads_its_files_again(warm, tmp_path, cycle_length):
    paths = grain.MapDataset.source(tables.write(tmp_path, [5, 26]))

    def make(epochs):
        files = tables.interleaved(paths.repeat(epochs), cycle_length=cycle_length)
        return window(grain.IterDataset.mix({"web": files}, {"web": 1})).batch(4)

    extend(warm, make, 2, slice(4, None, 2))


def test_a_data_loader_needs_the_flag_as_grain_refuses_it_too(warm):
    def make(epochs):
        return data_loader(Rows(RECORDS, 1), workers=0, num_epochs=epochs)

    extend(warm, make, 2, slice(-2, None), allow_changed_pipeline=True)


def test_a_buffer_that_holds_the_end_of_one_source_outlasts_the_end_of_another(warm):
    def make(epochs):
        sources = [window(rows(epochs), 20), numbers(epochs, 101).to_iter_dataset(INLINE)]
        return grain.IterDataset.mix(sources, [20, 23]).batch(4)

    *_, (seen, state) = stretches(warm(make(1)))
    longer = warm(make(None))
    longer.set_state(state)
    assert 20 < sum(n < 100 for n in flat(seen)) < RECORDS
    seen = flat(seen + take(longer, 30))
    first, second = [n for n in seen if n < 100], [n for n in seen if n > 100]
    read = [collections.Counter(take(iter(rows(None)), len(first) + n)) for n in (-20, 20)]
    assert read[0] <= collections.Counter(first) <= read[1]
    assert second == take(iter(numbers(None, 101)), len(second))


def test_well_before_the_end_the_batches_are_grains(warm):
    make = PIPELINES["concat"]
    seen, state = stretches(warm(make(2)))[1]
    longer = warm(make(5))
    longer.set_state(state)
    assert_same(seen + take(longer), plain_stream(make(5))[0])


def test_a_map_dataset_grows_twice_on_other_workers_and_its_batches_stay_full(warm):
    seen, state = [], None
    for epochs, workers in ((1, 2), (2, 1), (4, 3)):
        batches = warm(numbers(epochs).batch(5), workers=workers)
        if state:
            batches.set_state(state)
        own, state = take(batches), batches.get_state()
        assert {len(batch) for batch in own[:-1]} == {5}
        seen += own
    assert flat(seen) == list(numbers(4))


def test_epochs_that_are_shuffled_together_cannot_change(warm):
    first = warm(numbers(2).shuffle(seed=1))
    with pytest.raises(StateError, match="count of epochs beneath a shuffle"):
        warm(numbers(3).shuffle(seed=1)).set_state(first.get_state())


@pytest.mark.hugging_face
@pytest.mark.keeps_sockets
def test_a_hugging_face_stream_gains_epochs_after_its_end_with_no_fast_forward(warm):
    def make(epochs):
        stream = hugging_face(1, 1 + RECORDS).shuffle(seed=0, buffer_size=6).repeat(epochs)
        return tokens(concatenated(window(x.HFIterDataset(stream).map(tables.number)))).batch(2)

    extend(warm, make, 2, slice(-3, None))
    assert not warm.seen(FastForward)
