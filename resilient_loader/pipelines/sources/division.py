"""Divides between lanes what grain's slicing gets wrong.

    stream  grain shards an `HFIterDataset` twice, which loses rows, or not at all.
    uneven  Its few shards cannot be dealt out evenly, and repeat for ever, so the lanes with fewer
            would give theirs far more often. Each lane takes every nth row instead.
    rows    A source has fewer files than there are lanes, so each lane takes every nth row.
    once    A dataset that is read in two places would be sliced twice, which loses records.
    limit   Each lane would have the whole count.
    index   Each lane would give `map_with_index` the same numbers.
    zip     Inputs that are divided in different ways would be paired otherwise. It is refused.

The last three hold only under `workers=`: whoever calls `mp_prefetch` asks for a copy in each
worker. A state lists the rules that it was saved under, each with the path of its source.
"""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Collection, Iterator
from typing import Any

import grain

from resilient_loader.errors import ConfigError
from resilient_loader.pipelines.plan import files, hugging_face
from resilient_loader.pipelines.plan import internals as g
from resilient_loader.pipelines.plan.stages import Plan, Stage, is_endless, offers_position
from resilient_loader.pipelines.plan.table import READER
from resilient_loader.pipelines.sources import interleaving
from resilient_loader.replay.bytecode import ignores_key
from resilient_loader.state.mixtures import path_of

Share = tuple[int, int]
"""A lane takes the elements whose number, modulo the second of these, is the first."""
WHOLE: Share = (0, 1)

_EPOCHS_SEARCHED = 8
# With more shards for each lane, one extra matters less than each lane decoding them all.
_FEW_SHARDS = 4
_UNDER_WORKERS = ("limit", "index", "zip")
# These choose rows by counting, and would choose others if each lane counted in files of its own.
_COUNTING = ("Take", "Skip", "Step", "Cycling", "Horizontally")


UNEVEN = (
    "The workers cannot share the shards of an endless Hugging Face stream evenly, so each reads "
    "them all, runs the stream's own maps on them, and keeps its share of the rows. For speed, "
    "use grain's map, or start the run with a count of shards that is a multiple of the workers."
)


def rules(plan: Plan, lanes: int, *, sequential: bool, split_by_us: bool) -> tuple[str, ...]:
    """The rules of division that a pass from the start needs, each as "RULE: PATH"."""
    found = _needed(plan, lanes, sequential)
    return tuple({key: 0 for _, rule, key in found if split_by_us or rule not in _UNDER_WORKERS})


def _needed(
    plan: Plan, lanes: int, sequential: bool, kept: Collection[str] = ()
) -> Iterator[tuple[Stage, str, str]]:
    uses = collections.Counter(plan.top.below(sliced_only=True))
    for stage in plan.own if lanes > 1 else ():
        is_sliced = stage.is_leaf if sequential else stage.is_stream and not stage.is_indexed
        path, count = functools.reduce(path_of, plan.branch_of[stage], ""), count_files(stage)
        is_alone = len(plan.alike[plan.branch_of[stage], ""]) == 1
        has_gained_files = count > 0 and is_alone and f"rows: {path}" in kept
        needs = {
            "stream": stage.is_hugging_face,
            "uneven": _has_uneven_shards(stage, lanes)
            # A state keeps it, also if the stream has since been given an end.
            and (f"uneven: {path}" in kept or _is_repeated_for_ever(plan, stage)),
            "rows": 0 < count < lanes or has_gained_files or _keeps_fewer(stage, lanes),
            "once": is_sliced and uses[stage] > 1,
            "limit": stage.kind == "LimitIterDataset",
            "index": stage.kind == "MapWithIndexIterDataset",
            "zip": stage.kind == "ZipIterDataset" and len(set(map(_pattern, stage.inputs))) > 1,
        }
        for rule in filter(needs.get, needs):
            yield stage, rule, f"{rule}: {path}"


def count_files(stage: Stage) -> int:
    """How many distinct files or datasets the lanes would deal out; 0 for any other stage."""
    if stage.kind in ("ParquetIterDataset", "TFRecordIterDataset"):
        return len(set(files.paths_in(stage.paths)))
    if stage.kind != "InterleaveIterDataset":
        return 0
    if not isinstance(stage.contents, grain.MapDataset):
        return len(set(map(id, stage.contents)))
    listing = Plan(stage.contents)
    counts = [len(s.inputs[0].node) for s in listing.stages if s.kind == "RepeatMapDataset"]
    paths = (files.paths_in(source.reader) for source in listing.sources[:1])
    counts += [len(set(own)) for own in paths if own and len(listing.sources) == 1]
    return min([len(stage.contents), *counts])


def _has_uneven_shards(stage: Stage, lanes: int) -> bool:
    is_stream = stage.is_hugging_face and hugging_face.is_dataset(stage.contents)
    shards = stage.contents.num_shards if is_stream else 0
    return lanes < shards < _FEW_SHARDS * lanes and shards % lanes > 0


def _is_repeated_for_ever(plan: Plan, stream: Stage) -> bool:
    return hugging_face.is_endless(stream.contents) or stream in _repeated_for_ever(plan.own)


def _repeated_for_ever(stages: list[Stage]) -> set[Stage]:
    repeats = (s for s in stages if s.kind == "RepeatIterDataset" and not s.node._num_epochs)
    return {one for stage in repeats for one in stage.below()}


