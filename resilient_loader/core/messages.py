"""The messages between trainer, supervisor, template and workers.

They hold only built-in types, so that the supervisor can read them without user code. They are
named tuples because several travel with every batch, and those pickle fastest.
"""

import enum
from typing import NamedTuple

from resilient_loader.core.positions import LanePosition, LaneSpec, SourceKind, Update
from resilient_loader.events import FaultKind

CLEAN_UP_SECONDS = 2.0
"""How long a healthy worker has to run its finalizers before it is killed."""

NO_BOOKMARK = "no bookmark"
"""The topic of the `Notice` that says why a lane has none."""


class Strategy(enum.Enum):
    """A way to bring a fresh lane to a position. `replay.table` chooses between them."""

    START = "stay at the start"
    RESTORE = "restore grain's state and its bookmark, with nothing to check them against"
    CARRY = "go to the places of the sources, and leave out what has been delivered"
    REMAKE = "restore grain's state before the last batch, and make that again"
    BOOKMARK = "enter the stream at its bookmark, and make the last batch again"
    TRY_FORWARD = "make every batch again, and give up at the first that differs"
    FORWARD = "make every batch again"


class Waypoint(NamedTuple):
    """Where a fast-forward can be taken up again: after `batches`, by a state and its bookmark."""

    batches: int
    state: bytes
    bookmark: str


class SupervisorOptions(NamedTuple):
    """The part of `Recovery` that the supervisor applies. If `skipping`, the rest says what."""

    max_attempts: int
    stall_timeout: float
    startup_timeout: float
    retry_for: float
    skipping: bool
    skips_records: bool = True
    skips_files: bool = False

    @property
    def patience(self) -> float:
        """Seconds that a supervisor or a template, which run no user code, may stay silent."""
        return min(max(self.stall_timeout, 2.0), 30.0)

    @property
    def without_lanes(self) -> "SupervisorOptions":
        """Those for the supervisor and its template. Loaders that agree in them can share both."""
        return self._replace(
            stall_timeout=self.patience, skipping=False, skips_records=False, skips_files=False
        )

    @property
    def progress_interval(self) -> float:
        """Seconds between the reports of a fast-forward."""
        return min(self.stall_timeout / 20, 1.0)


class ErrorReport(NamedTuple):
    pickled: bytes
    summary: str
    traceback: str


class Assignment(NamedTuple):
    """Lane `number` of the pipeline that lies at `span` in the file of pickled pipelines.

    Attributes:
        skip_to: Batches up to this count are passed, and not delivered.
        names_keys: The lane is first to report its last batch's keys, whatever their size.
        map_workers: How many it has, or `AUTO`.
    """

    spec: LaneSpec
    number: int
    span: tuple[int, int] = (0, 0)
    skip_to: int = 0
    names_keys: bool = False
    map_workers: int = 0


# From the trainer to the supervisor.


class Configure(NamedTuple):
    """The template imports our `modules` and then, as far as that is safe, `preload`."""

    options: SupervisorOptions
    modules: tuple[str, ...] = ()
    preload: tuple[str, ...] = ()
    argv: tuple[str, ...] = ()


class Import(NamedTuple):
    """The template is to import these, before it forks again. It goes on to the template."""

    names: tuple[str, ...]


class Open(NamedTuple):
    """Run a lane, `credit` batches ahead. It comes with the descriptor of the pickled pipeline.

    `proven` says that the pipeline has delivered before, and `inline` that it must use no segments.
    """

    lane: int
    assignment: Assignment
    options: SupervisorOptions
    position: LanePosition
    credit: int
    proven: bool = False
    inline: bool = False
    waypoint: Waypoint | None = None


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


class Goodbye(NamedTuple):
    """Close every lane, let the workers clean up, and exit."""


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
        options: The supervisor's.
        strategy: How to replay, if an earlier try has settled that.
        waypoint: How far an earlier fast-forward to this position came.
        may_probe: False once probing at this position is over, or has been given up.
        probe_reads: What an earlier probe read, if a second is to compare with it.
        careful: The last try failed: say which record is being read.
        suspects: Deliver nothing; only find out whether a batch can be made without these.
        is_map_worker: It comes from that lane's worker, which will send runs.
    """

    assignment: Assignment
    position: LanePosition
    options: SupervisorOptions
    strategy: Strategy | None
    waypoint: Waypoint | None
    may_probe: bool
    probe_reads: bytes
    careful: bool
    suspects: tuple["Reading", ...]
    is_map_worker: bool = False


class Grant(NamedTuple):
    """Permission to make one batch. A `resized` one replaces the grant in use."""

    segment: int | None
    resized: bool = False


# From a worker to the supervisor.


class Loaded(NamedTuple):
    """Start-up is over."""

    source: SourceKind = ""


class Probing(NamedTuple):
    """The worker is about to read a record, to find out what kind of source it has."""


class Probed(NamedTuple):
    """A probe's result. With `reads` a second probe is wanted; with `problem` this one failed.

    `trial` and `source_kinds` are as in a `LanePosition`.
    """

    source: SourceKind
    reads: bytes = b""
    problem: str = ""
    trial: str | None = None
    source_kinds: dict[str, SourceKind] | None = None


class Alive(NamedTuple):
    """The worker is reading its way from a bookmark to its position."""


class Waiting(NamedTuple):
    """The worker waits for a map worker, which has a deadline of its own."""


class ForkMapWorker(NamedTuple):
    """Comes with the new process's end of a socket, and the file for its last stack."""


