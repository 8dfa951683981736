import collections
import os

import grain
import pytest
from absl import flags
from support import leftovers
from support.helpers import Warm
from support.shelf import Shelf

from resilient_loader.trainer import pool

nothing_is_left = pytest.fixture(autouse=True)(leftovers.nothing_is_left)


@pytest.fixture(scope="session", autouse=True)
def shelf(tmp_path_factory):
    shelf = Shelf(tmp_path_factory.getbasetemp())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "SupervisorClient", shelf.client)
        yield shelf
    shelf.tidy(most=0)
    assert not leftovers.our_processes() | leftovers.our_threads()


@pytest.fixture(autouse=True)
def lend_as_marked(request, shelf):
    shelf.lends = not request.node.get_closest_marker("cold")
    if request.node.get_closest_marker("hugging_face"):
        if not hasattr(grain.experimental, "HFIterDataset"):
            pytest.skip("new in grain 0.2.19")
        shelf.preload = ("datasets",)
    yield
    shelf.lends, shelf.preload = True, ()


@pytest.fixture
def warm(nothing_is_left):
    loaders = Warm()
    yield loaders
    loaders.close()


def pytest_configure():
    flags.FLAGS.mark_as_parsed()  # or grain 0.2.18 cannot start workers of its own
    # Here, since a change to the environment later on would leave every kept supervisor unused.
    os.environ["HF_DATASETS_OFFLINE"] = os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    tables = collections.defaultdict(list)
    for item in items:
        if sample := item.get_closest_marker("sample"):
            tables[item.nodeid.partition("[")[0], sample.args].append(item)
    for (name, quick), cases in tables.items():
        for place, item in enumerate(cases):
            if place not in quick and item.callspec.id not in quick:
                item.add_marker("slow")
        lacking = set(quick) - {*range(len(cases)), *(item.callspec.id for item in cases)}
        if lacking and not any("[" in argument for argument in config.args):
            raise pytest.UsageError(f"the sample of {name} names no such case: {lacking}")
