"""What each of grain's stages does.

A row is for one exact class, by name, since not every version of grain has every class. Any other
class, a subclass included, gets `UNKNOWN`, which promises nothing.
"""

from typing import Any, Literal, NamedTuple

from resilient_loader.pipelines.plan import internals as g


class Row(NamedTuple):
    """One class of stage, or of a `DataLoader`'s legacy operation.

    Attributes:
        gives: How many elements it gives for those that it takes. A `MapDataset` that only chooses
            among them gives the "same", since each of its indices has an element.
        keeps_order: Whether it takes an element only when it needs it, and keeps their order.
        holds_back: Whether it may hold, or leave unread, some of its input when that ends.
        restores: Whether its state restores exactly, if those of its inputs do.
        passes_bookmarks: Whether it also hands its inputs' states on as they are.
        is_stateless: Whether its state is its input's, with nothing added.
        is_replaceable: Whether it has a state, and yet a lane can gain or lose it at a restart.
        keys: How the keys of its elements follow from its inputs'; "" if that is not known.
        function: The attribute that holds the user's function.
        varies: Whether a record may leave it otherwise in another epoch, or out of order.
        node: What runs it. For an `IterDataset`, a module of `engine/` and a name in it, or "" if
            it does nothing. For a `MapDataset`, a function of `fast/compiled.py`, or "" for none.
    """

    gives: Literal["same", "fewer", "more", "batches", "other"] = "other"
    keeps_order: bool = False
    holds_back: bool = True
    restores: bool = True
    passes_bookmarks: bool = True
    is_stateless: bool = False
    is_replaceable: bool = False
    keys: Literal["", "pass", "map", "filter", "flat map", "batch", "zip", "sample"] = ""
    function: str = ""
    varies: bool = False
    node: str = "opaque.of_stage"


UNKNOWN = Row(restores=False, passes_bookmarks=False)
READER = Row("same", node="indexed.of_stage")
"""`to_iter_dataset`, where a lane's `MapDataset`s end and its `IterDataset`s begin."""

_PASSES = Row("same", keeps_order=True, holds_back=False, keys="pass", node="")
_MAPS = _PASSES._replace(keys="map", function="_map_fn")
_VARIES = _MAPS._replace(varies=True)
_FILTERS = _PASSES._replace(gives="fewer", keys="filter", function="_filter_fn")
_SPLITS = Row("more", keeps_order=True, keys="flat map", function="_transform", node="")
_BATCHES = _PASSES._replace(gives="batches", keys="batch", function="_batch_fn")
_COUNTS = _VARIES._replace(is_replaceable=True, node="transforms.CountingMap")
_PACKS = Row(keeps_order=True, is_replaceable=True, node="packers.BinPacker")
_CHOOSES = Row("same", keys="pass", node="")
_OPERATES = Row("same", keeps_order=True, holds_back=False, is_stateless=True)

ROWS: dict[str, Row] = {
    # Of a `MapDataset`
    "SourceMapDataset": _CHOOSES._replace(node="source"),
    "RangeMapDataset": _CHOOSES._replace(node="numbers"),
    "SliceMapDataset": _CHOOSES._replace(node="sliced"),
    "_ShardMapDataset": _CHOOSES._replace(node="sharded"),
    "RepeatMapDataset": _CHOOSES._replace(node="repeated"),
    "ShuffleMapDataset": _CHOOSES._replace(node="shuffled"),
    "WindowShuffleMapDataset": _CHOOSES,
    "ReindexMapDataset": _CHOOSES,
    "MixedMapDataset": _CHOOSES._replace(node="mixed"),
    "ConcatenateMapDataset": _CHOOSES._replace(node="mixed"),
    "ZipMapDataset": Row("same", keys="zip", node=""),
    "_SamplerMapDataset": Row("same", keys="sample", node="sampled"),
    "_WithSeedMapDataset": _PASSES._replace(node="passed"),
    "MapMapDataset": _MAPS._replace(node="mapped"),
    "MapWithIndexMapDataset": _VARIES._replace(node="mapped_with_index"),
    "RandomMapMapDataset": _VARIES._replace(node="mapped_at_random"),
    "FilterMapDataset": _FILTERS._replace(node="filtered"),
    "FlatMapMapDataset": _SPLITS,
    "BatchMapDataset": _BATCHES._replace(node="batched"),
    # Of an `IterDataset`
    "PrefetchIterDataset": READER,
    "ParquetIterDataset": Row(node="interleave.of_tables"),
    "TFRecordIterDataset": Row(node="files.TFRecord"),
    "HFIterDataset": Row(node="hugging_face.HuggingFace"),
    "WithOptionsIterDataset": _PASSES,
    "_WithSeedIterDataset": _PASSES,
    "ThreadPrefetchIterDataset": Row("same", keys="pass", node="ahead.of_stage"),
    "MapIterDataset": _MAPS._replace(is_stateless=True, node="transforms.Transform"),
    "MapWithIndexIterDataset": _COUNTS,
    "RandomMapIterDataset": _COUNTS,
    "FilterIterDataset": _FILTERS._replace(is_stateless=True, node="transforms.Transform"),
    "FlatMapIterDataset": _SPLITS._replace(is_replaceable=True, node="transforms.FlatMap"),
    "BatchIterDataset": _BATCHES._replace(node="batch.Batch"),
    "RebatchIterDataset": Row(passes_bookmarks=False),
    "FirstFitPackIterDataset": _PACKS,
    "BestFitPackIterDataset": _PACKS,
    "ConcatThenSplitIterDataset": _PACKS._replace(node="concat.Concat"),
    "LimitIterDataset": Row(keeps_order=True, keys="pass", node="epochs.Limit"),
    "RepeatIterDataset": Row(keys="pass", node="epochs.Repeat"),
    "WindowShuffleIterDataset": Row(
        keys="pass", varies=True, is_replaceable=True, node="window.Window"
    ),
    "CacheIterDataset": Row(passes_bookmarks=False),
    "MixedIterDataset": Row(keys="pass", node="mix.of_stage"),
    "InterleaveIterDataset": Row(keys="pass", node="interleave.Interleaver"),
    "ZipIterDataset": Row(),
    # Legacy operations. One that holds records back leaves them out of grain's state.
    "MapOperation": _OPERATES._replace(function="map_function"),
    "RandomMapOperation": _OPERATES._replace(function="random_map_function", varies=True),
    "FilterOperation": _OPERATES._replace(gives="fewer", function="condition_function"),
    "PackAndBatchOperation": Row(restores=False),
}


def is_operation(node: Any) -> bool:
    return type(node) is g.data_loader._OperationIterDataset


def is_grains(value: Any) -> bool:
    return type(value).__module__.startswith("grain.")


def row_of(value: Any) -> Row:
    """The table's row for a stage, or for a legacy operation."""
    value = value.operation if is_operation(value) else value
    return ROWS.get(type(value).__name__, UNKNOWN) if is_grains(value) else UNKNOWN
