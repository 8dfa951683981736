"""What the policy asks of the loop."""

from typing import NamedTuple

from resilient_loader.core.messages import Job, LaneMessage


class StartTemplate(NamedTuple):
    """Start a template, and kill the last one if it lives."""


class Spawn(NamedTuple):
    """Ask the template for a worker."""

    worker: int


class Assign(NamedTuple):
    worker: int
    lane: int
    job: Job


class Lend(NamedTuple):
    """Grant one batch. The segment is created on first use; if that fails, the grant has none."""

    worker: int
    segment: int | None
    nbytes: int
    resized: bool


class Drop(NamedTuple):
    segment: int


class Interrupt(NamedTuple):
    """Make a worker write its stack and die."""

    worker: int


class Abandon(NamedTuple):
    """Kill a worker, and report its exit at once, whether or not it dies."""

    worker: int


class Dismiss(NamedTuple):
    """Kill a worker, and report nothing more of it. A `healthy` one may clean up first."""

    worker: int
    healthy: bool = False


Action = StartTemplate | Spawn | Assign | Lend | Drop | Interrupt | Abandon | Dismiss | LaneMessage
