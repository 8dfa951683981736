"""What the states of grain's stages look like within a lane, and how far each has read."""

from typing import Any

import numpy as np

from resilient_loader.errors import StateError
from resilient_loader.state.marks import MARK, cursor_of
from resilient_loader.state.parsing import CYCLE_KEY, KEY, brief, count, expect, field

# What grain's own stages keep in their states. A user's stage may change its keys as it goes.
_COUNTERS = frozenset(
    {
        *("next_index", "next_index_in_buffer", "next_index_in_cycle", "next_index_in_datasets"),
        *("epoch", "window_index", "pos_in_window", "count_elements_read", "next_row"),
        "elements_from_buffer_after_checkpoint",
    }
)
_RISING = ("epoch", "next_index_in_datasets", "next_index", "count_elements_read")
PARENTS = ("parent", "parents", "parent_state", "parent_window_start_state")
# The keys of the stages that a lane may gain or lose as it is carried over.
_REPLACEABLE = (
    {"parent_window_start_state", "window_index", "pos_in_window"},
    *({"parent", "next_row", "counter"}, {"parent", "index_for_rng"}, {"parent", "counter"}),
    {"parent_state", "remainder_slices", "elements_from_buffer_after_checkpoint"},
    {"parent", "next_index_in_buffer"},
)


def _keys(state: Any) -> set[str]:
    return state.keys() - {MARK, "reverse"} if isinstance(state, dict) else set()


def find(state: Any, like: Any) -> Any:
    """The first state with the keys of `like`, or else the first that is not replaceable."""
    while not is_like(state, like) and _keys(state) in _REPLACEABLE and not cursor_of(state):
        state = state[parent_key(state)]
    return state


def is_like(state: Any, other: Any) -> bool:
    return _keys(state) == _keys(other)


def parent_key(state: dict[str, Any]) -> str:
    return next(name for name in PARENTS if name in state)


def check_shape(state: dict[str, Any], model: dict[str, Any], *, sliced: bool = False) -> None:
    """Refuse a state that the stages whose state is `model` would misread or fail on.

    `sliced` says that the state is of a part of the data, and `model` of the whole.
    """
    if KEY in model:  # our own node, which checks its state when it is given it
        field(state, CYCLE_KEY, list)
        return
    known, own = {*_COUNTERS, *PARENTS, KEY}, model.keys() - {MARK}
    if set(state) & known != set(model) & known or (own and not own & set(state)):
        raise StateError(
            f"the state is of another pipeline: it has the keys {brief(list(state))} where this "
            f"pipeline's has {brief(list(model))}. Restore it into the stages that saved it"
        )
    for name, value in model.items():
        if name in _COUNTERS and type(value) is int and value >= 0:
            count(state, name)
        elif name in PARENTS:
            _check_parents(name, state[name], value, sliced)
        elif isinstance(value, int) and isinstance(state.get(name), str | list | dict):
            field(state, name, type(value))
    if CYCLE_KEY in model:
        _check_cycle(state, model, sliced)


def _check_parents(name: str, value: Any, model: Any, sliced: bool) -> None:
    if isinstance(model, list | tuple):
        if len(given := expect(repr(name), value, list)) != len(model):
            raise StateError(
                f"the state is of another pipeline: it joins {len(given)} datasets where this "
                f"pipeline joins {len(model)}"
            )
        for child, child_model in zip(given, model, strict=True):
            _check_parents("parent", child, child_model, sliced)
    elif isinstance(model, dict) and name == "parents":  # a named mixture
        for source in model.keys() & expect(repr(name), value, dict).keys():
            _check_parents("parent", value[source], model[source], sliced)
    elif isinstance(model, dict):
        check_shape(expect(repr(name), value, dict), model, sliced=sliced)


def _check_cycle(state: dict[str, Any], model: dict[str, Any], sliced: bool) -> None:
    """An interleave within a lane. Its datasets may differ, so one's shape tells nothing."""
    inner, most = field(state, CYCLE_KEY, list), len(model[CYCLE_KEY])
    if len(inner) > most or (len(inner) < most and not sliced):
        raise StateError(
            f"the state is of another pipeline: it interleaves {len(inner)} datasets at a time "
            f"where this pipeline interleaves {most}"
        )
    exhausted(state, len(inner))
    count(state, "next_index_in_cycle", most=max(len(inner) - 1, 0))
    indices = field(state, "iterators_in_use_indices", list)
    if len(indices) != len(inner) or any(expect("an index", i, int) < 0 for i in indices):
        raise StateError(
            f"'iterators_in_use_indices' in the state is {brief(indices)}, not {len(inner)} indices"
        )
    for child in inner:
        if child is not None:
            expect("an interleaved dataset's state", child, dict)


def exhausted(state: dict[str, Any], total: int) -> list[bool]:
    flags = field(state, "exhausted", list)
    if len(flags) != total or not all(np.isscalar(flag) and flag in (0, 1) for flag in flags):
        raise StateError(f"'exhausted' in the state is {brief(flags)}, not {total} zeros and ones")
    return [bool(flag) for flag in flags]


def is_past(state: Any, goal: Any) -> bool:
    """Whether a lane in `state` has read beyond `goal`, and so can no longer reach it.

    An inner stage starts again with each epoch or interleaved dataset, so the outer count decides.
    """
    if isinstance(state, list | tuple) and isinstance(goal, list | tuple):
        return any(map(is_past, state, goal))
    if not isinstance(state, dict) or not isinstance(goal, dict):
        return False
    for name in _RISING:
        if name == "epoch" and "parent" not in state:
            continue  # not grain's repeat
        here, there = state.get(name), goal.get(name)
        if isinstance(here, int) and isinstance(there, int) and here != there:
            return here > there
    return any(is_past(child, goal.get(name)) for name, child in state.items())


def comparable(state: Any) -> Any:
    """A state without the parts that may differ at one position.

    `datasets` keeps a state beside grain's count of rows. And grain's interleave goes on calling
    its datasets exhausted after a `repeat` has rewound them.
    """
    if isinstance(state, dict):
        ignored = (MARK, "hf_state_dict", "exhausted" if CYCLE_KEY in state else "")
        return {name: comparable(child) for name, child in state.items() if name not in ignored}
    return list(map(comparable, state)) if isinstance(state, list | tuple) else state
