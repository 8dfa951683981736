"""These tests run only where Keras and Kauldron are installed: see `make test-frameworks`."""

import importlib.util

if not importlib.util.find_spec("kauldron"):
    collect_ignore_glob = ["*"]
