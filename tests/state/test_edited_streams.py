"""A Hugging Face stream's place is a count of its rows, so an edit that moves them is refused."""

import functools
import json

import grain
import numpy as np
import pytest
from support import keepers
from support.helpers import take

from resilient_loader import Recovery, StateError, WorkerFailedError

x = grain.experimental
pytestmark = [pytest.mark.keeps_sockets, pytest.mark.hugging_face]
ROWS = 1200


def kept(row, dropped):
    return row["id"] % 5 != dropped


def all_kept(batch, dropped):
    return np.asarray(batch["id"]) % 5 != dropped


def fewer(batch, dropped):
    return {"id": [n for n in batch["id"] if n % 5 > dropped]}


def filtered(rows, dropped):
    return rows.filter(functools.partial(kept, dropped=dropped))


def shuffled(rows, size=50):
    return rows.shuffle(seed=0, buffer_size=size)


def interleaved(rows, dropped):
    import datasets

    return datasets.interleave_datasets([filtered(rows, dropped), keepers.hugging_face(5000, 7000)])


def concatenated(rows, dropped):
    import datasets

    return datasets.concatenate_datasets([filtered(rows.take(100), dropped), rows.skip(100)])


# Both versions of a filter drop as many rows, so no count shows the edit.
STREAMS = {
    "filter": filtered,
    "beneath a shuffle": lambda rows, n: shuffled(filtered(rows, n)),
    "beneath a batched map": lambda rows, n: filtered(rows, n).map(dict, batched=True),
    "batched filter": lambda rows, n: rows.filter(all_kept, batched=True, fn_kwargs={"dropped": n}),
    "filter of tables": lambda rows, n: (
        rows.with_format("arrow")
        .filter(all_kept, batched=True, batch_size=7, fn_kwargs={"dropped": n})
        .with_format(None)
    ),
    "batched map": lambda rows, n: rows.map(fewer, batched=True, fn_kwargs={"dropped": n}),
    "batches": lambda rows, n: rows.batch(4 + n).map(lambda batch: {"id": batch["id"][0]}),
    "mask of lists": lambda rows, n: rows.filter(
        lambda batch: [[0] * ((number - n) % 5) for number in batch["id"]], batched=True
    ),
    "interleaved": interleaved,
    "concatenated": concatenated,
}


def pipeline(stream, window=40):
    rows = x.HFIterDataset(stream).map(lambda row: row["id"])
    return x.WindowShuffleIterDataset(rows, window_size=window, seed=0).batch(10)


def begun(warm, stream, steps):
    with warm(pipeline(stream)) as iterator:
        return take(iterator, steps), json.dumps(iterator.get_state())


@pytest.mark.sample("filter-60", "beneath a batched map-40")
@pytest.mark.parametrize("window", [40, 60])
@pytest.mark.parametrize("name", STREAMS)
def test_an_edit_that_moves_rows_is_refused_before_the_first_batch(warm, name, window):
    def make(dropped):
        return STREAMS[name](keepers.hugging_face(0, ROWS), dropped)

    seen, state = begun(warm, make(0), 13)
    with warm(pipeline(make(1), window), allow_changed_pipeline=True) as iterator:
        iterator.set_state(state)
        with pytest.raises(WorkerFailedError, match=r"keeps other rows.*after HFIterDataset"):
            next(iterator)
    with warm(pipeline(make(0), window), allow_changed_pipeline=True) as iterator:
        iterator.set_state(state)
        seen += take(iterator)
    assert sorted(np.concatenate(seen)) == sorted(row["id"] for row in make(0))


def test_an_edit_is_seen_in_rows_that_only_the_window_has_read(warm):
    def make(last):
        return keepers.hugging_face(0, ROWS).filter(lambda row: row["id"] != last)

    _, state = begun(warm, make(-1), 2)
    with warm(pipeline(make(35), 5), allow_changed_pipeline=True) as iterator:
        iterator.set_state(state)
        with pytest.raises(WorkerFailedError, match="keeps other rows"):
            next(iterator)


def test_an_edit_that_moves_no_row_goes_on(warm):
    def make(shift):
        rows = filtered(keepers.hugging_face(0, ROWS), 0)
        return rows.map(lambda batch: {"id": [n + shift for n in batch["id"]]}, batched=True)

    seen, state = begun(warm, make(0), 13)
    with warm(pipeline(make(ROWS))) as iterator:
        iterator.set_state(state)
        seen += take(iterator)
    assert sorted(np.concatenate(seen) % ROWS) == [n for n in range(ROWS) if n % 5]


@pytest.mark.sample("True-None")
@pytest.mark.parametrize("steps", [13, 90, None])
@pytest.mark.parametrize("is_filtered_first", [False, True])
def test_more_epochs_and_other_batches_of_a_map_move_no_row(warm, is_filtered_first, steps):
    def make(epochs, size):
        rows = keepers.hugging_face(0, ROWS)
        rows = (filtered(rows, 0) if is_filtered_first else rows).repeat(epochs)
        rows = rows.filter(all_kept, batched=True, batch_size=size, fn_kwargs={"dropped": 0})
        return rows.map(dict, batched=True, batch_size=size)

    seen, state = begun(warm, make(1, 700), steps)
    with warm(pipeline(make(2, 500))) as iterator:
        iterator.set_state(state)
        seen += take(iterator)
    assert sorted(np.concatenate(seen)) == sorted([n for n in range(ROWS) if n % 5] * 2)


def test_a_refused_edit_can_be_forced_once(warm):
    edited = pipeline(filtered(keepers.hugging_face(0, ROWS), 1))
    _, state = begun(warm, filtered(keepers.hugging_face(0, ROWS), 0), 13)
    with warm(edited, recovery=Recovery(replay="state")) as iterator:
        iterator.set_state(state)
        take(iterator, 2)
        state, expected = json.dumps(iterator.get_state()), take(iterator, 9)
    with warm(edited) as iterator:
        iterator.set_state(state)
        assert np.array_equal(take(iterator, 9), expected)


@pytest.mark.parametrize(
    "edit",
    [
        lambda rows: shuffled(rows, 51),
        lambda rows: shuffled(filtered(rows, 0)),
        lambda rows: shuffled(rows).skip(3),
    ],
)
def test_other_stages_in_a_stream_are_refused(warm, edit):
    _, state = begun(warm, shuffled(keepers.hugging_face(0, ROWS)), 3)
    edited = warm(pipeline(edit(keepers.hugging_face(0, ROWS))))
    with edited, pytest.raises(StateError, match="Hugging Face stream is rows, shuffle of 50, and"):
        edited.set_state(state)
