"""A change beneath a stage that follows the loader is refused, if that stage holds elements."""

import json

import grain
import pytest
from support.helpers import take
from support.tables import flat

from resilient_loader import ResilientLoader, StateError

x = grain.experimental


def loader(weight=1, dropped=7, size=2, **options):
    sources = {"a": grain.MapDataset.range(999), "b": grain.MapDataset.range(1000, 1999)}
    sources = {name: one.to_iter_dataset() for name, one in sources.items()}
    mixed = grain.IterDataset.mix(sources, {"a": weight, "b": 1}).filter(lambda n: n != dropped)
    return ResilientLoader(mixed.batch(size), **options)


def window(dataset):
    return x.WindowShuffleIterDataset(dataset, window_size=20, seed=0)


def resumed(later, **changes):
    first, second = iter(later(loader())), iter(later(loader(**changes)))
    seen = take(first, 30)
    second.set_state(json.loads(json.dumps(first.get_state())))
    return flat(seen + take(second, 90))


@pytest.mark.parametrize("later", [window, lambda data: x.RebatchIterDataset(data, 7).map(abs)])
@pytest.mark.parametrize(
    "changes",
    [
        {"weight": 9, "allow_changed_pipeline": True},
        {"size": 4, "allow_changed_pipeline": True},
    ],
)
def test_a_change_beneath_a_stage_that_holds_elements_is_refused(later, changes):
    with pytest.raises(StateError, match="follows the loader or mp_prefetch, and would repeat"):
        resumed(later, **changes)


def test_an_edit_that_moves_the_last_batch_is_refused():
    with pytest.raises(StateError, match="follows the loader or mp_prefetch would repeat"):
        resumed(window, dropped=20)


def test_an_edit_that_the_user_vouches_for_goes_on():
    assert resumed(window, dropped=7.0, allow_changed_pipeline=True) == resumed(window)


def test_stages_that_hold_nothing_let_the_weights_change():
    def later(dataset):
        return x.ThreadPrefetchIterDataset(dataset.map(abs).batch(2), prefetch_buffer_size=2)

    own = [n for n in resumed(later, weight=9) if n < 1000]
    assert own == [n for n in range(len(own) + 1) if n != 7] and len(own) > 300
