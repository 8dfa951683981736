"""The window shuffle, which works out a window's order, and copies its state, only once."""

import inspect
import itertools
from typing import Any

from resilient_loader.pipelines.fast.shuffle import Shuffle
from resilient_loader.pipelines.plan.mends import WindowShuffleIterator


class WindowShuffle(WindowShuffleIterator):
    __next__ = inspect.unwrap(WindowShuffleIterator.__next__)
    _window: list[Any]
    _copied: Any = None
    _state: dict[str, Any]

    def _fill_and_shuffle_window(self) -> None:
        if not 0 <= (seed := self._global_seed + self._window_index) < 1 << 32:
            super()._fill_and_shuffle_window()
            return
        self._window = []
        window = self._window
        window.extend(itertools.islice(self._parents[0], self._window_size))
        if len(window) < self._window_size:
            self._parent_exhausted = True
        if window:
            self._window = [window[i] for i in Shuffle(len(window), seed)(range(len(window)))]

    def get_state(self) -> dict[str, Any]:
        if self._copied is not self._parent_window_start_iter_state or self._copied is None:
            self._state, self._copied = super().get_state(), self._parent_window_start_iter_state
        state = self._state.copy()
        state["window_index"], state["pos_in_window"] = self._window_index, self._pos_in_window
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._copied = None
