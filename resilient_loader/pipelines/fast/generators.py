"""The random generators that grain would make, got by resetting old ones at a tenth of the cost."""

import collections
import sys
from typing import Any

import numpy as np

_MAX_KEPT = 2048  # More than a large batch and the records that are read ahead of it.
_WORD = (1 << 64) - 1


class Resettable:
    """A Philox generator, and the state that `reset` puts it in."""

    __slots__ = ("_bits", "_state", "counter", "generator", "key")

    def __init__(self, bits: np.random.Philox) -> None:
        self._bits = bits
        self.generator = np.random.Generator(bits)
        # NumPy reads lists several times faster than the arrays that it gives out.
        self.key: list[int] = bits.state["state"]["key"].tolist()
        self.counter = [0, 0, 0, 0]
        self._state: Any = {
            **bits.state,
            "state": {"counter": self.counter, "key": self.key},
            "buffer": [0, 0, 0, 0],
        }

    def reset(self) -> np.random.Generator:
        """The generator, at the start of the stream of `key` and `counter`."""
        self._bits.state = self._state
        return self.generator

    def references(self) -> int:
        """A count that is higher while anyone else holds the generator or its bit generator."""
        return sys.getrefcount(self.generator) + sys.getrefcount(self._bits)


class KeyedGenerators:
    """Gives what `Generator(Philox(key=key))` gives, on any thread.

    A sampler's generator belongs to its record, and user code may keep it. So one is used again
    only once nobody holds it.
    """

    def __init__(self) -> None:
        self._used: collections.deque[Resettable] = collections.deque(maxlen=_MAX_KEPT)
        self._unshared = Resettable(np.random.Philox(key=0)).references()

    def get(self, key: int) -> np.random.Generator:
        """The generator for `key`, which is below 2**128 and not negative."""
        try:
            oldest = self._used.popleft()
        except IndexError:
            oldest = Resettable(np.random.Philox(key=0))
        if oldest.references() != self._unshared:
            self._used.append(oldest)
            oldest = Resettable(np.random.Philox(key=0))
        oldest.key[:] = key & _WORD, key >> 64
        generator = oldest.reset()
        self._used.append(oldest)
        return generator
