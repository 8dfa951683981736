"""What every node does.

A node takes an element from its input only when grain's stage would, so user code runs in grain's
order. It keeps its place in attributes, which are up to date at each `yield`. So its state is
worked out only when it is asked for, and a new generator goes on where the last one stopped.
Beside each element goes its key, which `state/keys.py` describes.
"""

import collections
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import grain

from resilient_loader.core.positions import PLACE_BITS
from resilient_loader.pipelines.engine import timing
from resilient_loader.pipelines.engine.ledger import ClosedSource, Ledger
from resilient_loader.pipelines.plan.stages import Stage
from resilient_loader.pipelines.sources import contents
from resilient_loader.state import shapes
from resilient_loader.state.keys import JOINED, NO_KEYS, Key, Lookup, Name
from resilient_loader.state.marks import MARK, Cursor, cursor_of
from resilient_loader.stats import OVERHEAD

if TYPE_CHECKING:
    from resilient_loader.pipelines.engine.scope import Scope

State = Any
"""grain's state of a stage. Nobody changes one, so nodes may keep them and share them."""


class Last:
    """Holds the key of the element that a node gave last. Nodes that keep keys share one."""

    __slots__ = ("key",)

    def __init__(self) -> None:
        self.key: Key = JOINED, ()


class Node:
    """One stage of a running lane. By default it hands everything on to its first input.

    Attributes:
        name: Its row in `stats().stages`.
        can_look_back: Whether it has its own `state_before`. Any other node is given one.
    """

    name, can_look_back = OVERHEAD, False
    inputs: Sequence["Node"] = ()

    def __iter__(self) -> Iterator[Any]:
        elements = self.elements()
        return elements if timing.sample is None else timing.timed(self.name, elements)

    def elements(self) -> Iterator[Any]:
        """Yield the elements from here to the end. After an exception, a node is not used again."""
        return iter(self.inputs[0])

    def state(self) -> State:
        return self.inputs[0].state()

    def state_before(self) -> State:
        """The node's state before it was last asked for an element. A packer saves that."""
        return self.inputs[0].state_before()

    def enter(self, state: State) -> None:
        """Go to a state. Generators from before are not used again."""
        self.inputs[0].enter(state)

    def carried(self, state: State) -> State:
        """A state for a new node: empty buffers, and the sources where `state` has them.

        `state` may be of other stages, as far as they are buffers or only count.
        """
        return self.inputs[0].carried(state)

    @functools.cached_property
    def last(self) -> Last:
        """A node that has several inputs, holds elements or joins them sets one of its own."""
        return self.inputs[0].last

    def start(self) -> None:
        """Begin to read ahead, since elements will soon be wanted."""
        for one in self.inputs:
            one.start()

    def close(self) -> None:
        for one in self.inputs:
            one.close()


class SourceNode(Node):
    """A node at which records enter. `position` rises by one for each, and is what is counted.

    A place is a record's index, or its row. `base` makes it unique within an interleave.
    """

    position = counted = base = _rewound = 0
    is_of_records, _contents = True, ""
    length = 0  # its count of places, if that is known
    is_of_several = False  # whether its places differ in their sources, or hold several records

    def __init__(self, stage: Stage, scope: "Scope") -> None:
        self._stage, self._scope, self.last = stage, scope, Last()
        self._name: Name | None = None
        self._rewinds: collections.deque[tuple[int, int]] = collections.deque()
        self._label, self.is_beneath_opaque = 0, scope.route.is_opaque
        self._is_marked, self.first_source = not scope.route.is_hidden, scope.route.first_source

    @property
    def contents(self) -> str:
        """The digest of its file, as it has found it or else as the position has it."""
        return self.contents_in(self._scope.route.now()[0])

    def contents_in(self, name: Name) -> str:
        return self._contents or self._scope.reading.contents.get(name, "")

    def note_file(self, path: str) -> None:
        """Check that a file which is being opened still has what was delivered from it."""
        if path and not self._contents:
            contents.check_file(path, self.contents)
            self.note_contents(contents.of_file(path))

    def note_contents(self, found: str) -> None:
        self._contents = found
        if self._name is not None:
            self._scope.engine.ledger.note_pass(self, *self._scope.route.now())

    @property
    def stream(self) -> Stage:
        """The source's stage, or the lane's interleave that it lies in."""
        naming, stage = self._scope.naming, self._stage
        while naming.outer:
            naming, stage, _ = naming.outer
        return stage

    @functools.cached_property
    def branch(self) -> str:
        return "/".join(step for step in self._scope.route.steps if isinstance(step, str))

    def marked(self, state: dict[str, Any], place: int, total: int = 0) -> State:
        """Add its cursor to a new dict."""
        if self._is_marked:
            scope = self._scope
            name = scope.route.now()[0]
            found = self.contents_in(name) if place else ""
            # An interleave counts for all of its datasets.
            state[MARK] = [name, place, 0 if scope.naming.outer else total, found, state.get(MARK)]
        return state

    def unmarked(self, state: State) -> tuple[State, Cursor | None]:
        """Take the cursor out of a state that it enters, and go on with the count in that."""
        if (cursor := cursor_of(state)) is None:
            return state, None
        self.position = max(self.position, cursor.total or 0)
        state = {name: value for name, value in state.items() if name != MARK}
        return state if cursor.inner is None else {**state, MARK: cursor.inner}, cursor

    def carried(self, state: State) -> State:
        return shapes.find(state, like=None)

    @property
    def label(self) -> int:
        """The number of the pass that it is in."""
        name, epoch = self._scope.route.now()
        if name != self._name:
            self._name, self._label = name, self._scope.engine.ledger.note_pass(self, name, epoch)
        return self._label

    def is_in(self, name: Name) -> bool:
        return name == self._name

    @functools.cached_property
    def lookup(self) -> Lookup:
        return Lookup(problem=NO_KEYS.format(self._stage.name))

    def close(self) -> None:
        if self._name is None or not self._scope.naming.outer:
            return
        naming, observer = self._scope.naming, self._scope.observer
        stand_in = ClosedSource(
            self.contents_in(self._name),
            self.lookup,
            naming.source(self._stage),
            getattr(self, "path", naming.path),
            self.is_of_records,
            self.is_beneath_opaque,
            self.length,
        )
        # To skip a record needs its exact name, which only the node can give.
        may_skip, self._name = observer.alone or observer.is_active, None
        self._scope.engine.ledger.note_closed(self._label, None if may_skip else stand_in)

    def text(self, place: int) -> str:
        """A place as messages and skips show it; "" if it is not that of one record."""
        raise NotImplementedError

    def location(self, place: int) -> dict[str, Any]:
        """The fields of an `ErrorLocation`, for an error of a later stage on that record."""
        raise NotImplementedError

    def reached(self) -> tuple[int, int]:
        return self._rewound, self.position

    def rewind(self, position: int) -> None:
        """Go back to an earlier position.

        What it had given is counted later, since a chain above it may not have come so far.
        """
        if not self._scope.naming.outer:
            self._rewinds.append((self.position, position))
            self._rewound += 1
        self.position = position

    def count_to(self, counts: list[int], reached: tuple[int, int]) -> None:
        while self._rewound - len(self._rewinds) < reached[0]:
            end, start = self._rewinds.popleft()
            if end > self.counted:
                self.count(counts, end)
            self.counted = start
        if reached[1] > self.counted:
            self.count(counts, reached[1])

    def count(self, counts: list[int], position: int) -> None:
        """Add what it has given since the last call."""
        counts[self.first_source] += position - self.counted
        self.counted = position


