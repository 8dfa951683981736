"""What the packers share, and first fit and best fit.

They run grain's own iterator, which asks its input for a state before every element, and keeps
few. So it is given a blank each time, and one that it has kept is filled in afterwards.
"""

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from resilient_loader.core.feed import END
from resilient_loader.pipelines.engine.node import Buffer, Node, NodeIterator, State
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.fast.bins import bins_for
from resilient_loader.pipelines.plan.stages import Stage
from resilient_loader.state.keys import Key


class Packer(Buffer):
    """The base of the packers' nodes. `packer` is a copy of grain's stage, to read `reader`."""

    def __init__(self, packer: Any, scope: Scope, reader: NodeIterator) -> None:
        super().__init__(scope)
        self.inputs, self._observer = [reader.node], scope.observer
        packer._parents = (_Given(reader),)
        self._iterator = scope.adopt(packer.__iter__())


def input_of(stage: Stage, scope: Scope, lengths: Any, meta: Any, *, looks_back: bool) -> Node:
    features = sorted(lengths.keys() - set(meta)) if isinstance(lengths, Mapping) else []
    return scope.leaving_out(scope.build(stage.inputs[0], looks_back), features)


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
        packer = copy.copy(stage.node)
        lengths, meta = packer._length_struct, packer._meta_features
        source = input_of(stage, scope, lengths, meta, looks_back=True)
        bins = bins_for(packer, is_quick=scope.reading.fast)
        packer._packer_cls = functools.partial(bins, source.last, self._note_rows)
        self._reader, self._digest = _Blanks(source), 0
        super().__init__(packer, scope, self._reader)
        self._reader.blank.append(source.state())

    def _note_rows(self, keys: list[Key]) -> None:
        """The bins are full, and these are their keys."""
        self._rows = keys
        self._order: Sequence[int] = range(len(keys))
        self._digest = 0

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
            self._digest = self._digest or hash((*self._rows, *map(int, self._order)))
            self.last.key = self._rows[self._order[number]]
            self._observer.blame_none()
            yield row

    def state(self) -> State:
        state = self._iterator.get_state()
        digest = self._digest if state["next_row"] else 0
        return self.marked({**state, "parent": state["parent"][0]}, digest)

    def counters(self, old: State) -> dict[str, int]:
        return {"counter": old["counter"]}

    def enter(self, state: State) -> None:
        """Go to a state.

        It gives its last row again, since grain's would fill its bins only for the next.
        """
        back = int(state["next_row"] > 0)
        self._iterator.set_state(state | {n: state[n] - back for n in ("next_row", "counter")})
        self._reader.blank.append(self.inputs[0].state())
        if back and next(self.elements(), END) is not END:
            self.pass_over(self._rows[row] for row in self._order[: state["next_row"]])
