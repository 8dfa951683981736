"""The clock, and what everything simulated is made of: wires, processes and segments."""

import collections
import heapq
import itertools
import math
import random

from support.simulation.scenario import draw_scenario

HANG_UP = object()


class Violation(AssertionError):
    """A promise was broken."""


class World:
    def __init__(self, seed, diary):
        self.rng = random.Random(seed)
        self.scenario = draw_scenario(self.rng)
        self.now = 0.0
        self.diary = diary
        self.seen = collections.Counter()
        self.armed = collections.Counter()  # faults that lie in wait for their place
        self.outage_ends = 0.0
        self.agenda = []
        self._order = itertools.count()

    def at(self, when, action):
        heapq.heappush(self.agenda, (when, next(self._order), action))

    def after(self, seconds, action):
        self.at(self.now + seconds, action)

    def moment(self):
        return self.rng.random() * 0.004

    def advance(self):
        self.now, _, action = heapq.heappop(self.agenda)
        action()

    def note(self, what):
        self.seen[what] += 1
        self.log(what)

    def log(self, *words):
        if self.diary is not None:
            self.diary.append(" ".join([f"{self.now:.4f}", *map(str, words)]))

    def strikes(self, fault):
        if not self.armed.get(fault):
            return False
        self.armed[fault] -= 1
        self.note(fault)
        return True


class Wire:
    """One direction of a socket: in order, after a delay."""

    def __init__(self, world, listener):
        self._world = world
        self._listener = listener
        self._queue = collections.deque()

    def send(self, message):
        if self._listener:
            self._queue.append(message)
            self._world.after(self._world.moment(), self._deliver)

    def drain(self):
        while self._queue:
            self._deliver()

    def cut(self):
        self._listener = None
        self._queue.clear()

    def _deliver(self):
        if self._queue:
            self._listener(self._queue.popleft())


class Process:
    """Runs `live`, a generator that yields the seconds it takes, or None to wait for a message."""

    def __init__(self, world):
        self.world = world
        self.inbox = collections.deque()
        self.alive = True
        self.killable = True
        self._stopped = self._overdue = self._waiting = False
        self._life = self.live()
        world.after(world.moment(), self._step)

    def receive(self, message):
        self.inbox.append(message)
        if self._waiting:
            self._waiting = False
            self._step()

    def take(self):
        while not self.inbox:
            yield None
        return self.inbox.popleft()

    def stop(self, seconds):
        self._stopped = True
        if seconds < math.inf:
            self.world.after(seconds, self._go_on)

    def kill(self):
        if self.alive and self.killable:
            self._die()

    def _die(self):
        self.alive = False
        self.died()

    def _go_on(self):
        self._stopped = False
        if self._overdue:
            self._overdue = False
            self._step()

    def _step(self):
        if not self.alive:
            return
        if self._stopped:
            self._overdue = True
            return
        try:
            seconds = next(self._life)
        except StopIteration:
            self._die()
            return
        if seconds is None:
            self._waiting = True
        elif seconds < math.inf:
            self.world.after(seconds, self._step)


class Segment:
    """Shared memory that knows who may write to it, and whether the trainer still reads it."""

    def __init__(self, nbytes):
        self.nbytes = nbytes
        self.content = None
        self.writer = None
        self.lent = False

    def claim(self, worker):
        if self.writer is not None and self.writer.alive:
            raise Violation("a segment has two writers")
        self.writer = worker

    def write(self, content):
        if self.lent:
            raise Violation("a segment is rewritten while it is lent")
        self.content = content
