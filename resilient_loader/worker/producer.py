"""Makes a lane's batches, and keeps its position."""

import contextlib
import pickle
import time
from typing import Any

from resilient_loader.core import messages as p
from resilient_loader.core.adapter import CutShort, LaneIterator, LaneRecipe
from resilient_loader.core.feed import END
from resilient_loader.core.outages import is_retried
from resilient_loader.core.positions import (
    UNKNOWN_STATE,
    LanePosition,
    UnsavedState,
    Update,
    is_milestone,
)
from resilient_loader.errors import DivergenceError, PicklingError, WorkerFailedError
from resilient_loader.options import Recovery
from resilient_loader.replay.table import UNSEEN
from resilient_loader.state.shapes import is_past
from resilient_loader.system import kernel
from resilient_loader.transport.classes import dumps_state
from resilient_loader.transport.encoding import EncodedBatch
from resilient_loader.transport.fingerprint import chained, fingerprint
from resilient_loader.worker.link import Link
from resilient_loader.worker.map_pool import MapPool
from resilient_loader.worker.observer import BadRecordObserver
from resilient_loader.worker.replay import reroute_for_unsaved_state

LastMessage = p.Ended | p.OverMemory | p.Rerouted

_FOUND_LATE = (
    "Its code has shown state only after map workers had each run a copy of it, so recent batches "
    "may differ from those without map workers."
)
_NOTHING = contextlib.nullcontext()
_BATCHES_BEFORE_A_SEEK = 8  # in which hidden state has time to show
_WILL_FAST_FORWARD = (
    "From now on each resume and each recovery fast-forwards from the start, which takes as long "
    "as making all the batches so far, and most changes at a restart may be refused."
)


