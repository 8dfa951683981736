"""Reads a pipeline's lanes in turn, exactly as grain does.

The cursor is replaced in one assignment, and what is left in an inbox is judged against it, so an
interrupt at any point loses and repeats nothing.
"""

import contextlib
import functools

from resilient_loader.core import messages as p
from resilient_loader.core.feed import END, Item
from resilient_loader.errors import ClosedError
from resilient_loader.pipelines.cursor import PipelinePosition
from resilient_loader.shipping.pipeline_file import PickledPipeline
from resilient_loader.trainer import messages as messages
from resilient_loader.trainer.lane_buffer import History, LaneBuffer, ReceivedBatch
from resilient_loader.trainer.run import Session

_EXTRA_BATCHES = 2  # besides its buffer, a worker of grain's has one being made and one in transit


class RoundRobin:
    """A `Feed`."""

    def __init__(
        self,
        session: Session,
        pickled: PickledPipeline,
        histories: dict[int, History],
        origin: PipelinePosition,
    ) -> None:
        self.origin = origin
        self.has_failed = False
        self._session = session
        # In a list, which the inboxes share without holding on to this object.
        self._cursor = [origin]
        self._head: tuple[PipelinePosition, Item] | None = None
        self._started = False
        self._closed = False
        self._drops_none = origin.spec.layout == "counter"
        shard = origin.plan.identity["shard"]
        several = " of " in shard and "," not in shard and shard != "0 of 1"
        self._limit = session.options.recovery.max_skipped_records
        could_skip = not self._limit and origin.plan.why_not_skippable() is None
        self._buffers = [
            LaneBuffer(
                pickled.file,
                p.Assignment(origin.spec, number, pickled.span),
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
            for buffer in self._buffers:
                self._session.open(buffer)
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
            received = self._wait(self._buffers[cursor.turn], cursor.lanes[cursor.turn])
            batch = received.batch
            delivered = batch is not END and not (batch is None and self._drops_none)
            after = cursor.after(received.position, delivered=delivered)
            if error := messages.too_many_skips(cursor, after, self._limit):
                raise self._failed(error)
            if delivered:
                self._head = cursor, Item(batch, after)
                return self._head[1]
            self._move(cursor, after)

    def advance(self, item: Item) -> None:
        if (head := self._head) is not None and head[1] is item:
            assert isinstance(item.position, PipelinePosition)
            self._move(head[0], item.position)
            self._head = None

    def close(self) -> None:
        self._closed, self._head = True, None
        for buffer in self._buffers:
            self._session.release(buffer)

    def _move(self, old: PipelinePosition, new: PipelinePosition) -> None:
        moved = self._cursor[0] is old
        self._cursor[0] = new
        buffer, position = self._buffers[old.turn], new.lanes[old.turn]
        self._discard(buffer, position)
        if moved:
            for skip in position.skipped[len(old.lanes[old.turn].skipped) :]:
                self._session.reporter.skipped(skip, buffer, old.step)

    def _discard(self, buffer: LaneBuffer, passed: p.LanePosition) -> None:
        with contextlib.suppress(IndexError):  # it is empty, or `close` has emptied it
            if buffer.received[0].position is passed:
                buffer.received.popleft()
        # With more credit out than this, the pump is about to wake for a batch anyway.
        if buffer.credit < 2 and not passed.ended:
            self._session.wake()

    def _wait(self, buffer: LaneBuffer, passed: p.LanePosition) -> ReceivedBatch:
        while True:
            failure = buffer.failure  # before the arrivals, since it follows the last of them
            if buffer.closed:
                raise ClosedError
            try:
                received = buffer.received[0]
            except IndexError:
                received = None
            if received is not None and received.position is not passed:
                return received
            if received is not None:
                self._discard(buffer, passed)
            elif failure is not None:
                raise self._failed(failure())
            elif not buffer.closed:
                buffer.wakeup.wait()

    def _failed(self, error: BaseException) -> BaseException:
        self.has_failed = True
        return error


def _step_of(latest: list[PipelinePosition], number: int, batches: int) -> int:
    """The step of a lane's batch that follows its first `batches`, if no lane ends before it."""
    cursor = latest[0]
    total = len(cursor.lanes)
    order = [(cursor.turn + i) % total for i in range(total)]
    live = [i for i in order if i == number or not cursor.lanes[i].ended]
    return cursor.step + (batches - cursor.lanes[number].batches) * len(live) + live.index(number)
