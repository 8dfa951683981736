"""A worker, as `work` and `link` behave. Its observer and its replay table are the real ones.

A batch is the tuple of its records' places, and grain's state is the next place.
"""

import collections
import contextlib
import math
from typing import NamedTuple

from resilient_loader.core import messages as p
from resilient_loader.events import FaultKind
from resilient_loader.replay import table
from resilient_loader.replay.table import Outcome
from resilient_loader.worker.observer import BadRecordObserver
from support.simulation.world import HANG_UP, Process, Violation

# An outage of nothing but a lane's last few records is just what bad records look like.
_TAIL_RECORDS = 20


# What the probe says of each kind of pipeline, and the strategies that reproduce its batches.
_FORWARDS = {p.Strategy.FORWARD, p.Strategy.TRY_FORWARD}
_TRUTH = {
    "restore": ("indexed", {p.Strategy.REMAKE, *_FORWARDS}),
    "hidden": ("indexed", _FORWARDS),
    "random": ("indexed", set()),
    "forward": ("streams", _FORWARDS),
    "bookmark": ("streams", {p.Strategy.BOOKMARK, *_FORWARDS}),
    "wrong bookmark": ("streams", _FORWARDS),
}


class Blow(NamedTuple):
    """A fault that struck a worker. `effect` is "crash", "error" (retryable) or "fatal"."""

    fault: str
    effect: str
    place: int | None = None


class _LastWords(Exception):
    """Ends the worker, after it has sent its arguments."""


def raised(*, retryable, final=False):
    return p.Raised(p.ErrorReport(b"", "an error", ""), retryable, final)


