"""The trainer, as `pump` and `inbox` behave, with a consumer that checks every batch."""

import collections
import itertools

from resilient_loader.core import messages as p
from simulation.supervisor import Supervisor
from simulation.world import Violation

_KEPT_SEGMENTS = 6


class Lease:
    """A batch in a segment. It is `released` once nothing refers to it."""

    def __init__(self, segment, memory):
        self.segment, self.memory, self.released = segment, memory, False
        memory.lent = True

    def release(self):
        self.released, self.memory.lent = True, False


class Inbox:
    def __init__(self, number, position):
        self.number = number
        self.lane = None
        self.arrivals = collections.deque()
        self.arrived = self.delivered = position
        self.next_place = 0
        self.leases = []
        self.credit = self.lost_segments = 0
        self.failed = False


class Trainer:
    def __init__(self, world):
        self._world = world
        self._scenario = scenario = world.scenario
        start = p.Position(forward=scenario.replay == "forward")
        self.unfinished = collections.deque(Inbox(n, start) for n in range(scenario.lanes))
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

    def rewind(self, inbox):
        """As `set_state` does: back to the last batch delivered."""
        self._close(inbox)
        for _, _, lease in inbox.arrivals:
            if lease:
                lease.release()
        inbox.arrivals.clear()
        inbox.arrived, inbox.failed = inbox.delivered, False
        self._open(inbox)

    def _start_supervisor(self):
        scenario = self._scenario
        most_segments = scenario.lanes * (2 * scenario.window + _KEPT_SEGMENTS)
        self._mappings = {}
        self.supervisor = Supervisor(self._world, self._hear, most_segments)
        for inbox in self.unfinished:
            if not (inbox.failed or inbox.arrived.ended):
                self._open(inbox)

    def _open(self, inbox):
        inbox.lane = next(self._lane_ids)
        self._lanes[inbox.lane] = inbox
        inbox.leases = []
        inbox.credit = max(self._scenario.window - len(inbox.arrivals), 0)
        where = p.Assignment(p.Geometry("loader", self._scenario.lanes), inbox.number)
        proven, inline = inbox.arrived.batches > 0, inbox.lost_segments > 1
        request = p.Open(inbox.lane, where, inbox.arrived, inbox.credit, proven, inline)
        self.supervisor.from_trainer.send(request)

    def _close(self, inbox):
        if self._lanes.pop(inbox.lane, None):
            self.supervisor.from_trainer.send(p.Close(inbox.lane))

    def _hear(self, envelope):
        message, memory = envelope
        if isinstance(message, p.Attach):
            lost = self._world.strikes("trainer cannot map")
            self._mappings[message.segment] = None if lost else memory
        elif isinstance(message, p.Detach):
            del self._mappings[message.segment]
        elif inbox := self._lanes.get(message.lane):
            news = message.news
            if isinstance(news, p.Made):
                self._receive(inbox, news)
            elif isinstance(news, p.Ended):
                self._arrive(inbox, news.position, (), None)
                self._close(inbox)
            elif isinstance(news, p.Failed):
                inbox.failed = True
                self._close(inbox)
                self._ring()

    def _receive(self, inbox, made):
        batch, lease = made.inline, None
        if made.segment is not None:
            if (memory := self._mappings[made.segment]) is None:
                inbox.lost_segments += 1
                self._close(inbox)
                self._open(inbox)
                return
            lease = Lease(made.segment, memory)
            inbox.leases.append(lease)
            if sum(not x.released for x in inbox.leases) > self._scenario.window + _KEPT_SEGMENTS:
                self._world.note("batch copied out")
                lease.release()
                batch, lease = memory.content, None
        inbox.credit -= 1
        if inbox.credit < 0:
            raise Violation("a batch was made without credit")
        self._arrive(inbox, made.position, batch, lease)

    def _arrive(self, inbox, position, batch, lease):
        inbox.arrived = position
        inbox.arrivals.append((position, batch, lease))
        self._ring()

    def _ring(self):
        if self._waiting:
            self._waiting = False
            self._world.after(self._world.moment(), self._step)

    def _step(self):
        world, inbox = self._world, self.unfinished[0]
        if inbox.arrivals:
            self._consume(inbox)
        elif not inbox.failed:
            self._waiting = True
            return
        elif self._second_chances:
            self._second_chances -= 1
            self.rewind(inbox)
        else:
            self.unfinished.popleft()
        if self.unfinished:
            if self.pause_seconds:
                world.note("trainer pause")
            world.after(self.pause_seconds + 5 * world.moment(), self._step)
            self.pause_seconds = 0.0

    def _consume(self, inbox):
        position, batch, lease = inbox.arrivals.popleft()
        self._check(inbox, position, lease.memory.content if lease else batch)
        inbox.delivered = position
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
        due = self._scenario.window - len(inbox.arrivals) - inbox.credit
        if due > 0 and inbox.lane in self._lanes:
            inbox.credit += due
            free = tuple(lease.segment for lease in inbox.leases if lease.released)
            inbox.leases = [lease for lease in inbox.leases if not lease.released]
            self.supervisor.from_trainer.send(p.Returned(inbox.lane, due, free))

    def _check(self, inbox, position, batch):
        skipped = {skip.place for skip in position.skipped}
        left = (x for x in range(inbox.next_place, self._scenario.records) if x not in skipped)
        expected = tuple(itertools.islice(left, self._scenario.batch_size))
        count = inbox.delivered.batches + bool(expected)
        if (batch, position.batches, position.ended) != (expected, count, not expected):
            raise Violation(f"wrong batch: {batch} at {position}, where {expected} was due")
        if not skipped.issuperset(skip.place for skip in inbox.delivered.skipped):
            raise Violation("a skip that was delivered has been forgotten")
        if expected:
            inbox.next_place = expected[-1] + 1
