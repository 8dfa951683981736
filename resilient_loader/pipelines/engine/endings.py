"""Lets a lane go on past the end that its data had, once the pipeline has more epochs.

The state of a window or a packer says where it began to read, and not how much it found. So a
position has the lengths of its lane's data, and is restored with the data cut to those. If no stage
has then met the end, the position holds for the longer data too. Otherwise the stages first give
all that they hold, and the lane goes on from there with them empty.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from resilient_loader.pipelines.engine.node import Node
from resilient_loader.pipelines.plan.stages import Plan, Stage, is_endless
from resilient_loader.pipelines.plan.table import READER
from resilient_loader.pipelines.plan.workers import below_annotations
from resilient_loader.state.mixtures import empty_buffer
from resilient_loader.state.shapes import PARENTS

_COUNTS = {"RepeatIterDataset": "_num_epochs", "LimitIterDataset": "_count"}


class Endings:
    """Of a worker's own, sliced plan, which it cuts to the lengths that are `saved`.

    Attributes:
        lengths: Those of the stages that can end, as the lane now runs them.
        cut: The stages that were cut, by their names there.
    """

    def __init__(self, plan: Plan, saved: Mapping[str, int]) -> None:
        self._stages = list(dict.fromkeys(_down_to_repeats(plan.top)))
        self._watched: dict[Stage, _EndWatch] = {}
        self.lengths: dict[str, int] = {}
        self.cut: dict[str, Stage] = {}
        self.is_over = False
        names: list[str] = []
        for stage in self._stages:
            if (length := _length(stage)) is None:
                continue
            names.append(name := "/".join((*plan.branch_of[stage], stage.kind)))
            name += f" {names.count(name)}"
            if saved.get(name, length) < length:
                length, self.cut[name] = saved[name], stage
                _cut(stage, length)
            if not is_endless(length):
                self.lengths[name] = length

    def watched(self, stage: Stage, node: Node) -> Node:
        """The node to read in place of this one."""
        if not self.cut or stage.is_operation or stage not in self._stages:
            return node
        self._watched[stage] = _EndWatch(node, functools.partial(self._state, stage))
        return self._watched[stage]

    def _has_ended(self, stage: Stage) -> bool:
        return stage in self._watched and self._watched[stage].has_ended

    @property
    def has_met_the_end(self) -> bool:
        return any(map(self._has_ended, self.cut.values()))

    def still_held(self) -> dict[str, int]:
        """Once the lane has ended: the old lengths whose last records a buffer has yet to give."""
        running = (s for s in self._stages if s in self._watched and not self._has_ended(s))
        held = {one for stage in running for one in stage.below() if self._has_ended(one)}
        return {name: self.lengths[name] for name, stage in self.cut.items() if stage in held}

    def _state(self, stage: Stage, state: Any) -> Any:
        """Once it `is_over`, a stage that has ended stands after all that it has read."""
        if not (self.is_over and stage.kind and self._has_ended(stage)):
            return state
        if stage.kind == "RepeatIterDataset":  # it counts that epoch again as it finds its end
            return {**state, "epoch": state["epoch"] - 1}
        is_buffer = stage.row.holds_back and len(stage.inputs) == 1 and not stage.branches
        is_buffer &= not stage.is_stream
        if is_buffer and (parent := self._watched.get(below_annotations(stage.inputs[0]))):
            if stage.kind == "ThreadPrefetchIterDataset":
                return parent.state()
            state = {**state, next(name for name in PARENTS if name in state): parent.state()}
            empty_buffer(state)
        return state


def _down_to_repeats(stage: Stage) -> Iterator[Stage]:
    """The `IterDataset`s, but for those that a repeat rewinds."""
    if not stage.is_indexed:
        yield stage
    if not (stage.is_indexed or stage.is_stream or stage.kind == "RepeatIterDataset"):
        for one in stage.inputs:
            yield from _down_to_repeats(one)


def _length(stage: Stage) -> int | None:
    if stage.kind in _COUNTS:
        count = getattr(stage.node, _COUNTS[stage.kind])
        return sys.maxsize if count is None else int(count)
    if stage.row is READER:
        return len(stage.node.parents[0])
    return len(stage.contents) if stage.kind == "InterleaveIterDataset" else None


def _cut(stage: Stage, length: int) -> None:
    if stage.kind in _COUNTS:
        setattr(stage.node, _COUNTS[stage.kind], length)
    elif stage.row is READER:
        stage.node._parents = (stage.node.parents[0][:length],)
    else:
        stage.contents = stage.contents[:length]


class _EndWatch(Node):
    def __init__(self, node: Node, finish: Callable[[Any], Any]) -> None:
        self.inputs, self.has_ended, self._finish = [node], False, finish

    def elements(self) -> Iterator[Any]:
        yield from self.inputs[0]
        self.has_ended = True

    def state(self) -> Any:
        return self._finish(super().state())

    def enter(self, state: Any) -> None:
        self.has_ended = False
        super().enter(state)
