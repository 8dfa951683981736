"""One lane as the trainer sees it: the batches that have arrived, and the segments they hold.

The client's thread alone adds batches and keeps the accounts. The consumer only takes batches
away, and the credit that the lane is due follows from how many are left.
"""

import collections
import contextlib
import dataclasses
import functools
import os
import time
import weakref
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from resilient_loader.core import messages as p
from resilient_loader.core.positions import LanePosition, SourceKind
from resilient_loader.core.wakeup import Wakeup
from resilient_loader.errors import ClosedError, PicklingError
from resilient_loader.shipping.pipeline_file import PipelineFile
from resilient_loader.system import segments
from resilient_loader.trainer.look_ahead import LookAhead
from resilient_loader.transport.encoding import decode
from resilient_loader.transport.stack import Array

if TYPE_CHECKING:
    from resilient_loader.trainer.reporter import Reporter

# Batches that the user may keep from one lane before further ones are copied out of their segments.
_KEPT_SEGMENTS = 6


class _Forks:
    """Counts the trainer's forks: a child shares the mappings of the batches that were alive."""

    count = 0

    def note(self) -> None:
        self.count += 1


_forks = _Forks()
os.register_at_fork(before=_forks.note, after_in_parent=_forks.note)


@dataclasses.dataclass
class History:
    """What is known of a lane from before the last `set_state`."""

    source: SourceKind = ""
    trial: str | None = None
    source_kinds: dict[str, SourceKind] | None = None


@dataclasses.dataclass
class RunCounters:
    """What the lanes of one run have met, and where their time has gone.

    `has_delivered` carries over to the loader's next run, whose paths are then known to be right.
    """

    has_delivered: bool = False
    restarts: int = 0
    inexact_recoveries: int = 0
    ended_sources: set[str] = dataclasses.field(default_factory=set)
    stage_seconds: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def add_times(self, seconds: dict[str, float]) -> None:
        total = self.stage_seconds.copy()  # another thread may be reading it
        total.update(seconds)
        self.stage_seconds = total


class ReceivedBatch(NamedTuple):
    """A batch, or `END`, and the lane's position after it.

    At the end of a skip, `blanks` counts the passed batches that were None.
    """

    position: LanePosition
    batch: object
    blanks: int | None = None


