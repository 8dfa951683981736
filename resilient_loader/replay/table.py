"""Which way a worker returns to a position, and what each outcome means. There is no I/O here.

- A strategy that has read from the pipeline has spoilt its process, so the next gets a fresh one.
- Every chain of strategies ends: none is tried twice for one position.
- A state is restored only if the lane is known to restore exactly. One matching batch is no proof.
- A lane goes on with other batches only from its own place in the sources. Otherwise it is lost.
- Data that ends early is a failure, and never a verdict, if it can mean that a source was cut off.
"""

import enum
from typing import Literal, NamedTuple

from resilient_loader.core.messages import Rerouted, Strategy
from resilient_loader.core.positions import LanePosition

Mode = Literal["auto", "state", "from_start"]


class Outcome(enum.Enum):
    EXACT = "the last batch was reproduced, or there is none"
    UNCHECKED = "the last batch matches, but part of it cannot be read"
    DIFFERS = "the last batch was not reproduced"
    ASTRAY = "the lane did not come back to its place in the sources"
    SHORT = "the data ended before the position"
    REFUSED = "the pipeline did not accept the state or the bookmark"


class Arrived(NamedTuple):
    """The lane goes on from `position`, which holds what was learnt."""

    position: LanePosition
    exact: bool
    unchecked: bool = False


class TryAgain(NamedTuple):
    """The replay has failed as a read may fail."""


class Lost(NamedTuple):
    """To go on would repeat or lose records."""


def is_unsure(position: LanePosition) -> bool:
    """Whether its source may stream, for all that is known."""
    return position.source in ("", "unknown")


def first_strategy(position: LanePosition, mode: Mode, *, has_bookmarks: bool) -> Strategy:
    if not position.state:
        return Strategy.START
    if mode == "from_start":
        return Strategy.FORWARD
    if mode == "auto":
        streams = position.forward or has_bookmarks or position.bookmark or is_unsure(position)
        if (doubt := position.doubt) and not doubt.is_generator:
            return Strategy.FORWARD
        if doubt and position.batches and not position.inexact:
            # It may have no seed, and then no fast-forward can help.
            can_give_up = not streams or _has_way_back(position)
            return Strategy.TRY_FORWARD if can_give_up else Strategy.FORWARD
        if streams and not position.bookmarks_failed:
            if position.fingerprint and (position.bookmark or position.can_reread):
                return Strategy.BOOKMARK
            if not position.fingerprint and (position.state_bookmark or position.can_reread):
                return Strategy.RESTORE
        if streams:
            return Strategy.FORWARD
    return Strategy.REMAKE if position.fingerprint else Strategy.RESTORE


def _has_way_back(position: LanePosition) -> bool:
    """Whether a stream can try a fast-forward from its start, and be restored if that differs."""
    has_start = not position.origin or bool(position.origin_bookmark)
    return position.can_reread or (bool(position.state_bookmark) and has_start)


def after(
    strategy: Strategy, outcome: Outcome, position: LanePosition, mode: Mode
) -> Arrived | Rerouted | TryAgain | Lost:
    # Not even a fast-forward reproduces the batch, so no bookmark is to blame.
    inexact = position._replace(inexact=True, bookmarks_failed=False)
    match strategy, outcome:
        case Strategy.RESTORE, Outcome.EXACT:
            return Arrived(position, exact=not position.inexact)
        case _, Outcome.EXACT | Outcome.UNCHECKED:
            learnt = strategy is Strategy.TRY_FORWARD and not position.doubt
            unchecked = outcome is Outcome.UNCHECKED
            position = position._replace(forward=position.forward or learnt)
            return Arrived(position, not unchecked, unchecked)
        case Strategy.REMAKE, _ if mode == "auto" and not position.inexact:
            return Rerouted(position, Strategy.TRY_FORWARD)
        case Strategy.REMAKE, Outcome.SHORT if position.source == "indexed":
            return Rerouted(inexact, Strategy.RESTORE)  # a random filter has dropped the rest
        case Strategy.BOOKMARK, Outcome.SHORT if position.rereads:
            return Rerouted(position, Strategy.FORWARD)  # the stream may pause, and go on
        case _, Outcome.SHORT:
            return TryAgain()
        case Strategy.REMAKE | Strategy.TRY_FORWARD, _:
            return Rerouted(inexact, Strategy.RESTORE)
        case Strategy.BOOKMARK, Outcome.REFUSED:
            return Rerouted(position._replace(bookmark="", forward=True), Strategy.FORWARD)
        case Strategy.BOOKMARK, _ if not position.inexact:
            failed = position._replace(bookmarks_failed=True, forward=True)
            other = Strategy.TRY_FORWARD if _has_way_back(position) else Strategy.FORWARD
            return Rerouted(failed, other)
        case Strategy.BOOKMARK, Outcome.ASTRAY if position.state_bookmark or position.can_reread:
            return Rerouted(position, Strategy.RESTORE)
        case _, Outcome.ASTRAY if mode == "auto":
            return Lost()
    return Arrived(inexact, exact=False)
