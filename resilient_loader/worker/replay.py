"""Carries out one strategy of `replay.table` on a fresh lane, and says how it went."""

import pickle
import time
from collections.abc import Callable

from resilient_loader.core import messages as p
from resilient_loader.core.adapter import CutShort, LaneIterator, LaneRecipe, OtherRecords
from resilient_loader.core.feed import END
from resilient_loader.core.messages import Strategy
from resilient_loader.core.outages import is_retried
from resilient_loader.core.positions import STREAMS, UNKNOWN_STATE, LanePosition, is_milestone
from resilient_loader.core.reading import is_new_bad_record
from resilient_loader.errors import DivergenceError, StateError, WorkerFailedError
from resilient_loader.options import Recovery
from resilient_loader.replay import approach, table
from resilient_loader.replay.table import Outcome
from resilient_loader.state import marks
from resilient_loader.state.delivered import UNCHANGED_FIRST, can_carry_over, carried_over
from resilient_loader.state.equality import same
from resilient_loader.state.shapes import check_shape, comparable
from resilient_loader.transport.classes import dumps_state
from resilient_loader.transport.fingerprint import chained, fingerprint


class Replay:
    """One replay. `has_replayed_all` says that it has made every batch since the start again."""

    def __init__(
        self,
        lane: LaneIterator,
        recipe: LaneRecipe,
        job: p.Job,
        recovery: Recovery,
        send: Callable[[object], None],
    ) -> None:
        self._lane, self._recipe, self._job = lane, recipe, job
        self._recovery, self._send = recovery, send
        position = job.position._replace(can_reread=lane.can_reread)
        has_bookmark = position.bookmark or position.state_bookmark
        if job.careful and lane.has_bookmarks and not (has_bookmark or position.start.is_ours):
            # Reading again has failed. A fast-forward notes bookmarks, and goes on after an error,
            # but cannot lead through a change.
            position = position._replace(can_reread=False)
        if position.trial and marks.MARK.encode() not in (position.before or position.state):
            position = _without_bookmarks(position)._replace(can_reread=False)
        if (position.bookmark or position.state_bookmark) and not lane.takes_bookmarks:
            position = _without_bookmarks(position)._replace(forward=True)
        self._position = position._replace(rereads=", ".join(lane.rereads))
        lane.watch_rereads(self._reread)
        self._began = self._reported = time.monotonic()
        self._waypoint: p.Waypoint | None = None
        self.has_replayed_all = self.has_remade_the_batch = False

    def run(self) -> table.Arrived | p.Rerouted:
        position, mode = self._position, self._recovery.replay
        if position.unchecked_shape and position.state:
            check_shape(pickle.loads(position.state), self._lane.take()[0] or {}, sliced=True)
        strategy = self._job.strategy or table.first_strategy(
            position, mode, has_bookmarks=self._lane.has_bookmarks
        )
        outcome = self._carry_out(strategy)
        self.has_remade_the_batch = bool(position.fingerprint) and outcome is not Outcome.ASTRAY
        if not self.has_replayed_all and (
            rerouted := reroute_for_unsaved_state(self._lane, position, mode)
        ):
            return rerouted
        if (strategy, outcome) == (Strategy.BOOKMARK, Outcome.REFUSED) and not self._job.strategy:
            return p.Rerouted(position, strategy)  # one error of any class is no reason to drop it
        decision = table.after(strategy, outcome, position, mode)
        if isinstance(decision, table.TryAgain):
            raise CutShort
        if isinstance(decision, table.Lost):
            decision = self._without_its_state(strategy)
        if isinstance(decision, p.Rerouted):
            if decision.strategy in (Strategy.RESTORE, Strategy.CARRY):
                return self._going_on(decision)
            if strategy is Strategy.BOOKMARK:
                way = _TRIES if decision.strategy is Strategy.TRY_FORWARD else "fast-forwards"
                text = f"Its bookmark did not work ({outcome.value}), so it {way}."
                self._send(p.Notice("bookmark", text))
        elif not decision.exact and self._recovery.on_divergence == "raise":
            raise DivergenceError(_UNCHECKED if decision.unchecked else _DIVERGED)
        elif mode == "state" and position.has_hidden_state:  # what was kept begins again here
            return decision._replace(
                position=decision.position._replace(unsaved=None).started_anew()
            )
        elif outcome is Outcome.ASTRAY:
            self._send(p.Notice("astray", _ASTRAY))
        return decision

    def _without_its_state(self, strategy: Strategy) -> p.Rerouted:
        """A lane that is lost can still be carried over, if the code that kept state has gone."""
        position = self._position
        if not (
            strategy is Strategy.FORWARD and position.has_hidden_state and position.can_be_entered
        ):
            raise DivergenceError(f"{self._why_lost(strategy)} {_GO_ON_REGARDLESS}")
        if self._lane.unsaved and not self._lane.unsaved.is_generator:
            raise DivergenceError(f"{self._why_lost(strategy)} {_FORGET}")
        return p.Rerouted(position._replace(unsaved=None, inexact=True), Strategy.CARRY)

    def _going_on(self, decision: p.Rerouted) -> p.Rerouted:
        """Go on from the position's state, with other batches than it had."""
        position = decision.position._replace(is_astray=False)
        if decision.strategy is Strategy.CARRY:
            if position.is_read_again:
                raise StateError(_READ_AGAIN)
            if can_carry_over(position):
                return p.Rerouted(carried_over(position), Strategy.CARRY)
            state = pickle.loads(position.state)
            was_random = self._position.inexact and marks.lacks_keys(state)  # before it had keys
            if self._recovery.replay == "auto" and not was_random:
                raise DivergenceError(_NO_KEYS)
            position = position._replace(state=dumps_state(marks.only_counts(state)))
        return p.Rerouted(position.started_anew(), Strategy.RESTORE)

    def _carry_out(self, strategy: Strategy) -> Outcome:
        position = self._position
        try:
            match strategy:
                case Strategy.START:
                    self.has_replayed_all = True
                    # An index alone cannot say where in its stream a streaming source was.
                    lost = self._job.assignment.spec.base and position.source in STREAMS
                    return Outcome.ASTRAY if lost else Outcome.EXACT
                case Strategy.RESTORE | Strategy.CARRY:
                    self.has_replayed_all = position.start.is_ours
                    carries = position.start.empties_buffers
                    self._enter(position.state, position.state_bookmark, carries=carries)
                    return Outcome.EXACT
                case Strategy.REMAKE | Strategy.BOOKMARK:
                    is_on = self._recovery.replay == "auto" and not position.is_random
                    self._lane.ask_filters_twice(is_on=is_on)
                    outcome = self._remake_last(by_bookmark=strategy is Strategy.BOOKMARK)
                    self._lane.ask_filters_twice(is_on=False)
                    return outcome
            return self._fast_forward(is_try=strategy is Strategy.TRY_FORWARD)
        except CutShort:
            return Outcome.SHORT
        except OtherRecords:
            return Outcome.ASTRAY
        except Exception as error:
            if strategy in (Strategy.CARRY, Strategy.FORWARD) or not is_new_bad_record(error):
                raise
            return Outcome.ASTRAY  # once the lane has been carried over, it can drop that record

    def _remake_last(self, *, by_bookmark: bool) -> Outcome:
        position = self._position
        if position.before == UNKNOWN_STATE:
            return Outcome.REFUSED
        try:
            if position.before:
                self._enter(position.before, position.bookmark * by_bookmark)
        except Exception as error:
            is_known = isinstance(error, CutShort | OtherRecords | WorkerFailedError)
            if is_known or is_new_bad_record(error) or is_retried(error, self._recovery):
                raise
            return Outcome.REFUSED  # a fast-forward needs no `set_state`
        made = self._next_fingerprint()
        # A fingerprint of format 1 that missed a leaf cannot show that the state was enough.
        partly = "+" in made and "+" not in position.fingerprint
        if partly and position.source != "indexed" and self._recovery.replay == "auto":
            return Outcome.DIFFERS
        return self._judge(made)

    def _judge(self, made: str) -> Outcome:
        """Judge the last batch. If it differs, is the lane at least where it was in its sources?"""
        saved, state = pickle.loads(self._position.state), self._lane.take()[0]
        if self._position.made and not marks.hold_the_same(saved, state):
            return Outcome.ASTRAY
        if (outcome := _compare(made, self._position.fingerprint)) is not Outcome.DIFFERS:
            return outcome
        states = map(comparable, (state, saved))
        return Outcome.DIFFERS if same(*states) and not self._why_order_varies() else Outcome.ASTRAY

    def _why_order_varies(self) -> str:
        if self._position.source == "unrepeatable":
            return (
                "Its stream gives other records each time that it is read from its start, as a "
                "queue or unseeded randomness does. Give the source a position that it can save, "
                "and move any randomness into a random_map."
            )
        if self._position.source in STREAMS and (threads := self._recipe.traits.racing_threads) > 1:
            return (
                f"{threads} threads read its stream, in no fixed order. Read it with "
                "ReadOptions(num_threads=1)."
            )
        return ""

    def _why_lost(self, strategy: Strategy) -> str:
        cause = self._why_order_varies() or (
            "Making its batches again led to another place in the data, as an edited or unseeded "
            f"filter does. {self._why_forward()}"
        )
        if strategy is Strategy.CARRY:
            cause = "A buffer beneath a rebatch, a zip or a cache has filled with other records."
        if strategy is Strategy.START:
            cause = "The state is one index, which cannot say where in its stream a source was."
        return f"the lane cannot go on without repeating or losing records. {cause}".strip()

    def _why_forward(self) -> str:
        position = self._position
        if position.unsaved or position.trial:
            return position.unsaved.reason if position.unsaved else position.trial or ""
        if self._lane.has_bookmarks or position.source == "indexed":
            return ""
        if position.rereads:
            return " ".join(dict.fromkeys(self._lane.rereads.values()))
        return f"{self._recipe.traits.why_not_restorable} {self._lane.why_no_bookmark}".strip()

    def _enter(self, state: bytes, bookmark: str, *, carries: bool = False) -> None:
        if bookmark:
            self._lane.resume(pickle.loads(state), bookmark, self._note_progress, carries=carries)
        else:
            self._lane.set_state(pickle.loads(state), carries=carries)

    def _note_progress(self, cost: str = "") -> None:
        self._send(p.Notice("one shard", cost) if cost else p.Alive())

    def _reread(self, source: str, done: int, total: int) -> None:
        if done == 1:
            rereads = self._lane.rereads or {source: "The state has no bookmark for it."}
            names, reasons = " and ".join(map(repr, rereads)), dict.fromkeys(rereads.values())
            text = (
                f"It fast-forwards {names} alone, by reading {total:,} records again, which grows "
                f"with the step. {' '.join(reasons)}"
            )
            self._send(p.Notice(p.NO_BOOKMARK, text))
        self._report(done, total, now=done in (1, total), source=source)

    def _fast_forward(self, *, is_try: bool) -> Outcome:
        position, start = self._position, self._position.start
        waypoint = None if position.unsaved else self._job.waypoint
        if start.state == UNKNOWN_STATE and is_try:
            return Outcome.REFUSED
        # Plain grain's state has no count of batches, so then go on until the states are equal.
        by_state = start.state == UNKNOWN_STATE or (
            bool(start.state) and not (is_try or self._can_enter_start())
        )
        if by_state and (start.left_out or start.empties_buffers):
            return Outcome.ASTRAY  # no batches of this pipeline lead there
        if (reason := self._why_forward()) and (position.unsaved or not is_try):
            self._send(p.Notice(p.NO_BOOKMARK, f"It fast-forwards from its start. {reason}"))
        if waypoint:
            self._enter(waypoint.state, waypoint.bookmark)
        elif start.state and not by_state:
            self._enter(start.state, start.bookmark, carries=start.empties_buffers)
        done, self.has_replayed_all = waypoint.batches if waypoint else 0, not waypoint
        # What is read from a queue is gone, so give up on one at once.
        strict = is_try or (position.source == "unrepeatable" and self._recovery.replay == "auto")
        try:
            return self._to_state(done) if by_state else self._to_count(done, strict=strict)
        except Exception as error:
            if self._waypoint and is_retried(error, self._recovery):
                self._report(self._waypoint.batches, None if by_state else position.made, now=True)
            raise

    def _can_enter_start(self) -> bool:
        """What a transform had kept before the pipeline was changed is not made again."""
        position = self._position
        if position.start.is_ours:
            streams = position.forward or self._lane.has_bookmarks or table.is_unsure(position)
            return bool(position.start.bookmark or position.can_reread or not streams)
        return not self._distrusts_start()

    def _distrusts_start(self) -> bool:
        """Whether restoring plain grain's state, from which the lane began, may lose rows."""
        position, recipe = self._position, self._recipe
        return bool(
            self._recovery.replay == "from_start"
            or position.has_hidden_state
            or position.trial
            or position.source in STREAMS
            or table.is_unsure(position)
            or recipe.traits.holds_records_back
            or recipe.traits.why_not_restorable
            or (self._lane.has_bookmarks and not position.made)
        )

    def _to_count(self, start: int, *, strict: bool) -> Outcome:
        """Make every batch again. If `strict`, give up at the first milestone that differs."""
        position, made, history = self._position, "", ""
        for done in range(start + 1, position.made + 1):
            self._note_waypoint(done - 1)
            made = self._next_fingerprint(needed=strict or done == position.made)
            history = chained(history, made)
            milestones = position.milestones[done.bit_length() - 1 :][: is_milestone(done)]
            for milestone in (*milestones, *[f"/{position.history}"] * (done == position.made)):
                last, _, all_so_far = milestone.partition("/")
                has_differed = not start and all_so_far not in ("", history)
                if strict and (has_differed or _compare(made, last) is Outcome.DIFFERS):
                    return Outcome.ASTRAY
            self._report(done, position.made, now=done in (start + 1, position.made))
        return self._judge(made)

    def _to_state(self, done: int) -> Outcome:
        made: str | None = ""

        def make_batch() -> bool:
            nonlocal done, made
            self._note_waypoint(done)
            batch, done = next(self._lane, END), done + 1
            made = None if batch is END else fingerprint(batch)
            self._report(done, None, now=done == 1)
            return batch is not END

        approach.go_to(pickle.loads(self._position.state), lambda: self._lane.take()[0], make_batch)
        return Outcome.EXACT if made is None else self._judge(made)

    def _note_waypoint(self, done: int) -> None:
        position = self._position
        if (
            done
            and self._lane.has_bookmarks
            and not (position.bookmarks_failed or position.unsaved)
        ):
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

    def _report(self, done: int, total: int | None, *, now: bool, source: str = "") -> None:
        moment, limit = time.monotonic(), self._recovery.max_fast_forward_seconds
        if limit is not None and moment - self._began > limit:
            raise WorkerFailedError(
                f"a fast-forward had made {done} of {total or 'an unknown number of'} "
                f"{f'records of {source}' if source else 'batches'} "
                f"after {limit:g} s. Raise Recovery(max_fast_forward_seconds=...), or use a "
                "source that can be read by index or has state_dict and load_state_dict."
            )
        if now or moment - self._reported >= self._job.options.progress_interval:
            self._reported = moment
            self._send(p.Forwarding(done, total, self._waypoint, source))


