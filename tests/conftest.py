import collections
import math
import os

import grain
import pytest
from absl import flags
from support import leftovers
from support.helpers import Warm

from resilient_loader.trainer import client, launch

nothing_is_left = pytest.fixture(autouse=True)(leftovers.nothing_is_left)
# A worker imports the module of the test whose stages it runs, and so these, at every fork.
launch.TEMPLATE_MODULES += ("pytest", "support.helpers", "support.shapes")
# Or the supervisor that the tests share would end in the middle of one that opens no lane.
client._IDLE_SECONDS = math.inf


@pytest.fixture(scope="session")
def neighbours():
    """Holds a live loader with default settings, whose supervisor the tests' loaders share."""
    yield (loaders := [])
    for loader in loaders:
        loader.close()
    assert not leftovers.our_processes() | leftovers.our_threads()


@pytest.fixture(autouse=True)
def as_marked(request, nothing_is_left, monkeypatch):
    if request.node.get_closest_marker("cold"):
        monkeypatch.setenv("TEST_OF_ITS_OWN", "1")
    if request.node.get_closest_marker("hugging_face") and not hasattr(
        grain.experimental, "HFIterDataset"
    ):
        pytest.skip("new in grain 0.2.19")


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call():
    os.environ.pop("PYTEST_CURRENT_TEST")  # or each test would have other settings
    return (yield)


@pytest.fixture
def warm(nothing_is_left):
    loaders = Warm()
    yield loaders
    loaders.close()


def pytest_configure():
    flags.FLAGS.mark_as_parsed()  # or grain 0.2.18 cannot start workers of its own
    # Here, since a change to the environment later on would need another supervisor.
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
