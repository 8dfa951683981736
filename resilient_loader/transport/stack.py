"""A batch leaf that is stacked only once its place in shared memory is known."""

from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]

_MAX_CHANNELS = 4
_MIN_IMAGE_SIZE = 1024


class Stack:
    """Stands for `np.stack(rows)`, for plain arrays of one shape and one native, simple dtype."""

    __slots__ = ("_array", "dtype", "nbytes", "rows", "shape")

    def __init__(self, rows: list[Array]) -> None:
        self.rows = rows
        self.dtype = rows[0].dtype
        self.shape = (len(rows), *rows[0].shape)
        self.nbytes = len(rows) * rows[0].nbytes
        self._array: Array | None = None

    def write(self, out: Array) -> None:
        """Stack the rows into `out`, which is contiguous and has this shape and dtype."""
        if out.ndim > 2 and out.shape[-1] <= _MAX_CHANNELS and self.rows[0].size >= _MIN_IMAGE_SIZE:
            for row, place in zip(self.rows, out, strict=True):
                _copy_image(row, place)
        elif out.ndim > 1 and out.size:
            np.concatenate(self.rows, out=out.reshape(-1, *self.shape[2:]))
        else:
            np.stack(self.rows, out=out)
        self._array = out

    def array(self) -> Array:
        """The stacked rows: where they were written, or else in memory of their own."""
        if self._array is None:
            self._array = np.stack(self.rows)
        return self._array


def _copy_image(image: Array, out: Array) -> None:
    channels = image.shape[-1]
    if image.strides[-2] == channels * image.strides[-1]:
        out[...] = image
        return
    # NumPy would copy a flipped image one pixel at a time, which takes three times as long.
    for channel in range(channels):
        out[..., channel] = image[..., channel]
