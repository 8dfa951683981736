"""Decides whether a lane can have bookmarks, and changes it only if all of it can."""

import functools
import math
from collections.abc import Callable
from typing import Any

import grain

from resilient_loader.pipelines import graph
from resilient_loader.pipelines.streams import hf_stages, keyed, maxtext, packer, repeat
from resilient_loader.pipelines.streams.bookmarks import Bookmarks
from resilient_loader.pipelines.streams.places import Unsupported

_RECORD_BY_RECORD = {
    *("FilterIterDataset", "FilterOperation", "MapIterDataset", "MapOperation"),
    "RandomMapOperation",
}
# grain's stages whose `set_state` is exact if that of their inputs is, and passes states on as is.
EXACT = _RECORD_BY_RECORD | {
    *("BatchIterDataset", "BatchOperation", "FlatMapIterDataset"),
    *("BestFitPackIterDataset", "FirstFitPackIterDataset", "ConcatThenSplitIterDataset"),
    *("MapWithIndexIterDataset", "RandomMapIterDataset", "WindowShuffleIterDataset"),
    *("LimitIterDataset", "MixedIterDataset", "RepeatIterDataset", "ZipIterDataset"),
    *("PrefetchIterDataset", "ThreadPrefetchIterDataset", "WithOptionsIterDataset"),
    *("HFIterDataset", "ParquetIterDataset", "TFRecordIterDataset"),
    *("PackAndBatchOperation", "_WithSeedIterDataset"),
}
# Stages whose `set_state` reads nothing, and that hold nothing when their input ends.
_HOLD_NOTHING = _RECORD_BY_RECORD | {
    *("BatchIterDataset", "MapWithIndexIterDataset", "RandomMapIterDataset"),
    *("WithOptionsIterDataset", "_WithSeedIterDataset"),
}
_INDEXED = {"RangeMapDataset", "RangeDataSource", "ArrayRecordDataSource"}


def offers_position(source: Any) -> bool:
    """Whether a source has `state_dict` and `load_state_dict`, or is MaxText's `HFDataSource`."""
    methods = (getattr(source, name, None) for name in ("state_dict", "load_state_dict"))
    return maxtext.is_source(source) or all(map(callable, methods))


def attach(lane: Any, *, indexed: bool) -> Bookmarks:
    """Give bookmarks to a worker's own, sliced `IterDataset`, which is changed in place if so.

    Args:
        indexed: Whether all sources that are read by key are known to honour it.
    """
    marks = Bookmarks()
    try:
        changes = _changes(lane, indexed, marks)
    except Unsupported as reason:
        return Bookmarks(str(reason))
    for change in changes:
        change()
    return marks


def _changes(lane: Any, indexed: bool, marks: Bookmarks) -> list[Callable[[], None]]:
    changes: list[Callable[[], None]] = []
    used: list[Any] = []  # Whatever has a position, once for each time that it is read.
    placed: set[int] = set()  # The stages whose record numbers carry anchors.
    stages = _walk(lane, grain.IterDataset)
    repeats = [stage for stage in stages if _grain_name(stage) == "RepeatIterDataset"]
    for stage in stages:
        name = _grain_name(stage)
        if name not in EXACT:
            raise Unsupported(f"The stage {_kind(stage).__name__} does not pass bookmarks on.")
        if name == "PrefetchIterDataset" and not indexed:
            nodes = _walk(stage._parent, grain.MapDataset)
            if positions := _positions(stage, nodes):
                _check_repeats(stage, repeats)
                used += [position.source for position in positions]
                size = math.prod(
                    n._batch_size for n in nodes if _grain_name(n) == "BatchMapDataset"
                )
                changes.append(functools.partial(keyed.install, stage, positions, size, marks))
                placed.add(id(stage))
        elif name == "HFIterDataset" and _keeps_its_own_position(stage._hf_ds):
            used.append(stage._hf_ds)
        elif name == "HFIterDataset":
            from resilient_loader.pipelines.streams import hf_source

            used += hf_stages.stages_of(stage._hf_ds)
            if repeats:
                hf_source.check_unread(stage._hf_ds)
            changes.append(functools.partial(hf_source.install, stage))
            placed.add(id(stage))
        elif name == "PackAndBatchOperation":
            below = stage._parent
            while _grain_name(below) in _RECORD_BY_RECORD:
                below = below._parent
            if _grain_name(below) != "PrefetchIterDataset":
                raise Unsupported(
                    f"{name} follows {_kind(below).__name__}, which regroups records."
                )
            changes.append(functools.partial(packer.install, stage))
            placed.add(id(below))
    if not changes and not used:
        raise Unsupported("The pipeline reads no stream, so it needs no bookmark.")
    if len(set(map(id, used))) < len(used):
        raise Unsupported("Two parts of the pipeline read the same stream, and share its position.")
    marks.streams = len(placed)
    return changes + [functools.partial(repeat.install, stage) for stage in repeats]


def _check_repeats(reader: Any, repeats: list[Any]) -> None:
    """grain's `repeat` does not rewind such a source, so reading ahead changes the next epoch."""
    for epochs in repeats:
        for stage in _walk(epochs._parent, grain.IterDataset):
            is_between = any(one is reader for one in _walk(stage, grain.IterDataset)[:-1])
            if is_between and _grain_name(stage) not in _HOLD_NOTHING:
                raise Unsupported(
                    f"{_kind(stage).__name__} lies between a stream and RepeatIterDataset, which "
                    "does not rewind the stream; repeat the stream once, before that stage."
                )


def _keeps_its_own_position(rows: Any) -> bool:
    """Whether grain's own state of `HFIterDataset(rows)` is enough.

    It is not for a Hugging Face dataset, nor for anything else that a restore may `shard` again.
    """
    return offers_position(rows) and not hasattr(rows, "shard")


def _positions(reader: Any, nodes: list[Any]) -> list[keyed.Position]:
    positions: dict[int, keyed.Position] = {}
    for node in nodes:
        source = node._source if _grain_name(node) == "SourceMapDataset" else node
        name = type(source).__name__
        if source is not node and isinstance(source, grain.MapDataset):
            continue  # It is among the nodes itself.
        if offers_position(source):
            if (threads := graph.thread_count(reader._read_options)) > 1:
                raise Unsupported(
                    f"{name} is read on {threads} threads, in no fixed order; "
                    "use ReadOptions(num_threads=1)."
                )
            kind = maxtext.Position if maxtext.is_source(source) else keyed.Position
            positions[id(source)] = kind(source)
        elif isinstance(source, grain.MapDataset) and source._parents:
            if not _grain_name(source):
                raise Unsupported(f"The stage {name} does not pass bookmarks on.")
        elif type(source) not in (list, tuple, range) and _grain_name(source) not in _INDEXED:
            raise Unsupported(f"{name} has no state_dict and load_state_dict.")
    return list(positions.values())


def _walk(node: Any, kind: Any) -> list[Any]:
    """The stages of one kind from `node` down, inputs first, each as often as it is read."""
    if not isinstance(node, kind):
        return []
    inputs = [node._source] if _grain_name(node) == "SourceMapDataset" else node._parents
    return [*(below for one in inputs for below in _walk(one, kind)), node]


def _kind(stage: Any) -> type:
    return type(stage.operation if type(stage) is packer.OperationStage else stage)


def _grain_name(stage: Any) -> str:
    """Its name if it is grain's own. By name, since not every version of grain has every stage."""
    return _kind(stage).__name__ if _kind(stage).__module__.startswith("grain.") else ""
