"""What `on_event=` receives. `step` is always the number of batches before the one concerned."""

import dataclasses
import enum
import time


class FaultKind(enum.Enum):
    """What went wrong."""

    DIED = "died"
    STALLED = "stalled"
    RAISED = "raised"
    MEMORY = "memory"
    SHARED_MEMORY = "shared_memory"
    TEMPLATE = "template"
    SUPERVISOR = "supervisor"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Event:
    """Something that the loader met. `worker` and `step` are None if no one worker is concerned.

    `time` is when the trainer learnt of it, in seconds as `time.time()` gives them.
    """

    message: str
    worker: int | None = None
    step: int | None = None
    time: float = dataclasses.field(default_factory=time.time)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fault(Event):
    """A fault that the loader is about to recover from. `attempt` counts them at one position."""

    kind: FaultKind
    attempt: int = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recovered(Event):
    """A worker is back at its position, `seconds` after a fault or a restore began."""

    seconds: float
    exact: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class FastForward(Event):
    """A worker has made `done` of `total` batches again, or passed them in a `skip`.

    They are records, where one stream is read again alone. `total` is None where it is not known.
    """

    done: int
    total: int | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Skipped(Event):
    """A record that always fails was dropped; or the rest of a file, whose path is the `key`."""

    key: str
    cause: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class SourceEnded(Event):
    """A `source` of a mixture has run out, which has ended a worker's data. The others follow."""

    source: str
