"""Decides whether a chain is worth handing out, and keeps its runs on their way, in order.

The lane makes the first elements itself. That shows what they cost, and whether the code keeps
state. It also makes any element that has raised in a map worker, and a run that has cost two of
them. So errors, crashes and skips take the same course as without map workers.
"""

import collections
import contextlib
import dataclasses
import itertools
import pickle
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from resilient_loader.core.map_workers import KEEPS_STATE, MapAnswer, MapRun, MapWorkers, Request
from resilient_loader.pipelines.engine import timing
from resilient_loader.stats import MAP_WORKERS

if TYPE_CHECKING:
    from resilient_loader.pipelines.engine.chains import ChainSteps
    from resilient_loader.pipelines.engine.scope import Scope

_LEAST_TIMED, _ENOUGH_TIMED, _ENOUGH_SECONDS = 10, 200, 0.3
_WORTH_SECONDS, _SECONDS_A_BYTE = 50e-6, 0.5e-9  # about twice what handing an element out costs
_RUN_CPU_SECONDS, _RUN_SECONDS, _RUN_BYTES, _LONGEST_RUN = 0.02, 0.25, 4 << 20, 1024
_AHEAD_SECONDS, _AHEAD_BYTES = 1.0, 128 << 20  # enough to work on while one record is slow
_MOST_HELPED = 3  # With more map workers, the lane's time is better spent on feeding them.
_MOST_FAILURES, _MOST_CHEAP_RUNS, _MOST_LOST_RUNS = 50, 10, 3  # in a row
_READING_SECONDS = 0.02  # that reading ahead may hold an element up
_REST_SECONDS, _LONGEST_REST_SECONDS = 20.0, 3600.0  # until a chain that is off is timed again

_RESTING = "It does without its map workers for a while"
_Item = tuple[Request | None, Any]
Reading = Callable[[], tuple[int | bytes | None, int, Any] | None]
"""Gives the next element's index or pickle, its place, and a note; None if there is none now."""


class Made(tuple[int, Any]):
    """Goes through a chain's nodes in place of an element that has been made already.

    It has the step at which that was filtered out or cut into pieces, and then those pieces; or the
    count of steps, and the result.
    """

    __slots__ = ()


UNMADE = object()


@dataclasses.dataclass
class _HandedRun:
    items: list[_Item]
    run: MapRun
    future: Future[MapAnswer | None]


