"""First fit and best fit, for elements that are flat dicts of arrays and numbers.

Only the placing of one element is replaced. It keeps grain's own arrays up to date, so grain can
place any element that is not covered here, and raises its own errors. The iterator, and with it
the state, stays grain's.
"""

from typing import Any

import numpy as np
from grain._src.python.dataset.transformations import packing_packed_batch as grains

from resilient_loader.transport.stack import Array


class _Bins(grains.PackedBatch):  # type: ignore[misc]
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
        for name in self._non_sequence_meta_features:
            self._non_sequence_meta_values[name][row].append(element[name])
        return None

    def _row_for(self, element: dict[str, Any]) -> int | None:
        """None if no bin has room, or if the element is not covered."""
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


def use_quicker_bins(stage: Any) -> None:
    """Change a first-fit or best-fit stage in place, if its options are covered."""
    lengths, alignments = stage._length_struct, stage._pack_alignment_struct
    if are_sizes(lengths) and (
        alignments is None or (are_sizes(alignments) and alignments.keys() == lengths.keys())
    ):
        stage._packer_cls = _QUICKER.get(stage._packer_cls, stage._packer_cls)


def are_sizes(struct: Any) -> bool:
    """Whether this is a plain dict from names to positive ints."""
    return (
        type(struct) is dict
        and bool(struct)
        and all(type(name) is str and type(n) is int and n > 0 for name, n in struct.items())
    )
