"""Reads a pipeline's lanes in turn, exactly as grain does.

The position is replaced in one assignment, and what is left in a buffer is judged against it, so an
interrupt at any point loses and repeats nothing.
"""

import contextlib
import functools
from collections.abc import Callable

from resilient_loader.core.feed import END, Item
from resilient_loader.core.positions import LanePosition, PipelinePosition
from resilient_loader.errors import ClosedError
from resilient_loader.trainer import messages
from resilient_loader.trainer.lane_buffer import LaneBuffer, ReceivedBatch
from resilient_loader.trainer.run import Run

NewBuffer = Callable[[PipelinePosition, int, int, Callable[[int], int]], LaneBuffer]
"""Takes a position, a lane's number, its `skip_to`, and its `step_of`."""

# Fewer batches of a lane than this are quicker to take and drop than to start a worker for.
_LEAST_LATER_SKIP = 256


class RoundRobin:
    """A `Feed`. If it `drops_none`, a None is a filtered element that only keeps its turn."""

    def __init__(
        self, run: Run, first_position: PipelinePosition, new_buffer: NewBuffer, *, drops_none: bool
    ) -> None:
        self.first_position = first_position
        self.has_failed = False
        self._run, self._new_buffer, self._drops_none = run, new_buffer, drops_none
        # In a list, which the buffers share without holding on to this object.
        self._latest = [first_position]
        self._head: tuple[PipelinePosition, Item] | None = None
        self._closed = False
        self._buffers: list[LaneBuffer] = []
        self._renew_buffers(0)

    def _renew_buffers(self, skip: int) -> None:
        for buffer in self._buffers:
            self._run.release(buffer)
        position, self._started = self._latest[0], False
        self._buffers = [
            self._new_buffer(
                position,
                n,
                skip and lane.batches + skip,
                functools.partial(_step_of, self._latest, n),
            )
            for n, lane in enumerate(position.lanes)
        ]

    def skip(self, batches: int) -> None:
        """Move the first position on, before the feed is used. The workers pass whole rounds."""
        goal, least = self.first_position.step + batches, 1
        while live := sum(not lane.ended for lane in self._latest[0].lanes):
            # Short of the last batch, after which no lane may be found to have ended.
            if (rounds := (goal - self._latest[0].step - 1) // live) < least:
                break
            self._pass_rounds(rounds)
            least = _LEAST_LATER_SKIP
        while self._latest[0].step < goal and (item := self.peek()).batch is not END:
            self.advance(item)
        self.first_position = self._latest[0]

    def _pass_rounds(self, rounds: int) -> None:
        start = self._latest[0]
        self._pass_in_workers(rounds)
        passed = self._latest[0].lanes
        # A lane may have jumped over dropped records before another found that there are some.
        if len({lane.has_dropped for lane in passed}) > 1:
            self._latest[0] = start._replace(lanes=_all_dropping(start.lanes))
            self._pass_in_workers(rounds)

    def _pass_in_workers(self, rounds: int) -> None:
        start = self._latest[0]
        if any(lane.has_dropped for lane in start.lanes):
            self._latest[0] = start._replace(lanes=_all_dropping(start.lanes))
        self._renew_buffers(rounds)
        self.start()
        made: list[tuple[int, int, int]] = []
        for _ in self._buffers:
            old = self._latest[0]
            self._move(old, new := self._next_turn(old)[1])
            if not old.lanes[old.turn].ended:
                made.append(
                    (new.lanes[old.turn].batches - old.lanes[old.turn].batches, len(made), new.turn)
                )
        if all(lane.ended for lane in new.lanes):  # the turn follows the lane that ends last
            self._latest[0] = new._replace(turn=max(made)[-1])

    def start(self) -> None:
        if not self._started:
            for buffer in self._buffers:
                self._run.open(buffer)
            self._started = True

    def peek(self) -> Item:
        if self._closed:
            raise ClosedError
        if self._head is not None and self._head[0] is self._latest[0]:
            return self._head[1]
        self.start()
        while True:
            position = self._latest[0]
            if position.lanes[position.turn].ended and all(lane.ended for lane in position.lanes):
                return Item(END, position)
            batch, after = self._next_turn(position)
            if after.step > position.step:
                self._head = position, Item(batch, after)
                return self._head[1]
            self._move(position, after)

    def first_of_each_lane(self) -> list[object]:
        self.start()
        pairs = zip(self._buffers, self._latest[0].lanes, strict=True)
        firsts = (buffer.first() for buffer, lane in pairs if not lane.ended)
        batches = (one.batch for one in firsts if isinstance(one, ReceivedBatch))
        return [batch for batch in batches if batch is not END and batch is not None]

    def _next_turn(self, position: PipelinePosition) -> tuple[object, PipelinePosition]:
        """What the lane whose turn it is gives, and the position after that."""
        lane = position.lanes[position.turn]
        if lane.ended:
            return END, position.after(lane, delivered=0)
        moved, batch, blanks = self._wait(self._buffers[position.turn], lane)
        dropped = (batch is None if blanks is None else blanks) if self._drops_none else 0
        after = position.after(moved, delivered=moved.batches - lane.batches - dropped)
        if error := messages.too_many_skips(position, after, self._run.options.recovery):
            raise self._failed(error)
        if moved.first_records != lane.first_records and (same := messages.same_records(after)):
            raise self._failed(same)
        return batch, after

    def advance(self, item: Item) -> None:
        if (head := self._head) is not None and head[1] is item:
            assert isinstance(item.position, PipelinePosition)
            self._move(head[0], item.position)
            self._head = None

    def close(self) -> None:
        self._closed, self._head = True, None
        for buffer in self._buffers:
            self._run.release(buffer)

    def _move(self, old: PipelinePosition, new: PipelinePosition) -> None:
        moved = self._latest[0] is old
        self._latest[0] = new
        buffer, lane = self._buffers[old.turn], new.lanes[old.turn]
        self._discard(buffer, lane)
        if moved:
            for skip in lane.skipped[len(old.lanes[old.turn].skipped) :]:
                self._run.reporter.skipped(skip, buffer, old.step)
            if lane.ran_out:
                self._run.reporter.source_ended(lane.ran_out, buffer, old.step)

    def _discard(self, buffer: LaneBuffer, passed: LanePosition) -> None:
        with contextlib.suppress(IndexError):  # it is empty, or `close` has emptied it
            if buffer.received[0].position is passed:
                buffer.received.popleft()
        # With more credit out than this, the client is about to wake for a batch anyway.
        if buffer.credit < 2 and not passed.ended:
            self._run.wake()

    def _wait(self, buffer: LaneBuffer, passed: LanePosition) -> ReceivedBatch:
        while isinstance(first := buffer.first(), ReceivedBatch):
            if first.position is not passed:
                return first
            self._discard(buffer, passed)
        raise self._failed(first())

    def _failed(self, error: BaseException) -> BaseException:
        self.has_failed = True
        return error


def _all_dropping(lanes: tuple[LanePosition, ...]) -> tuple[LanePosition, ...]:
    return tuple(lane._replace(has_dropped=True) for lane in lanes)


def _step_of(latest: list[PipelinePosition], number: int, batches: int) -> int:
    """The step of a lane's batch that follows its first `batches`, if no lane ends before it."""
    position = latest[0]
    total = len(position.lanes)
    order = [(position.turn + i) % total for i in range(total)]
    live = [i for i in order if i == number or not position.lanes[i].ended]
    return (
        position.step + (batches - position.lanes[number].batches) * len(live) + live.index(number)
    )