class Handout:
    """Hands one chain's work to map workers, and takes their answers in order.

    Attributes:
        is_timing: Whether the lane's own calls are to be added to `seconds`.
        ahead: The elements that have been read, and not yet taken.
        lane_seconds: What it has lately cost the lane to get one ready.
    """

    def __init__(self, steps: "ChainSteps", workers: MapWorkers, scope: "Scope") -> None:
        self.steps, self._workers, self._scope = steps, workers, scope
        self.is_timing, self.seconds, self.lane_seconds = True, 0.0, 0.0
        self.ahead = self._failures = self._cheap_runs = self._lost_runs = 0
        self._rest_seconds, self._rests_until = _REST_SECONDS, 0.0
        self._costs: list[float] = []
        self.has_handed_out = self._is_off = self._computes = False
        self._length, self._depth, self._most_depth = 1, 2, 2
        self._runs: collections.deque[_HandedRun] = collections.deque()
        self._answered: collections.deque[tuple[_Item, bytes | None]] = collections.deque()

    @property
    def is_over(self) -> bool:
        return self._is_off and not self.ahead

    def turn_off(self, why: str = "") -> None:
        self._is_off, self.is_timing = True, False
        self._failures = self._cheap_runs = self._lost_runs = 0
        self._rests_until = time.monotonic() + self._rest_seconds
        if why:
            self._rest_seconds = min(2 * self._rest_seconds, _LONGEST_REST_SECONDS)
            self._scope.reading.notify(why.partition(":")[0], why)

    def time_again_if_due(self) -> None:
        if self.is_over and time.monotonic() > self._rests_until:
            self._is_off, self.is_timing, self.seconds, self._costs = False, True, 0.0, []

    def take(self, read: Reading) -> tuple[Any, Any] | None:
        """The next element's note, and what was made of it or `UNMADE`. None if none is ahead."""
        if not self._answered:
            self._hand_out(read)
            if not self._runs:
                return None
            results = self._results(read)
            self._answered.extend(zip(self._runs.popleft().items, results, strict=True))
        (request, (place, note)), result = self._answered.popleft()
        self.ahead -= 1
        # A record that was dropped on the way has changed the count that a later map is given.
        if result and request and (not request[1] or request[1] == self.steps.numbers(place, 0)):
            with contextlib.suppress(Exception):
                found = pickle.loads(result)
                return note, found and Made(found)
        return note, UNMADE

    def clear(self) -> None:
        while self._runs:
            self._runs.pop().future.cancel()
        self._answered.clear()
        self.ahead = 0

    def _hand_out(self, read: Reading) -> None:
        if self.is_timing:
            self._judge_cost()
        if self._is_off or self.is_timing or self._keeps_state():
            return
        self._workers.is_needed = True
        may_read = self._workers.ready and not self._scope.observer.holds_threads
        due = time.perf_counter() + _READING_SECONDS
        while may_read and len(self._runs) < self._depth:
            items: list[_Item] = []
            for given, place, note in itertools.islice(iter(read, None), self._length):
                request = None if given is None else (given, self.steps.numbers(place, self.ahead))
                items.append((request, (place, note)))
                self.ahead += 1
                if time.perf_counter() > due:
                    may_read = False
                    break
            if not items:
                return
            self.has_handed_out = True
            unwatched = frozenset(self._scope.engine.findings.unwatched)
            run = MapRun(self.steps.key, [request for request, _ in items], unwatched)
            self._runs.append(_HandedRun(items, run, self._workers.submit(run)))

    def _judge_cost(self) -> None:
        (costs := self._costs).append(self.seconds)
        self.seconds, count = 0.0, len(costs) - 1
        is_long = count >= _LEAST_TIMED and sum(costs) > _ENOUGH_SECONDS
        if is_long or count >= _ENOUGH_TIMED:
            self.is_timing = False
            later = sorted(costs[count // 2 :])[:-1]  # the first ones open files and load models
            if sum(later) < len(later) * _WORTH_SECONDS:
                self.turn_off()

    def _keeps_state(self) -> bool:
        if (unsaved := self._scope.engine.findings.unsaved) and not unsaved.is_unseeded:
            self.turn_off(f"{KEEPS_STATE} {unsaved.reason}")
            return True
        return False

    def _results(self, read: Reading) -> list[bytes | None]:
        first = self._runs[0]
        if not first.future.done():
            self._depth = min(2 * self._depth, self._most_depth)
            self._hand_out(read)
        answer = self._answer(first)
        if answer is None and not first.future.cancelled():
            first.future = self._workers.submit(first.run, is_urgent=True)
            answer = self._answer(first)
        self._lost_runs = self._lost_runs + 1 if answer is None else 0
        if answer is not None:
            self._learn(first.run, answer)
        elif self._lost_runs >= _MOST_LOST_RUNS and not first.future.cancelled():
            self.turn_off(f"{_RESTING}: they keep failing.")
        if answer is None or self._keeps_state():
            return [None] * len(first.items)
        self._workers.has_answered = True
        return answer.results

    def _answer(self, first: _HandedRun) -> MapAnswer | None:
        workers = self._workers
        helps = self._computes and workers.is_local and workers.ready <= _MOST_HELPED
        for one in itertools.islice(self._runs, 1, None) if helps else ():
            if first.future.done():
                break
            if one.future.cancel():
                one.future, out_of_turn = Future(), self._scope.engine.findings.out_of_turn
                out_of_turn.add(threading.get_ident())
                one.future.set_result(self.steps.answer(one.run, is_in_lane=True))
                out_of_turn.remove(threading.get_ident())
        timing.maybe_call(MAP_WORKERS, workers.wait, first.future)
        return None if first.future.cancelled() else first.future.result()

    def _learn(self, run: MapRun, answer: MapAnswer) -> None:
        """How long the next runs are to be, and how many may be on their way."""
        if answer.unsaved:
            self._scope.engine.findings.add(answer.unsaved)
        made, asked = list(filter(None, answer.results)), list(filter(None, run.requests))
        self._failures = 0 if made else self._failures + len(asked) * bool(answer.problem)
        if self._failures > _MOST_FAILURES:
            self.turn_off(
                f"{_RESTING}: many records in a row have raised there, as {answer.problem}"
            )
        if not made:
            return
        nbytes = sum(map(len, made)) + sum(len(one) for one, _ in asked if type(one) is bytes)
        seconds, remote = max(answer.seconds, 1e-6), 1 if self._workers.is_local else 10
        worth_seconds = (
            len(made) * max(_WORTH_SECONDS, self.lane_seconds) + nbytes * _SECONDS_A_BYTE
        )
        self._cheap_runs = self._cheap_runs + 1 if seconds < worth_seconds else 0
        if self._cheap_runs > _MOST_CHEAP_RUNS:
            self.turn_off()
        cpu_seconds = answer.cpu_seconds / remote
        share = max(cpu_seconds / _RUN_CPU_SECONDS, seconds / _RUN_SECONDS, nbytes / _RUN_BYTES)
        self._length = max(min(int(len(made) / share), 2 * self._length, _LONGEST_RUN), 1)
        ready = max(self._workers.ready, 1)
        wanted = ready * min(max(_AHEAD_SECONDS / seconds, 4), 32)
        self._most_depth = max(int(min(wanted, _AHEAD_BYTES / nbytes)), ready + 2)
        self._depth = min(self._depth, self._most_depth)
        self._computes = 3 * answer.cpu_seconds > seconds