class Forwarding(NamedTuple):
    """The progress of a fast-forward: in batches, or in the records of one `source`."""

    done: int
    total: int | None
    waypoint: Waypoint | None = None
    source: str = ""


class Notice(NamedTuple):
    """A warning for the log, where each `topic` appears once."""

    topic: str
    text: str


class StageTimes(NamedTuple):
    seconds: dict[str, float]


class Resumed(NamedTuple):
    """The worker is at its position. It is `unchecked` if its last batch could not be read."""

    exact: bool
    unchecked: bool = False


class Rerouted(NamedTuple):
    """The worker asks for a fresh process, to try another strategy at this position."""

    position: LanePosition
    strategy: Strategy | None


class Reading(NamedTuple):
    """The record being read; `place` is None once the worker stops telling.

    It is `lasting` until a stage runs that is given an index or a generator. A failure up to then
    would recur wherever that key is read. The other fields are those of a `Skip`.
    """

    place: int | None
    key: str = ""
    lasting: bool = True
    stream: str = ""
    is_file: bool = False


class Neighbours(NamedTuple):
    """The answer to `Job.suspects`."""

    readable: bool


class NeedSegment(NamedTuple):
    """The batch does not fit the segment of its grant."""

    nbytes: int


class BatchReady(NamedTuple):
    """A batch, of `nbytes` in `segment`, or in `inline` if there is no segment."""

    position: LanePosition | Update
    skeleton: bytes | int
    nbytes: int
    segment: int | None
    inline: bytes


class Passed(NamedTuple):
    """Progress toward `Assignment.skip_to`. `blanks` of the batches since the last were None."""

    position: LanePosition
    blanks: int


class Ended(NamedTuple):
    position: LanePosition


class Raised(NamedTuple):
    """An exception, and the `record` that it came from, if that is known; a path if it `is_file`.

    `final` errors are the loader's own, which no retry and no skipped record can cure. `short`
    says that the data ended before the position, and `is_outage` that no wrong path explains it.
    """

    error: ErrorReport
    retryable: bool
    final: bool
    record: str = ""
    short: bool = False
    is_outage: bool = False
    is_file: bool = False


class OverMemory(NamedTuple):
    private_bytes: int


# Between the supervisor and the template.


class Fork(NamedTuple):
    """Comes with the worker's end of its socket."""

    worker: int


class Unforkable(NamedTuple):
    """Why the template has gone, if it says no more. `hazard` reads on from "importing it"."""

    name: str
    hazard: str


class TemplateReady(NamedTuple):
    pass


class TemplateFailed(NamedTuple):
    error: ErrorReport


class Forked(NamedTuple):
    worker: int
    pid: int


class Exited(NamedTuple):
    """A worker has gone. `cause` reads on from "worker 3", as in "died of SIGKILL"."""

    worker: int
    cause: str
    stack: str = ""
    started: bool = True

    @property
    def is_outage(self) -> bool:
        """Whether it died as a process does when the storage of a mapped file cannot be read."""
        return self.cause == "died of SIGBUS"


# From the supervisor to the trainer.


class FaultReport(NamedTuple):
    """A fault, met after `batches` batches of a lane. `cause` reads on from "worker 3".

    If it has struck a `map_worker`, that is its number in the lane.
    """

    kind: FaultKind
    cause: str
    batches: int = 0
    attempt: int = 1
    record: str = ""
    stack: str = ""
    is_file: bool = False
    map_worker: int | None = None


class Failed(NamedTuple):
    """The lane is given up. `error` is set if user code raised.

    `at_a_record` says that it was reading new records, which could be skipped.
    """

    fault: FaultReport
    error: ErrorReport | None = None
    at_a_record: bool = False


class Replayed(NamedTuple):
    batches: int
    seconds: float
    exact: bool
    unchecked: bool = False


class Running(NamedTuple):
    """The lane's process has changed. It adds the memory that it has before it loads anything."""

    pid: int | None
    inherited_bytes: int = 0


class MapWorkersRunning(NamedTuple):
    """The lane's map workers, by their numbers. One that is on another host has no process id."""

    running: dict[int, Running]


LaneReport = (
    Notice
    | MapWorkersRunning
    | StageTimes
    | Passed
    | BatchReady
    | Ended
    | Failed
    | FaultReport
    | Replayed
    | Forwarding
    | Running
)


class LaneMessage(NamedTuple):
    """A report on its way to the trainer. `lane` is None for what concerns no one lane."""

    lane: int | None
    report: LaneReport


class Heartbeat(NamedTuple):
    pass
