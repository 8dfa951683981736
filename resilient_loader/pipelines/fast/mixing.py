"""`IterDataset.mix`, which chooses sources in runs, and asks only those that moved for a state."""

import functools
from typing import Any

import numpy as np

from resilient_loader.pipelines.plan.internals import mix

_FIRST_RUN, _LONGEST_RUN = 64, 4096


class Mixture(mix._MixedDatasetIterator):  # type: ignore[misc]
    """Whatever gives it another `_proportions` may also have read from its sources."""

    _index: int
    _stop: bool
    _run: list[int] = []  # noqa: RUF012
    _run_start, _run_of = 0, None
    _states: Any = None
    _moved: set[int]

    def __next__(self) -> Any:
        if self._stop:
            raise StopIteration
        at = self._index - self._run_start
        if not (0 <= at < len(self._run) and self._run_of is self._proportions):
            self._choose_a_run()
            at = 0
        number = self._run[at]
        self._index += 1
        if self._states is not None:
            self._moved.add(number)
        try:
            return next(self._parents[number])
        except Exception as error:
            self._stop = True
            error.add_note(f"Exception caught while processing dataset @ input_index={number}")
            raise

    def _choose_a_run(self) -> None:
        if self._run_of is not self._proportions:
            self._states = None
        length = min(max(4 * len(self._run), _FIRST_RUN), _LONGEST_RUN)
        self._run = _choices(self._proportions, self._index, length)
        self._run_start, self._run_of = self._index, self._proportions

    @functools.cached_property
    def _keys(self) -> list[Any]:
        """Of each source in a state. There are none unless that has one flat list or dict."""
        if type(given := self._parents_structure) not in (dict, list):
            return []
        pairs = given.items() if type(given) is dict else enumerate(given)
        keys = {id(source): key for key, source in pairs}
        is_flat = keys.keys() == set(map(id, self._parents))
        return [keys[id(source)] for source in self._parents] if is_flat else []

    def get_state(self) -> dict[str, Any]:
        if (states := self._states) is None:
            state: dict[str, Any] = super().get_state()
            if not self._keys:
                return state
            states = state["parents"]
            self._states, self._moved = states, set()
        while self._moved:
            number = self._moved.pop()
            states[self._keys[number]] = self._parents[number].get_state()
        return {"parents": states.copy(), "index": self._index, "stop": self._stop}

    def set_state(self, state: dict[str, Any]) -> None:
        self._states = None
        super().set_state(state)


def _choices(weights: tuple[int, ...], start: int, length: int) -> list[int]:
    """What grain's `_dataset_and_key_of_next_element` chooses for each of these indices."""
    total, chosen = sum(weights), np.full(length, -1)
    fits = (start + length) * total < 1 << 63
    # How many elements up to each index go to the sources that are still to be tried.
    left = np.arange(length + 1, dtype=np.int64 if fits else object) + start
    for number, weight in enumerate(weights):
        if weight:
            rest = left * (total - weight) // total
            chosen[np.flatnonzero(np.diff(left - rest))] = number
            left, total = rest, total - weight
    return list(chosen.tolist())
