"""What nodes add to grain's states, under the key `MARK`.

Marks travel within those states, so each stage keeps the ones that it needs. A saved state has them
under our own key instead, so that grain's part stays as grain would write it.

    A source, an interleave or a repeat   The fields of a `Cursor`, as a list.
    A buffer                              A digest of the keys that it holds, or has just given.
    A mixture                             For a state of format 3: what sources must pass over.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from resilient_loader.state.keys import Name
from resilient_loader.state.parsing import MARK as MARK
from resilient_loader.state.parsing import nodes

SHRINKING = "shrinking"
"""The `contents` of an interleave that still has more datasets open than its cycle length."""

Marks = tuple[tuple[int, Any], ...]
"""For each mark, which of the state's dicts has it, and its value."""

# Where the state of each of grain's buffers says how much it has given of what it holds.
_GIVEN = (
    *("pos_in_window", "next_row", "elements_from_buffer_after_checkpoint"),
    *("next_index_in_buffer",),
)


class Cursor(NamedTuple):
    """Where a node stands.

    Attributes:
        place: The number of its next record, dataset or epoch.
        total: The elements that it has given in all. For a repeat, its count of epochs.
        contents: For a file that has been opened, its size and a digest.
        inner: The mark that its input had put in the same dict.
    """

    name: Name = ()
    place: int = 0
    total: int | None = 0
    contents: str = ""
    inner: Any = None


def cursor_of(state: Any) -> Cursor | None:
    mark = state.get(MARK) if isinstance(state, dict) else None
    return Cursor(tuple(mark[0]), *mark[1:]) if isinstance(mark, list) else None


def cursors(state: Any) -> Iterator[Cursor]:
    return filter(None, map(cursor_of, nodes(state)))


def first_places(state: Any) -> Callable[[Name], float]:
    """Gives the first place that a restore of the state reads of a pass; infinity if it is over."""
    places = {cursor.name: cursor.place for cursor in cursors(state)}
    entered = {name[:end] for name in places for end in range(len(name) + 1)}

    def first_place(name: Name) -> float:
        for depth, step in enumerate(name):
            if name[: depth + 1] not in entered:  # another file, or another epoch
                reached = places.get(name[:depth])
                is_ahead = type(step) is int and reached is not None and step >= reached
                return 0 if is_ahead else math.inf
        return places.get(name, 0)

    return first_place


def hold_the_same(saved: Any, state: Any) -> bool:
    """Whether the buffers of two states have the same keys, if the first records that."""
    then, now = ([n[MARK] for n in nodes(s) if type(n.get(MARK)) is int] for s in (saved, state))
    return not then or sorted(filter(None, then)) == sorted(filter(None, now))


def lacks_keys(state: Any) -> bool:
    """Whether a buffer has given some of its elements, and nothing says which.

    A repeat with no marks cannot say whether it had ended.
    """
    if not any(MARK in node for node in nodes(state)) and any(
        "parent" in node and node.get("epoch") for node in nodes(state)
    ):
        return True
    return any(
        any(node.get(name) for name in _GIVEN)
        or any(tuple(span) != (-1, -1) for span in node.get("remainder_slices", {}).values())
        for node in nodes(state)
        if MARK not in node
    )


def only_counts(state: Any) -> Any:
    """A state with only the counts of its marks, and nothing that says which data it was of."""
    for node in list(nodes(state)):
        if cursor := cursor_of(node):
            node[MARK] = list(cursor._replace(contents=""))
        else:
            node.pop(MARK, None)
    return state


def take_out(state: Any) -> Marks:
    return tuple((n, node.pop(MARK)) for n, node in enumerate(_dicts(state)) if MARK in node)


def put_back(state: Any, marks: Marks) -> Any:
    values = dict(marks)
    for number, node in enumerate(_dicts(state) if values else ()):
        if number in values:
            node[MARK] = values[number]
    return state


def _dicts(state: Any) -> list[dict[str, Any]]:
    """The dicts within a state, in an order that the order of their keys does not change."""
    return list(nodes(state, key=str))
