"""A stage with no node of its own. It runs its own iterator, with our nodes as its inputs."""

import weakref
from collections.abc import Iterator
from typing import Any

import grain

from resilient_loader.core.feed import END
from resilient_loader.errors import DivergenceError
from resilient_loader.pipelines.engine.node import Last, Node, NodeIterator, SourceNode, State
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.engine.streams import OwnIterator, snapshot
from resilient_loader.pipelines.plan.stages import Stage, replace_inputs
from resilient_loader.pipelines.sources.packer import PackerIterator
from resilient_loader.state import shapes


def of_stage(stage: Stage, scope: Scope, looks_back: bool) -> Node:
    if stage.is_stream:
        return OwnIterator(stage, scope, looks_back)
    inputs = () if stage.is_indexed else stage.inputs
    read: list[Last] = []
    stand_ins = {
        id(one.node): InputDataset(one, scope.under(f"input {number}", stage, sources), read)
        for number, (one, sources) in enumerate(zip(inputs, stage.first_sources, strict=False))
        if not one.is_indexed
    }
    replace_inputs(stage.node, stand_ins)  # in place: the user's stage may count in its attributes
    if stage.kind == "PackAndBatchOperation" and scope.covered:
        iterator = PackerIterator(stage.node.parents[0].__iter__(), stage.node.operation)
        return Opaque(iterator, stage, scope, read)
    return Opaque(stage.node.__iter__(), stage, scope, read)


class Opaque(SourceNode):
    """Nothing says what its elements are made from, so it numbers them as a source does.

    Those numbers stand for other records if its inputs change. So a position has how far they had
    been read, and that is compared before a buffer above it goes on with other batches. `read`
    holds the last keys of the inputs that it iterates.
    """

    is_of_records = False

    def __init__(self, iterator: Any, stage: Stage, scope: Scope, read: list[Last]) -> None:
        super().__init__(stage, scope)
        self._read, self._trail = read, f"{self.branch} ({stage.name})"
        expected = scope.engine.trails.pop(self._trail, None)
        self._expected = expected if scope.reading.goes_on else None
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
            self._note_trail()
            if self._observer:
                self._observer.blame_none()
            yield element

    def _note_trail(self) -> None:
        keys = [last.key for last in self._read]
        if self._scope.naming.outer or not all(first or second for first, second in keys):
            return  # an input has not been read since the restore
        given, digest = trail = self.position, hash(tuple(keys))
        if self._scope.engine.ledger.has_buffers:
            self._scope.engine.trails[self._trail] = trail
        if not self._expected or self._expected[0] != given:
            return
        (_, expected), self._expected = self._expected, None
        if digest != expected:
            raise DivergenceError(
                f"the stage {self._stage.name} is now given other records, as after an edit to a "
                "filter beneath it, so a buffer above it would repeat and lose some. Restore it "
                'unchanged, or move that filter above it. To go on, set Recovery(replay="state").'
            )

    def state(self) -> State:
        if type(state := snapshot(self.iterator.get_state())) is dict:
            # Its cursor's total says whether a rebatch stands at the end, before any more epochs.
            is_rebatch = self._stage.kind == "RebatchIterDataset"
            has_ended = is_rebatch and getattr(self.iterator, "has_met_the_end", False)
            return self.marked(state, self.position, int(has_ended))
        self._scope.engine.ledger.has_lost_a_count |= not self._scope.route.is_opaque
        return state

    def carried(self, state: State) -> State:
        return shapes.find(state, like=self.state())

    def enter(self, state: State) -> None:
        state, cursor = self.unmarked(state)
        self.position = cursor.place if cursor else 0
        if cursor and cursor.total:
            state = state | {"batch_idx": 0}
        self.iterator.set_state(snapshot(state))

    def close(self) -> None:
        super().close()
        self.iterator.close()


class InputDataset(grain.IterDataset):  # type: ignore[misc]
    """Stands in for the input of an opaque stage, which may iterate it any number of times."""

    def __init__(self, stage: Stage, scope: Scope, read: list[Last]) -> None:
        super().__init__(stage.node.parents)
        self._stage, self._scope, self._read = stage, scope, read
        self._last: Last | None = None

    def __iter__(self) -> Any:
        engine = self._scope.engine
        earlier = set(engine.sources)
        iterator = _Copying(self._scope.build(self._stage))
        self._read[:] = [*(one for one in self._read if one is not self._last), iterator.node.last]
        self._last = iterator.node.last
        if not self._scope.naming.outer:
            weakref.finalize(iterator, engine.forget, set(engine.sources) - earlier)
        return self._scope.adopt(iterator)

    def __getattr__(self, name: str) -> Any:
        if "_stage" not in vars(self):  # it is being copied
            raise AttributeError(name)
        return getattr(self._stage.node, name)


class _Copying(NodeIterator):
    """Hands out copies of its states, since an opaque stage may edit one that it is given."""

    def get_state(self) -> State:
        return snapshot(super().get_state())