class Producer:
    """Makes the batches of one lane, once its replay is over.

    `inherited_bytes` is the memory that the process had before it loaded the pipeline.

    `has_made_all` says that this process has made every batch of the lane, and jumped over none.
    """

    def __init__(
        self,
        link: Link,
        recipe: LaneRecipe,
        lane: LaneIterator,
        job: p.Job,
        *,
        recovery: Recovery,
        observer: BadRecordObserver,
        inherited_bytes: int,
        has_made_all: bool,
        pool: MapPool | None = None,
    ) -> None:
        self._pool = pool
        self._link, self._recipe, self._lane, self._job = link, recipe, lane, job
        self._recovery, self._observer = recovery, observer
        self._inherited_bytes = inherited_bytes
        self._memory_limit = recovery.worker_memory_limit
        self._position, self._bookmark, self._has_made = job.position, "", False
        self._has_made_all = has_made_all
        self._last_told: LanePosition | None = None
        position, start = job.position, job.position.start
        if position.state:
            state, self._bookmark = lane.take()
            # A state that has been through JSON may have lost detail.
            is_checked = position.fingerprint and not position.inexact
            if self._bookmark or is_checked or start.empties_buffers:
                position = position._replace(
                    state=dumps_state(state), state_bookmark=self._bookmark
                )
                if not position.made:
                    bookmark = self._bookmark * start.is_ours
                    start = start._replace(
                        state=position.state, bookmark=bookmark, empties_buffers=False
                    )
        counts = lane.new_counts()
        lane.count_from(position.counted)
        self._position = position._replace(
            start=start,
            counts=position.counts or tuple(counts),
            suspects={},
            is_astray=False,
            is_read_again=False,
        )

    def run(self) -> LastMessage:
        return self._pass_batches() or self._make_batches()

    def _make_batches(self) -> LastMessage:
        link, lane, encoded = self._link, self._lane, None
        while True:
            with self._pool.resting() if self._pool else _NOTHING:
                link.wait_for_grant()
            if seconds := lane.begin_batch():
                link.send(p.StageTimes(seconds))
            if (batch := next(lane, END)) is END:
                return self._reroute() or self._ended()
            if rerouted := self._reroute():
                return rerouted
            if encoded is None or not encoded.refill(batch):
                encoded = self._encode(batch)
            segment, inline = link.write(encoded)
            self._advance(batch)  # only now, when rows that were still to be stacked have been
            link.send(p.BatchReady(self._told(), encoded.skeleton, encoded.nbytes, segment, inline))
            del batch
            lane.end_batch()
            if self._memory_limit and (excess := self._excess(self._memory_limit)):
                return excess

    def _pass_batches(self) -> LastMessage | None:
        """Go to `skip_to` without delivering. Milestones and the last batch are always made."""
        job, goal = self._job, self._job.assignment.skip_to
        blanks, due, made = 0, 0.0, 0
        while self._position.batches < goal:
            self._link.check_wanted()
            batch = next(self._lane, END)
            if rerouted := self._reroute(blanks):
                return rerouted
            if batch is END:
                self._link.send(p.Passed(self._position, blanks))
                return self._ended()
            self._advance(batch)
            blanks, made = blanks + (batch is None), made + 1
            is_due = made == _BATCHES_BEFORE_A_SEEK and self._position.batches < goal - 1
            if is_due and self._lane.can_seek and self._may_seek():
                if not self._is_repeatable():
                    self._link.send(p.Passed(self._position, blanks))
                    return p.Rerouted(self._position, p.Strategy.TRY_FORWARD)
                self._jump(goal)
            excess = self._memory_limit and self._excess(self._memory_limit)
            if excess or job.careful or self._position.batches == goal or time.monotonic() >= due:
                self._link.send(p.Passed(self._position, blanks))
                blanks, due = 0, time.monotonic() + job.options.progress_interval
            if excess:
                return excess
        return None

    def _reroute(self, blanks: int = 0) -> p.Rerouted | None:
        if (unsaved := self._lane.unsaved) is None:
            return None
        rerouted = None
        if self._pool and self._pool.has_answered and not unsaved.is_unseeded:
            if self._recovery.on_divergence == "raise":
                raise DivergenceError(f"{_FOUND_LATE} {unsaved.reason}")
            self._link.send(p.Notice("found late", f"{_FOUND_LATE} {unsaved.reason}"))
            rerouted = p.Rerouted(self._position._replace(unsaved=unsaved), None)
        elif not self._has_made_all:
            rerouted = reroute_for_unsaved_state(self._lane, self._position, self._recovery.replay)
        if rerouted is None:
            return None
        if self._position.batches < self._job.assignment.skip_to:
            self._link.send(p.Passed(self._position, blanks))
        return rerouted

    def _may_seek(self) -> bool:
        position, job = self._position, self._job
        if position.source != "indexed" or position.needs_forward or position.has_dropped:
            return False
        if job.options.skipping or job.position.skipped or position.start.state == UNKNOWN_STATE:
            return False
        states = (pickle.loads(s) if s else None for s in (position.start.state, position.state))
        is_regular = self._lane.is_regular(position.made, *states)
        self._position = position._replace(has_dropped=not is_regular)
        return is_regular

    def _jump(self, goal: int) -> None:
        """Seek from one milestone to the next, unless one shows that records are being dropped."""
        start, self._has_made_all = self._position, False
        while self._position.batches < goal:
            self._link.check_wanted()
            self._link.send(p.Alive())
            milestone = start.start.batches + (1 << self._position.made.bit_length())
            self._seek(min(milestone, goal) - 1)
            if (batch := next(self._lane, END)) is END:
                break
            self._advance(batch)
            if not self._may_seek():
                self._lane.set_state(pickle.loads(start.state))
                self._lane.new_counts()
                self._position = start._replace(has_dropped=True)
                break

    def _is_repeatable(self) -> bool:
        """Whether no stage keeps a count or a generator that a seek would leave behind.

        If one does, finding that out has moved it on. A lane that is inexact already is random.
        """
        position = self._position
        if position.inexact:
            return True
        self._lane.set_state(pickle.loads(position.before))
        again = fingerprint(next(self._lane, END))
        self._lane.new_counts()
        return again == position.fingerprint

    def _seek(self, batches: int) -> None:
        position = self._position
        states = pickle.loads(position.before), pickle.loads(position.state)
        if batches > position.batches and (
            passed := self._lane.seek(batches - position.batches, *states)
        ):
            state = dumps_state(self._lane.take()[0])
            progress = self._lane.progress_of_seek(position)
            self._position = position._replace(
                batches=position.batches + passed, state=state, history="", **progress
            )

    def _advance(self, batch: Any) -> None:
        old, lane, made = self._position, self._lane, fingerprint(batch)
        state, bookmark = lane.take()
        history = chained(old.history, made) if old.history or not old.made else ""
        milestone = (f"{made}/{history}",) if is_milestone(old.made + 1) else ()
        self._position = old._replace(
            batches=old.batches + 1,
            state=dumps_state(state),
            before=old.state,
            fingerprint=made,
            history=history,
            milestones=old.milestones + milestone,
            skipped=old.skipped + self._observer.new_skips(),
            bookmark="" if old.bookmarks_failed else self._bookmark,
            state_bookmark="" if old.bookmarks_failed else bookmark,
            unsaved=self._unsaved(old.unsaved),
            has_dropped=old.has_dropped or (batch is None and lane.can_seek),
            rereads=", ".join(lane.rereads),
            unchecked_shape=False,
            **lane.progress(old, state),
        )
        self._bookmark, self._has_made = bookmark, True
        self._observer.batch_made()

    def _unsaved(self, old: UnsavedState | None) -> UnsavedState | None:
        """The unsaved state for the next position. One that has failed to show again is dropped."""
        if (found := self._lane.unsaved) is None:
            is_over = old and old != UNSEEN and (self._has_made_all or old.is_unseeded)
            return None if is_over else old
        if found != old and not found.is_unseeded and self._recovery.replay == "auto":
            self._link.send(p.Notice(p.NO_BOOKMARK, f"{_WILL_FAST_FORWARD} {found.reason}"))
        return found

    def _told(self) -> LanePosition | Update:
        """The position for a batch's message. The first has all of it."""
        last, self._last_told = self._last_told, self._position
        return self._position if last is None else self._position.changes_from(last)

    def _ended(self) -> p.Ended:
        if (last := self._observer.new_skips()) and not self._position.state:
            raise WorkerFailedError(f"no batch could be made: record {last[0].key} {last[0].cause}")
        self._position = self._position._replace(skipped=self._position.skipped + last)
        state = self._position.state
        if state and not self._has_made and is_past(pickle.loads(state), self._lane.take()[0]):
            raise CutShort  # within the last batch of the replay
        return p.Ended(self._position._replace(ended=True, ran_out=self._lane.ran_out))

    def _encode(self, batch: Any) -> EncodedBatch:
        try:
            return EncodedBatch(self._recipe.as_delivered(batch))
        except Exception as error:
            if isinstance(error, OSError | MemoryError) or is_retried(error, self._recovery):
                raise  # some objects read their data only when they are pickled
            raise PicklingError(
                f"a batch cannot be pickled ({type(error).__name__}: {error}), so it cannot leave "
                "its worker; have the last stage return arrays and plain Python values"
            ) from error

    def _excess(self, limit: int) -> p.OverMemory | None:
        private_bytes = kernel.anonymous_bytes() - self._inherited_bytes
        position, mode = self._position, self._recovery.replay
        if private_bytes <= limit:
            return None
        bookmarked = self._bookmark and not position.bookmarks_failed
        restores = bookmarked or not (position.forward or self._lane.has_bookmarks)
        if (
            mode != "from_start"
            and restores
            and (mode == "state" or not position.must_rebuild_state)
        ):
            return p.OverMemory(private_bytes)
        self._memory_limit = None
        text = (
            "worker_memory_limit is off for it, since each replacement would have to fast-forward."
        )
        reason = position.unsaved.reason if position.unsaved else self._lane.why_no_bookmark
        self._link.send(p.Notice("memory limit", f"{text} {reason}".strip()))
        return None