class LaneBuffer:
    def __init__(
        self,
        file: PipelineFile,
        assignment: p.Assignment,
        position: LanePosition,
        *,
        options: p.SupervisorOptions,
        history: History,
        counters: RunCounters,
        reporter: "Reporter",
        window: int,
        name: str,
        could_skip: bool,
        step_of: Callable[[int], int],
    ) -> None:
        self.file = file
        self.assignment, self._options = assignment, options
        self._look_ahead = LookAhead(window)
        self.name = name
        self.could_skip = could_skip
        self.step_of = step_of
        """Turns a count of the lane's batches into the step of the next one."""
        self.received: collections.deque[ReceivedBatch] = collections.deque()
        self.wakeup = Wakeup()
        self.position = position
        self.opened_at = position.batches
        self.waypoint: p.Waypoint | None = None
        self.counters, self.reporter = counters, reporter
        self._blanks = 0 if assignment.skip_to > position.batches else None
        self.failure: Callable[[], BaseException] | None = None
        """Makes the error afresh, since one that is kept would keep its catcher's frames alive."""
        self.closed = False
        self.running = p.Running(None)
        self.running_since = 0.0
        self.restarts = 0
        self.map_workers: dict[int, tuple[p.Running, float]] = {}
        """Each with the time at which it began to run."""
        self.map_restarts: collections.Counter[int] = collections.Counter()
        self.lost_segments = 0
        self.credit = 0
        self._history = history
        self._leases: dict[int, tuple[weakref.ref[Array], int, int]] = {}
        self._collected: collections.deque[weakref.ref[Array]] = collections.deque()

    @property
    def window(self) -> int:
        return self._look_ahead.depth

    @property
    def wants_batches(self) -> bool:
        return not (self.closed or self.position.ended or self.failure)

    def opening(self, lane: int) -> p.Open:
        """Go on from the last batch received, with a supervisor that knows of no earlier lease."""
        self._leases.clear()
        self.credit = max(self.window - len(self.received), 0)
        inline = self.lost_segments > 1
        position, proven = self.position, self.counters.has_delivered or bool(self.position.state)
        if not position.source:
            position = position._replace(source=self._history.source)
        if position.trial is None:
            position = position._replace(trial=self._history.trial)
        if position.source_kinds is None:
            position = position._replace(source_kinds=self._history.source_kinds)
        return p.Open(
            lane,
            self.assignment,
            self._options,
            position,
            self.credit,
            proven,
            inline,
            self.waypoint,
        )

    def receive(
        self, made: p.BatchReady, mapping: segments.Mapping | None, lanes: Collection["LaneBuffer"]
    ) -> None:
        """Take a batch in. `lanes` are all that its loader runs, this one included."""
        # A segment may be far larger than its batch.
        held = len(mapping) if mapping else made.nbytes
        self._look_ahead.arrived(
            held, lanes=len(lanes), running_since=self.running_since, now=time.monotonic()
        )
        if self._look_ahead.stalled and not self.received:
            for lane in lanes:
                if len(lane.received) >= lane.window:
                    lane._look_ahead.deepen()
        if made.segment is None or mapping is None:
            root = np.frombuffer(made.inline, np.uint8).copy()
        else:
            root = np.frombuffer(memoryview(mapping), np.uint8, made.nbytes)
            # The callback is a C function, so it cannot be interrupted, or wait for a lock.
            lease = weakref.ref(root, self._collected.append)
            self._leases[id(lease)] = lease, made.segment, _forks.count
            ahead = max(self.window, len(self.received) + 1)  # the window may just have shrunk
            if len(self._leases) - len(self._collected) > ahead + _KEPT_SEGMENTS:
                root = root.copy()
        self.credit -= 1
        try:
            batch = decode(made.skeleton, root)
        except Exception as error:
            problem = f"a batch of {self.name} cannot be unpickled in the trainer: {error!r}"
            self.fail(functools.partial(PicklingError, problem))
        else:
            self.add(self.position.updated(made.position), batch)

    def passed(self, report: p.Passed) -> None:
        self._blanks = (self._blanks or 0) + report.blanks
        if report.position.batches == self.assignment.skip_to:
            self.add(report.position, None)
        else:
            self._move_to(report.position)

    def add(self, position: LanePosition, batch: object) -> None:
        self._move_to(position)
        self.received.append(ReceivedBatch(self.position, batch, self._blanks))
        self._blanks = None
        self.wakeup.wake()

    def _move_to(self, position: LanePosition) -> None:
        self.position, self.waypoint = position, None
        self.counters.has_delivered |= position.batches > self.opened_at
        self._history.source, self._history.trial = position.source, position.trial
        self._history.source_kinds = position.source_kinds

    def first(self) -> ReceivedBatch | Callable[[], BaseException]:
        """Wait for the oldest batch, and leave it in place; or for what makes the lane's error."""
        while True:
            failure = self.failure  # before the batches, since it follows the last of them
            if self.closed:
                raise ClosedError
            with contextlib.suppress(IndexError):
                return self.received[0]
            if failure is not None:
                return failure
            if not self.closed:
                self.wakeup.wait()

    def fail(self, failure: Callable[[], BaseException]) -> None:
        self.failure, self.running = failure, p.Running(None)
        self.wakeup.wake()

    def returns(self, lane: int) -> p.Credit | None:
        """The credit that is due, with the segments that nothing refers to any more."""
        due = self.window - len(self.received) - self.credit
        if due <= 0:
            return None
        self.credit += due
        free: list[int] = []
        retired: list[int] = []
        while self._collected:
            if lease := self._leases.pop(id(self._collected.popleft()), None):
                _, segment, forks = lease
                (free if forks == _forks.count else retired).append(segment)
        return p.Credit(lane, due, tuple(free), tuple(retired))