class Unread(Node):
    """In a map worker, stands for a stage that only the lane runs."""

    def state(self) -> State:
        return {}


class Replaceable(Node):
    """A stage that a lane may gain or lose at a restart: a buffer, or a map that counts."""

    def carried(self, state: State) -> State:
        own = self.state()
        old, key = shapes.find(state, like=own), shapes.parent_key(own)
        if not shapes.is_like(old, own):
            return {**own, key: self.inputs[0].carried(state)}
        return {**own, **self.counters(old), key: self.inputs[0].carried(old[key])}

    def counters(self, old: State) -> dict[str, int]:
        """The counters that it takes from the stage that it replaces, so that no seed repeats."""
        return {}


class Buffer(Replaceable):
    """A stage whose state has its input before elements that it has given.

    That state has a digest of keys, by which a restore can tell that it has read the same ones.
    """

    def __init__(self, scope: "Scope") -> None:
        self.last, self._route = Last(), scope.route
        self._ledger = scope.engine.ledger
        self._ledger.has_buffers = True

    def marked(self, state: dict[str, Any], digest: int) -> State:
        if not (self._route.is_hidden or self._ledger.has_lost_a_count):
            state[MARK] = digest
        return state

    def pass_over(self, keys: Iterable[Key]) -> None:
        """Note the elements that it had given before the state that it enters."""
        if not self._route.is_opaque:
            self._ledger.passed_over.extend(keys)


class Record(NamedTuple):
    """One record of a source. `piece` says which of its parts, after each flat map.

    `epoch` is that of any repeat that it has come through, which gives each place again.
    """

    source: SourceNode
    place: int
    piece: tuple[int, ...] = ()
    epoch: int = 0

    @classmethod
    def of(cls, key: Key, ledger: Ledger) -> "Record | None":
        """The record of a key. None unless the element is one record, or a piece of one."""
        if (found := ledger.record_of(key)) is None:
            return None
        own, place, pieces = found
        return cls(own.source, place, pieces, own.epoch)

    @property
    def unique_place(self) -> int:
        return (self.epoch << 4 * PLACE_BITS) + self.source.base + self.place

    @property
    def text(self) -> str:
        text = self.source.text(self.place)
        return text and "".join(f"piece {number} of " for number in self.piece) + text


class LookingBack(Node):
    """Gives a node a `state_before`, by asking for its state at every element."""

    can_look_back = True

    def __init__(self, node: Node) -> None:
        self.inputs, self._before = [node], None

    def elements(self) -> Iterator[Any]:
        state = self.inputs[0].state
        self._before = state()
        for element in self.inputs[0]:
            yield element
            self._before = state()

    def state_before(self) -> State:
        return self._before


class NodeIterator(grain.DatasetIterator):  # type: ignore[misc]
    """A node as one of grain's iterators, for the worker and for stages that have no node."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self.node = node
        self._elements: Iterator[Any] | None = None
        self._sample = timing.sample

    def __next__(self) -> Any:
        if self._elements is None or self._sample is not timing.sample:
            self._elements, self._sample = iter(self.node), timing.sample
        try:
            return next(self._elements)
        except BaseException:
            self._elements = None  # a stream may go on after an end
            raise

    def get_state(self) -> State:
        return self.node.state()

    def set_state(self, state: State) -> None:
        self._elements = None
        self.node.enter(state)

    def close(self) -> None:
        self.node.close()
