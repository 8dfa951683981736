"""Finds the source, the file and the record of an exception. It costs nothing until then.

Our own stand-ins note on an exception what they were reading. For grain's stages and for Hugging
Face's, the traceback shows that.
"""

import contextlib
import functools
import operator
import traceback
from typing import Any

import grain

from resilient_loader.core.reading import BLAMED, ORIGIN, Origin
from resilient_loader.pipelines.plan import files
from resilient_loader.pipelines.plan import internals as g
from resilient_loader.pipelines.plan.stages import Plan
from resilient_loader.pipelines.records import keys
from resilient_loader.pipelines.records.counts import Counted

_ONE_AT_A_TIME = ("_map_fn", "_filter_fn", "_flat_map")


def origin_of(error: BaseException, plan: Plan) -> Origin:
    """All that is known. It is taken off the exception."""
    found: dict[str, Any] = vars(error).pop(ORIGIN, {})
    frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
    with contextlib.suppress(Exception):  # a stage of the user's own may hide which record it read
        if place := vars(error).pop(BLAMED, None) or _in_traceback(frames, found):
            found = _of_index(place, plan, frames) | found
    shards = (own for names in frames for own in (names.get("gen_kwags"), names.get("gen_kwargs")))
    for arguments in filter(None, shards):
        if paths := files.of_shard(arguments):
            found |= {"path": ", ".join(paths[:3]), "is_hugging_face": True}
    readers = {id(source.reader) for source in plan.sources}
    is_read = any(id(own := names.get("self")) in readers or _is_a_stream(own) for names in frames)
    return Origin(is_from_a_source=is_read or found.get("is_unreadable", False), **found)


def _of_index(place: list[Any], plan: Plan, frames: list[dict[str, Any]]) -> dict[str, Any]:
    dataset, index, *rows = place
    if any(plan.number_of(leaf) is None for leaf in Plan(dataset).leaves) and (
        len(plan.leaves) > 1 or plan.leaves[0].is_interleave
    ):
        plan = Plan(dataset)  # it is a dataset of an interleave
        found = {}
    else:
        found = {"source": ""}
    key = functools.reduce(operator.getitem, rows, keys.of_elements(dataset, plan)[index])
    if (source := keys.source_of(key, plan)) is None:
        return {}
    leaf, number = source
    found = {"source": plan.names[leaf]} if found and len(plan.leaves) > 1 else {}
    origin: dict[str, Any] = {**found, "record": keys.as_text(key, plan)}
    if file := leaf.file_of(number):
        is_unreadable = any(names.get("self") is leaf.reader for names in frames)
        origin |= {"path": file[0], "row": file[1], "is_unreadable": is_unreadable}
        origin["has_readable_rows"] = is_unreadable and leaf.can_read_beside(number)
        origin["has_readable_files"] = is_unreadable and leaf.can_read_another_file(number)
    return origin


def _is_a_stream(iterator: Any) -> bool:
    if not isinstance(iterator, grain.DatasetIterator) or vars(iterator).get("_parents"):
        return False
    return not {"_map_parent", "_datasets"} & vars(iterator).keys()  # these read other stages


def _in_traceback(frames: list[dict[str, Any]], found: dict[str, Any]) -> list[Any]:
    for stage, index in ((names.get("self"), names.get("index")) for names in reversed(frames)):
        if isinstance(stage, grain.MapDataset) and isinstance(index, int):
            return [stage, index]
        if isinstance(stage, grain.DatasetIterator):
            is_a_transform = any(name in vars(stage) for name in _ONE_AT_A_TIME)
            return _read_last(stage, found) if is_a_transform else []
    return []


def _read_last(stage: Any, found: dict[str, Any]) -> list[Any]:
    """A transform has failed on the record that was read last, if no stage beneath it regroups."""
    while not isinstance(stage, g.prefetch.PrefetchDatasetIterator):
        own = vars(stage)
        if isinstance(stage, Counted):
            found.setdefault("source", stage.name)
        if hasattr(stage, "last_row"):
            found |= {"path": stage.path, "row": stage.last_row()}
            return []
        if "_proportions" in own:
            stage = stage._parents[
                g.mix._dataset_and_key_of_next_element(stage._index - 1, stage._proportions)[0]
            ]
        elif "_iterators_in_use" in own:
            stage = stage._iterators_in_use[stage._next_index_in_cycle - 1]
        elif getattr(stage, "hands_on", False) or any(name in own for name in _ONE_AT_A_TIME):
            stage = stage._parent
        else:
            return []
    return [stage._map_parent, stage.get_state()["next_index"] - 1]
