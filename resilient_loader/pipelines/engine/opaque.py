"""A stage with no node of its own. It runs its own iterator, with our nodes as its inputs."""

import weakref
from collections.abc import Iterator
from typing import Any

import grain

from resilient_loader.core.feed import END
from resilient_loader.pipelines.engine.node import Node, NodeIterator, SourceNode, State
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.engine.streams import OwnIterator, snapshot
from resilient_loader.pipelines.plan.stages import Stage, replace_inputs
from resilient_loader.pipelines.sources.packer import PackerIterator
from resilient_loader.state import shapes


def of_stage(stage: Stage, scope: Scope, looks_back: bool) -> Node:
    if stage.is_stream:
        return OwnIterator(stage, scope, looks_back)
    inputs = () if stage.is_indexed else stage.inputs
    stand_ins = {
        id(one.node): InputDataset(one, scope.under(f"input {number}", opaque=stage))
        for number, one in enumerate(inputs)
        if not one.is_indexed
    }
    replace_inputs(stage.node, stand_ins)  # in place: the user's stage may count in its attributes
    if stage.kind == "PackAndBatchOperation" and scope.covered:
        return Opaque(
            PackerIterator(stage.node.parents[0].__iter__(), stage.node.operation), stage, scope
        )
    return Opaque(stage.node.__iter__(), stage, scope)


class Opaque(SourceNode):
    """Nothing says what its elements are made from, so it numbers them as a source does."""

    is_of_records = False

    def __init__(self, iterator: Any, stage: Stage, scope: Scope) -> None:
        super().__init__(stage, scope)
        self.iterator = scope.adopt(iterator)
        self._observer = None if stage.row.is_stateless else scope.observer
        if stage.is_operation or stage.kind:
            self.name = stage.name.removesuffix("IterDataset")
        elif not stage.is_indexed:
            self.name = type(iterator).__name__.lstrip("_")

    def elements(self) -> Iterator[Any]:
        label = self.label
        while (element := next(self.iterator, END)) is not END:
            self.last.key = label, self.position
            self.position += 1
            if self._observer:
                self._observer.blame_none()
            yield element

    def state(self) -> State:
        if type(state := snapshot(self.iterator.get_state())) is dict:
            return self.marked(state, self.position)
        self._scope.engine.has_lost_a_count |= not self._scope.route.is_opaque
        return state

    def carried(self, state: State) -> State:
        return shapes.find(state, like=self.state())

    def enter(self, state: State) -> None:
        state, cursor = self.unmarked(state)
        self.position = cursor.place if cursor else 0
        self.iterator.set_state(snapshot(state))

    def close(self) -> None:
        super().close()
        self.iterator.close()


class InputDataset(grain.IterDataset):  # type: ignore[misc]
    """Stands in for the input of an opaque stage, which may iterate it any number of times."""

    def __init__(self, stage: Stage, scope: Scope) -> None:
        super().__init__(stage.node.parents)
        self._stage, self._scope = stage, scope

    def __iter__(self) -> Any:
        engine = self._scope.engine
        earlier = set(engine.sources)
        iterator = _Copying(self._scope.build(self._stage))
        if not self._scope.naming.outer:
            weakref.finalize(iterator, engine.forget, set(engine.sources) - earlier)
        return self._scope.adopt(iterator)

    def __getattr__(self, name: str) -> Any:
        if "_stage" not in vars(self):  # it is being copied
            raise AttributeError(name)
        return getattr(self._stage.node, name)


class _Copying(NodeIterator):
    """Such a stage may edit a state that it is given."""

    def get_state(self) -> State:
        return snapshot(super().get_state())
