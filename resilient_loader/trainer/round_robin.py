"""Reads a pipeline's lanes in turn, exactly as grain does.

The cursor is replaced in one assignment, and what is left in an inbox is judged against it, so an
interrupt at any point loses and repeats nothing.
"""

import contextlib
import functools

from resilient_loader.core import messages as p
from resilient_loader.core.feed import END, Item
from resilient_loader.errors import ClosedError
from resilient_loader.pipelines.cursor import Cursor
from resilient_loader.shipping.pipeline_file import Parcel
from resilient_loader.trainer import messages as wording
from resilient_loader.trainer.lane_buffer import Arrival, History, Inbox
from resilient_loader.trainer.run import Session

_EXTRA_BATCHES = 2  # besides its buffer, a worker of grain's has one being made and one in transit


class RoundRobin:
    """A `Feed`."""

    def __init__(
        self, session: Session, parcel: Parcel, histories: dict[int, History], origin: Cursor
    ) -> None:
        self.origin = origin
        self.has_failed = False
        self._session = session
        # In a list, which the inboxes share without holding on to this object.
        self._cursor = [origin]
        self._head: tuple[Cursor, Item] | None = None
        self._started = False
        self._closed = False
        self._drops_none = origin.geometry.layout == "counter"
        shard = origin.plan.identity["shard"]
        several = " of " in shard and "," not in shard and shard != "0 of 1"
        self._limit = session.options.recovery.max_skipped_records
        could_skip = not self._limit and origin.plan.why_not_skippable() is None
        self._inboxes = [
            Inbox(
                parcel.depot,
                p.Assignment(origin.geometry, number, parcel.span),
                position,
                history=histories[number],
                window=max(origin.plan.buffer_size, 1) + _EXTRA_BATCHES,
                name=f"worker {number}" + (f" (shard {shard})" if several else ""),
                could_skip=could_skip,
                step_of=functools.partial(_step_of, self._cursor, number),
            )
            for number, position in enumerate(origin.lanes)
        ]

    def start(self) -> None:
        if not self._started:
            for inbox in self._inboxes:
                self._session.open(inbox)
            self._started = True

    def peek(self) -> Item:
        if self._closed:
            raise ClosedError
        if self._head is not None and self._head[0] is self._cursor[0]:
            return self._head[1]
        self.start()
        while True:
            cursor = self._cursor[0]
            if cursor.lanes[cursor.turn].ended:
                if all(lane.ended for lane in cursor.lanes):
                    return Item(END, cursor)
                self._move(cursor, cursor.after(cursor.lanes[cursor.turn], delivered=False))
                continue
            arrival = self._wait(self._inboxes[cursor.turn], cursor.lanes[cursor.turn])
            batch = arrival.batch
            delivered = batch is not END and not (batch is None and self._drops_none)
            after = cursor.after(arrival.position, delivered=delivered)
            if error := wording.too_many_skips(cursor, after, self._limit):
                raise self._failed(error)
            if delivered:
                self._head = cursor, Item(batch, after)
                return self._head[1]
            self._move(cursor, after)

    def advance(self, item: Item) -> None:
        if (head := self._head) is not None and head[1] is item:
            assert isinstance(item.mark, Cursor)
            self._move(head[0], item.mark)
            self._head = None

    def close(self) -> None:
        self._closed, self._head = True, None
        for inbox in self._inboxes:
            self._session.release(inbox)

    def _move(self, old: Cursor, new: Cursor) -> None:
        moved = self._cursor[0] is old
        self._cursor[0] = new
        inbox, position = self._inboxes[old.turn], new.lanes[old.turn]
        self._discard(inbox, position)
        if moved:
            for skip in position.skipped[len(old.lanes[old.turn].skipped) :]:
                self._session.reporter.skipped(skip, inbox, old.step)

    def _discard(self, inbox: Inbox, passed: p.Position) -> None:
        with contextlib.suppress(IndexError):  # it is empty, or `close` has emptied it
            if inbox.arrivals[0].position is passed:
                inbox.arrivals.popleft()
        # With more credit out than this, the pump is about to wake for a batch anyway.
        if inbox.credit < 2 and not passed.ended:
            self._session.wake()

    def _wait(self, inbox: Inbox, passed: p.Position) -> Arrival:
        while True:
            failure = inbox.failure  # before the arrivals, since it follows the last of them
            if inbox.closed:
                raise ClosedError
            try:
                arrival = inbox.arrivals[0]
            except IndexError:
                arrival = None
            if arrival is not None and arrival.position is not passed:
                return arrival
            if arrival is not None:
                self._discard(inbox, passed)
            elif failure is not None:
                raise self._failed(failure())
            elif not inbox.closed:
                inbox.bell.wait()

    def _failed(self, error: BaseException) -> BaseException:
        self.has_failed = True
        return error


def _step_of(latest: list[Cursor], number: int, batches: int) -> int:
    """The step of a lane's batch that follows its first `batches`, if no lane ends before it."""
    cursor = latest[0]
    total = len(cursor.lanes)
    order = [(cursor.turn + i) % total for i in range(total)]
    live = [i for i in order if i == number or not cursor.lanes[i].ended]
    return cursor.step + (batches - cursor.lanes[number].batches) * len(live) + live.index(number)
