import pytest
from absl import flags
from support import leftovers
from support.helpers import Warm

nothing_is_left = pytest.fixture(autouse=True)(leftovers.nothing_is_left)


@pytest.fixture
def warm(nothing_is_left):
    loaders = Warm()
    yield loaders
    loaders.close()


def pytest_configure(config):
    flags.FLAGS.mark_as_parsed()  # or grain 0.2.18 cannot start workers of its own
    config.addinivalue_line("markers", "keeps_sockets: uses a library that keeps sockets open")
    config.addinivalue_line("markers", "forks: too slow where each worker is a fresh interpreter")
