"""The trainer, as `pump` and `inbox` behave, with a consumer that checks every batch."""

import collections
import itertools

from resilient_loader.core import messages as p
from resilient_loader.core.positions import LanePosition, LaneSpec
from support.simulation.supervisor import Supervisor
from support.simulation.world import Violation

_KEPT_SEGMENTS = 6


class Lease:
    """A batch in a segment. It is `released` once nothing refers to it."""

    def __init__(self, segment, memory):
        self.segment, self.memory, self.released = segment, memory, False
        memory.lent = True

    def release(self):
        self.released, self.memory.lent = True, False


class LaneBuffer:
    def __init__(self, number, position):
        self.number = number
        self.lane = None
        self.received = collections.deque()
        self.arrived = self.delivered = position
        self.next_place = 0
        self.leases = []
        self.credit = self.lost_segments = 0
        self.failed = False


class Trainer:
    def __init__(self, world):
        self._world = world
        self._scenario = scenario = world.scenario
        start = LanePosition(source="streams" if scenario.replay == "forward" else "")
        self.unfinished = collections.deque(LaneBuffer(n, start) for n in range(scenario.lanes))
        self.pause_seconds = 0.0
        self._lanes = {}
        self._lane_ids = itertools.count()
        self._kept = []
        self._waiting = True
        self._second_chances = 2
        self._start_supervisor()

    def lose_supervisor(self):
        """What it had sent is heard first, as it is before any hang-up."""
        self.supervisor.die()
        self.supervisor.to_trainer.drain()
        self._lanes.clear()
        self._start_supervisor()

    def rewind(self, buffer):
        """As `set_state` does: back to the last batch delivered."""
        self._close(buffer)
        for _, _, lease in buffer.received:
            if lease:
                lease.release()
        buffer.received.clear()
        buffer.arrived, buffer.failed = buffer.delivered, False
        self._open(buffer)

    def _start_supervisor(self):
        scenario = self._scenario
        most_segments = scenario.lanes * (2 * scenario.window + _KEPT_SEGMENTS)
        self._mappings = {}
        self.supervisor = Supervisor(self._world, self._hear, most_segments)
        for buffer in self.unfinished:
            if not (buffer.failed or buffer.arrived.ended):
                self._open(buffer)

    def _open(self, buffer):
        buffer.lane = next(self._lane_ids)
        self._lanes[buffer.lane] = buffer
        buffer.leases = []
        buffer.credit = max(self._scenario.window - len(buffer.received), 0)
        where = p.Assignment(LaneSpec("loader", self._scenario.lanes), buffer.number)
        proven, inline = buffer.arrived.batches > 0, buffer.lost_segments > 1
        request = p.Open(
            buffer.lane, where, self._scenario.limits, buffer.arrived, buffer.credit, proven, inline
        )
        self.supervisor.from_trainer.send(request)

    def _close(self, buffer):
        if self._lanes.pop(buffer.lane, None):
            self.supervisor.from_trainer.send(p.Close(buffer.lane))

    def _hear(self, envelope):
        message, memory = envelope
        if isinstance(message, p.Attach):
            lost = self._world.strikes("trainer cannot map")
            self._mappings[message.segment] = None if lost else memory
        elif isinstance(message, p.Detach):
            del self._mappings[message.segment]
        elif buffer := self._lanes.get(message.lane):
            report = message.report
            if isinstance(report, p.BatchReady):
                self._receive(buffer, report)
            elif isinstance(report, p.Ended):
                self._arrive(buffer, report.position, (), None)
                self._close(buffer)
            elif isinstance(report, p.Failed):
                buffer.failed = True
                self._close(buffer)
                self._ring()

    def _receive(self, buffer, made):
        batch, lease = made.inline, None
        if made.segment is not None:
            if (memory := self._mappings[made.segment]) is None:
                buffer.lost_segments += 1
                self._close(buffer)
                self._open(buffer)
                return
            lease = Lease(made.segment, memory)
            buffer.leases.append(lease)
            if sum(not x.released for x in buffer.leases) > self._scenario.window + _KEPT_SEGMENTS:
                self._world.note("batch copied out")
                lease.release()
                batch, lease = memory.content, None
        buffer.credit -= 1
        if buffer.credit < 0:
            raise Violation("a batch was made without credit")
        self._arrive(buffer, made.position, batch, lease)

    def _arrive(self, buffer, position, batch, lease):
        buffer.arrived = position
        buffer.received.append((position, batch, lease))
        self._ring()

    def _ring(self):
        if self._waiting:
            self._waiting = False
            self._world.after(self._world.moment(), self._step)

    def _step(self):
        world, buffer = self._world, self.unfinished[0]
        if buffer.received:
            self._consume(buffer)
        elif not buffer.failed:
            self._waiting = True
            return
        elif self._second_chances:
            self._second_chances -= 1
            self.rewind(buffer)
        else:
            self.unfinished.popleft()
        if self.unfinished:
            if self.pause_seconds:
                world.note("trainer pause")
            world.after(self.pause_seconds + 5 * world.moment(), self._step)
            self.pause_seconds = 0.0

    def _consume(self, buffer):
        position, batch, lease = buffer.received.popleft()
        self._check(buffer, position, lease.memory.content if lease else batch)
        buffer.delivered = position
        if position.ended:
            self._world.note("lane completed")
            self.unfinished.popleft()
            return
        self.unfinished.rotate(-1)
        rng = self._world.rng
        if lease:
            self._kept.append(lease)
        while self._kept and rng.random() >= self._scenario.keeping:
            self._kept.pop(rng.randrange(len(self._kept))).release()
        due = self._scenario.window - len(buffer.received) - buffer.credit
        if due > 0 and buffer.lane in self._lanes:
            buffer.credit += due
            free = tuple(lease.segment for lease in buffer.leases if lease.released)
            buffer.leases = [lease for lease in buffer.leases if not lease.released]
            self.supervisor.from_trainer.send(p.Credit(buffer.lane, due, free))

    def _check(self, buffer, position, batch):
        skipped = {skip.place for skip in position.skipped}
        left = (x for x in range(buffer.next_place, self._scenario.records) if x not in skipped)
        expected = tuple(itertools.islice(left, self._scenario.batch_size))
        count = buffer.delivered.batches + bool(expected)
        if (batch, position.batches, position.ended) != (expected, count, not expected):
            raise Violation(f"wrong batch: {batch} at {position}, where {expected} was due")
        if not skipped.issuperset(skip.place for skip in buffer.delivered.skipped):
            raise Violation("a skip that was delivered has been forgotten")
        if expected:
            buffer.next_place = expected[-1] + 1