def reroute_for_unsaved_state(
    lane: LaneIterator, position: LanePosition, mode: table.Mode
) -> p.Rerouted | None:
    """Reroute a lane that was entered midway, and has since been seen to keep unsaved state."""
    if lane.unsaved is None or mode != "auto" or not position.state:
        return None
    if position.unsaved and position.unsaved.weight >= lane.unsaved.weight:
        return None  # the replay has allowed for that
    before, position = position, position._replace(unsaved=lane.unsaved)
    strategy = table.first_strategy(position, mode, has_bookmarks=lane.has_bookmarks)
    if strategy is Strategy.FORWARD and position.made and marks.MARK.encode() in position.state:
        # The position would have known of it, unless the code is new. Then its state begins here.
        is_entered = table.first_strategy(before, mode, has_bookmarks=lane.has_bookmarks)
        if is_entered is not Strategy.FORWARD:
            strategy, position = Strategy.TRY_FORWARD, position._replace(is_astray=True)
    is_forward = strategy in (Strategy.FORWARD, Strategy.TRY_FORWARD)
    return p.Rerouted(position, strategy) if is_forward else None


def _without_bookmarks(position: LanePosition) -> LanePosition:
    start = position.start._replace(bookmark="")
    return position._replace(bookmark="", state_bookmark="", start=start)


