"""`RepeatIterDataset` and `LimitIterDataset`."""

import itertools
from collections.abc import Iterator
from typing import Any

from resilient_loader.pipelines.engine.naming import Epoch
from resilient_loader.pipelines.engine.node import Node, State
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.plan.stages import Stage


class Repeat(Node):
    """Begins each epoch by entering the state that its input had at first."""

    can_look_back = True

    def __init__(self, stage: Stage, scope: Scope, looks_back: bool) -> None:
        self._epochs, self._epoch, self._looks_back = stage.node._num_epochs, Epoch(), looks_back
        self.inputs = [scope.under(self._epoch).build(stage.inputs[0], looks_back)]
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
        return {"parent": super().state(), "epoch": self._epoch.number}

    def state_before(self) -> State:
        return self._before or {"parent": super().state_before(), "epoch": self._epoch.number}

    def enter(self, state: State) -> None:
        self._start, self._epoch.number = self._start or [super().state()], state["epoch"]
        super().enter(state["parent"])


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
