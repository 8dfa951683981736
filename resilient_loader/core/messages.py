"""The messages between trainer, supervisor, template and workers.

They hold only built-in types, so that the supervisor can read them without user code. They are
named tuples because several travel with every batch, and those pickle fastest.
"""

from typing import Literal, NamedTuple

from resilient_loader.events import FaultKind

SourceKind = Literal["", "indexed", "streams", "random", "unknown", "opaque"]
"""What the probe found: "" before it has run, and "opaque" if there is no source to read by key."""

LayoutKind = Literal["loader", "interleave", "bare", "counter", "elastic"]


UNKNOWN_STATE = b"?"
"""Stands for a state that could not be saved as JSON."""


class Skip(NamedTuple):
    """A record that is left out: its place in the lane, its key in the source, and why.

    If it is `lasting`, the key is left out at every later place too, so later epochs add nothing.
    """

    place: int
    key: str
    cause: str
    lasting: bool = False


class LanePosition(NamedTuple):
    """All that it takes to bring a fresh worker to where a lane is. States are pickled.

    Attributes:
        batches: Batches made since `origin`.
        state: grain's state after the last of them; empty at the lane's start.
        before: grain's state before the last of them; empty if that is the start.
        origin: The state, saved by plain grain, from which `batches` counts; empty for the start.
        fingerprint: Of the last batch; empty if there is none to check a replay against.
        milestones: The fingerprints of batches 1, 2, 4, 8 and so on.
        source: The probe's verdict.
        forward: Whether grain's state is known not to be enough, so that replays fast-forward.
        inexact: Whether a replay has failed to reproduce a batch.
        skipped: The records left out.
        ended: Whether the lane has no more batches.
    """

    batches: int = 0
    state: bytes = b""
    before: bytes = b""
    origin: bytes = b""
    fingerprint: str = ""
    milestones: tuple[str, ...] = ()
    source: SourceKind = ""
    forward: bool = False
    inexact: bool = False
    skipped: tuple[Skip, ...] = ()
    ended: bool = False

    def with_skips_of(self, earlier: "LanePosition") -> "LanePosition":
        """Skips change only when a worker starts, so only its first message lists them."""
        if self.skipped or not earlier.skipped:
            return self
        return self._replace(skipped=earlier.skipped)


class SupervisorOptions(NamedTuple):
    """The part of `Recovery` that the supervisor applies."""

    max_attempts: int
    stall_timeout: float
    startup_timeout: float
    retry_for: float
    skipping: bool

    @property
    def patience(self) -> float:
        """Seconds that a supervisor or a template, which run no user code, may stay silent."""
        return min(max(self.stall_timeout, 2.0), 30.0)

    @property
    def progress_interval(self) -> float:
        """Seconds between the reports of a fast-forward."""
        return min(self.stall_timeout / 20, 1.0)


class ErrorReport(NamedTuple):
    pickled: bytes
    summary: str
    traceback: str


class LaneSpec(NamedTuple):
    """How a pipeline is cut into lanes. It fixes the stream, so it is taken from a saved state.

    Attributes:
        layout: Which of grain's state formats describes the lanes.
        workers: The worker count as grain knows it; zero is one lane.
        sequential: grain's `sequential_slice`.
        base: For layouts whose state is one index, the index from which the lanes were cut.
    """

    layout: LayoutKind
    workers: int
    sequential: bool = False
    base: int = 0

    @property
    def lanes(self) -> int:
        return max(self.workers, 1)


class Assignment(NamedTuple):
    """Lane `number` of the pipeline that lies at `parcel` in the file of pickled pipelines."""

    spec: LaneSpec
    number: int
    pickled: tuple[int, int] = (0, 0)


# From the trainer to the supervisor.


class Configure(NamedTuple):
    limits: SupervisorOptions
    preload: tuple[str, ...]


class Open(NamedTuple):
    """Run a lane, `credit` batches ahead. It comes with the descriptor of the pickled pipeline.

    `proven` says that the lane has delivered before, and `inline` that it must use no segments.
    """

    lane: int
    assignment: Assignment
    position: LanePosition
    credit: int
    proven: bool = False
    inline: bool = False


class Credit(NamedTuple):
    """The lane may make `credit` more batches, and nothing refers to `segments` any more.

    A child that the trainer forked may still refer to the `retired` ones.
    """

    lane: int
    credit: int
    segments: tuple[int, ...]
    retired: tuple[int, ...] = ()


