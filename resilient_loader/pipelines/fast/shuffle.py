"""grain's shuffle, for many indices at once.

grain encrypts an index with four rounds of the Simon cipher, again and again until the result is in
range. The same is done here with NumPy. The last of every result is compared with grain's own
function, which takes over for good if the two ever differ.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from grain._src.python.experimental.index_shuffle.python.index_shuffle_module import index_shuffle
from numpy.typing import NDArray

Indices = NDArray[np.int64]

_ROUNDS = 4
_MIN_BITS = 16
_SMALLEST_BLOCK = 1 << _MIN_BITS
_FEW = 12  # Fewer indices than this cost less one by one than in a pass of NumPy.
_WORD = 0xFFFFFFFF


class Shuffle:
    """Maps indices as a `ShuffleMapDataset` of this length and seed does."""

    def __init__(self, length: int, seed: int) -> None:
        self._length = length
        self._seed = seed
        self._bits = max(_MIN_BITS, 2 * math.ceil(math.log2(max(length - 1, 1)) / 2))
        self._table: tuple[int, Indices] | None = None
        self.trusted = True

    def __call__(self, indices: Sequence[int]) -> list[int]:
        highest = max(indices[0], indices[-1]) if type(indices) is range else max(indices)
        if not self.trusted or len(indices) == 1 or highest + self._length >= 1 << 62:
            return [self._one(index) for index in indices]
        if type(indices) is range:
            wanted = np.arange(len(indices), dtype=np.int64) * indices.step + indices.start
        else:
            wanted = np.array(indices, np.int64)
        epochs = wanted // self._length
        first, last = int(epochs.min()), int(epochs.max())
        for epoch in range(first, last + 1) if last - first < 2 else np.unique(epochs).tolist():
            chosen = epochs == epoch
            start = epoch * self._length
            wanted[chosen] = self._permute(wanted[chosen] - start, epoch) + start
        shuffled: list[int] = wanted.tolist()
        self.trusted = shuffled[-1] == self._one(indices[-1])
        return shuffled if self.trusted else self(indices)

    def _one(self, index: int) -> int:
        epoch, offset = divmod(index, self._length)
        seed = (self._seed + epoch) & _WORD
        shuffled: int = index_shuffle(offset, self._length - 1, seed, _ROUNDS)
        return shuffled + epoch * self._length

    def _permute(self, offsets: Indices, epoch: int) -> Indices:
        seed = (self._seed + epoch) & _WORD
        if self._length > _SMALLEST_BLOCK // 4:
            return self._walk(offsets, seed)
        # Most of the block is out of range, so walks are long and uneven: take them all at once.
        if self._table is None or self._table[0] != seed:
            if self._length == 1 or len(offsets) < min(self._length // 32, 8 * _FEW):
                return self._singly(offsets, seed)
            self._table = (seed, _whole_permutation(self._length, seed))
        return self._table[1][offsets]

    def _singly(self, offsets: Indices, seed: int) -> Indices:
        last = self._length - 1
        return np.array([index_shuffle(i, last, seed, _ROUNDS) for i in offsets.tolist()], np.int64)

    def _walk(self, offsets: Indices, seed: int) -> Indices:
        result = np.empty_like(offsets)
        places = np.arange(len(offsets))
        values = offsets
        while len(places) >= _FEW:
            values = _encrypt(values, self._bits // 2, seed)
            result[places] = values
            outside = np.flatnonzero(values >= self._length)
            places, values = places[outside], values[outside]
        result[places] = self._singly(offsets[places], seed)
        return result


def _whole_permutation(length: int, seed: int) -> Indices:
    """Where each of `length` indices lands in the smallest block."""
    half = _MIN_BITS // 2
    halves = np.arange(1 << half, dtype=np.int64)
    scrambled = _scramble(halves, half).astype(np.uint8)
    left: NDArray[Any] = halves.astype(np.uint8)[:, None]
    right: NDArray[Any] = left.T
    for key in _round_keys(seed):
        left, right = right, left ^ (scrambled ^ (key & 0xFF)).take(right)
    jump = (left.astype(np.uint16) << half | right).ravel().astype(np.int64)
    landed: Indices = jump[:length].copy()
    jump[:length] = np.arange(length)  # A walk ends at the first value in range.
    for _ in range((512 // length).bit_length()):  # The walks of a few indices are long.
        jump = jump.take(jump)
    walking = np.flatnonzero(landed >= length)
    while len(walking):
        values = landed[walking]
        for _ in range(32):
            values = jump.take(values)
        landed[walking], walking = values, walking[values >= length]
    return landed


def _encrypt(values: Indices, half: int, seed: int) -> Indices:
    mask = (1 << half) - 1
    left, right = values >> half & mask, values & mask
    for key in _round_keys(seed):
        left, right = right, (left ^ _scramble(right, half) ^ key) & mask
    return left << half | right


def _scramble(words: Indices, bits: int) -> Indices:
    """Simon's round function. Only the lowest `bits` bits of the result have a meaning."""
    twice = words << bits | words  # A shift of this is a rotation of the word.
    return (twice >> bits - 1) & (twice >> bits - 8) ^ (twice >> bits - 2)


@functools.lru_cache(maxsize=64)
def _round_keys(seed: int) -> tuple[int, ...]:
    """The four words that C++'s `std::seed_seq{seed}` generates, as its standard defines them."""
    words = [0x8B8B8B8B] * 4
    for k, extra in enumerate((1, seed + 1, 2, 3)):
        mixed = words[k] ^ words[k - 3] ^ words[k - 1]
        first = 1664525 * (mixed ^ mixed >> 27) & _WORD
        words[k] = first + extra & _WORD
        words[k - 3] = words[k - 3] + first & _WORD
        words[k - 2] = words[k - 2] + words[k] & _WORD
    for k in range(4):
        mixed = words[k] + words[k - 3] + words[k - 1] & _WORD
        first = 1566083941 * (mixed ^ mixed >> 27) & _WORD
        words[k] = first - k & _WORD
        words[k - 3] ^= first
        words[k - 2] ^= words[k]
    return tuple(words)
