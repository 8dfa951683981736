"""Bookmarks for grain's `HFIterDataset`. grain 0.2.18 has none, and cannot import this.

Its state is the count of rows alone. What `datasets` would add is slow to copy and leaves out the
shuffle buffer; without it, plain grain reads up to the count, which is slow and right.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from grain._src.python.dataset.sources import hf_source

from resilient_loader.core.adapter import CutShort
from resilient_loader.pipelines.sources import hf_stages, places
from resilient_loader.pipelines.sources.places import EntryPoint, Mismatch, Place, Progress
from resilient_loader.state import lossless

_plain_rows = hf_source.HFDatasetIterator._hf_iter.func
_FOREIGN = EntryPoint(why_not="This pass over the dataset began at a state that plain grain saved.")


def check_unread(dataset: Any) -> None:
    """grain's `repeat` begins each later pass at the state that the dataset shows at first."""
    shown = dataset._state_dict
    dataset._prepare_ex_iterable_for_iteration()
    fresh, dataset._state_dict = dataset._state_dict, shown
    if shown["epoch"] == fresh["epoch"] and lossless.encode(shown) != lossless.encode(fresh):
        raise places.Unsupported(
            "The Hugging Face dataset was read from before, so grain's repeat leaves rows out; "
            "give HFIterDataset one that has not been read."
        )


class FollowingIterator(hf_source.HFDatasetIterator):  # type: ignore[misc]
    """After each row, `on_row` is given the count of rows and the pass's trail."""

    _count_elements_read: int
    _due: float

    def __init__(self, dataset: Any, on_row: Callable[[int, int], None] | None) -> None:
        super().__init__(dataset)
        self._whole, self._on_row = dataset, on_row

    @functools.cached_property
    def _hf_iter(self) -> Iterator[Any]:
        """grain drops this to begin a pass."""
        plain: Iterator[Any] = _plain_rows(self)
        if self._hf_ds._starting_state_dict:
            self._entry_point, self._due = _FOREIGN, math.inf
            return plain
        # Whether grain shards a pass once more depends on when the pass began.
        entry = {"sharded": self._sharded, "address": None}
        # A bookmark of format 3 has no trails, so a pass that has come through one has none.
        entry |= {"has_trails": True} if self._on_row else {}
        return self._begin(EntryPoint(0, entry), Progress())

    def _begin(self, entry_point: EntryPoint, progress: Progress) -> Iterator[Any]:
        self._entry_point, self._due = entry_point, entry_point.start + places.INTERVAL_RECORDS
        self._pass = hf_stages.Pass(self._hf_ds, entry_point.entry["address"], progress)
        return iter(self._pass)

    def __next__(self) -> Any:
        row = next(self._hf_iter)
        index = self._count_elements_read
        self._count_elements_read = index + 1
        if index >= self._due:
            self._due = index + places.INTERVAL_RECORDS
            self._entry_point = EntryPoint(
                index, self._entry_point.entry | {"address": self._pass.address()}
            )
        if self._on_row and "has_trails" in (self._entry_point.entry or ()):
            self._on_row(index + 1, self._pass.trail())
        return row

    def get_state(self) -> dict[str, Any]:
        _ = self._hf_iter
        state: dict[str, Any] = super().get_state() if self._entry_point is _FOREIGN else {}
        state["count_elements_read"] = places.place(self._count_elements_read, self._entry_point)
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        target = state.get("count_elements_read", 0)
        if isinstance(target, Place) and target.progress:
            self._enter(int(target), target.entry_point, target.progress)
        else:
            self._hf_ds._starting_state_dict = None
            super().set_state({**state, "count_elements_read": int(target)})

    def _enter(self, target: int, entry_point: EntryPoint, progress: Progress) -> None:
        if not isinstance(entry_point.entry, dict):
            raise Mismatch("The bookmark is not of a Hugging Face dataset.")
        self._hf_ds: Any = self._whole
        self._sharded = False
        if entry_point.entry["sharded"]:
            _plain_rows(self)
        self._hf_iter = self._begin(entry_point, progress)
        self._count_elements_read = entry_point.start
        while (count := self._count_elements_read) < target:
            if next(self, None) is None:
                raise CutShort(f"The dataset ended at row {count}, before row {target}.")
            progress()
