"""What streams put into grain's states, and what can go wrong with it."""

import threading
import time
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from resilient_loader.errors import StateError

INTERVAL_RECORDS = 1000
_PROGRESS_SECONDS = 0.05

Path = tuple[Any, ...]


class Mismatch(StateError):
    """The bookmark was not made by this pipeline, or not with this state."""


class Unsupported(Exception):
    """Says in a sentence why a lane can have no bookmarks."""


class EntryPoint(NamedTuple):
    """A way into a stream, and what a record number after it does not say.

    Attributes:
        start: The number of the record that is read first.
        entry: A JSON value that only the stream understands. It is never changed.
        stops: How often the source has raised `StopIteration` at the record number.
        packer: What a `PackAndBatchOperation` above the source holds.
        why_not: Set if there is no way in.
    """

    start: int = 0
    entry: Any = None
    stops: int = 0
    packer: Literal["empty", "holding", "finished"] = "empty"
    why_not: str = ""


class Progress:
    """Passes on signs of life from any thread, one at a time, until it is closed."""

    def __init__(self, report: Callable[..., None] | None = None) -> None:
        self._report, self._lock, self._due = report, threading.Lock(), 0.0

    def __call__(self) -> None:
        if self._report is not None and time.monotonic() >= self._due:
            with self._lock:
                self._due = time.monotonic() + _PROGRESS_SECONDS
                if self._report is not None:
                    self._report()

    def tell(self, text: str) -> None:
        """Tell the user of a cost."""
        with self._lock:
            if self._report is not None:
                self._report(text)

    def close(self) -> None:
        with self._lock:
            self._report = None


class Place(int):
    """A record number with its entry point. grain takes it for the number, and copies it whole.

    Attributes:
        progress: Set only by a resume. Any other `set_state`, such as that of grain's `repeat`,
            must do what it does in plain grain.
    """

    entry_point: EntryPoint
    progress: Progress | None

    def __deepcopy__(self, memo: Any) -> "Place":
        return self

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


def place(number: int, entry_point: EntryPoint, progress: Progress | None = None) -> Place:
    made = Place(number)
    made.entry_point, made.progress = entry_point, progress
    return made


def replaced(state: Any, replace: Callable[[Path, Place], Any], path: Path = ()) -> Any:
    """A copy of a state, with `replace(path, place)` for each place in it."""
    kind = type(state)
    if kind is Place:
        return replace(path, state)
    if kind is dict:
        return {key: replaced(child, replace, (*path, key)) for key, child in state.items()}
    if kind is list or kind is tuple:
        return kind(replaced(child, replace, (*path, i)) for i, child in enumerate(state))
    return state
