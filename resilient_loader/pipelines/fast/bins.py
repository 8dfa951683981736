"""First fit and best fit, for elements that are flat dicts of arrays and numbers.

Only the placing of one element is replaced. It keeps grain's own arrays up to date, so grain can
place any element that is not covered here, and raises its own errors. The iterator, and with it
the state, stays grain's.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from grain._src.python.dataset.transformations import packing_packed_batch as grains

from resilient_loader.state.keys import packed
from resilient_loader.transport.stack import Array


class _KeyedBins(grains.PackedBatch):  # type: ignore[misc]
    """Notes `last.key` for each element, and gives `on_packed` the key of each bin at the end."""

    def __init__(
        self, last: Any, on_packed: Callable[[Any], None], *arguments: Any, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self._last, self._on_packed = last, on_packed
        self._keys: list[list[Any]] = [[] for _ in range(self._num_packing_bins)]

    def add_element_to_batch(self, element: Any, row: int) -> None:
        super().add_element_to_batch(element, row)
        self._keys[row].append(self._last.key)

    def get_packed_batch(self) -> Any:
        segments = max(jax.tree.leaves(self._segment_ids), key=np.size)
        rows = zip(self._keys, segments, strict=True)
        self._on_packed([packed(keys, _lengths(row, len(keys)), len(row)) for keys, row in rows])
        return super().get_packed_batch()


def _lengths(segments: Array, count: int) -> list[int]:
    return np.bincount(segments.ravel(), minlength=count + 1)[1:].tolist()  # type: ignore[no-any-return]


class _Bins(_KeyedBins):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        names = [grains.get_key_name(path[0]) for path in self._feature_paths]
        capacities, used = self._capacities.tolist(), self._flat_first_free_cell_per_row
        self._limits = list(zip(names, capacities, used, strict=True))
        # A memoryview reads and writes one number several times faster than its array.
        self._counts = memoryview(self._num_examples_per_row)
        self._columns = [
            (
                name,
                memoryview(self._first_free_cell_per_row[name]),
                self._pack_alignments[name],
                self._values[name],
                self._segment_ids[name],
                self._positions[name],
            )
            for name in names
        ]
        self._steps = np.arange(max(capacities), dtype=np.int32)

    def try_add_to_batch(self, element: Any) -> Any:
        row = self._row_for(element)
        if row is None:
            return super().try_add_to_batch(element)
        segment = self._counts[row] + 1
        for name, used, alignment, values, segments, positions in self._columns:
            value, start = element[name], used[row]
            length = len(value) if type(value) is np.ndarray else 1
            end = start + length
            place = row, slice(start, end)
            values[place] = value
            segments[place] = segment
            positions[place] = self._steps[:length]
            used[row] = end + -end % alignment
        self._counts[row] = segment
        self._keys[row].append(self._last.key)
        for name in self._non_sequence_meta_features:
            self._non_sequence_meta_values[name][row].append(element[name])
        return None

    def _row_for(self, element: dict[str, Any]) -> int | None:
        """The bin for an element. None if no bin has room, or if the element is not covered."""
        most = self._max_sequences_per_bin
        fits = None if most is None else self._num_examples_per_row < most
        for name, capacity, used in self._limits:
            value = element[name]
            if type(value) is np.ndarray:
                length = len(value) if value.ndim else 0
            else:
                length = int(isinstance(value, int | float | np.number))
            if not length:
                return None
            room = used <= capacity - length
            fits = room if fits is None else fits & room
        assert fits is not None
        row = self._choose(fits)
        return row if fits[row] else None

    def _choose(self, fits: Array) -> int:
        raise NotImplementedError


class _FirstFit(_Bins, grains.FirstFitPackedBatch):  # type: ignore[misc]
    def _choose(self, fits: Array) -> int:
        return int(fits.argmax())


class _BestFit(_Bins, grains.BestFitPackedBatch):  # type: ignore[misc]
    def _choose(self, fits: Array) -> int:
        first, *others = self._flat_first_free_cell_per_row
        return int(np.where(fits, sum(others, first), -1).argmax())


_QUICKER = {grains.FirstFitPackedBatch: _FirstFit, grains.BestFitPackedBatch: _BestFit}


@functools.cache
def _keyed(bins: type) -> type:
    return type(bins.__name__, (_KeyedBins, bins), {})


def bins_for(stage: Any, *, is_quick: bool) -> type:
    """The class for a first-fit or best-fit stage. It is a quicker one only if that covers it."""
    lengths, alignments = stage._length_struct, stage._pack_alignment_struct
    is_covered = are_sizes(lengths) and (
        alignments is None or (are_sizes(alignments) and alignments.keys() == lengths.keys())
    )
    return (is_quick and is_covered and _QUICKER.get(stage._packer_cls)) or _keyed(
        stage._packer_cls
    )


def are_sizes(struct: Any) -> bool:
    """Whether this is a plain dict from names to positive ints."""
    return (
        type(struct) is dict
        and bool(struct)
        and all(type(name) is str and type(n) is int and n > 0 for name, n in struct.items())
    )
