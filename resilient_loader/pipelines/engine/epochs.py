"""`RepeatIterDataset` and `LimitIterDataset`."""

import itertools
from collections.abc import Iterator
from typing import Any

from resilient_loader.pipelines.engine.naming import Epoch
from resilient_loader.pipelines.engine.node import Node, State
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.plan.stages import Stage
from resilient_loader.state import shapes
from resilient_loader.state.marks import MARK, Cursor, cursor_of


class Repeat(Node):
    """Begins each epoch by entering the state that its input had at first."""

    can_look_back = True

    def __init__(self, stage: Stage, scope: Scope, looks_back: bool) -> None:
        self._epochs, self._epoch, self._looks_back = stage.node._num_epochs, Epoch(), looks_back
        self.inputs = [scope.under(self._epoch).build(stage.inputs[0], looks_back)]
        self._route = scope.route
        self._start: list[State] = []
        self._before: State = None  # if an epoch has ended since an element was asked for

    def elements(self) -> Iterator[Any]:
        (source,) = self.inputs
        self._start = self._start or [source.state()]
        self._before = self.state() if self._epoch.number == self._epochs else None
        while self._epoch.number != self._epochs:
            for element in source:
                yield element
                self._before = None
            if self._looks_back:
                self._before = self.state_before()
            self._epoch.number += 1
            if self._epoch.number != self._epochs:
                source.enter(self._start[0])

    def state(self) -> State:
        return self._state(super().state())

    def state_before(self) -> State:
        return self._before or self._state(super().state_before())

    def _state(self, parent: State) -> State:
        state = {"parent": parent, "epoch": self._epoch.number}
        if not self._route.is_hidden:
            state[MARK] = list(Cursor(self._route.now()[0], self._epoch.number, self._epochs))
        return state

    def enter(self, state: State) -> None:
        self._start, self._epoch.number = self._start or [super().state()], state["epoch"]
        has_gained_epochs = _had_ended(state) and state["epoch"] != self._epochs
        super().enter(self._start[0] if has_gained_epochs else state["parent"])

    def carried(self, state: State) -> State:
        self._start = [super().state()]  # now, since an interleave opens other datasets for that
        state = shapes.find(state, like=None)
        return state | {"parent": super().carried(state["parent"])}


def _had_ended(state: State) -> bool:
    return (cursor := cursor_of(state)) is not None and cursor.place == cursor.total


class Limit(Node):
    def __init__(self, stage: Stage, scope: Scope, looks_back: bool) -> None:
        self.inputs = [scope.build(stage.inputs[0])]
        self._most, self._given = stage.node._count, 0

    def elements(self) -> Iterator[Any]:
        for element in itertools.islice(self.inputs[0], max(self._most - self._given, 0)):
            self._given += 1
            yield element

    def state(self) -> State:
        return {"parent": super().state(), "count_elements_read": self._given}

    def enter(self, state: State) -> None:
        super().enter(state["parent"])
        self._given = state["count_elements_read"]

    def carried(self, state: State) -> State:
        state = shapes.find(state, like=None)
        return state | {"parent": super().carried(state["parent"])}
