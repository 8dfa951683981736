"""Makes a lane's batches, and keeps its position."""

import operator
import pickle
import time
from typing import Any

from resilient_loader.core import messages as p
from resilient_loader.core.adapter import CutShort, LaneIterator, LaneRecipe
from resilient_loader.core.feed import END
from resilient_loader.core.outages import is_retried
from resilient_loader.core.positions import UNKNOWN_STATE, LanePosition, is_milestone
from resilient_loader.errors import PicklingError, WorkerFailedError
from resilient_loader.options import Recovery
from resilient_loader.state.shapes import is_past
from resilient_loader.system import kernel
from resilient_loader.transport.classes import dumps_state
from resilient_loader.transport.encoding import EncodedBatch
from resilient_loader.transport.fingerprint import fingerprint
from resilient_loader.worker.link import Link
from resilient_loader.worker.observer import BadRecordObserver
from resilient_loader.worker.replay import in_doubt

LastMessage = p.Ended | p.OverMemory | p.Rerouted

_BATCHES_BEFORE_A_SEEK = 8  # in which hidden state has time to show


class Producer:
    """`inherited_bytes` is the memory that the process had before it loaded the pipeline.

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
    ) -> None:
        self._link, self._recipe, self._lane, self._job = link, recipe, lane, job
        self._recovery, self._observer = recovery, observer
        self._inherited_bytes = inherited_bytes
        self._memory_limit = recovery.worker_memory_limit
        self._position, self._bookmark, self._has_made = job.position, "", False
        self._has_made_all, self._skips_told = has_made_all, 0
        if job.position.state:
            state, self._bookmark = lane.take()
            # A state that has been through JSON may have lost detail.
            if self._bookmark or (job.position.fingerprint and not job.position.inexact):
                pickled = dumps_state(state)
                origin = job.position.origin if job.position.batches else pickled
                self._position = job.position._replace(state=pickled, origin=origin)
        counts = lane.new_counts()
        self._position = self._position._replace(
            counts=job.position.counts or tuple(counts), lengths=lane.lengths
        )

    def run(self) -> LastMessage:
        return self._pass_batches() or self._make_batches()

    def _make_batches(self) -> LastMessage:
        link, lane, encoded = self._link, self._lane, None
        while True:
            if self._needs_no_cut():
                return p.Rerouted(self._position._replace(lengths={}), None)
            link.wait_for_grant()
            if seconds := lane.begin_batch():
                link.send(p.StageTimes(seconds))
            if (batch := next(lane, END)) is END:
                return self._doubted() or self._ended()
            if doubted := self._doubted():
                return doubted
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
            if self._needs_no_cut():
                self._link.send(p.Passed(self._told(), blanks))
                return p.Rerouted(self._position._replace(lengths={}), None)
            batch = next(self._lane, END)
            if doubted := self._doubted(blanks):
                return doubted
            if batch is END:
                self._link.send(p.Passed(self._told(), blanks))
                return self._ended()
            self._advance(batch)
            blanks, made = blanks + (batch is None), made + 1
            is_due = made == _BATCHES_BEFORE_A_SEEK and self._position.batches < goal - 1
            if is_due and self._lane.can_seek and self._may_seek():
                if not self._is_repeatable():
                    self._link.send(p.Passed(self._told(), blanks))
                    return p.Rerouted(self._position, p.Strategy.TRY_FORWARD)
                self._jump(goal)
            excess = self._memory_limit and self._excess(self._memory_limit)
            if excess or job.careful or self._position.batches == goal or time.monotonic() >= due:
                self._link.send(p.Passed(self._told(), blanks))
                blanks, due = 0, time.monotonic() + job.options.progress_interval
            if excess:
                return excess
        return None

    def _doubted(self, blanks: int = 0) -> p.Rerouted | None:
        if self._has_made_all or self._lane.doubt is None:
            return None
        if (doubted := in_doubt(self._lane, self._position, self._recovery.replay)) is None:
            return None
        if self._position.batches < self._job.assignment.skip_to:
            self._link.send(p.Passed(self._told(), blanks))
        return doubted

    def _needs_no_cut(self) -> bool:
        """Only once a batch has been made are the buffers sure to be filled."""
        if not self._lane.is_cut or self._lane.has_met_the_end:
            return False
        return self._has_made or bool(self._position.fingerprint and not self._position.inexact)

    def _may_seek(self) -> bool:
        position, job = self._position, self._job
        if position.source != "indexed" or position.needs_forward or position.has_dropped:
            return False
        if job.options.skipping or job.position.skipped or position.origin == UNKNOWN_STATE:
            return False
        origin, state = (pickle.loads(s) if s else None for s in (position.origin, position.state))
        is_regular = self._lane.is_regular(position.batches, origin, state)
        self._position = position._replace(has_dropped=not is_regular)
        return is_regular

    def _jump(self, goal: int) -> None:
        """Seek from one milestone to the next, unless one shows that records are being dropped."""
        start, self._has_made_all = self._position, False
        while self._position.batches < goal:
            self._link.check_wanted()
            self._link.send(p.Alive())
            self._seek(min(1 << self._position.batches.bit_length(), goal) - 1)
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
            self._position = position._replace(batches=position.batches + passed, state=state)

    def _advance(self, batch: Any) -> None:
        old, made = self._position, fingerprint(batch)
        state, bookmark = self._lane.take()
        batches = old.batches + 1
        self._position = LanePosition(
            batches,
            dumps_state(state),
            old.state,
            old.origin,
            made,
            (*old.milestones, made) if is_milestone(batches) else old.milestones,
            old.source,
            old.forward,
            old.inexact,
            old.skipped + self._observer.new_skips(),
            bookmark="" if old.bookmarks_failed else self._bookmark,
            bookmarks_failed=old.bookmarks_failed,
            state_bookmark="" if old.bookmarks_failed else bookmark,
            doubt=self._lane.doubt or (None if self._has_made_all else old.doubt),
            has_dropped=old.has_dropped or (batch is None and self._lane.can_seek),
            trial=old.trial,
            verdicts=old.verdicts,
            rereads=", ".join(self._lane.rereads),
            counts=tuple(map(operator.add, old.counts, self._lane.new_counts())),
            read_to=_furthest(old.read_to, self._lane.read_to()),
            is_changed=old.is_changed,
            origin_bookmark=old.origin_bookmark,
            lengths=old.lengths,
            first_records=self._lane.first_records() | old.first_records,
            keys=self._lane.keys(),
        )
        self._bookmark, self._has_made = bookmark, True
        self._observer.batch_made()

    def _told(self) -> LanePosition:
        """The position for a message. It lists only the skips that no earlier one has."""
        position, told = self._position, self._skips_told
        self._skips_told = len(position.skipped)
        return (
            position._replace(skipped=position.skipped[told:], skips_told=told)
            if told
            else position
        )

    def _ended(self) -> p.Ended | p.Rerouted:
        if (last := self._observer.new_skips()) and not self._position.state:
            raise WorkerFailedError(f"no batch could be made: record {last[0].key} {last[0].cause}")
        self._position = self._position._replace(skipped=self._position.skipped + last)
        state = self._position.state
        if state and not self._has_made and is_past(pickle.loads(state), self._lane.take()[0]):
            raise CutShort  # within the last batch of the replay
        if (lengths := self._lane.pass_the_end()) is None:
            return p.Ended(self._position._replace(ended=True))
        (beyond, bookmark), old = self._lane.take(), self._position
        # No replay of the longer data would make the batches so far.
        position = old._replace(
            state=dumps_state(beyond),
            state_bookmark=bookmark,
            before=b"",
            bookmark="",
            fingerprint="",
            origin=UNKNOWN_STATE,
            origin_bookmark="",
            is_changed=False,
            counts=tuple(map(operator.add, old.counts, self._lane.new_counts())),
            read_to=_furthest(old.read_to, self._lane.read_to()),
            lengths=lengths,
        )
        return p.Rerouted(position, None)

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
        if mode != "from_start" and restores and (mode == "state" or not position.is_in_doubt):
            return p.OverMemory(private_bytes)
        self._memory_limit = None
        text = (
            "worker_memory_limit is off for it, since each replacement would have to fast-forward."
        )
        reason = position.doubt.reason if position.doubt else self._lane.why_no_bookmark
        self._link.send(p.Notice("memory limit", f"{text} {reason}".strip()))
        return None


def _furthest(old: dict[str, int], new: dict[str, int]) -> dict[str, int]:
    """A thread may have read further ahead in an earlier worker."""
    return old | {path: max(index, old.get(path, 0)) for path, index in new.items()}
