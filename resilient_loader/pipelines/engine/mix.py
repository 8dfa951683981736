"""`IterDataset.mix`.

A lane that could not be carried over to new weights has phases. It keeps the old weights up to the
index that it had read to, so its buffers fill as they did.
"""

import bisect
import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from resilient_loader.core.feed import END
from resilient_loader.errors import DivergenceError
from resilient_loader.pipelines.engine import opaque
from resilient_loader.pipelines.engine.node import Last, Node, State
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.plan import mixtures
from resilient_loader.pipelines.plan.stages import Stage
from resilient_loader.state import shapes
from resilient_loader.state.marks import MARK

_FIRST_RUN, _LONGEST_RUN = 64, 4096


def of_stage(stage: Stage, scope: Scope, looks_back: bool) -> Node:
    is_flat = stage.branches and type(stage.node._parents_structure) in (dict, list, tuple)
    return (Mix if is_flat else opaque.of_stage)(stage, scope, looks_back)


class Mix(Node):
    """The node of a mixture.

    It asks only the sources that have moved for a state, and keeps those that were removed.
    """

    can_look_back = True

    def __init__(self, stage: Stage, scope: Scope, looks_back: bool) -> None:
        given = stage.node._parents_structure
        self._kind, self._stage, self._scope = type(given), stage, scope
        self._keys = sorted(given) if self._kind is dict else list(range(len(given)))
        branches = zip(stage.branch_names, stage.inputs, stage.first_sources, strict=True)
        self.inputs = [
            scope.under(name, sources=n).build(one, looks_back) for name, one, n in branches
        ]
        self.last, self._lasts = Last(), [one.last for one in self.inputs]
        weights = mixtures.weights(stage)
        self._phases: Sequence[tuple[int, dict[str, int]]] = [(0, weights)]
        if (path := scope.engine.paths.get(stage)) is not None:
            scope.engine.mixtures[path], scope.engine.reached[self] = self, lambda: self.index
            self._phases = scope.reading.start.phases.get(path, self._phases)
        self._keeps_others = path is not None and len(scope.engine.phases) > 1
        self._to_pass: dict[Any, int] = {}  # for sources that have been removed
        # Two streams of the user's may move together.
        self._asks_all = scope.covered is None
        self._asks_all |= any(not (one.kind or one.is_indexed) for one in stage.below())
        self._states: dict[Any, State] = dict.fromkeys(self._keys)
        self._moved = set(range(len(self.inputs)))
        self._coming: Iterator[int] = iter(())
        self._run = _FIRST_RUN
        self.index, self._has_stopped = 0, False
        self._asked: int | None = None  # the input that was asked for the last element

    def elements(self) -> Iterator[Any]:
        moved, last, lasts, self._asked = self._moved, self.last, self._lasts, None
        sources: list[Iterator[Any] | None] = [None] * len(self.inputs)
        while not self._has_stopped:
            for number in self._coming:
                self.index += 1
                self._asked = number
                moved.add(number)
                if (source := sources[number]) is None:
                    source = sources[number] = iter(self.inputs[number])
                if (element := next(source, END)) is END:
                    self._has_stopped = True
                    self._note_end(number)
                    return
                last.key = lasts[number].key
                yield element
            self._choose()

    def _note_end(self, number: int) -> None:
        """Name the sources of the input that has ended, unless a mixture within it has done so."""
        scope, beneath = self._scope, self._stage.inputs[number].below(sliced_only=True)
        if not (scope.engine.ran_out or scope.naming.outer):
            first = scope.route.first_source + self._stage.first_sources[number]
            names = scope.plan.source_names[first:][: sum(one.is_leaf for one in beneath)]
            scope.engine.ran_out = " or ".join(names)

    def _choose(self) -> None:
        starts, names = [start for start, _ in self._phases], self._stage.branch_names
        number = max(bisect.bisect_right(starts, self.index), 1)
        _, weights = self._phases[number - 1]
        if gone := weights.keys() - set(names):
            raise DivergenceError(
                f"the lane has to make its batches again from before {sorted(gone)} left the "
                "mixture; restore the state with that source in it"
            )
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
        state = {"parents": given, "index": index, "stop": has_stopped}
        return state | {MARK: self._to_pass} if self._to_pass else state

    def _by_key(self, state: State) -> dict[Any, State]:
        return state["parents"] if self._kind is dict else dict(enumerate(state["parents"]))

    def carried(self, state: State) -> State:
        given = self._by_key(state := shapes.find(state, like=None))
        pairs = zip(self._keys, self.inputs, strict=True)
        own = given | {key: s.carried(given[key]) for key, s in pairs if given.get(key) is not None}
        return state | {"parents": own if self._kind is dict else list(own.values())}

    def enter(self, state: State) -> None:
        """A source that the state lacks has been added, and stays at its start."""
        given, self._to_pass = self._by_key(state), dict(state.get(MARK, {}))
        for key, source in zip(self._keys, self.inputs, strict=True):
            if given.get(key) is not None:
                source.enter(given[key])
            collections.deque(itertools.islice(source, self._to_pass.pop(key, 0)), maxlen=0)
        self._states = dict.fromkeys(self._keys) | (given if self._keeps_others else {})
        self._moved.update(range(len(self.inputs)))
        self.index, self._has_stopped = state["index"], state["stop"]
        self._coming, self._run, self._scope.engine.ran_out = iter(()), _FIRST_RUN, ""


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
