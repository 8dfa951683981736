"""The interface between the layers that carry batches to the iterator.

Ctrl-C can land between any two calls, so taking a batch has two halves, `peek` and `advance`,
and each may be repeated without harm.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from resilient_loader.core.positions import PipelinePosition, Skip


class Ending(enum.Enum):
    END = enum.auto()


END = Ending.END
"""Stands in an `Item` for the batch after the last."""


class Position(Protocol):
    """An immutable position in a stream: cheap to keep, and rendered only on demand."""

    @property
    def step(self) -> int:
        """Batches before this position, counted from the start or from a plain grain state."""

    @property
    def skips(self) -> Sequence[Skip]:
        """The distinct records dropped before this position."""

    @property
    def pipelines(self) -> Sequence[PipelinePosition]:
        """Where the lanes of each of this host's pipelines are."""

    def state(self) -> dict[str, Any]:
        """The position as a new dict, which the caller may change. Never waits for a worker."""


def fast_forwards(position: Position) -> bool:
    """Whether a resume there is known to read a source, or the whole pipeline, from its start."""
    lanes = (lane for one in position.pipelines for lane in one.lanes if not lane.ended)
    return any(lane.rereads or lane.replays_from_start for lane in lanes)


class Item(NamedTuple):
    """A batch, or `END`, and the position after it."""

    batch: Any
    position: Position


class Feed(Protocol):
    """A run of batches from one position onward. One thread at a time takes from it."""

    @property
    def first_position(self) -> Position:
        """The position before the first batch."""

    @property
    def has_failed(self) -> bool:
        """Whether `peek` has raised an error of its own, as against one of a signal handler."""

    def start(self) -> None:
        """Begin to prepare batches, without waiting. `peek` implies it."""

    def peek(self) -> Item:
        """Wait for the next item, and leave it in place. The end and errors stay for good."""

    def first_of_each_lane(self) -> list[Any]:
        """Wait for the next batch of each lane that has one, and leave them in place."""

    def advance(self, item: Item) -> None:
        """Pass the item that `peek` gave, unless it has been passed already."""

    def close(self) -> None:
        """Stop, from any thread and without waiting. A blocked `peek` raises `ClosedError`."""


class Opener(Protocol):
    """Opens feeds on one pipeline, for one iterator."""

    @property
    def state_is_bytes(self) -> bool:
        """Whether users hold the state as JSON bytes, as a `DataLoader`'s is, or as a dict."""

    @property
    def spans_hosts(self) -> bool:
        """Whether other hosts take each step together with this one."""

    def open(self) -> Feed:
        """A feed from the start. Nothing is read until it is started."""

    def restore(self, state: object, skip: int = 0) -> Feed:
        """A feed from `skip` batches after `state`, which has any form that users keep it in.

        Raises `StateError` if it is refused. Earlier feeds are left running: the caller closes
        the old one once it has the new.
        """

    def record_keys(self, position: Position) -> list[Any]:
        """The keys of the records in the batch before a position of one of its feeds."""
