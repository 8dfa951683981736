"""Finds the source's key of the record that an exception came from. It costs nothing until then.

The fast path tags an exception with its key. For grain's own stages, the traceback shows which
stage raised, and at which index.
"""

import contextlib
import traceback
from typing import Any

import grain

from resilient_loader.pipelines import internals as g
from resilient_loader.pipelines import keys

_TAG = "_resilient_loader_record"


def tag(error: BaseException, key: str | None) -> None:
    """The first tag stays, since it comes from the innermost stage. None blames no record."""
    vars(error).setdefault(_TAG, key)


def record_of(error: BaseException) -> str:
    """The key, or "" if no one record is known to be the cause."""
    if _TAG in vars(error):
        return str(vars(error).pop(_TAG) or "")
    frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
    stages = [(names["self"], names.get("index")) for names in frames if "self" in names]
    datasets = [stage for stage, _ in stages if isinstance(stage, grain.MapDataset)]
    with contextlib.suppress(Exception):  # a stage of the user's own may hide which record it read
        for stage, index in reversed(stages):
            if isinstance(stage, grain.MapDataset) and isinstance(index, int):
                return _key(stage, index, datasets[0])
            if isinstance(stage, grain.DatasetIterator):
                return _key_of_last(stage)
    return ""


def _key_of_last(iterator: Any) -> str:
    while any(name in vars(iterator) for name in keys.ONE_AT_A_TIME):
        iterator = iterator._parent
        if isinstance(iterator, g.prefetch.PrefetchDatasetIterator):
            dataset = iterator._map_parent
            return _key(dataset, iterator.get_state()["next_index"] - 1, dataset)
    return ""


def _key(dataset: Any, index: int, root: Any) -> str:
    return keys.as_text(keys.of_elements(dataset, keys.Sources(root))[index])
