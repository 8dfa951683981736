"""Joins adjacent transforms into chains, whose calls map workers can make.

The lane keeps its own nodes, and with them its states, keys and skips. They are given a `Made` in
place of each element, from which they read what their functions have answered.
"""

import pickle
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from resilient_loader.core.map_workers import MapAnswer, MapRun
from resilient_loader.pipelines.engine.handout import Handout, Made
from resilient_loader.pipelines.engine.node import Last, Node
from resilient_loader.pipelines.engine.read_ahead import ReadAhead
from resilient_loader.pipelines.plan.stages import Stage
from resilient_loader.replay.hidden_state import NotYetWatched
from resilient_loader.transport.encoding import dumps_element
from resilient_loader.transport.exceptions import summary_of

if TYPE_CHECKING:
    from resilient_loader.pipelines.engine.scope import Scope


class ChainSteps:
    """What a chain does to an element. Nothing here moves a node of the lane.

    Attributes:
        key: The number of its last stage in the plan.
        reader: The node that reads by index, if the chain begins with that.
        is_one_for_one: Whether each element that enters gives one, so that counts can be foreseen.
    """

    def __init__(self, reader: Any, *, is_one_for_one: bool) -> None:
        self.key, self.reader, self.is_one_for_one = 0, reader, is_one_for_one
        self.nodes: list[Any] = []
        self.functions: list[Callable[..., Any]] = []
        self._gives: list[str] = []
        self._numberings: list[Callable[[int, int], int]] = []

    def add(self, node: Any, gives: str) -> None:
        self.nodes.append(node)
        self.functions.append(node.function)
        self._gives.append(gives)
        self._numberings += [node.number] if node.number else []
        self.is_one_for_one &= gives == "same"

    def numbers(self, place: int, ahead: int) -> tuple[int, ...]:
        return tuple([number(place, ahead) for number in self._numberings])

    def answer(self, run: MapRun, *, is_in_lane: bool = False) -> MapAnswer:
        began, cpu, problem = time.perf_counter(), time.process_time(), ""
        given = [request[0] for request in run.requests if request]
        read: Any = (
            self.reader.reading(given, is_in_lane=is_in_lane) if self.reader else pickle.loads
        )
        results: list[bytes | None] = [None] * len(run.requests)
        for at, request in ((at, one) for at, one in enumerate(run.requests) if one):
            try:
                element = read(request[0])
                is_filtered = element is None and self.reader
                # At once, since the next call may fill the same buffer.
                results[at] = dumps_element(
                    None if is_filtered else self._made(element, request[1])
                )
            except NotYetWatched:
                pass
            except Exception as error:
                problem = summary_of(error)
        return MapAnswer(results, time.perf_counter() - began, time.process_time() - cpu, problem)

    def _made(self, element: Any, numbers: tuple[int, ...], first: int = 0) -> tuple[int, Any]:
        for step in range(first, len(self.nodes)):
            node, function, gives = self.nodes[step], self.functions[step], self._gives[step]
            if gives == "more":
                pieces = function(element)
                made = (self._made(pieces[n], numbers, step + 1) for n in range(len(pieces)))
                return step, list(map(dumps_element, made))
            if gives == "fewer":
                if not function(element):
                    return step, None
            elif node.number:
                element, numbers = function(element, numbers[0]), numbers[1:]
            elif element is not None or node.takes_none:
                element = function(element)
        return len(self.nodes), element


class Chain(Node):
    """Stands above a chain's last node, and takes the results out."""

    can_look_back = True

    def __init__(self, first: Node, steps: ChainSteps, handout: Handout | None) -> None:
        self.inputs, self.steps, self._handout = [first], steps, handout
        self._answering: list[Callable[..., Any]] = []

    @property
    def last(self) -> Last:
        return self.inputs[0].last

    def add(self, node: Any, gives: str) -> None:
        node.inputs, self.inputs, step = self.inputs, [node], len(self.steps.nodes)
        self.steps.add(node, gives)
        if self._handout:
            node.function = _answering(node.function, step, gives, self._handout)
            self._answering.append(node.function)

    def elements(self) -> Iterator[Any]:
        if (handout := self._handout) is None:
            return iter(self.inputs[0])
        handout.time_again_if_due()
        # Once any was handed out, a flat map may still hold pieces that were made elsewhere.
        is_on = handout.has_handed_out or not handout.is_over
        functions = self._answering if is_on else self.steps.functions
        for node, function in zip(self.steps.nodes, functions, strict=True):
            node.function = function
        if is_on:
            return (one[1] if type(one) is Made else one for one in self.inputs[0])
        return iter(self.inputs[0])


def _answering(
    function: Callable[..., Any], step: int, gives: str, handout: Handout
) -> Callable[..., Any]:
    def call(element: Any, *number: int) -> Any:
        if type(element) is Made:
            if gives == "same":
                return element
            if gives == "fewer":
                return element[0] != step
            return [Made(pickle.loads(piece)) for piece in element[1]]
        if not handout.is_timing:
            return function(element, *number)
        began = time.perf_counter()
        result = function(element, *number)
        handout.seconds += time.perf_counter() - began
        return result

    return call


def joined(node: Any, stage: Stage, scope: "Scope") -> Node:
    """A new node, or the chain that it has become the last of."""
    is_reader = getattr(node, "can_read_elsewhere", False)
    if not (is_reader or hasattr(node, "takes_none")):
        return node  # type: ignore[no-any-return]
    chain = None if is_reader else node.inputs[0]
    is_counted = stage.row.is_replaceable and stage.row.gives == "same"
    if not isinstance(chain, Chain) or (is_counted and not chain.steps.is_one_for_one):
        gives = {one.row.gives for one in stage.below()} if is_reader else set()
        steps = ChainSteps(node if is_reader else None, is_one_for_one=gives <= {"same", "batches"})
        workers = scope.reading.map_workers
        handout = Handout(steps, workers, scope) if workers else None
        first = node if is_reader else node.inputs[0]
        if is_reader:
            node.handout = handout
        elif handout:
            first = ReadAhead(first, handout, scope)
        chain = Chain(first, steps, handout)
    else:
        del scope.engine.chains[chain.steps.key]  # another branch may end at that stage
    if not is_reader:
        chain.add(node, stage.row.gives)
    chain.steps.key = scope.plan.own.index(stage)
    scope.engine.chains[chain.steps.key] = chain.steps
    return chain
