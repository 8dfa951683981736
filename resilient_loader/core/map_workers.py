"""What a lane and its map workers say to each other.

A *chain* is adjacent maps, filters and flat maps, with the reading beneath them if that is by
index. A *run* is some elements for one chain. A map worker holds no position, and whatever it does
not answer, the lane makes itself.
"""

from concurrent.futures import Future
from typing import NamedTuple, Protocol

from resilient_loader.core.positions import UnsavedState

AUTO = -1
"""In place of a lane's count of map workers."""

KEEPS_STATE = "It does not use its map workers, since its code keeps state."

Request = tuple[int | bytes, tuple[int, ...]]
"""An index or a pickled element, and the number for each stage of the chain that takes one."""


class MapRun(NamedTuple):
    """Elements for a map worker to make.

    `chain` is the number of its last stage. None stands for an element that the lane keeps.

    An element that reaches one of the `unwatched` functions or sources is left to the lane too.
    """

    chain: int
    requests: list[Request | None]
    unwatched: frozenset[int]


class MapAnswer(NamedTuple):
    """A map worker's answer to one run of requests.

    Attributes:
        results: Pickled, for each request. None for one that has failed.
        problem: What the last of those raised.
        unsaved: State that the user's code has been seen to keep there.
        private_bytes: The memory that the map worker has taken, if that has a limit.
    """

    results: list[bytes | None]
    seconds: float
    cpu_seconds: float
    problem: str = ""
    unsaved: UnsavedState | None = None
    private_bytes: int = 0


class MapWorkers(Protocol):
    """The map workers of one lane. Any thread may use them.

    Attributes:
        ready: How many can take a run now.
        is_local: Whether they are on this host.
        is_needed: Set whenever a chain that is worth handing out is asked for an element.
        has_answered: Set once the lane has used a result of theirs.
    """

    ready: int
    is_local: bool
    is_needed: bool
    has_answered: bool

    def submit(self, run: MapRun, *, is_urgent: bool = False) -> Future[MapAnswer | None]:
        """The result is None if the map worker was lost. It can be cancelled until one has it."""

    def wait(self, future: Future[MapAnswer | None]) -> None:
        """Wait until a run is done, or is cancelled because no map worker is left."""
