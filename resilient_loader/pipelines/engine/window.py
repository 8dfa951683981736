"""The window shuffle."""

import itertools
from collections.abc import Iterator
from typing import Any

from resilient_loader.pipelines.engine.node import Buffer, Record, State
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.fast.shuffle import Shuffle
from resilient_loader.pipelines.plan import internals as g
from resilient_loader.pipelines.plan.stages import Stage
from resilient_loader.state.keys import Key


class Window(Buffer):
    """A record that crashes a later stage is dropped as it leaves, by its place here."""

    name, can_look_back = "WindowShuffle", True

    def __init__(self, stage: Stage, scope: Scope, looks_back: bool) -> None:
        super().__init__(scope)
        self.inputs = [scope.leaving_out(scope.build(stage.inputs[0]), features=None)]
        own = vars(stage.node)
        self._size, self._seed, self._is_fast = own["_window_size"], stage.seed, scope.reading.fast
        self._reverses = own.get("_reverse") is None or bool(own["_reverse"])
        self._fixed = {"reverse": self._reverses} if "_reverse" in own else {}  # since grain 0.2.19
        self._observer, self._digest = scope.observer_of(stage), 0
        self._observer.expect(self._size)
        self._left: list[Any] = []  # what is still to come, the next one last
        self._keys: list[Key] = []
        self._start, self._index, self._filled = self.inputs[0].state(), 0, 0
        self._is_exhausted = False
        self._before: State = None

    def elements(self) -> Iterator[Any]:
        source, observer, last = iter(self.inputs[0]), self._observer, self.last
        while True:
            self._before = self.state()
            while True:
                if not self._left and (self._is_exhausted or not self._fill(source)):
                    return
                place = self._index * self._size + self._filled - len(self._left)
                element, last.key = self._left.pop(), self._keys.pop()
                if not self._left:
                    self._end_window()
                if place not in observer.skipped:
                    break
            if observer.report:
                record = Record.of(last.key, self._ledger)
                observer.report(place, record.text if record else "")
                observer.before_varying_stage()
            yield element
            if not observer.is_active:  # all but the last of a window need no more than this
                left, keys, self._before = self._left, self._keys, None
                for _ in range(len(left) - 1):
                    last.key = keys.pop()
                    yield left.pop()

    def _fill(self, source: Iterator[Any]) -> bool:
        theirs, window, keys = self.inputs[0].last, [], []
        self._start = self.inputs[0].state()
        for element in itertools.islice(source, self._size):
            window.append(element)
            keys.append(theirs.key)
        self._filled, self._is_exhausted = len(window), len(window) < self._size
        order = self._order(len(window))
        self._left = list(map(window.__getitem__, order))
        self._keys = list(map(keys.__getitem__, order))
        # Not in their shuffled order: at a window's end, grain 0.2.18 has the next one's index.
        self._digest = hash((self._seed, *keys))
        return bool(window)

    def _order(self, count: int) -> list[int]:
        seed = self._seed + self._index
        if self._is_fast and count and 0 <= seed < 1 << 32:
            order = Shuffle(count, seed)(range(count))
        else:
            order = [g.index_shuffle(i, count - 1, seed, 4) for i in range(count)]
        return order if self._reverses else order[::-1]

    def _end_window(self) -> None:
        self._index += 1
        if self._fixed:  # grain 0.2.18 stays at the end of a window, though with the next index
            self._start, self._filled = self.inputs[0].state(), 0

    def state(self, back: int = 0) -> State:
        state = {
            "parent_window_start_state": self._start,
            "window_index": self._index,
            "pos_in_window": self._filled - len(self._left) - back,
            **self._fixed,
        }
        return self.marked(state, self._digest if self._filled else 0)

    def counters(self, old: State) -> dict[str, int]:
        return {"window_index": old["window_index"] + bool(old["pos_in_window"])}

    def state_before(self) -> State:
        return self._before or self.state(back=1)

    def enter(self, state: State) -> None:
        if state.get("reverse", True) != self._reverses:
            raise ValueError("the state is of a window shuffle with another `reverse`")
        (node,), given = self.inputs, state["pos_in_window"]
        node.enter(state["parent_window_start_state"])
        self._start, self._index, self._filled = node.state(), state["window_index"], 0
        self._left, self._keys, self._is_exhausted = [], [], False
        # Between windows it waits, since no record can be skipped during a restore.
        if given and self._fill(iter(node)):
            self.pass_over(self._keys[-given:])
            del self._left[-given:], self._keys[-given:]
            if not self._left:
                self._index -= "reverse" not in state
                self._end_window()
