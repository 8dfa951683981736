"""Where the states of `IterDataset.mix` lie within a lane's, and what the stages above hold."""

from collections.abc import Iterator
from typing import Any

from resilient_loader.state.shapes import PARENTS

_WITHIN = " > "  # a name may well have a slash
_MIXTURE = {"parents", "index", "stop"}
# How much of what it holds a stage has given.
_GIVEN = (
    *("pos_in_window", "next_row", "elements_from_buffer_after_checkpoint"),
    *("next_index_in_buffer", "batch_idx"),
)


def path_of(mixture: str, source: str) -> str:
    """The outermost mixture's own path is empty."""
    return f"{mixture}{_WITHIN}{source}" if mixture else source


def is_within(path: str, sources: set[str]) -> bool:
    names = path.split(_WITHIN)
    return any(_WITHIN.join(names[:end]) in sources for end in range(1, len(names) + 1))


def mixtures_in(state: Any, path: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Each with its path, outermost first. It does not look into interleaves."""
    if not isinstance(state, dict):
        return
    if not state.keys() >= _MIXTURE:
        for name in PARENTS:
            yield from mixtures_in(state.get(name), path)
        return
    yield path, state
    sources = state["parents"]
    for key, source in sources.items() if isinstance(sources, dict) else enumerate(sources):
        yield from mixtures_in(source, path_of(path, str(key)))


def empty_buffers(state: dict[str, Any]) -> dict[str, Any]:
    """Make the stages above the outermost mixture hold nothing. Returns that mixture's state."""
    while not state.keys() >= _MIXTURE:
        empty_buffer(state)
        state = next(state[name] for name in PARENTS if name in state)
    return state


def empty_buffer(state: dict[str, Any]) -> None:
    if state.get("pos_in_window"):
        state["window_index"] += 1  # its seed, and the places of its skips, are used up
    state.update({name: 0 for name in _GIVEN if name in state})
    if "remainder_slices" in state:
        state["remainder_slices"] = dict.fromkeys(state["remainder_slices"], (-1, -1))


def reopened(state: Any) -> Any:
    """Have each mixture that has stopped ask that source again, which may have more by now."""
    for _, mixture in mixtures_in(state):
        if mixture["stop"]:
            mixture.update(index=mixture["index"] - 1, stop=False)
    return state


def turns(weights: dict[str, int], index: int) -> dict[str, int]:
    """How many of a mixture's first `index` elements grain takes from each source."""
    found, total = {}, sum(weights.values())
    for name, weight in weights.items():
        rest = index * (total - weight) // total
        found[name], index, total = index - rest, rest, total - weight
    return found


def shares(weights: dict[str, int]) -> str:
    total = sum(weights.values())
    return ", ".join(f"{name} {100 * weight / total:.4g}%" for name, weight in weights.items())
