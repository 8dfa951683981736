"""Takes the entry points out of a lane's state as a bookmark, and puts them back to resume."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from resilient_loader.options import Recovery
from resilient_loader.pipelines.sources import places
from resilient_loader.pipelines.sources.places import EntryPoint, Mismatch, Path, Place, Progress
from resilient_loader.state import lossless
from resilient_loader.state.parsing import CYCLE_KEY

_VERSION = 2
_LIMIT_BYTES = 100_000


class Bookmarks:
    """The bookmarks of one lane.

    Attributes:
        available: Whether it has any. The datasets of an interleave show that as they are opened.
        can_reread: Whether each stream can go to its place with no bookmark.
        rereads: The sources that never have one, and why.
        on_reread: Called with a source's name, and the records read again and to be read.
        why_not: A sentence if it has none, or if the latest `take` gave none; otherwise "".
        recovery: Which errors of a source are retried.
        streams: How many places a state of the lane has, outside its interleaves.
        may_have_others: Whether a bookmark may be of before a source was added or removed.
    """

    def __init__(self, recovery: Recovery) -> None:
        self.available = self.can_reread = self.is_refused = self.may_have_others = False
        self.why_not = "The pipeline reads no stream, so it needs no bookmark."
        self.rereads: dict[str, str] = {}
        self.on_reread: Callable[[str, int, int], None] = lambda *_: None
        self.streams, self._given_up, self.recovery = 0, "", recovery
        self._entry_points: dict[Path, EntryPoint] | None = None
        self._text = ""

    def refuse(self, why_not: str) -> None:
        self.is_refused, self.why_not = True, why_not

    def give_up(self, why_not: str) -> None:
        """Offer no bookmark from now on, not even for states that stages have kept."""
        self._given_up, self.can_reread = why_not, False

    def take(self, iterator: Any) -> tuple[Any, str | None]:
        """grain's state of `iterator`, and the bookmark that belongs with that state, if any."""
        if not self.available:
            return iterator.get_state(), None
        entry_points: dict[Path, EntryPoint] = {}

        def number(path: Path, place: Place) -> int:
            entry_points[path] = place.entry_point
            return int(place)

        state = places.replaced(iterator.get_state(), number)
        if entry_points != self._entry_points or self._given_up:
            self._entry_points = entry_points
            streams = [
                [lossless.encode(list(path)), *entry_point[:-1]]
                for path, entry_point in entry_points.items()
            ]
            self._text = json.dumps([_VERSION, streams], separators=(",", ":"))
            reasons = [
                self._given_up,
                *(entry_point.why_not for entry_point in entry_points.values()),
            ]
            if _outside_interleaves(entry_points) < self.streams:
                reasons.append("A stage still holds the state that set_state gave it.")
            if len(self._text) >= _LIMIT_BYTES:
                reasons.append(f"The position of the stream takes over {_LIMIT_BYTES:,} bytes.")
            self.why_not = next(filter(None, reasons), "")
        return state, None if self.why_not else self._text

    def resume(
        self,
        set_state: Callable[[Any], None],
        state: Any,
        bookmark: str,
        progress: Callable[..., None] | None = None,
    ) -> None:
        """Bring a fresh iterator to where `take` gave `state` and `bookmark`.

        `progress` may be called on any thread, but on one at a time, and never after the return.
        After an exception, neither the iterator nor the lane can be used again.

        Raises:
            CutShort: The stream ended before that position.
            Mismatch: The bookmark does not fit this lane or this state.
        """
        if self.is_refused:
            raise Mismatch(self.why_not)
        pulse = Progress(progress)
        try:
            version, streams = json.loads(bookmark)
            paths = (lossless.decode(path) for path, *_ in streams)
            fits = self.may_have_others or _outside_interleaves(paths) == self.streams
            if version != _VERSION or not fits:
                raise ValueError(f"it has version {version} and {len(streams)} streams")
            for path, *fields in streams:
                state = _with_entry_point(state, lossless.decode(path), EntryPoint(*fields), pulse)
        except (ValueError, LookupError, TypeError) as error:
            raise Mismatch(f"The bookmark does not fit the state: {error!r}.") from error
        try:
            set_state(state)
        finally:
            pulse.close()


def _outside_interleaves(paths: Iterable[Path]) -> int:
    return sum(CYCLE_KEY not in path for path in paths)


def _with_entry_point(state: Any, path: Path, entry_point: EntryPoint, progress: Progress) -> Any:
    if not path:
        if state < entry_point.start:
            raise ValueError(f"record {state} lies before record {entry_point.start}")
        return places.place(state, entry_point, progress)
    copy: Any = dict(state) if isinstance(state, dict) else list(state)
    copy[path[0]] = _with_entry_point(state[path[0]], path[1:], entry_point, progress)
    return tuple(copy) if isinstance(state, tuple) else copy
