"""Concat-then-split.

Rows are cut here if all features have one length, as have each element's vectors. On meeting any
other element, or the end, the row is begun again by grain's own iterator, from the elements that
were read for it. That has the state until it has no row left to give.
"""

import collections
import copy
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from grain._src.python.dataset.transformations import packing_concat_then_split as grains

from resilient_loader.core.adapter import OtherRecords
from resilient_loader.core.feed import END
from resilient_loader.pipelines.engine import timing
from resilient_loader.pipelines.engine.node import Node, NodeIterator, State
from resilient_loader.pipelines.engine.packers import Packer, input_of
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.fast.bins import are_sizes
from resilient_loader.pipelines.plan.stages import Stage
from resilient_loader.state.keys import FIRST_TOKEN, JOINED, PAST_TOKENS, TOKENS, Key, packed, part

_KEPT_RAMPS = 4096


class _Cut(NamedTuple):
    """A row that is still to be written. Of its first element it has the part from `first` on."""

    elements: list[dict[str, Any]]
    lengths: list[int]
    first: int


_Rest = tuple[State, Any, Key, int, int]
"""What a row leaves over: the state before an element, that, its key, its used and all tokens."""


class _GivingAgain(NodeIterator):
    """First gives the elements of `again`, each with the state before it and its key.

    `keys` has those of the elements that it has given, by the identity of a copy.
    """

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.again: collections.deque[tuple[State, Any, Key]] = collections.deque()
        self.keys: dict[int, Key] = {}

    def get_state(self) -> State:
        return self.again[0][0] if self.again else super().get_state()

    def __next__(self) -> Any:
        if self.again:
            _, element, key = self.again.popleft()
        else:
            element, key = super().__next__(), self.node.last.key
        if element is END:
            raise StopIteration
        self.keys[id(element := copy.copy(element))] = key
        return element

    def forget(self) -> None:
        """Another generator has read from its node."""
        self._elements = None


