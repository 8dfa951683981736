"""A stage's integer may be NumPy's or JAX's, as it may in grain."""

import json

import grain
import jax.numpy as jnp
import numpy as np
import pytest
from support.helpers import assert_same, take

x = grain.experimental


def tokens(number):
    return {"tokens": np.full(1 + number % 5, number)}


def pipeline(n):
    def numbers(start):
        return (
            grain.MapDataset.range(start, start + 60).shuffle(seed=np.int32(2**31 - 2)).repeat(n(3))
        )

    parts = [numbers(100), numbers(200)[n(1) :: n(2)]]
    mixed = grain.IterDataset.mix(
        [numbers(0).to_iter_dataset(), x.InterleaveIterDataset(parts, cycle_length=n(2))], [1, 2]
    )
    window = x.WindowShuffleIterDataset(mixed, window_size=n(20), seed=n(7))
    rows = x.FirstFitPackIterDataset(
        x.LimitIterDataset(window, n(200)).map(tokens),
        length_struct={"tokens": 8},
        num_packing_bins=n(3),
        seed=n(1),
    )
    return rows.batch(n(2))


def test_a_seed_may_be_an_array_of_jaxs(warm):
    rows = grain.MapDataset.range(50).to_iter_dataset()
    ours, theirs = (
        x.WindowShuffleIterDataset(rows, window_size=20, seed=n) for n in (jnp.int32(7), 7)
    )
    assert list(warm(ours)) == list(theirs)


@pytest.mark.sample(0)
@pytest.mark.parametrize("integer", [np.int32, np.int64, np.uint32])
def test_the_batches_and_a_restore_are_those_of_plain_integers(warm, integer):
    batches = warm(pipeline(integer))
    seen = take(batches, 9)
    batches.set_state(json.dumps(batches.get_state()))
    assert_same(seen + take(batches), list(pipeline(int)))
