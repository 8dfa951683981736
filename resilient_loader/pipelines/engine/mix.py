"""`IterDataset.mix`, through the phases that changes at restarts have begun.

A phase begins at the index that the later stages had read up to. So whatever a window or a packer
held is read again under the old weights, and after that the stream is plain grain's.
"""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from resilient_loader.core.feed import END
from resilient_loader.core.positions import LanePhase, phases_in_lane
from resilient_loader.errors import DivergenceError
from resilient_loader.pipelines.engine import opaque
from resilient_loader.pipelines.engine.node import Last, Node, State
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.plan.stages import Stage

_FIRST_RUN, _LONGEST_RUN = 64, 4096


def of_stage(stage: Stage, scope: Scope, looks_back: bool) -> Node:
    is_flat = stage.branches and type(stage.node._parents_structure) in (dict, list, tuple)
    return (Mix if is_flat else opaque.of_stage)(stage, scope, looks_back)


class Mix(Node):
    """It asks only the sources that have moved for a state, and keeps those that were removed."""

    can_look_back = True

    def __init__(self, stage: Stage, scope: Scope, looks_back: bool) -> None:
        given, self._engine = stage.node._parents_structure, scope.engine
        self._kind = type(given)
        self._keys = sorted(given) if self._kind is dict else list(range(len(given)))
        branches = zip(map(str, self._keys), stage.inputs, strict=True)
        self.inputs = [scope.under(name).build(one, looks_back) for name, one in branches]
        self.last, self._lasts = Last(), [one.last for one in self.inputs]
        weights = dict(zip(map(str, self._keys), stage.node._proportions, strict=True))
        self._phases = [LanePhase(0, weights, {})]
        if (path := scope.engine.paths.get(stage)) is not None:
            scope.engine.mixtures[path] = self
            phases = phases_in_lane(scope.engine.phases, path, scope.reading.index)
            self._phases = phases if len(phases) > 1 else self._phases
        # Two streams of the user's may move together, and an ending changes the states beneath it.
        self._asks_all = scope.covered is None or bool(scope.engine.endings.cut)
        self._asks_all |= any(not (one.kind or one.is_indexed) for one in stage.below())
        self._states: dict[Any, State] = dict.fromkeys(self._keys)
        self._moved = set(range(len(self.inputs)))
        self._coming: Iterator[int] = iter(())
        self._run = _FIRST_RUN
        self.index, self._has_stopped = 0, False
        self._asked: int | None = None  # the input that was asked for the last element

    def elements(self) -> Iterator[Any]:
        moved, last, lasts, self._asked = self._moved, self.last, self._lasts, None
        while not self._has_stopped:
            # Anew, since the start of a phase may have read from them.
            sources: list[Iterator[Any] | None] = [None] * len(self.inputs)
            for number in self._coming:
                self.index += 1
                self._asked = number
                moved.add(number)
                if (source := sources[number]) is None:
                    source = sources[number] = iter(self.inputs[number])
                if (element := next(source, END)) is END:
                    self._has_stopped = True
                    return
                last.key = lasts[number].key
                yield element
            self._choose()

    def _choose(self) -> None:
        starts, names = [phase.start for phase in self._phases], list(map(str, self._keys))
        number = max(bisect.bisect_right(starts, self.index), 1)
        start, weights, passes = self._phases[number - 1]
        if gone := weights.keys() - set(names):
            raise DivergenceError(
                f"the lane has to make its batches again from before {sorted(gone)} left the "
                "mixture; restore the state with that source in it"
            )
        if self.index == start and passes:
            counted = self._engine.new_counts()
            for name, source in zip(names, self.inputs, strict=True):
                for _ in itertools.islice(source, passes.get(name, 0) * (name in weights)):
                    pass
            self._engine.new_counts()  # these were counted once already
            self._engine.counts[:] = counted
            self._moved.update(range(len(names)))
        length = min([self._run, *(later - self.index for later in starts[number:])])
        self._coming = iter(_choices([weights.get(name, 0) for name in names], self.index, length))
        self._run = min(4 * self._run, _LONGEST_RUN)

    def state(self) -> State:
        return self._state(self._parents(), self.index, self._has_stopped)

    def state_before(self) -> State:
        if (asked := self._asked) is None:
            return self.state()
        parents = self._parents(but=asked)
        parents[self._keys[asked]] = self.inputs[asked].state_before()
        return self._state(parents, self.index - 1, False)

    def _parents(self, but: int | None = None) -> dict[Any, State]:
        states, moved = self._states, self._moved
        for number in range(len(self.inputs)) if self._asks_all else moved:
            if number != but:
                states[self._keys[number]] = self.inputs[number].state()
        moved &= {but}
        return states.copy()

    def _state(self, parents: dict[Any, State], index: int, has_stopped: bool) -> State:
        given = parents if self._kind is dict else self._kind(parents.values())
        return {"parents": given, "index": index, "stop": has_stopped}

    def enter(self, state: State) -> None:
        """A source that the state lacks has been added, and stays at its start."""
        given = state["parents"] if self._kind is dict else dict(enumerate(state["parents"]))
        for key, source in zip(self._keys, self.inputs, strict=True):
            if given.get(key) is not None:
                source.enter(given[key])
        self._states = dict.fromkeys(self._keys) | (given if len(self._phases) > 1 else {})
        self._moved.update(range(len(self.inputs)))
        self.index, self._has_stopped = state["index"], state["stop"]
        self._coming, self._run = iter(()), _FIRST_RUN


def _choices(weights: list[int], start: int, length: int) -> list[int]:
    """What grain's `_dataset_and_key_of_next_element` chooses for each of these indices."""
    total, chosen = sum(weights), np.full(length, -1)
    fits = (start + length) * total < 1 << 63
    # How many elements up to each index go to the sources that are still to be tried.
    left = np.arange(length + 1, dtype=np.int64 if fits else object) + start
    for number, weight in enumerate(weights):
        if weight:
            rest = left * (total - weight) // total
            chosen[np.flatnonzero(np.diff(left - rest))] = number
            left, total = rest, total - weight
    return list(chosen.tolist())
