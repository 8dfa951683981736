"""An interleave, and `ParquetIterDataset` over several files, which is one."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import grain

from resilient_loader.core.feed import END
from resilient_loader.core.reading import note_location
from resilient_loader.errors import LoaderError
from resilient_loader.pipelines.engine import files
from resilient_loader.pipelines.engine.ahead import Ahead, SlowReads
from resilient_loader.pipelines.engine.node import Node, SourceNode, State
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.plan.stages import Stage
from resilient_loader.pipelines.sources.interleaving import Listing
from resilient_loader.state.marks import SHRINKING
from resilient_loader.state.parsing import CYCLE_KEY

_NUMBERS = "iterators_in_use_indices"


def of_tables(stage: Stage, scope: Scope, looks_back: bool) -> Node:
    return (files.Parquet if len(stage.paths) == 1 else Interleaver)(stage, scope, looks_back)


class Interleaver(SourceNode):
    """The node of an interleave. A slot that has ended gets the next dataset at its next turn."""

    can_look_back = True

    def __init__(self, stage: Stage, scope: Scope, looks_back: bool) -> None:
        super().__init__(stage, scope)
        self._looks_back = looks_back
        own, self._source = vars(stage.as_interleave()), scope.naming.source(stage)
        self._listing = Listing(own["_datasets"], self._source)
        self._ahead, self._depth = own["_iter_buffer_size"], own["_make_iter_buffer_size"]
        self._opener = own["_num_make_iter_threads"] and ThreadPoolExecutor(
            own["_num_make_iter_threads"], "grain-prefetch"
        )
        self._slow_reads = SlowReads() if scope.reading.fast else None
        self._opening: dict[int, Future[Node]] = {}
        self._size = size = min(int(own["_cycle_length"]), len(self._listing))
        self._slots: list[Node] = []  # opened when they are first needed
        self._numbers, self._ended = list(range(size)), [0] * size
        self._turn, self._next, self._futures = 0, size, {}  # type: ignore[var-annotated]
        self._before: State = None  # if a dataset has ended since an element was asked for
        scope.count(self)

    def elements(self) -> Iterator[Any]:
        self.start()
        slots, ended, size = self._slots, self._ended, len(self._slots)
        sources, last = list(map(iter, slots)), self.last
        try:
            while True:
                self._before = None
                while ended[turn := self._turn] or (element := next(sources[turn], END)) is END:
                    if not self._pass_turn(sources):
                        return
                    size = len(slots)
                self._turn = turn + 1 if turn + 1 < size else 0
                self.position += 1
                last.key = slots[turn].last.key
                yield element
        except Exception as error:
            note_location(error, source=self._source)
            raise

    def _pass_turn(self, sources: list[Iterator[Any]]) -> bool:
        """Go past a slot that gave nothing. Returns whether any slot may still give something."""
        turn, ended = self._turn, self._ended
        if self._looks_back and self._before is None:
            self._before = self._state(turn, back=not ended[turn], given=0)
        if ended[turn] and len(ended) > self._size:  # the cycle length has been lowered
            self._slots.pop(turn).close()
            del ended[turn], self._numbers[turn], sources[turn]
            self._turn = turn % len(ended)
        elif ended[turn] and self._next < len(self._listing):
            self._slots[turn].close()
            opening = self._opening.pop(self._next, None)
            self._slots[turn] = node = opening.result() if opening else self._open(self._next)
            if self._next in self._futures:
                node.enter(self._futures.pop(self._next))
            self._numbers[turn], self._next, ended[turn] = self._next, self._next + 1, 0
            sources[turn] = iter(node)
            self._open_ahead()
        elif all(ended):
            return False
        else:
            ended[turn], self._turn = 1, (turn + 1) % len(ended)
        return True

    def _open(self, count: int) -> Node:
        number, path = self._listing.entry(count)
        try:
            dataset = self._listing[count]
        except Exception as error:
            if not path or isinstance(error, LoaderError):
                raise
            dataset = files.Unmade(error)
        scope = self._scope.under(count).within(self._stage, dataset, number, path)
        top = scope.plan.top
        is_one_table = top.kind == "ParquetIterDataset" and len(top.paths) == 1
        if isinstance(dataset, grain.MapDataset) or is_one_table:  # these have their own threads
            return scope.build(top, self._looks_back)
        return Ahead(scope.build(top), scope, self._ahead, self._slow_reads)

    def _opened(self) -> list[Node]:
        self._slots = self._slots or list(map(self._open, self._numbers))
        return self._slots

    def start(self) -> None:
        for slot, has_ended in zip(self._opened(), self._ended, strict=True):
            if not has_ended:
                slot.start()
        self._open_ahead()

    def _open_ahead(self) -> None:
        if self._opener and not self._scope.observer.holds_threads:
            for count in range(self._next, min(self._next + self._depth, len(self._listing))):
                if count not in self._opening:
                    self._opening[count] = self._opener.submit(self._started, count)

    def _started(self, count: int) -> Node:
        (node := self._open(count)).start()
        return node

    def state(self) -> State:
        return self._state(self._turn, back=False, given=0)

    def state_before(self) -> State:
        return self._before or self._state((self._turn - 1) % len(self._slots), back=True, given=1)

    def _state(self, turn: int, *, back: bool, given: int) -> State:
        states = [slot.state() for slot in self._opened()]
        if back:
            states[turn] = self._slots[turn].state_before()
        self._contents = SHRINKING * (len(states) > self._size)
        state = {
            "next_index_in_cycle": turn,
            "next_index_in_datasets": self._next,
            "iterators_in_use_indices": self._numbers[:],
            "iterators_in_use_states": states,
            "exhausted": self._ended[:],
            "future_states": self._futures.copy(),
        }
        return self.marked(state, self._next, self.position - given)

    def carried(self, state: State) -> State:
        """A longer cycle opens more datasets at once. A shorter one waits for some to end."""
        state = super().carried(state)
        self._numbers, following = list(state[_NUMBERS]), state["next_index_in_datasets"]
        self._slots = list(map(self._open, self._numbers))
        states = [
            own and s.carried(own) for s, own in zip(self._slots, state[CYCLE_KEY], strict=True)
        ]
        added = range(following, len(self._listing))[: max(self._size - len(states), 0)]
        return state | {
            "next_index_in_datasets": following + len(added),
            _NUMBERS: [*self._numbers, *added],
            CYCLE_KEY: states + [None] * len(added),
            "exhausted": [0] * (len(states) + len(added)),  # a buffer in one may have more again
        }

    def enter(self, state: State) -> None:
        """Go to a state, and take on its count of slots."""
        self.unmarked(state)
        kept, self._slots = dict(zip(self._numbers, self._slots, strict=False)), []
        self._numbers, self._ended = list(state["iterators_in_use_indices"]), []
        inner = zip(
            self._numbers, state["iterators_in_use_states"], state["exhausted"], strict=True
        )
        for count, own, has_ended in inner:
            slot = self._entered(kept.pop(count, None) if own else None, count, own)
            # Under a repeat, grain's own interleave goes on saying that a slot has ended.
            if has_ended and own and next(iter(slot), END) is not END:
                slot.close()
                slot, has_ended = self._entered(None, count, own), 0
            self._slots.append(slot)
            self._ended.append(int(has_ended))
        self._turn, self._next = state["next_index_in_cycle"], state["next_index_in_datasets"]
        self._futures = dict(state.get("future_states", {}))
        self._close(list(kept.values()))

    def _entered(self, slot: Node | None, count: int, state: State) -> Node:
        slot = slot or self._open(count)
        if state:
            slot.enter(state)
        return slot

    def close(self) -> None:
        self._close(self._slots)
        if self._opener:
            self._opener.shutdown(wait=False)

    def _close(self, slots: list[Node]) -> None:
        while self._opening:
            self._opening.popitem()[1].add_done_callback(_close_opened)
        for slot in slots:
            slot.close()


def _close_opened(opening: "Future[Node]") -> None:
    with contextlib.suppress(Exception):
        opening.result().close()
