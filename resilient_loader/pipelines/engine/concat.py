"""Concat-then-split.

Rows are cut here if all features have one length, as have each element's vectors. On meeting any
other element, the row is begun again by grain's own iterator, from the elements that were read for
it. Both keep their state in that iterator's attributes.
"""

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from grain._src.python.dataset.transformations import packing_concat_then_split as grains

from resilient_loader.core.feed import END
from resilient_loader.pipelines.engine import timing
from resilient_loader.pipelines.engine.node import NodeIterator, State
from resilient_loader.pipelines.engine.packers import Packer
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.fast.bins import are_sizes
from resilient_loader.pipelines.plan.stages import Stage


class _Cut(NamedTuple):
    """A row that is still to be written. Of its first element it has the part from `first` on."""

    elements: list[dict[str, Any]]
    lengths: list[int]
    first: int


class _GivingAgain(NodeIterator):
    """First gives the elements of `again`, each with the state before it."""

    @functools.cached_property
    def again(self) -> collections.deque[tuple[State, Any]]:
        return collections.deque()

    def get_state(self) -> State:
        return self.again[0][0] if self.again else super().get_state()

    def __next__(self) -> Any:
        return self.again.popleft()[1] if self.again else super().__next__()

    def forget(self) -> None:
        """Another generator has read from its node."""
        self._elements = None


class Concat(Packer):
    reader: _GivingAgain

    def __init__(self, stage: Stage, scope: Scope, looks_back: bool) -> None:
        self._config = config = stage.node._config
        lengths, reading = config.length_struct, scope.reading
        is_even = (
            are_sizes(lengths) and len(set(lengths.values())) == 1 and not config.meta_features
        )
        self._cuts = is_even and reading.fast and not reading.traced
        super().__init__(stage, scope, scope.build(stage.inputs[0], self._cuts), _GivingAgain)
        self._steps, self._gives_cuts = self.iterator._arange, False

    def elements(self) -> Iterator[Any]:
        return self._cut_rows() if self._cuts else super().elements()

    def _cut_rows(self) -> Iterator[Any]:
        own, source = self.iterator, iter(self.inputs[0])
        while True:
            row: Any = None if own._packed_elements or own._stop_iteration else self._cut(source)
            if row is None:
                self.reader.forget()
                row, source = next(own, END), iter(self.inputs[0])
            elif row is not END and not self._gives_cuts:
                row = self._write([row])
            if row is END:
                return
            if self._observer:
                self._observer.blame_none()
            yield row

    def _cut(self, source: Iterator[Any]) -> Any:
        """The next row; END; or None, if grain's iterator is to make it."""
        own, node, room = self.iterator, self.inputs[0], len(self._steps)
        left_over, length_of = own._remainder_element, self._length_of
        start, first, elements, lengths = own._checkpoint(), 0, [], []
        if left_over is not None:
            first, stop = self._span_of(left_over)
            if stop <= first:
                return None
            if stop - first > room:
                return self._leaving(
                    start, _Cut([left_over.features], [room], first), left_over, stop
                )
            elements, lengths, room = [left_over.features], [stop - first], room - stop + first
        for element in source:
            if not (length := length_of(element)):
                # Those before it have fitted, so of their states grain keeps at most the first.
                fitted = elements[left_over is not None :]
                self.reader.again.extend((start.parent_state, one) for one in fitted)
                self.reader.again.append((node.state_before(), element))
                return None
            if length > room:
                break
            elements.append(element)
            lengths.append(length)
            room -= length
        else:
            own._stop_iteration, own._remainder_element = True, None
            own._state = start if elements else own._checkpoint()
            own._state.elements_from_buffer_after_checkpoint = int(bool(elements))
            return _Cut(elements, lengths, first) if elements else END
        rest = grains._CtsElement(parent_state=node.state_before(), features=element, slices={})
        if not room:
            return self._leaving(start, _Cut(elements, lengths, first), rest, 0)
        return self._leaving(
            start, _Cut([*elements, element], [*lengths, room], first), rest, length
        )

    def _leaving(self, start: Any, cut: _Cut, rest: Any, stop: int) -> _Cut:
        """Note that the element `rest` is left over up to `stop`, or all of it if that is zero."""
        used = cut.lengths[-1] + (cut.first if len(cut.lengths) == 1 else 0)
        slices = dict.fromkeys(
            self._config.length_struct, (used, stop) if stop else grains._EMPTY_SLICE
        )
        own, start.elements_from_buffer_after_checkpoint = self.iterator, 1
        own._state = start
        own._remainder_element = grains._CtsElement(
            parent_state=rest.parent_state, features=rest.features, slices=slices
        )
        return cut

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
        lengths = [length for cut in cuts for length in cut.lengths]
        numbers = itertools.chain.from_iterable(range(1, len(cut.lengths) + 1) for cut in cuts)
        segments = np.fromiter(numbers, np.int32, len(lengths)).repeat(lengths)
        positions = np.concatenate([steps[:length] for length in lengths])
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
        return dict(vars(self.iterator._state))

    def enter(self, state: State) -> None:
        """grain's iterator would keep the state that it is given, whose bookmark may be stale."""
        own, node = self.iterator, self.inputs[0]
        own._packed_elements.clear()
        own._remainder_element, own._stop_iteration = None, False
        self.reader.set_state(state["parent_state"])
        start = grains._CtsState(**{**state, "parent_state": node.state()})
        if start.has_remainder:
            if (element := next(self.reader, END)) is END:
                raise ValueError("the data ends before the document that the state has a part of")
            own._remainder_element = grains._CtsElement(
                parent_state=start.parent_state, features=element, slices=start.remainder_slices
            )
        own._state, rows = own._checkpoint(), self.elements()
        for _ in range(start.elements_from_buffer_after_checkpoint):
            next(rows)
