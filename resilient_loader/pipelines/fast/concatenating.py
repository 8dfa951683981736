"""Concat-then-split, for rows whose features all have one length, as have each element's vectors.

On meeting any other element, the row is begun again by grain's own code, from the elements that
were read for it. Both keep their state in the same attributes.
"""

import collections
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from grain._src.python.dataset.transformations import packing_concat_then_split as grains

from resilient_loader.pipelines.fast.bins import are_sizes

_Read = tuple[Any, Any]  # The parent's state before an element, and the element.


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
        self._state, self._remainder_element = self._checkpoint(), None
        reads: list[_Read] = []
        elements: list[dict[str, Any]] = []
        lengths: list[int] = []
        room, parent = len(self._arange), self._parents[0]
        get_state, length_of, first = parent.get_state, self._length_of, 0
        if left_over is not None:
            state, element = left_over.parent_state, left_over.features
            first, stop = self._span_of(left_over)
            length = stop - first
        while True:
            if elements or left_over is None:
                state = get_state()
                try:
                    element = next(parent)
                except StopIteration:
                    self._stop_iteration = True
                    break
                reads.append((state, element))
                length = length_of(element)
            if length <= 0:
                return self._through_grain(left_over, reads)
            if length > room:
                start = 0 if elements else first
                span = (start + room, start + length) if room else grains._EMPTY_SLICE
                slices = dict.fromkeys(self._config.length_struct, span)
                self._remainder_element = grains._CtsElement(
                    parent_state=state, features=element, slices=slices
                )
                if room:
                    elements.append(element)
                    lengths.append(room)
                break
            elements.append(element)
            lengths.append(length)
            room -= length
        if not elements:
            self._state = self._checkpoint()
            raise StopIteration
        row = self._row(elements, lengths, first)
        self._state.elements_from_buffer_after_checkpoint = 1
        return row

    def get_state(self) -> dict[str, Any]:
        return dict(vars(self._state))

    @functools.cached_property
    def _length_of(self) -> Callable[[Any], int]:
        """Gives the length of all of an element's features; zero if it is not covered."""
        (name, *others), config = self._config.length_struct, self._config
        count, whole = (
            1 + len(others),
            0 if config.split_full_length_features else len(self._arange),
        )

        def length_of(element: Any) -> int:
            if type(element) is not dict or len(element) != count:
                return 0
            if type(value := element.get(name)) is not np.ndarray or value.ndim != 1:
                return 0
            for other in others:
                if type(own := element.get(other)) is not np.ndarray or own.shape != value.shape:
                    return 0
            return 0 if (length := len(value)) == whole else length

        return length_of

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

    def _row(
        self, elements: list[dict[str, Any]], lengths: list[int], first: int
    ) -> dict[str, Any]:
        """Of the first element it takes the part from `first` on."""
        config, steps, row = self._config, self._arange, {}
        *starts, used = itertools.accumulate(lengths, initial=0)
        segments = steps[1 : len(lengths) + 1] if len(lengths) < len(steps) else steps + 1
        counts = np.array(lengths)
        marks = segments.repeat(counts), steps[:used] - np.array(starts, np.int32).repeat(counts)
        for number, name in enumerate(config.length_struct):
            parts = [element[name] for element in elements]
            parts[0] = parts[0][first:]
            parts[-1] = parts[-1][: lengths[-1]]
            values = np.concatenate(parts, dtype=parts[0].dtype, casting="unsafe")
            if name in config.bos_features:
                values[marks[1] == 0] = config.bos_token_id
            leaves = [values, *(map(np.copy, marks) if number else marks)]
            if used < len(steps):
                padded = [np.zeros(len(steps), leaf.dtype) for leaf in leaves]
                for whole, leaf in zip(padded, leaves, strict=True):
                    whole[:used] = leaf
                leaves = padded
            row[name], row[f"{name}_segment_ids"], row[f"{name}_positions"] = leaves
        return row


def covers(config: Any) -> bool:
    lengths = config.length_struct
    return are_sizes(lengths) and len(set(lengths.values())) == 1 and not config.meta_features