class Worker(Process):
    def __init__(self, world, line, report_exit):
        super().__init__(world)
        self.stage = "starting"
        self._line = line
        self._send = line.up.send
        self._report_exit = report_exit
        self._grants = collections.deque()
        self._mappings = {}
        self._place = None  # of the record that was read last
        self._has_replayed = False

    def suffer(self, fault, effect="crash"):
        self._line.blows.append(Blow(fault, effect, self._place))

    def died(self):
        self._send(HANG_UP)
        self.world.after(self.world.moment(), self._report_exit)

    def live(self):
        try:
            yield from self._serve()
        except _LastWords as last:
            for message in last.args:
                self._send(message)
        self.stage = "leaving"
        yield self.world.moment()

    def _serve(self):
        job = yield from self._take()
        self.stage = "loading"
        yield self.world.rng.random() * 0.05
        if self.world.strikes("hang at start-up"):
            yield from self._fail("hang at start-up", "hangs")
        if self.world.strikes("error at start-up"):
            yield from self._fail("error at start-up", "raises OSError")
        if job.may_probe and job.position.state and not job.position.source:
            self.stage = "probing"
            self._send(p.Probing())
            yield self.world.moment()
            raise _LastWords(p.Probed(_TRUTH[self.world.scenario.replay][0]))
        self._observer = BadRecordObserver(job, self._send)
        self._send(p.Loaded())
        position = yield from self._replay(job)
        self._observer.resumed()
        self._send(p.Resumed(not position.inexact))
        if job.suspects:
            self.stage = "on trial"
            made = yield from self._next(position)
            made = bool(made) or self._has_replayed
            readable = self._observer.vouches_for_storage(has_made_a_batch=made)
            if not readable:
                self.suffer("no neighbours", "fatal")
            raise _LastWords(p.Neighbours(readable))
        while True:
            position = yield from self._make(position)
            self._observer.batch_made()
            self.stage, self._place = "just past Made", None
            yield self.world.moment()
            if not position.forward and self.world.strikes("bloat"):
                raise _LastWords(p.OverMemory(1 << 30))

    def _replay(self, job):
        scenario = self.world.scenario
        self.stage = "replaying"
        position = job.position._replace(
            forward=job.position.forward or job.position.source == "streams"
        )
        strategy = job.strategy or table.first_strategy(
            position, "auto", has_bookmarks="bookmark" in scenario.replay
        )
        self.world.note(f"strategy {strategy.name}")
        reproduces = strategy in _TRUTH[scenario.replay][1]
        if strategy in _FORWARDS:
            self.stage, reported = "forwarding", -math.inf
            gives_up = strategy is p.Strategy.TRY_FORWARD and not reproduces
            for done in range(1, 2 if gives_up else position.batches + 1):
                yield from self._remake(position)
                if self.world.now - reported >= job.options.progress_interval and not gives_up:
                    reported = self.world.now
                    self._send(p.Forwarding(done, position.batches))
        elif strategy in (p.Strategy.REMAKE, p.Strategy.BOOKMARK):
            yield from self._remake(position)
        unchecked = strategy in (p.Strategy.START, p.Strategy.RESTORE, p.Strategy.CARRY)
        outcome = Outcome.EXACT if reproduces or unchecked else Outcome.DIFFERS
        if outcome is Outcome.DIFFERS and strategy is p.Strategy.REMAKE and position.batches % 2:
            outcome = Outcome.ASTRAY
        decision = table.after(strategy, outcome, position, "auto")
        if isinstance(decision, p.Rerouted):
            self.world.note("reroute")
            raise _LastWords(decision)
        if decision.exact != (scenario.replay != "random" or not position.state):
            raise Violation(f"a replay by {strategy.name} was called {decision}")
        return decision.position

    def _remake(self, position):
        scenario = self.world.scenario
        cached = scenario.cached and scenario.records - int(position.state) > _TAIL_RECORDS
        yield from self._read(scenario.batch_size, cached=cached)
        self._has_replayed = True

    def _make(self, position):
        self.stage, began = "idle", self.world.now
        while not self._grants:
            yield from self._hear()
        if self.world.now - began > 5 and not self._line.blows:
            self._line.has_rested = True
        self.stage = "reading"
        batch = yield from self._next(position)
        if not batch:
            raise _LastWords(p.Ended(position._replace(ended=True)))
        nbytes = 1000
        if self.world.scenario.growing:
            nbytes = self.world.rng.randrange(position.batches + 2) * 50_000
        segment = yield from self._store(batch, nbytes)
        marked = "bookmark" in self.world.scenario.replay and not position.bookmarks_failed
        position = position._replace(
            batches=position.batches + 1,
            state=b"%d" % (batch[-1] + 1),
            fingerprint="a digest",
            bookmark="a bookmark" * marked,
        )
        self._send(p.BatchReady(position, b"", nbytes, segment, batch if segment is None else b""))
        return position

    def _next(self, position):
        scenario, watch, batch = self.world.scenario, self._observer, ()
        for place in range(int(position.state or 0), scenario.records):
            if place in watch.skipped:
                continue
            if watch.report:
                watch.report(place, f"record {place}")
            self._place = place
            yield from self._read(1)
            if place in scenario.bad:
                self.world.note(f"a bad record {scenario.bad[place]}")
                yield from self._fail("bad record", scenario.bad[place])
            batch += (place,)
            if len(batch) == scenario.batch_size:
                break
        return batch

    def _read(self, records, *, cached=False):
        world = self.world
        yield records * world.scenario.record_seconds
        if world.now < world.outage_ends and cached:
            world.note("outage that spares the replay")
        elif world.now < world.outage_ends:
            world.note("outage")
            yield from self._fail("outage", world.scenario.outage)
        if world.strikes("hang"):
            yield from self._fail("hang", "hangs")
        if world.strikes("transient error"):
            yield from self._fail("transient error", "raises OSError")
        if world.strikes("unretryable error"):
            yield from self._fail("unretryable error", "raises ValueError")
        if world.strikes("final error"):
            self.suffer("final error", "fatal")
            raise _LastWords(raised(retryable=False, final=True))

    def _fail(self, fault, how):
        self.world.note(f"failure while {self.stage}")
        if how.startswith("raises"):
            retryable = how == "raises OSError"
            self.suffer(fault, "error" if retryable else "fatal")
            raise _LastWords(raised(retryable=retryable))
        self.suffer(fault)
        if how == "hangs":
            yield math.inf
        raise _LastWords

    def _store(self, batch, nbytes):
        memory = self._mappings.get(self._grants[0])
        if (memory.nbytes if memory else 0) < nbytes:
            self.stage = "asking for room"
            if memory:
                self.world.note("outgrown segment")
                memory.writer = None
            self._send(p.NeedSegment(nbytes))
            while not (yield from self._hear()):
                pass
        segment = self._grants.popleft()
        memory = self._mappings.get(segment)
        if memory and nbytes:
            if memory.nbytes < nbytes:
                raise Violation("a batch does not fit the segment that was made for it")
            self.stage = "writing"
            memory.write("half a batch")
            yield self.world.moment()
            memory.write(batch)
            if self._line.dismissed:
                self.world.note("write by a dismissed worker")
        if memory:
            memory.writer = None
        return segment if memory and nbytes else None

    def _take(self):
        if (message := (yield from self.take())) is HANG_UP:
            raise _LastWords
        return message

    def _hear(self):
        """Take one message, and return whether it answers a `NeedSegment`."""
        message, memory = yield from self._take()
        if isinstance(message, p.Grant):
            with contextlib.suppress(KeyError):
                self._mappings[message.segment].claim(self)
            if message.resized:
                self._grants[0] = message.segment
                return True
            self._grants.append(message.segment)
        elif isinstance(message, p.Detach):
            self._mappings.pop(message.segment, None)
        elif self.world.strikes("worker cannot map"):
            self._send(p.FaultReport(FaultKind.SHARED_MEMORY, "could not map a segment"))
        else:
            self._mappings[message.segment] = memory
        return False
