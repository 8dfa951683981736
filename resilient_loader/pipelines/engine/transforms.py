"""Maps, filters and flat maps: the stages that call a function on each element."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from resilient_loader.pipelines.engine.drops import Drops
from resilient_loader.pipelines.engine.node import Buffer, Node, Replaceable, State
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.fast.generators import Resettable
from resilient_loader.pipelines.plan import internals as g
from resilient_loader.pipelines.plan.stages import Stage
from resilient_loader.state.keys import TOKENS, Key, part

Numbering = Callable[[int, int], int]
"""Takes an element's place in its source, and how many are to come before it."""

_OTHER_PIECES = (
    "A flat map now cuts a record into another count of pieces than those that were being "
    "delivered. Nothing says how they correspond, so all of such a record comes again."
)


class Transform(Node):
    """A map, or a filter. `function` and `source` stand in for the stage's own, if given.

    With a `number`, the function is also given what that says of the element.
    """

    can_look_back = True

    def __init__(
        self,
        stage: Stage,
        scope: Scope,
        looks_back: bool,
        function: Callable[..., Any] | None = None,
        source: Node | None = None,
        number: Numbering | None = None,
    ) -> None:
        self.inputs = [source or scope.build(stage.inputs[0], looks_back)]
        self.function, self.takes_none = function or stage.function, source is not None
        self.number = number
        self._drops, self._looks_back = Drops(stage, scope), looks_back
        self._check = None
        if stage.row.gives == "fewer":
            self._check = g.filter_check(
                f"Filter({getattr(self.function, '__name__', '')})", scope.options
            )
        self._before: list[State] = []  # its state before, if an element has been left out since

    def elements(self) -> Iterator[Any]:
        source, check, takes_none = self.inputs[0], self._check, self.takes_none
        function = self._call if self.number else self.function
        drops, dropped, before = self._drops, self._drops.places, self._before
        streak = drops.streak
        before.clear()
        for element in source:
            try:
                if dropped and drops.has(source.last.key):
                    passes = False
                elif check:
                    passes = function(element)
                else:
                    passes = True
                    if element is not None or takes_none:
                        element = function(element)
            except Exception as error:
                if not drops.drop(error, source.last.key):
                    raise
                passes = False
            if check:
                check(passes)
            if passes:
                if streak.left_out:
                    streak.left_out = 0
                yield element
                if before:
                    before.clear()
            else:
                self._leave_out()

    def _call(self, element: Any) -> Any:
        assert self.number is not None
        return self.function(element, self.number(self.last.key[1], 0))

    def _leave_out(self) -> None:
        if self._looks_back and not self._before:
            self._before.append(self.state_before())

    def state_before(self) -> State:
        return self._before[0] if self._before else self.inputs[0].state_before()


class CountingMap(Transform, Replaceable):
    """`map_with_index` and `random_map`, whose function is also given the count of elements."""

    def __init__(self, stage: Stage, scope: Scope, looks_back: bool) -> None:
        super().__init__(stage, scope, looks_back, self._counted, number=self._count_of)
        self._own, self.takes_none, self._lane = stage.function, True, scope.naming.share
        self._random = (
            Resettable(np.random.Philox(stage.seed)) if stage.kind.startswith("Random") else None
        )
        self._key = "index_for_rng" if self._random else "counter"
        self._count, self._has_ended = 0, False

    def _count_of(self, place: int, ahead: int) -> int:
        return self._count + ahead

    def _counted(self, element: Any, count: int) -> Any:
        if element is not None and (random := self._random):
            random.counter[3] = self._lane[0] + count * self._lane[1]
            return self._own(element, random.reset())
        return None if element is None else self._own(count, element)

    def _call(self, element: Any) -> Any:
        element = self.function(element, self._count)
        self._count += 1
        return element

    def _leave_out(self) -> None:
        """A record that is dropped uses its number up, or the next one might fail by it too."""
        self._count += 1
        super()._leave_out()

    def elements(self) -> Iterator[Any]:
        self._has_ended = False
        yield from super().elements()
        self._has_ended = True

    def state(self) -> State:
        return {"parent": super().state(), self._key: self._count}

    def state_before(self) -> State:
        if self._before:
            return self._before[0]
        return {"parent": super().state_before(), self._key: self._count - (not self._has_ended)}

    def enter(self, state: State) -> None:
        super().enter(state["parent"])
        self._count = state[self._key]

    def counters(self, old: State) -> dict[str, int]:
        return {self._key: old[self._key]}


class FlatMap(Buffer):
    can_look_back, takes_none, number = True, True, None

    def __init__(self, stage: Stage, scope: Scope, looks_back: bool) -> None:
        super().__init__(scope)
        self.inputs = [scope.build(stage.inputs[0])]
        self._notify = scope.reading.notify
        self.function, self._drops = stage.function.flat_map, Drops(stage, scope)
        # With other streams beside it, to drop a record at its source would move their turns.
        is_alone = not scope.naming.outer and sum(one.is_stream for one in scope.plan.own) == 1
        self._observer = None if is_alone else scope.observer
        self._start, self._next = self.inputs[0].state(), 0
        self._pieces: Sequence[Any] = ()
        self._key: Any = None  # of the element that is being taken apart
        self._before: tuple[Any, ...] | None = None  # if that has changed since it was last asked

    def elements(self) -> Iterator[Any]:
        source, observer = iter(self.inputs[0]), self._observer
        while True:
            self._before = None
            while self._next >= len(self._pieces):
                self._before = self._before or self._place()
                if not self._split(source):
                    return
            self.last.key = self._key_of(self._next)
            self._next += 1
            if observer:
                observer.blame_none()
            yield self._pieces[self._next - 1]

    def _split(self, source: Iterator[Any]) -> bool:
        """Take the next element apart, unless there is none."""
        node, drops = self.inputs[0], self._drops
        self._start, self._key = node.state(), None
        for element in source:
            self._next, self._pieces, self._key = 0, (), node.last.key
            try:
                if not (drops.places and drops.has(self._key)):
                    self._pieces, drops.streak.left_out = self.function(element), 0
            except Exception as error:
                if not drops.drop(error, self._key):
                    raise
            if parts := self._ledger.left_out.parts:
                self._check_count(parts.get(self._key, {}).keys() - {TOKENS, len(self._pieces)})
            return True
        return False

    def state(self) -> State:
        return self._state(*self._place())

    def state_before(self) -> State:
        return self._state(*self._before or self._place(back=1))

    def _place(self, back: int = 0) -> tuple[Any, ...]:
        return self._start, self._next - back, self._key, len(self._pieces)

    def _state(self, start: State, given: int, key: Key | None, pieces: int) -> State:
        digest = hash((key, pieces)) if key and given else 0
        return self.marked({"parent": start, "next_index_in_buffer": given}, digest)

    def enter(self, state: State) -> None:
        (node,), given = self.inputs, state["next_index_in_buffer"]
        node.enter(state["parent"])
        self._start, self._next, self._pieces = node.state(), 0, ()
        if given and self._split(iter(node)):
            self._next = given
            self.pass_over(map(self._key_of, range(min(given, len(self._pieces)))))

    def _check_count(self, other_counts: set[int]) -> None:
        if other_counts:
            self._notify("other pieces", _OTHER_PIECES)

    def _key_of(self, number: int) -> Key:
        pieces = len(self._pieces)
        return part(self._key, pieces, number, number + 1) if pieces > 1 else self._key