def _compare(made: str, saved: str) -> Outcome:
    if "+" not in saved:  # format 1 knew some leaves only by their class
        made = made.partition("+")[0]
    if saved and made != saved:
        return Outcome.DIFFERS
    return Outcome.UNCHECKED if made.endswith("?") else Outcome.EXACT


_TRIES = "makes its first batches again, and gives that up at once if an edit has changed them"
_GO_ON_REGARDLESS = 'To go on all the same, set Recovery(replay="from_start").'
_FORGET = (
    "To go on from its place and forget what was kept, restore it once with "
    'Recovery(replay="state").'
)
_ASTRAY = (
    "Making its batches again led to another place in the data. It goes on from there, as "
    'replay="from_start" asks, so records are repeated or lost.'
)
_NO_KEYS = (
    "the stages now take other records than before, as after an edit to a filter or with unseeded "
    "randomness, and the state cannot say which ones the buffers had given. It is of an earlier "
    "release, or a buffer lies beneath a stage of your own, or rows or batches are cut up again. "
    f"{UNCHANGED_FIRST}. To go on all the same, and repeat or lose up to a bufferful, set "
    'Recovery(replay="state").'
)
_READ_AGAIN = (
    "the pipeline now makes other batches, and a stage that follows the loader or mp_prefetch "
    "would repeat and lose what it held. Restore it unchanged, or pass allow_changed_pipeline=True"
)
_DIVERGED = (
    "the last batch could not be reproduced, so the stream from here on may differ from an "
    'undisturbed one. Seed every source of randomness, or set Recovery(on_divergence="warn").'
)
_UNCHECKED = (
    "the replay is unchecked: the last batch holds an object whose contents cannot be read. "
    'Return arrays and plain values, or set Recovery(on_divergence="warn").'
)
