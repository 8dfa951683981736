"""Carries out one strategy of `replay.table` on a fresh lane, and says how it went."""

import pickle
import time
from collections.abc import Callable

from resilient_loader.core import messages as p
from resilient_loader.core.adapter import CutShort, Lane
from resilient_loader.core.messages import Strategy
from resilient_loader.core.positions import UNKNOWN_STATE, is_milestone
from resilient_loader.errors import DivergenceError, WorkerFailedError
from resilient_loader.options import Recovery
from resilient_loader.replay import table
from resilient_loader.replay.table import Outcome
from resilient_loader.state.equality import same
from resilient_loader.state.shapes import check_shape, is_past, without_hugging_face
from resilient_loader.transport.classes import dumps_state
from resilient_loader.transport.fingerprint import fingerprint


class Replay:
    """`holds_records_back` says that no state of grain's can be trusted, even a plain one."""

    def __init__(
        self,
        lane: Lane,
        job: p.Job,
        recovery: Recovery,
        *,
        holds_records_back: bool,
        send: Callable[[object], None],
    ) -> None:
        self._lane, self._job, self._recovery, self._send = lane, job, recovery, send
        self._position = position = job.position
        may_stream = position.source == "streams" or table.is_unsure(position)
        # From a state of plain grain's, a stream would have no bookmarks and may lose rows.
        may_stream |= lane.has_bookmarks and not position.batches
        self._distrusts_origin = holds_records_back or may_stream or recovery.replay == "from_start"
        self._began = self._reported = time.monotonic()
        self._waypoint: p.Waypoint | None = None

    def run(self) -> table.Arrived | p.Rerouted:
        position, mode = self._position, self._recovery.replay
        if position.unchecked_shape and position.state:
            check_shape(pickle.loads(position.state), self._lane.take()[0] or {}, sliced=True)
        strategy = self._job.strategy or table.first_strategy(
            position, mode, has_bookmarks=self._lane.has_bookmarks
        )
        outcome = self._carry_out(strategy)
        verdict = table.after(strategy, outcome, position, mode)
        if isinstance(verdict, table.TryAgain):
            raise CutShort
        if isinstance(verdict, p.Rerouted):
            if strategy is Strategy.BOOKMARK:
                text = f"Its bookmark did not work ({outcome.value}), so it fast-forwards."
                self._send(p.Notice("bookmark", text))
        elif not verdict.exact and self._recovery.on_divergence == "raise":
            raise DivergenceError(_UNCHECKED if verdict.unchecked else _DIVERGED)
        return verdict

    def _carry_out(self, strategy: Strategy) -> Outcome:
        position = self._position
        try:
            match strategy:
                case Strategy.START:
                    # An index alone cannot say where in its stream a streaming source was.
                    lost = self._job.assignment.spec.base and position.source == "streams"
                    return Outcome.DIFFERS if lost else Outcome.EXACT
                case Strategy.RESTORE:
                    self._lane.set_state(pickle.loads(position.state))
                    return Outcome.EXACT
                case Strategy.REMAKE | Strategy.BOOKMARK:
                    return self._remake_last(by_bookmark=strategy is Strategy.BOOKMARK)
            return self._fast_forward(strict=strategy is Strategy.TRY_FORWARD)
        except CutShort:
            return Outcome.SHORT

    def _remake_last(self, *, by_bookmark: bool) -> Outcome:
        position = self._position
        if position.before == UNKNOWN_STATE:
            return Outcome.REFUSED
        try:
            if by_bookmark:
                self._resume(position.before, position.bookmark)
            elif position.before:
                self._lane.set_state(pickle.loads(position.before))
        except Exception as error:
            if isinstance(error, (CutShort, *self._recovery.retry_on)):
                raise
            return Outcome.REFUSED  # a fast-forward needs no `set_state`
        made = self._next_fingerprint()
        # A fingerprint of format 1 that missed a leaf cannot show that the state was enough.
        partly = "+" in made and "+" not in position.fingerprint
        if partly and position.source != "indexed" and self._recovery.replay == "auto":
            return Outcome.DIFFERS
        return _compare(made, position.fingerprint)

    def _resume(self, state: bytes, bookmark: str) -> None:
        self._lane.resume(pickle.loads(state), bookmark, lambda: self._send(p.Alive()))

    def _fast_forward(self, *, strict: bool) -> Outcome:
        position, waypoint = self._position, self._job.waypoint
        if position.origin == UNKNOWN_STATE and strict:
            return Outcome.REFUSED
        # Plain grain's state has no count of batches, so then go on until the states are equal.
        by_state = position.origin == UNKNOWN_STATE or (
            bool(position.origin) and self._distrusts_origin and not strict
        )
        if (
            position.batches
            and not self._lane.has_bookmarks
            and not strict
            and position.source != "indexed"
        ):
            reason = f"It fast-forwards, since it has no bookmark. {self._lane.why_no_bookmark}"
            self._send(p.Notice(p.NO_BOOKMARK, reason.strip()))
        if waypoint:
            self._resume(waypoint.state, waypoint.bookmark)
        elif position.origin and not by_state:
            self._lane.set_state(pickle.loads(position.origin))
        done = waypoint.batches if waypoint else 0
        try:
            return self._to_state(done) if by_state else self._to_count(done, strict=strict)
        except self._recovery.retry_on:
            if self._waypoint:
                self._report(
                    self._waypoint.batches, None if by_state else position.batches, now=True
                )
            raise

    def _to_count(self, start: int, *, strict: bool) -> Outcome:
        position, made = self._position, ""
        milestones = iter(position.milestones)
        for done in range(start + 1, position.batches + 1):
            if self._lane.has_bookmarks:
                self._note_waypoint(done - 1)
            checked = strict and is_milestone(done)
            made = self._next_fingerprint(needed=checked or done == position.batches)
            if checked and _compare(made, next(milestones, made)) is Outcome.DIFFERS:
                return Outcome.DIFFERS
            self._report(done, position.batches, now=done in (start + 1, position.batches))
        return _compare(made, position.fingerprint)

    def _to_state(self, done: int) -> Outcome:
        target, made = pickle.loads(self._position.state), ""
        if self._lane.has_bookmarks:
            target = without_hugging_face(target)
        while True:
            state = self._lane.take()[0]
            if not is_past(target, state) and same(state, target):
                return _compare(made, self._position.fingerprint)
            if is_past(state, target):
                return Outcome.DIFFERS
            self._note_waypoint(done)
            try:
                made = self._next_fingerprint()
            except CutShort:
                if is_past(target, state := self._lane.take()[0]):
                    raise
                return Outcome.EXACT if same(state, target) else Outcome.DIFFERS
            done += 1
            self._report(done, None, now=done == 1)

    def _note_waypoint(self, done: int) -> None:
        if done and not self._position.bookmarks_failed and self._lane.has_bookmarks:
            state, bookmark = self._lane.take()
            self._waypoint = (
                p.Waypoint(done, dumps_state(state), bookmark) if bookmark else self._waypoint
            )

    def _next_fingerprint(self, *, needed: bool = True) -> str:
        try:
            batch = next(self._lane)
        except StopIteration:
            raise CutShort from None
        return fingerprint(batch) if needed else ""

    def _report(self, done: int, total: int | None, *, now: bool) -> None:
        moment, limit = time.monotonic(), self._recovery.max_fast_forward_seconds
        if limit is not None and moment - self._began > limit:
            raise WorkerFailedError(
                f"a fast-forward had made {done} of {total or 'an unknown number of'} batches "
                f"after {limit:g} s. Raise Recovery(max_fast_forward_seconds=...), or use a "
                "source that can be read by index or has state_dict and load_state_dict."
            )
        if now or moment - self._reported >= self._job.options.progress_interval:
            self._reported = moment
            self._send(p.Forwarding(done, total, self._waypoint))


def _compare(made: str, saved: str) -> Outcome:
    if "+" not in saved:  # format 1 knew some leaves only by their class
        made = made.partition("+")[0]
    if saved and made != saved:
        return Outcome.DIFFERS
    return Outcome.UNCHECKED if made.endswith("?") else Outcome.EXACT


_DIVERGED = (
    "the last batch could not be reproduced, so the stream from here on may differ from an "
    "undisturbed one. Seed every source of randomness, and read a streaming source with one "
    'thread; or set Recovery(on_divergence="warn").'
)
_UNCHECKED = (
    "the replay is unchecked: the last batch holds an object whose contents cannot be read. "
    'Return arrays and plain values, or set Recovery(on_divergence="warn").'
)
