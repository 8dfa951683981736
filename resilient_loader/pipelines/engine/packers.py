"""What the packers share, and first fit and best fit.

They run grain's own iterator, which asks its input for a state before every element, and keeps
few. So it is given a blank each time, and one that it has kept is filled in afterwards.
"""

import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from resilient_loader.core.feed import END
from resilient_loader.pipelines.engine.node import Last, Node, NodeIterator, State
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.fast.bins import bins_for
from resilient_loader.pipelines.plan.stages import Stage
from resilient_loader.state.keys import JOINED, Key


class Packer(Node):
    """`packer` is a copy of grain's stage, which is to read from `reader`."""

    def __init__(self, packer: Any, scope: Scope, reader: NodeIterator) -> None:
        self.inputs, self.last, self._observer = [reader.node], Last(), scope.observer
        packer._parents = (_Given(reader),)
        self._iterator = scope.adopt(packer.__iter__())


class _Given:
    """A dataset whose iterator has been made already."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def __iter__(self) -> Any:
        return self._iterator


class _Blanks(NodeIterator):
    blank: list[State]

    def get_state(self) -> State:
        self.blank = []
        return self.blank


class BinPacker(Packer):
    name = "Packing"

    def __init__(self, stage: Stage, scope: Scope, looks_back: bool) -> None:
        source, packer = scope.build(stage.inputs[0], looks_back=True), copy.copy(stage.node)
        bins = bins_for(packer, is_quick=scope.reading.fast)
        packer._packer_cls = functools.partial(bins, source.last, self._note_rows)
        self._reader = _Blanks(source)
        super().__init__(packer, scope, self._reader)
        self._reader.blank.append(source.state())

    def _note_rows(self, keys: list[list[Key]]) -> None:
        """The bins are full, and these are in each."""
        self._rows = [(JOINED, tuple(own)) for own in keys]
        self._order: Sequence[int] = range(len(keys))

    def elements(self) -> Iterator[Any]:
        own = self._iterator
        while True:
            number = own._next_row
            if (row := next(own, END)) is END:
                return
            if not self._reader.blank:
                self._reader.blank.append(self.inputs[0].state_before())
            if own._shuffled_rows is not None:  # it forgets them as it gives the last
                self._order = own._shuffled_rows
            self.last.key = self._rows[self._order[number]]
            self._observer.blame_none()
            yield row

    def state(self) -> State:
        state = self._iterator.get_state()
        return {**state, "parent": state["parent"][0]}

    def enter(self, state: State) -> None:
        """It gives its last row again, since grain's would fill its bins only for the next."""
        back = int(state["next_row"] > 0)
        self._iterator.set_state(state | {n: state[n] - back for n in ("next_row", "counter")})
        self._reader.blank.append(self.inputs[0].state())
        if back:
            next(self.elements(), None)
