"""Which way a worker returns to a position, and what each outcome means. There is no I/O here.

- A strategy that has read from the pipeline has spoilt its process, so the next gets a fresh one.
- Every chain of strategies ends: none is tried twice for one position.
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
    SHORT = "the data ended before the position"
    REFUSED = "the pipeline did not accept the state or the bookmark"


class Arrived(NamedTuple):
    """The lane goes on from `position`, which holds what was learnt."""

    position: LanePosition
    exact: bool
    unchecked: bool = False


class TryAgain(NamedTuple):
    """The replay has failed as a read may fail."""


def is_unsure(position: LanePosition) -> bool:
    """Whether its source may stream, for all that is known."""
    return position.source in ("", "unknown")


def first_strategy(position: LanePosition, mode: Mode, *, has_bookmarks: bool) -> Strategy:
    if not position.state:
        return Strategy.START
    if mode == "from_start":
        return Strategy.FORWARD
    if mode == "auto":
        if position.bookmark and not position.bookmarks_failed:
            return Strategy.BOOKMARK
        if position.forward or has_bookmarks or (is_unsure(position) and not position.batches):
            return Strategy.FORWARD
    return Strategy.REMAKE if position.fingerprint else Strategy.RESTORE


def after(
    strategy: Strategy, outcome: Outcome, position: LanePosition, mode: Mode
) -> Arrived | Rerouted | TryAgain:
    inexact = position._replace(inexact=True)
    match strategy, outcome:
        case Strategy.RESTORE, _:
            return Arrived(position, exact=not position.inexact)
        case _, Outcome.EXACT | Outcome.UNCHECKED:
            forward = position.forward or strategy is Strategy.TRY_FORWARD
            unchecked = outcome is Outcome.UNCHECKED
            return Arrived(position._replace(forward=forward), not unchecked, unchecked)
        case Strategy.REMAKE, _ if mode == "auto" and not position.inexact:
            # grain's state may have sent a stream back to its first record.
            if is_unsure(position):
                return Rerouted(position._replace(forward=True), Strategy.FORWARD)
            return Rerouted(position, Strategy.TRY_FORWARD)
        case Strategy.REMAKE, Outcome.SHORT if position.source == "indexed":
            return Rerouted(inexact, Strategy.RESTORE)  # a random filter has dropped the rest
        case _, Outcome.SHORT:
            return TryAgain()
        case Strategy.REMAKE | Strategy.TRY_FORWARD, _:
            return Rerouted(inexact, Strategy.RESTORE)
        case Strategy.BOOKMARK, Outcome.REFUSED:
            return Rerouted(position._replace(bookmark="", forward=True), Strategy.FORWARD)
        case Strategy.BOOKMARK, _ if not position.inexact:
            failed = position._replace(bookmarks_failed=True, forward=True)
            return Rerouted(failed, Strategy.FORWARD)
    # Not even a fast-forward reproduces the batch, so no bookmark is to blame.
    return Arrived(inexact._replace(bookmarks_failed=False), exact=False)
