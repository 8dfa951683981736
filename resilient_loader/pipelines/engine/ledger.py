"""Keeps what a lane's positions say of its keys: their labels, and which have been delivered.

A position has them as chunks: the whole at some batch, and then what each later one has added. So
a message is small, and the work of the whole is spread over many batches.
"""

import collections
import math
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from resilient_loader.state import marks
from resilient_loader.state.delivered import Chunk, KeySet
from resilient_loader.state.keys import TOKENS, Key, Label, Lookup, Name, number_of

_LEAST_BYTES_BETWEEN, _MOST_BATCHES_BETWEEN = 1 << 15, 4096
_MOST_UNMARKED = 64


class ClosedSource(NamedTuple):
    """Stands for a node that has been closed, whose dataset may hold all of a file."""

    contents: str
    lookup: Lookup
    source: str
    path: str
    is_of_records: bool
    is_beneath_opaque: bool
    length: int
    is_of_several: bool = False

    def contents_in(self, name: Name) -> str:
        return self.contents

    def is_in(self, name: Name) -> bool:
        return False

    def text(self, place: int) -> str:
        return ""

    def location(self, place: int) -> dict[str, Any]:
        row = place if self.lookup.dataset == b"" else None
        return {"source": self.source, "path": self.path, "row": row if self.path else None}


class SourcePass(NamedTuple):
    """One pass of a node over its source. `stream` is the lane's stage that it lies in."""

    source: Any
    name: Name
    epoch: int
    stream: Any
    first_source: int

    @property
    def label(self) -> Label:
        return Label(self.name, self.source.contents_in(self.name), self.source.lookup)


class Ledger:
    """The passes of a lane's sources, and the keys that have been delivered from them.

    Attributes:
        left_out: What had been delivered before the lane was carried over.
        has_buffers: Whether a restore reads anything again that has been delivered.
        has_lost_a_count: Whether a source's state has no room for its place, so that its keys
            are of no use after a restore.
        passed_over: The keys that buffers had given before a state that they have entered.
    """

    def __init__(self, left_out: str) -> None:
        self.left_out, self._delivered = KeySet([left_out]), KeySet()
        self.has_buffers = self.has_lost_a_count = False
        self.passed_over: list[Key] = []
        self._passes: dict[int, SourcePass] = {}
        self._untold: collections.deque[int] = collections.deque()
        self._bytes_until_due = self._batches_since = 0
        self._before: Any = None

    @property
    def _keeps_keys(self) -> bool:
        return self.has_buffers and not self.has_lost_a_count

    def note_pass(self, source: Any, name: Name, epoch: int) -> int:
        """Note that a pass has begun, or that its label has changed. Any thread may call this."""
        self._passes[number := number_of(name)] = SourcePass(
            source, name, epoch, source.stream, source.first_source
        )
        self._untold.append(number)
        return number

    def note_closed(self, number: int, stand_in: ClosedSource | None) -> None:
        """Note a closed source. With no stand-in, it is let go once no buffer has its records."""
        if stand_in is None:
            self._bytes_until_due -= _LEAST_BYTES_BETWEEN // 2
        elif found := self._passes.get(number):
            self._passes[number] = found._replace(source=stand_in)

    def pass_of(self, number: int) -> SourcePass | None:
        return self._passes.get(number)

    def record_of(self, key: Key) -> tuple[SourcePass, int, tuple[int, ...]] | None:
        """A key's pass, place and pieces; None unless it is of one record, or a piece of one."""
        (first, place), pieces = key, []
        while type(first) is tuple and first[1] != TOKENS:
            first, _, number, _ = first
            pieces.append(number)
        found = self._passes.get(first)
        return (found, place, tuple(pieces)) if found and found.source.is_of_records else None

    def note_batch(self, key: Key, get_state: Callable[[], Any]) -> None:
        if self._keeps_keys:
            self._delivered.add((key,))
            self._batches_since += 1
        if self._batches_since + len(self._untold) > _MOST_BATCHES_BETWEEN:  # in a fast-forward
            self.whole(state := get_state())
            self._before = state

    def chunks(self, earlier: tuple[Chunk, ...], keys: bytes, state: Any) -> tuple[Chunk, ...]:
        """The delivered keys of the position after a batch, from those of the one before."""
        if self._bytes_until_due <= 0 or self.passed_over or not earlier:
            whole = self.whole(state)
            self._bytes_until_due, self._before = max(2 * len(whole), _LEAST_BYTES_BETWEEN), state
            return (whole,)
        self._before, added = state, (keys,) if self._keeps_keys else ()
        if self._untold:
            new = KeySet()
            new.labels = self._labels([self._untold.popleft() for _ in range(len(self._untold))])
            added = (pickle.dumps(new, pickle.HIGHEST_PROTOCOL), *added)  # type: ignore[assignment]
        self._bytes_until_due -= sum(map(len, added))
        return earlier + added if added else earlier

    def whole(self, state: Any) -> bytes:
        """The next position has it in place of all its chunks."""
        delivered, passed, self._bytes_until_due = self._delivered, self.passed_over, 0
        self._untold.clear()
        delivered.labels = self._labels(list(self._passes))
        delivered.add([passed.pop() for _ in range(len(passed))])
        self._batches_since = 0
        delivered.forget_before(state)
        if self.left_out:
            self.left_out.forget_before(state)
        if self._before is not None:  # the last batch still needs its labels
            self._forget_passes(self._before, list(delivered.labels))
        return pickle.dumps(delivered, pickle.HIGHEST_PROTOCOL)

    def _labels(self, numbers: list[int]) -> dict[int, Label]:
        return {n: self._passes[n].label for n in numbers if n in self._passes}

    def _forget_passes(self, state: Any, numbers: list[int]) -> None:
        """Forget the passes that no restore would read.

        No state shows what a stage with no node holds, so the last ones beneath it are kept.
        """
        first_place, recent = marks.first_places(state), set(numbers[-_MOST_UNMARKED:])
        for number in numbers:
            source, name, *_ = self._passes[number]
            is_kept = source.is_in(name) or (source.is_beneath_opaque and number in recent)
            if not is_kept and first_place(name) == math.inf:
                del self._passes[number], self._delivered.labels[number]
