"""Concat-then-split, for rows whose features all have one length, as have those of each element.

On meeting any other element, the row is begun again by grain's own code, from the elements that
were read for it. Both keep their state in the same attributes.
"""

import collections
from typing import Any

import numpy as np
from grain._src.python.dataset.transformations import packing_concat_then_split as grains

from resilient_loader.pipelines.fast.bins import are_sizes

_Read = tuple[Any, Any]  # The parent's state before an element, and the element.
_Piece = tuple[dict[str, Any], int, int]  # An element, and the start and stop of a part of it.


class _Rereading:
    """An iterator that first gives again what was read from it."""

    def __init__(self, parent: Any, reads: list[_Read]) -> None:
        self._parent, self._reads = parent, collections.deque(reads)

    def get_state(self) -> Any:
        return self._reads[0][0] if self._reads else self._parent.get_state()

    def __next__(self) -> Any:
        return self._reads.popleft()[1] if self._reads else next(self._parent)


class ConcatThenSplit(grains._ConcatThenSplitDatasetIterator):  # type: ignore[misc]
    _remainder_element: Any
    _stop_iteration: bool
    _parents: Any

    def __next__(self) -> Any:
        left_over = self._remainder_element
        if self._packed_elements or self._stop_iteration:
            return super().__next__()
        reads: list[_Read] = []
        pieces: list[_Piece] = []
        room, parent = len(self._arange), self._parents[0]
        self._state, self._remainder_element = self._checkpoint(), None
        while True:
            if left_over is not None and not pieces:
                state, element = left_over.parent_state, left_over.features
                start, stop = self._span_of(left_over)
            else:
                state = parent.get_state()
                try:
                    element = next(parent)
                except StopIteration:
                    self._stop_iteration = True
                    break
                reads.append((state, element))
                start, stop = 0, self._length_of(element)
            if start >= stop:
                return self._through_grain(left_over, reads)
            if room:
                pieces.append((element, start, min(stop, start + room)))
            if stop - start > room:
                span = (start + room, stop) if room else grains._EMPTY_SLICE
                slices = dict.fromkeys(self._config.length_struct, span)
                self._remainder_element = grains._CtsElement(
                    parent_state=state, features=element, slices=slices
                )
                break
            room -= stop - start
        if not pieces:
            self._state = self._checkpoint()
            raise StopIteration
        row = self._row(pieces)
        self._state.elements_from_buffer_after_checkpoint = 1
        return row

    def get_state(self) -> dict[str, Any]:
        return dict(vars(self._state))

    def _length_of(self, element: Any) -> int:
        """The length of all of its features; zero if the element is not covered."""
        if type(element) is not dict or element.keys() != self._config.length_struct.keys():
            return 0
        length = -1
        for value in element.values():
            if type(value) is not np.ndarray or not value.ndim or length not in (-1, len(value)):
                return 0
            length = len(value)
        passes_whole = length == len(self._arange) and not self._config.split_full_length_features
        return 0 if passes_whole else length

    def _span_of(self, left_over: Any) -> tuple[int, int]:
        """What remains of an element that was split; an empty span if that is not covered."""
        length = self._length_of(left_over.features)
        span, *others = map(left_over.slices.get, self._config.length_struct)
        if type(span) is not tuple or others.count(span) < len(others):
            return 0, 0
        if span == grains._EMPTY_SLICE:
            return 0, length
        return span if span[0] >= 0 and span[1] == length else (0, 0)

    def _through_grain(self, left_over: Any, reads: list[_Read]) -> Any:
        parents, _ = self._parents, self._stats  # Those are made on first use, from the parents.
        self._parents, self._remainder_element = (_Rereading(parents[0], reads),), left_over
        try:
            return super().__next__()
        finally:
            self._parents = parents

    def _row(self, pieces: list[_Piece]) -> dict[str, Any]:
        config, steps, row = self._config, self._arange, {}
        for name, size in config.length_struct.items():
            like, end, has_bos = pieces[0][0][name], 0, name in config.bos_features
            row[name] = values = np.zeros((size, *like.shape[1:]), like.dtype)
            row[f"{name}_segment_ids"] = segments = np.zeros(size, np.int32)
            row[f"{name}_positions"] = positions = np.zeros(size, np.int32)
            for segment, (element, start, stop) in enumerate(pieces, 1):
                place = slice(end, end := end + stop - start)
                values[place] = element[name][start:stop]
                segments[place] = segment
                positions[place] = steps[: stop - start]
                if has_bos:
                    values[place.start] = config.bos_token_id
        return row


def covers(config: Any) -> bool:
    lengths = config.length_struct
    return are_sizes(lengths) and len(set(lengths.values())) == 1 and not config.meta_features
