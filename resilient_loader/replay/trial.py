"""Tries whether an iterator of the user's own restores exactly: reads, saves, restores, compares.

Randomness is not held against a state. Where the elements differ, a second fresh iterator shows
which of their parts repeat at all, and only those and the states must agree.
"""

import functools
import itertools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from resilient_loader.replay import hidden_state
from resilient_loader.replay.probe import fingerprints
from resilient_loader.state.equality import same

_CUTS = (1, 2, 3, 7, 20)
_AFTER_A_CUT = 5
_SECONDS = 1.0  # after which slow elements make do with the first cuts


class _Step(NamedTuple):
    """One element of a trial. `parts` are the fingerprints of the whole and of each part."""

    parts: tuple[str, ...]
    state: Any
    sizes: dict[str, int]


class Trial:
    """Tries whether a dataset's state restores. `saved` copies a state as a real restore would."""

    def __init__(
        self, dataset: Any, *, saved: Callable[[Any], Any], before_read: Callable[[], object]
    ) -> None:
        self._dataset, self._saved, self._before_read = dataset, saved, before_read
        self._place = hidden_state.OwnPlace(dataset)
        self._memories: set[str] = set()
        self._first = self._run(_CUTS[-1] + _AFTER_A_CUT, seconds=_SECONDS)

    def why_not_exact(self) -> str:
        """A sentence, or "" if it restores exactly."""
        first, name = self._first, f"The iterator of {type(self._dataset).__name__}"
        for cut in (cut for cut in _CUTS if cut <= len(first)):
            expected = first[cut : cut + _AFTER_A_CUT]
            if not expected and cut > 1:
                break
            again = self._run(len(expected) or 1, first[cut - 1])
            if len(again) != len(expected) or not self._agree(expected, again):
                return f"{name} does not go on where it was, after get_state and set_state."
            for held in sorted(self._memories) if again else ():
                if again[-1].sizes.get(held, 0) < expected[-1].sizes[held]:
                    return (
                        f"{name} keeps adding to {held!r}, which its state lacks. If that cannot "
                        "change a batch, have the iterator's __getstate__ leave it out."
                    )
        return ""

    @property
    def repeats(self) -> bool:
        """Whether fresh iterators give their elements in one order."""
        varying = (i for i in self._stable if len({step.parts[i] for step in self._first}) > 1)
        return 0 in self._stable or any(True for _ in varying)

    def _agree(self, expected: list[_Step], again: list[_Step]) -> bool:
        first, pairs = self._first, list(zip(expected, again, strict=True))
        is_equal = all(a.parts == b.parts and a.parts[0][-1] != "?" for a, b in pairs)
        if is_equal and (len(first) == 1 or any(step.parts != first[0].parts for step in first)):
            return True
        return (
            not same(first[0].state, first[-1].state)
            and not self._place.is_kept
            and all(same(a.state, b.state) for a, b in pairs)
            and all(a.parts[i] in b.parts[i : i + 1] for a, b in pairs for i in self._stable)
        )

    @functools.cached_property
    def _stable(self) -> list[int]:
        """The parts in which two fresh iterators agree."""
        if len(second := self._run(len(self._first))) != len(self._first):
            return []
        pairs = [(a.parts, b.parts) for a, b in zip(self._first, second, strict=True)]
        count = min((len(parts) for pair in pairs for parts in pair), default=1)
        return [i for i in range(count) if all(a[i] == b[i] for a, b in pairs)]

    def _run(
        self, count: int, start: _Step | None = None, seconds: float = math.inf
    ) -> list[_Step]:
        steps: list[_Step] = []
        deadline, iterator = time.monotonic() + seconds, self._dataset.__iter__()
        try:
            if start is not None:
                iterator.set_state(self._saved(start.state))
            for element in itertools.islice(iterator, count):
                self._before_read()
                self._place.note_read()
                state = self._saved(iterator.get_state())
                steps.append(_Step(fingerprints(element), state, _sizes(iterator)))
                if len(steps) > _CUTS[2] + _AFTER_A_CUT and time.monotonic() > deadline:
                    break
            if seconds < math.inf:
                self._memories = {n for n in _growing(steps) if hidden_state.matters(iterator, n)}
        finally:
            iterator.close()
        return steps


def _sizes(iterator: Any) -> dict[str, int]:
    values = hidden_state.held(iterator).items()
    return {name: len(v) for name, v in values if issubclass(type(v), hidden_state.CONTAINERS)}


def _growing(steps: list[_Step]) -> list[str]:
    """The containers that only ever grow, as a memory does and a buffer does not."""
    names = (
        [name for name in steps[0].sizes if all(name in s.sizes for s in steps)] if steps else []
    )
    return [name for name in names if hidden_state.only_grows([s.sizes[name] for s in steps])]
