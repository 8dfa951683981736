"""Which way a worker returns to a position, and what each outcome means. There is no I/O here.

- A strategy that has read from the pipeline has spoilt its process, so the next gets a fresh one.
- Every chain of strategies ends: none is tried twice for one position.
- A state is restored only if the lane is known to restore exactly. One matching batch is no proof.
- A lane goes on with other batches only if each record still comes once. Otherwise it is lost.
- Data that ends early is a failure, and never a decision, if it can mean that a source was cut off.
"""

import enum
from typing import Literal, NamedTuple

from resilient_loader.core.messages import Rerouted, Strategy
from resilient_loader.core.positions import LanePosition, UnsavedState

Mode = Literal["auto", "state", "from_start"]

UNSEEN = UnsavedState("Its last batch could be made again only from its start.", is_generator=True)
_BEYOND_LUCK = 64


class Outcome(enum.Enum):
    EXACT = "the last batch was reproduced, or there is none"
    UNCHECKED = "the last batch matches, but part of it cannot be read"
    DIFFERS = "the last batch was not reproduced"
    ASTRAY = "the stages took other records"
    SHORT = "the data ended before the position"
    REFUSED = "the pipeline did not accept the state or the bookmark"


_IN_PLACE = (Outcome.EXACT, Outcome.UNCHECKED, Outcome.DIFFERS)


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
    go_on = Strategy.CARRY if position.start.empties_buffers else Strategy.RESTORE
    if mode == "auto":
        streams = position.forward or has_bookmarks or position.bookmark or is_unsure(position)
        if (unsaved := position.unsaved) and not unsaved.is_generator:
            return Strategy.FORWARD
        if unsaved and position.made and not position.is_random:
            # It may have no seed, and then no fast-forward can help.
            can_give_up = not streams or has_way_back(position)
            return Strategy.TRY_FORWARD if can_give_up else Strategy.FORWARD
        if streams and not position.bookmarks_failed:
            if position.fingerprint and (position.bookmark or position.can_reread):
                return Strategy.BOOKMARK
            if not position.fingerprint and (position.state_bookmark or position.can_reread):
                return go_on
        if streams or position.bookmarks_failed:
            return Strategy.FORWARD
    return Strategy.REMAKE if position.fingerprint else go_on


def has_way_back(position: LanePosition) -> bool:
    """Whether a stream can try a fast-forward from its start, and be restored if that differs."""
    has_start = not position.start.state or bool(position.start.bookmark)
    return position.can_reread or (bool(position.state_bookmark) and has_start)


def after(
    strategy: Strategy, outcome: Outcome, position: LanePosition, mode: Mode
) -> Arrived | Rerouted | TryAgain | Lost:
    if strategy not in (Strategy.TRY_FORWARD, Strategy.FORWARD):
        position = position._replace(is_astray=outcome not in _IN_PLACE)
    # Not even a fast-forward reproduces the batch, so no bookmark is to blame.
    inexact = position._replace(inexact=True, bookmarks_failed=False)
    go_on = Rerouted(inexact, Strategy.CARRY if position.is_astray else Strategy.RESTORE)
    match strategy, outcome:
        case Strategy.RESTORE | Strategy.CARRY, Outcome.EXACT:
            return Arrived(position, exact=not position.inexact)
        case Strategy.RESTORE, Outcome.ASTRAY:
            return Rerouted(position, Strategy.CARRY)
        case Strategy.CARRY, Outcome.ASTRAY:
            return Lost()
        case _, Outcome.EXACT | Outcome.UNCHECKED:
            if strategy is Strategy.TRY_FORWARD and position.unsaved in (None, UNSEEN):
                # Over a few batches, unseeded code may have drawn the same by chance.
                is_sure = position.made >= _BEYOND_LUCK
                position = position._replace(
                    forward=position.forward or is_sure,
                    bookmarks_failed=is_sure
                    and bool(position.bookmarks_failed or position.bookmark),
                    unsaved=None if is_sure else UNSEEN,
                )
            unchecked = outcome is Outcome.UNCHECKED
            # A matching batch says nothing of the draws that follow it.
            is_remade = strategy in (Strategy.REMAKE, Strategy.BOOKMARK)
            has_other_draws = is_remade and position.unsaved is not None and mode == "auto"
            return Arrived(position, not (unchecked or has_other_draws), unchecked)
        case Strategy.REMAKE, _ if mode == "auto" and not position.is_random:
            return Rerouted(position, Strategy.TRY_FORWARD)
        case Strategy.REMAKE, Outcome.SHORT if position.source == "indexed":
            return go_on  # a random filter has dropped the rest
        case Strategy.BOOKMARK, Outcome.SHORT if position.rereads:
            return Rerouted(position, Strategy.FORWARD)  # the stream may pause, and go on
        case _, Outcome.SHORT:
            return TryAgain()
        case Strategy.REMAKE | Strategy.TRY_FORWARD, _:
            return go_on
        case Strategy.BOOKMARK, Outcome.REFUSED:
            return Rerouted(position._replace(bookmark="", forward=True), Strategy.FORWARD)
        case Strategy.BOOKMARK, _ if not position.is_random:
            failed = position._replace(bookmarks_failed=True)
            other = Strategy.TRY_FORWARD if has_way_back(position) else Strategy.FORWARD
            return Rerouted(failed, other)
        case Strategy.BOOKMARK, Outcome.ASTRAY if position.state_bookmark or position.can_reread:
            return go_on
        case _, Outcome.ASTRAY if mode == "auto":
            return Lost()
    return Arrived(inexact, exact=False)
