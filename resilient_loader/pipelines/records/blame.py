"""Finds the source's key of the record that an exception came from. It costs nothing until then.

The fast path notes on an exception which dataset it was reading, and at which index. For grain's
own stages, the traceback shows that.
"""

import contextlib
import functools
import operator
import traceback
from typing import Any

import grain

from resilient_loader.core.reading import BLAMED
from resilient_loader.pipelines.records import keys
from resilient_loader.pipelines.stages import internals as g
from resilient_loader.pipelines.stages.plan import Plan

_ONE_AT_A_TIME = ("_map_fn", "_filter_fn", "_flat_map")


def record_of(error: BaseException, plan: Plan) -> str:
    """The key, or "" if no one record is known to be the cause."""
    with contextlib.suppress(Exception):  # a stage of the user's own may hide which record it read
        dataset, index, *rows = vars(error).pop(BLAMED, None) or _in_traceback(error)
        key = keys.of_elements(dataset, plan)[index]
        return keys.as_text(functools.reduce(operator.getitem, rows, key))
    return ""


def is_from_a_source(error: BaseException, plan: Plan) -> bool:
    readers = {id(source.reader) for source in plan.sources}
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(id(one) in readers or _is_a_stream(one) for one in owners)


def _is_a_stream(iterator: Any) -> bool:
    if not isinstance(iterator, grain.DatasetIterator) or vars(iterator).get("_parents"):
        return False
    return not {"_map_parent", "_datasets"} & vars(iterator).keys()  # these read other stages


def _in_traceback(error: BaseException) -> list[Any]:
    frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
    for stage, index in ((names.get("self"), names.get("index")) for names in reversed(frames)):
        if isinstance(stage, grain.MapDataset) and isinstance(index, int):
            return [stage, index]
        if isinstance(stage, grain.DatasetIterator):
            # It failed on the record that was read last, if no stage between them regroups.
            while any(name in vars(stage) for name in _ONE_AT_A_TIME):
                stage = stage._parent
                if isinstance(stage, g.prefetch.PrefetchDatasetIterator):
                    return [stage._map_parent, stage.get_state()["next_index"] - 1]
            break
    return []
