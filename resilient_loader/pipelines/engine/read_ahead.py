"""Reads ahead for a chain whose elements do not come by index.

With each element it keeps what its input showed after it. So the states, keys, counts and skips
are those of a lane that has not read ahead.
"""

import functools
import operator
import pickle
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from resilient_loader.core.feed import END
from resilient_loader.core.positions import Skip
from resilient_loader.pipelines.engine.handout import UNMADE, Handout
from resilient_loader.pipelines.engine.node import Node, State
from resilient_loader.transport.encoding import dumps_element

if TYPE_CHECKING:
    from resilient_loader.pipelines.engine.scope import Scope

_Shown = tuple[State, Any, list[Any]]
"""The input's state, its last key, and how far each source and mixture beneath it has come."""


class _Unsent(NamedTuple):
    """What was read and cannot be handed out: the end, an error, or an element with no pickle."""

    element: Any
    error: Exception | None = None


class ReadAhead(Node):
    """The first node of a chain. In the engine's `reached`, it stands in for those beneath it."""

    can_look_back = True

    def __init__(self, source: Node, handout: Handout, scope: "Scope") -> None:
        self.inputs, self._handout, reached = [source], handout, scope.engine.reached
        self._new_skips = scope.observer.new
        beneath = [node for node in _below(source) if node in reached]
        self._reached = [reached[node] for node in beneath]
        for number, node in enumerate(beneath):
            reached[node] = functools.partial(self._reached_by, number)
        # Each is None unless the input is further on.
        self._shown: _Shown | None = None
        self._before: _Shown | None = None
        self._newest: _Shown | None = None
        self._is_stopped = False

    def elements(self) -> Iterator[Any]:
        if not self._handout.is_over:
            return self._handed_out()
        self._shown = self._before = None
        return super().elements()

    def _handed_out(self) -> Iterator[Any]:
        source, take, last = iter(self.inputs[0]), self._handout.take, self.last
        read = functools.partial(self._read, source)
        while True:
            if (taken := take(read)) is None:
                self._shown = self._before = None
                element = next(source, END)
            else:
                self._before, ((kept, self._shown, skips), element) = self._shown, taken
                self._new_skips += skips
                last.key = self._shown[1]
                if type(kept) is _Unsent:
                    self._is_stopped, element = False, kept.element
                    if kept.error:
                        raise kept.error
                elif element is UNMADE:
                    element = pickle.loads(kept)
            if element is END:
                return
            yield element

    def _read(self, source: Iterator[Any]) -> tuple[bytes | None, int, Any] | None:
        if self._is_stopped:
            return None
        if self._shown is None or self._newest is None:
            self._shown = self._newest = self._show()
        self.last.key = self._newest[1]  # the input shares it
        earlier_skips, skips = len(self._new_skips), list[Skip]()
        try:
            element, began = next(source, END), time.perf_counter()
            shown = self._newest = self._show()
            kept = _Unsent(END) if element is END else self._pickled(element)
            handout = self._handout
            handout.lane_seconds += (time.perf_counter() - began - handout.lane_seconds) / 16
        except Exception as error:
            kept, shown = _Unsent(END, error), self._newest
        self._is_stopped = type(kept) is _Unsent
        while len(self._new_skips) > earlier_skips:
            skips.insert(0, self._new_skips.pop())
        return kept if type(kept) is bytes else None, shown[1][1], (kept, shown, skips)

    def _pickled(self, element: Any) -> bytes | _Unsent:
        """Pickle an element at once, since the input may fill the same buffer again."""
        try:
            pickled = dumps_element(element)
            if self._handout.ahead == 0:  # as a sample
                pickle.loads(pickled)
            return pickled
        except Exception as error:
            self._handout.turn_off(f"It cannot pickle an element for its map workers: {error!r}.")
            return _Unsent(element)

    def _show(self) -> _Shown:
        return self.inputs[0].state(), self.last.key, list(map(operator.call, self._reached))

    def _reached_by(self, number: int) -> Any:
        return shown[2][number] if (shown := self._shown) else self._reached[number]()

    def state(self) -> State:
        return self._shown[0] if self._shown else super().state()

    def state_before(self) -> State:
        return self._before[0] if self._before else super().state_before()

    def enter(self, state: State) -> None:
        self._handout.clear()
        self._shown = self._before = None
        self._is_stopped = False
        super().enter(state)

    def close(self) -> None:
        self._handout.clear()
        super().close()


def _below(node: Node) -> Iterator[Node]:
    yield node
    for one in node.inputs:
        yield from _below(one)
