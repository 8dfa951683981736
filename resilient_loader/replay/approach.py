"""Follows a fast-forward to a state that has no count of batches, so that it always ends."""

from collections.abc import Callable, Iterator
from typing import Any

from resilient_loader.core.adapter import CutShort
from resilient_loader.errors import StateError
from resilient_loader.state.equality import difference, same
from resilient_loader.state.shapes import comparable, is_past

_PATIENCE_BATCHES = 1000


def go_to(target: Any, get_state: Callable[[], Any], make_batch: Callable[[], bool]) -> None:
    """Make batches until the state is `target`. `make_batch` returns False at the end of the data.

    Raises:
        CutShort: The data has ended before the target.
        StateError: The target is out of reach.
    """
    target, has_more, is_ambiguous = comparable(target), True, False
    goals, highest = dict(_numbers(target)), dict[tuple[str, ...], int]()
    nearest = state = comparable(get_state())
    batches = nearest_at = 0
    while (is_behind := is_past(target, state)) or not same(state, target):
        if is_behind and not has_more:
            raise CutShort
        # In a state of the user's own, a number that rises toward its goal is the only sign.
        for path, number in () if is_behind else _numbers(state):
            is_behind |= highest.get(path, number) < number <= goals.get(path, -1)
            highest[path] = max(number, highest.get(path, number))
        if is_behind:
            nearest, nearest_at = state, batches
        elif not has_more or is_past(state, target) or batches > 2 * nearest_at + _PATIENCE_BATCHES:
            found = difference(nearest, target)
            raise _refusal(f"no batch ends at that state (the nearest differs in {found})")
        has_more, batches, before = make_batch(), batches + 1, state
        state = comparable(get_state())  # finding the end of the data may change it too
        is_ambiguous |= has_more and same(state, before)
    if is_ambiguous:
        raise _refusal("its stages have one state for several batches")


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
