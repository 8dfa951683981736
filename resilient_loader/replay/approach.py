"""Follows a fast-forward to a state that has no count of batches, so that it always ends."""

from collections.abc import Iterator
from typing import Any

from resilient_loader.errors import StateError
from resilient_loader.state.equality import difference, same
from resilient_loader.state.shapes import comparable, is_past

_PATIENCE_BATCHES = 1000


class Approach:
    def __init__(self, target: Any) -> None:
        self._target = comparable(target)
        self._goals = dict(_numbers(self._target))
        self._highest: dict[tuple[str, ...], int] = {}
        self._last: Any = ...
        self._nearest: Any = None
        self._batches = self._nearer_at = 0
        self._is_ambiguous = False

    def lies_ahead_of(self, state: Any) -> bool:
        return is_past(self._target, comparable(state))

    def has_arrived(self, state: Any) -> bool:
        """Call it before each batch. Raises `StateError` once the target is out of reach."""
        state = comparable(state)
        self._is_ambiguous |= same(state, self._last)
        self._last, self._batches = state, self._batches + 1
        if self.lies_ahead_of(state):
            self._nearer_at, self._nearest = self._batches, state
            return False
        if same(state, self._target):
            if self._is_ambiguous:
                raise _refusal("its stages have one state for several batches")
            return True
        for path, number in _numbers(state):
            if self._highest.get(path, number) < number <= self._goals.get(path, -1):
                self._nearer_at, self._nearest = self._batches, state
            self._highest[path] = max(number, self._highest.get(path, number))
        if is_past(state, self._target) or self._batches > 2 * self._nearer_at + _PATIENCE_BATCHES:
            raise self.missed()
        return False

    def has_arrived_at_the_end(self, state: Any) -> bool:
        """Finding that the data has ended may change a state too."""
        return same(comparable(state), self._target)

    def missed(self) -> StateError:
        found = difference(self._nearest or self._last, self._target)
        return _refusal(f"no batch ends at that state (the nearest differs in {found})")


def _refusal(cause: str) -> StateError:
    return StateError(
        f"this pipeline has to be read again up to the state, and {cause}. Restore it into the "
        "pipeline that saved it. If this is that pipeline, call skip(step) on a new iterator"
    )


def _numbers(state: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], int]]:
    if type(state) is int:
        yield path, state
    elif isinstance(state, dict | list | tuple):
        for key, child in state.items() if isinstance(state, dict) else enumerate(state):
            yield from _numbers(child, (*path, str(key)))