class Concat(Packer):
    name = "ConcatThenSplit"

    def __init__(self, stage: Stage, scope: Scope, looks_back: bool) -> None:
        self._config = config = stage.node._config
        lengths = config.length_struct
        is_even = are_sizes(lengths) and len(set(lengths.values())) == 1
        self._cuts = is_even and scope.reading.fast and not config.meta_features
        self._reader = _GivingAgain(
            input_of(stage, scope, lengths, config.meta_features, looks_back=self._cuts)
        )
        super().__init__(copy.copy(stage.node), scope, self._reader)
        self._steps, self._gives_cuts = self._iterator._arange, False
        self._iterator._pack_elements = self._pack
        steps = self._steps.data
        self._ramp = functools.lru_cache(_KEPT_RAMPS)(lambda length: steps[:length])
        # While rows are cut here: what the last one began with, and what it has left over.
        self._start: _Rest | None = None
        self._rest: _Rest | None = None

    def _pack(self, parts: list[Any]) -> tuple[Any, Key]:
        """Make a row and its key for grain's iterator, which hands both on as they are."""
        row = type(self._iterator)._pack_elements(self._iterator, parts)
        config = self._config
        name = max(config.length_struct, key=config.length_struct.get)
        lengths = [(np.shape(one.get_sliced_features(name)) or (1,))[0] for one in parts]
        _, keys = _key_of_row(parts, self._reader.keys)
        return row, packed(keys, lengths, config.length_struct[name])

    def elements(self) -> Iterator[Any]:
        own, keys = self._iterator, self._reader.keys
        while True:
            if self._start or self._take_over():
                yield from self._cut_rows()
            self._reader.forget()
            row, self.last.key = next(own, (END, self.last.key))
            if row is END:
                return
            for done in keys.keys() - {id(getattr(own._remainder_element, "features", None))}:
                del keys[done]
            self._observer.blame_none()
            yield row

    def _take_over(self) -> bool:
        """Take over from grain's iterator, if what that has left over can be cut here."""
        own, self._rest = self._iterator, None
        if not self._cuts or own._packed_elements or own._stop_iteration:
            return False
        if (rest := own._remainder_element) is not None:
            used, length = self._span_of(rest)
            if length <= used:
                return False
            key = self._reader.keys[id(rest.features)]
            self._rest = rest.parent_state, rest.features, key, used, length
        return True

    def _cut_rows(self) -> Iterator[Any]:
        """Yield rows that are cut here, until grain's iterator has to make the next one."""
        (node,), size, length_of = self.inputs, len(self._steps), self._length_of
        source, theirs, last = iter(node), node.last, self.last
        element: Any
        while True:
            start = self._rest or (node.state(), None, last.key, 0, 0)
            state, element, key, first, length = start
            begin, room = (first,) if first else FIRST_TOKEN, size - length + first
            if room < 0:
                elements = [element]
                lengths = [size]
                keys = [part(key, TOKENS, begin, (first + size,))]
                self._rest = state, element, key, first + size, length
            else:
                elements, lengths, keys = [], [], []
                if length:
                    elements, lengths = [element], [length - first]
                    keys = [part(key, TOKENS, begin, PAST_TOKENS) if first else key]
                for element in source:
                    if not 0 < (length := length_of(element)) <= room:
                        break
                    elements.append(element)
                    lengths.append(length)
                    keys.append(theirs.key)
                    room -= length
                else:
                    element, length = END, 0
                if not length:
                    self._hand_back(start, list(zip(elements, keys, strict=True)), element)
                    return
                self._rest = node.state_before(), element, theirs.key, room, length
                if room:
                    elements.append(element)
                    lengths.append(room)
                    keys.append(part(theirs.key, TOKENS, FIRST_TOKEN, (room,)))
            self._start, last.key = start, packed(keys, lengths, size)
            cut = _Cut(elements, lengths, first)
            self._observer.blame_none()
            yield cut if self._gives_cuts else self._write([cut])

    def _hand_back(self, start: _Rest, fitted: list[tuple[Any, Key]], element: Any) -> None:
        """grain's iterator is to begin this row again, and `element` is the last that was read."""
        (state, rest, key, used, length), (node,) = start, self.inputs
        self._start, self._iterator._remainder_element = None, None
        if length:
            self._reader.keys[id(rest)] = key
            self._iterator._remainder_element = grains._CtsElement(
                parent_state=state, features=rest, slices=self._slices(used, length)
            )
        # Of the states before those that have fitted, grain keeps at most the first.
        self._reader.again.extend((state, *one) for one in fitted[bool(length) :])
        self._reader.again.append((node.state_before(), element, node.last.key))

    def _slices(self, used: int, length: int) -> dict[str, tuple[int, int]]:
        return dict.fromkeys(
            self._config.length_struct, (used, length) if used else grains._EMPTY_SLICE
        )

    @functools.cached_property
    def _length_of(self) -> Callable[[Any], int]:
        """Gives the length of all of an element's features; zero if it is not covered."""
        name, *others = self._config.length_struct
        count = 1 + len(others)
        whole = 0 if self._config.split_full_length_features else len(self._steps)

        def length_of(element: Any) -> int:
            if type(element) is not dict or len(element) != count:
                return 0
            if type(value := element.get(name)) is not np.ndarray or value.ndim != 1:
                return 0
            for other in others:
                if type(own := element.get(other)) is not np.ndarray or own.shape != value.shape:
                    return 0
            return 0 if (length := len(value)) == whole else length

        return length_of

    def _span_of(self, left_over: Any) -> tuple[int, int]:
        """What remains of an element that was split; an empty span if that is not covered."""
        length = self._length_of(left_over.features)
        span, *others = map(left_over.slices.get, self._config.length_struct)
        if type(span) is not tuple or others.count(span) < len(others):
            return 0, 0
        if span == grains._EMPTY_SLICE:
            return 0, length
        return span if span[0] >= 0 and span[1] == length else (0, 0)

    def _write(self, cuts: list[_Cut], casting: Any = "unsafe") -> dict[str, Any]:
        """These rows, end to end. Only the last may be short, and is padded."""
        config, steps, row = self._config, self._steps, {}
        lengths, numbers = [], list[int]()
        for cut in cuts:
            lengths += cut.lengths
            numbers += range(1, len(cut.lengths) + 1)
        segments = np.array(numbers, np.int32).repeat(lengths)
        positions = np.frombuffer(bytearray().join(map(self._ramp, lengths)), steps.dtype)
        for number, name in enumerate(config.length_struct):
            parts, feature = [], operator.itemgetter(name)
            for elements, own, first in cuts:
                parts.append(elements[0][name][first : first + own[0]])
                if len(elements) > 1:
                    parts += map(feature, elements[1:-1])
                    parts.append(elements[-1][name][: own[-1]])
            values = np.concatenate(parts, dtype=parts[0].dtype, casting=casting)
            if name in config.bos_features:
                values[positions == 0] = config.bos_token_id
            leaves = [
                values,
                *(map(np.copy, (segments, positions)) if number else (segments, positions)),
            ]
            if missing := len(cuts) * len(steps) - len(values):
                leaves = [
                    np.concatenate([a, np.zeros(missing, a.dtype)], dtype=a.dtype) for a in leaves
                ]
            row[name], row[f"{name}_segment_ids"], row[f"{name}_positions"] = leaves
        return row

    def join_rows_for(self, join: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
        """Leave the writing of rows to the function that is returned, which batches as `join`."""
        self._gives_cuts = True

        def join_rows(rows: list[Any]) -> Any:
            if len(rows) > 1 and all(type(row) is _Cut for row in rows):
                try:
                    flat = self._write(rows, casting="no")
                except TypeError:  # each row has the dtype of its own first element
                    flat = {}
                if flat and all(a.dtype.isnative and a.dtype.kind in "biuf" for a in flat.values()):
                    return {name: flat[name].reshape(len(rows), -1) for name in sorted(flat)}
            return join([self._write([row]) if type(row) is _Cut else row for row in rows])

        return functools.partial(timing.maybe_call, self.name, join_rows)

    def state(self) -> State:
        state = dict(vars(self._iterator._state))
        if self._start:
            state["parent_state"], _, _, used, length = self._start
            state["remainder_slices"] = self._slices(used, length)
            state["elements_from_buffer_after_checkpoint"] = 1
        has_given = state["elements_from_buffer_after_checkpoint"]
        return self.marked(state, hash(self.last.key) if has_given else 0)

    def enter(self, state: State) -> None:
        """grain's iterator would keep the state that it is given, whose bookmark may be stale."""
        own, node = self._iterator, self.inputs[0]
        own._packed_elements.clear()
        own._remainder_element, own._stop_iteration, self._start = None, False, None
        self._reader.set_state(state["parent_state"])
        start = grains._CtsState(
            parent_state=node.state(),
            remainder_slices=state["remainder_slices"],
            elements_from_buffer_after_checkpoint=state["elements_from_buffer_after_checkpoint"],
        )
        if start.has_remainder:
            if (element := next(self._reader, END)) is END:
                raise OtherRecords
            own._remainder_element = grains._CtsElement(
                parent_state=start.parent_state, features=element, slices=start.remainder_slices
            )
            used = {name: (0, span[0]) for name, span in start.remainder_slices.items()}
            first = dataclasses.replace(own._remainder_element, slices=used)
            self.pass_over([_key_of_row([first], self._reader.keys)])
        own._state = own._checkpoint()
        rows = itertools.islice(self.elements(), start.elements_from_buffer_after_checkpoint)
        self.pass_over([self.last.key for _ in rows])


def _key_of_row(parts: list[Any], keys: dict[int, Key]) -> Key:
    """The key of a row that grain's iterator has made of these parts."""
    found = []
    for one in parts:
        key, names = keys[id(one.features)], sorted(one.slices)
        if any(span != grains._EMPTY_SLICE for span in one.slices.values()):
            starts, stops = zip(*map(one.slices.get, names), strict=True)
            lengths = tuple((np.shape(one.features[name]) or (1,))[0] for name in names)
            start, stop = (ends[: 1 if len(set(ends)) == 1 else None] for ends in (starts, stops))
            stop = PAST_TOKENS if stops == lengths else stop
            key = part(key, TOKENS, start if any(start) else FIRST_TOKEN, stop)
        found.append(key)
    return JOINED, tuple(found)