def _keeps_fewer(stage: Stage, lanes: int) -> bool:
    """Whether filters or slices leave an interleave fewer distinct files than that."""
    if stage.kind != "InterleaveIterDataset" or not isinstance(stage.contents, grain.MapDataset):
        return False
    listing = Plan(stage.contents)
    if any(source.kind != "indexed" for source in listing.sources):
        return False
    entries, found = interleaving.without_last_maps(listing.top), set()
    listed = sum(len(source.reader) for source in listing.sources)
    for number in range(min(len(entries), _EPOCHS_SEARCHED * lanes * listed)):
        if (entry := entries[number]) is not None:
            # A dataset that a map has made is new each time, and says nothing.
            found.add(repr(entry) if isinstance(entry, str | int | os.PathLike) else number)
        if len(found) >= lanes:
            return False
    return bool(found)


def _pattern(stage: Stage) -> tuple[Any, ...]:
    """All that decides which of a stage's elements go to which lane."""
    return tuple(
        (one.row.gives, one.batching if one.row.gives == "batches" else count_files(one))
        for one in stage.below(sliced_only=True)
        if one.row.gives != "same" and (one.inputs or not one.is_indexed)
    )


def slice_lane(plan: Plan, share: Share, given: Collection[str], sequential: bool) -> set[Stage]:
    """Cut a worker's own pipeline down to its lane. Returns the sources that go by rows."""
    by_rows = set()
    # Format 3 says only whether all of its streams are divided in this way.
    needed = _needed(plan, share[1], sequential, given)
    kept = [(stage, rule) for stage, rule, key in needed if key in given or rule in given]
    for stage, rule in kept:
        if rule == "rows":
            by_rows.add(stage)
            stage.node.set_slice = lambda *_, **__: None
        elif rule == "once":
            stage.node.set_slice = _once(stage.node.set_slice)
        elif rule == "stream":
            _divide_stream(stage, share, by_rows=(stage, "uneven") in kept)
        elif rule == "limit":
            _divide_limit(stage, share, is_exact=_is_dealt_in_turn(stage) and not sequential)
        elif rule == "index":
            stage.node._map_fn = functools.partial(_in_lane, stage.node._map_fn, share)
        elif rule == "zip":
            raise ConfigError(
                "the inputs of a ZipIterDataset would be divided between workers in different "
                "ways, and so be paired otherwise; zip them as MapDatasets, or leave workers= out. "
                "If the pairing does not matter, call mp_prefetch yourself"
            )
    g.set_slice(plan.top.node, slice(share[0], None, share[1]), sequential)
    return by_rows


def slice_dataset(plan: Plan, share: Share) -> None:
    """Divide the rows of an interleave's dataset. Files and the user's iterators take their own."""
    for source in (s for s in plan.sources if offers_position(s.reader) or ignores_key(s.reader)):
        raise ConfigError(
            f"a source has fewer files than there are workers, and {source.name} ignores its "
            "key, so its rows cannot be divided; give it more files, or use fewer workers"
        )
    for stage in plan.own:
        if stage.row is READER:
            stage.node.set_slice(slice(share[0], None, share[1]))
        elif stage.is_hugging_face:
            _divide_stream(stage, share)
        elif stage.kind == "MapWithIndexIterDataset":
            stage.node._map_fn = functools.partial(_in_lane, stage.node._map_fn, share)
        elif stage.kind == "LimitIterDataset":
            between = (one for one in stage.inputs[0].below() if one.inputs)
            _divide_limit(stage, share, is_exact=all(one.row.gives == "same" for one in between))


def _once(function: Callable[..., None]) -> Callable[..., None]:
    calls = itertools.count()
    return lambda *arguments, **named: None if next(calls) else function(*arguments, **named)


def _in_lane(function: Callable[[int, Any], Any], share: Share, index: int, element: Any) -> Any:
    return function(index * share[1] + share[0], element)


def _is_dealt_in_turn(limit: Stage) -> bool:
    """Whether each lane is sure to have its part of a limit."""
    below = list(limit.inputs[0].below(sliced_only=True))
    repeated = _repeated_for_ever(below)
    if all(one in repeated or _never_ends(one) for one in below if one.is_stream):
        return True
    return all(s.row.gives in ("same", "batches") or (s.is_indexed and not s.inputs) for s in below)


def _never_ends(stream: Stage) -> bool:
    if stream.row is READER:
        return is_endless(len(stream.inputs[0].node))
    return stream.is_interleave and is_endless(len(stream.contents))


def _divide_limit(stage: Stage, share: Share, *, is_exact: bool) -> None:
    if not is_exact:
        raise ConfigError(
            "a LimitIterDataset cannot be divided between workers here, since one of them may "
            "have fewer elements than its part; put the limit after the ResilientLoader, or use "
            "one worker"
        )
    stage.node._count = len(range(share[0], stage.node._count, share[1]))


def _divide_stream(stage: Stage, share: Share, *, by_rows: bool = False) -> None:
    """Cut a stream down to a lane's share. grain's own sharding then changes nothing."""
    stage.contents = own = _share(stage.contents, *share, by_rows)
    own.shard = lambda *_, **__: own


def _share(rows: Any, index: int, count: int, by_rows: bool) -> Any:
    if not hasattr(rows, "shard"):
        return _EveryNth(rows, index, count)
    has_few_files = hugging_face.is_dataset(rows) and rows.num_shards < count
    if by_rows or has_few_files or any(map(_counts, hugging_face.walk(rows))):
        return rows.filter(lambda _, number: number % count == index, with_indices=True)
    return rows.shard(count, index)


def _counts(stage: Any) -> bool:
    is_named = any(word in type(stage).__name__ for word in _COUNTING)
    return is_named or bool(getattr(stage, "with_indices", False))


class _EveryNth:
    def __init__(self, rows: Any, index: int, count: int) -> None:
        self._rows, self._index, self._count = rows, index, count

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._rows, self._index, None, self._count)
