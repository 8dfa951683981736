"""Gives each lane its own rows of an `HFIterDataset`.

grain shards the stream when it slices a lane and again when it reads it, which loses rows. A stream
that cannot be sharded it gives whole to every lane.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from resilient_loader.pipelines.stages import hugging_face
from resilient_loader.pipelines.stages.plan import Plan

# These choose rows by counting, and would choose others if each lane counted in files of its own.
_COUNTING = ("Take", "Skip", "Step", "Cycling", "Horizontally")


def divide(plan: Plan, index: int, count: int) -> None:
    """Call it before grain slices the lane. grain's own sharding then changes nothing."""
    for stream in plan.divided_streams:
        stream.contents = share = _share(stream.contents, index, count)
        share.shard = lambda *_, share=share, **__: share


def _share(rows: Any, index: int, count: int) -> Any:
    if not hasattr(rows, "shard"):
        return _EveryNth(rows, index, count)
    has_few_files = hugging_face.is_dataset(rows) and rows.num_shards < count
    if has_few_files or any(map(_counts, hugging_face.walk(rows))):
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