class Close(NamedTuple):
    lane: int


# From the supervisor to the trainer and to workers.


class Attach(NamedTuple):
    """Comes with a segment's descriptor, before the first message that names the segment."""

    segment: int


class Detach(NamedTuple):
    """The segment will never be named or written again."""

    segment: int


# From the supervisor to a worker.


class Job(NamedTuple):
    """Comes with two descriptors: the pickled pipeline, and a file for the worker's last stack.

    Attributes:
        assignment: Which lane to run.
        position: Where to take it up.
        limits: The supervisor's limits.
        trial: Restoring did not reproduce the last batch: try whether a fast-forward does or, if
            the position is inexact, go on from its state.
        careful: The last try failed: say which record is being read.
        suspects: Deliver nothing; only find out whether a batch can be made without these.
    """

    assignment: Assignment
    position: LanePosition
    limits: SupervisorOptions
    trial: bool
    careful: bool
    suspects: tuple[int, ...]


class Grant(NamedTuple):
    """Leave to make one batch. If `resized`, it answers `NeedSegment` and replaces the grant in use."""

    segment: int | None
    resized: bool = False


# From a worker to the supervisor.


class Loaded(NamedTuple):
    """Start-up is over."""

    source: SourceKind = ""


class Forwarding(NamedTuple):
    done: int
    total: int | None


class Resumed(NamedTuple):
    """The worker is at its position. It is `unchecked` if its last batch could not be read."""

    exact: bool
    unchecked: bool = False


class Rerouted(NamedTuple):
    """This process is spent. Start a fresh one, with what it has learnt."""

    position: LanePosition
    trial: bool


class Reading(NamedTuple):
    """The record being read; `place` is None once the worker stops telling."""

    place: int | None
    key: str = ""


class Neighbours(NamedTuple):
    """The answer to `Job.suspects`."""

    readable: bool


class NeedSegment(NamedTuple):
    """The batch does not fit the segment of its grant."""

    nbytes: int


class BatchReady(NamedTuple):
    """A batch, of `nbytes` in `segment`, or in `inline` if there is no segment."""

    position: LanePosition
    skeleton: bytes | int
    nbytes: int
    segment: int | None
    inline: bytes


class Ended(NamedTuple):
    position: LanePosition


class Raised(NamedTuple):
    """An exception, and the key of the `record` that it came from, if that is known.

    `final` errors are the loader's own, which no retry and no skipped record can mend. `short`
    says that the data ended before the position.
    """

    report: ErrorReport
    retryable: bool
    final: bool
    record: str = ""
    short: bool = False


class OverMemory(NamedTuple):
    private_bytes: int


# Between the supervisor and the template.


class Fork(NamedTuple):
    """Comes with the worker's end of its socket."""

    worker: int


class TemplateReady(NamedTuple):
    pass


class TemplateFailed(NamedTuple):
    report: ErrorReport


class Forked(NamedTuple):
    """`inherited_bytes` is the memory that the worker has from the template."""

    worker: int
    pid: int
    inherited_bytes: int


class Exited(NamedTuple):
    """`cause` reads on from "worker 3", as in "died of SIGKILL"."""

    worker: int
    cause: str
    stack: str = ""
    started: bool = True


# From the supervisor to the trainer.


class FaultReport(NamedTuple):
    """A fault, met after `batches` batches of a lane. `cause` reads on from "worker 3"."""

    kind: FaultKind
    cause: str
    batches: int = 0
    attempt: int = 1
    record: str = ""
    stack: str = ""


class Failed(NamedTuple):
    """The lane is given up. `report` is set if user code raised.

    `at_a_record` says that it was reading new records of an indexed source.
    """

    fault: FaultReport
    report: ErrorReport | None = None
    at_a_record: bool = False


class Replayed(NamedTuple):
    batches: int
    seconds: float
    exact: bool
    unchecked: bool = False


class Running(NamedTuple):
    """The lane's process has changed."""

    pid: int | None
    inherited_bytes: int = 0


LaneReport = BatchReady | Ended | Failed | FaultReport | Replayed | Forwarding | Running


class LaneMessage(NamedTuple):
    """`lane` is None for trouble that is no one lane's."""

    lane: int | None
    news: LaneReport


class Heartbeat(NamedTuple):
    pass
