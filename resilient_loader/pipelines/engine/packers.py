"""What the packers share, and first fit and best fit.

They run grain's own iterator, which asks its input for a state before every element, and keeps
few. So it is given a blank each time, and one that it has kept is filled in afterwards.
"""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from resilient_loader.pipelines.engine.node import Made, Node, NodeIterator, State
from resilient_loader.pipelines.engine.opaque import Opaque
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.fast.bins import use_quicker_bins
from resilient_loader.pipelines.plan.stages import Stage

_FEATURE = "resilient_loader_record"
_MOST_IN_A_ROW = 1 << 16


class Packer(Opaque):
    """To name a row's records, it packs the number of each as a meta feature, which has no say."""

    def __init__(self, stage: Stage, scope: Scope, source: Node, kind: type[NodeIterator]) -> None:
        self.inputs, self._row = [source], []  # type: ignore[var-annotated]
        self._records: list[Made] | None = [] if scope.reading.traced else None
        packer = copy.copy(stage.node)
        if self._records is not None:
            source = _Numbering(source, self._records)
            if config := vars(packer).get("_config"):
                lengths = {**config.length_struct}
                lengths[_FEATURE] = max(_MOST_IN_A_ROW, sum(lengths.values()))
                meta = (*config.meta_features, _FEATURE)
                packer._config = dataclasses.replace(
                    config, length_struct=lengths, meta_features=meta
                )
            else:
                packer._meta_features = (*packer._meta_features, _FEATURE)
        self.reader = kind(source)
        packer._parents = (Given(self.reader),)
        super().__init__(packer.__iter__(), stage, scope)

    def elements(self) -> Iterator[Any]:
        for row in super().elements():
            self.settle()
            if self._records is not None:
                numbers = np.trim_zeros(np.asarray(row.pop(_FEATURE)))
                self._row = [self._records[number - 1] for number in numbers]
            yield row

    def settle(self) -> None:
        """Called when grain's iterator has given a row."""

    def record(self) -> Made:
        return None if self._records is None else self._row


class Given:
    """A dataset whose iterator has been made already."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def __iter__(self) -> Any:
        return self._iterator


class _Numbering(Node):
    def __init__(self, source: Node, records: list[Made]) -> None:
        self.inputs, self._records = [source], records

    def elements(self) -> Iterator[Any]:
        for element in self.inputs[0]:
            self._records.append(self.inputs[0].record())
            yield {**element, _FEATURE: len(self._records)}


class _Blanks(NodeIterator):
    blank: list[State]

    def get_state(self) -> State:
        self.blank = []
        return self.blank


class BinPacker(Packer):
    reader: _Blanks

    def __init__(self, stage: Stage, scope: Scope, looks_back: bool) -> None:
        if scope.reading.fast and not scope.reading.traced:
            use_quicker_bins(stage.node)
        super().__init__(stage, scope, scope.build(stage.inputs[0], looks_back=True), _Blanks)
        self.name = "Packing"
        self.reader.blank.append(self.inputs[0].state())

    def settle(self) -> None:
        if not self.reader.blank:
            self.reader.blank.append(self.inputs[0].state_before())

    def state(self) -> State:
        state = self.iterator.get_state()
        return {**state, "parent": state["parent"][0]}

    def enter(self, state: State) -> None:
        self.iterator.set_state(state)
        self.reader.blank.append(self.inputs[0].state())
