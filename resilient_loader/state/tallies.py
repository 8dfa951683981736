"""The counts that a lane adds to the states of the user's iterators.

They travel within grain's states, so each stage keeps the ones that it needs. A saved state has
them under our own key instead, so that grain's part stays as grain would write it.
"""

from typing import Any

from resilient_loader.state.parsing import nodes

TALLY = "resilient_loader/records"

Tallies = tuple[tuple[int, int], ...]
"""For each count, which of the state's dicts has it, and its value."""


def take_out(state: Any) -> Tallies:
    return tuple((n, node.pop(TALLY)) for n, node in enumerate(_dicts(state)) if TALLY in node)


def put_back(state: Any, tallies: Tallies) -> Any:
    counts = dict(tallies)
    for number, node in enumerate(_dicts(state) if counts else ()):
        if number in counts:
            node[TALLY] = counts[number]
    return state


def _dicts(state: Any) -> list[dict[str, Any]]:
    """In an order that the order of their keys does not change."""
    return list(nodes(state, key=str))
