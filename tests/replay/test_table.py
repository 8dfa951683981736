"""Every chain of strategies ends, and only a reproduced batch is called exact."""

import itertools
from typing import get_args

from resilient_loader.core.messages import Rerouted, Strategy
from resilient_loader.core.positions import STREAMS, LanePosition, SourceKind, UnsavedState
from resilient_loader.replay import table
from resilient_loader.replay.table import Outcome


def starts():
    unsaved_states = (
        None,
        UnsavedState("a counter"),
        UnsavedState("a generator", is_generator=True),
    )
    for source, mode, unsaved, *flags in itertools.product(
        get_args(SourceKind), get_args(table.Mode), unsaved_states, *[(0, 1)] * 6
    ):
        batches, forward, inexact, bookmark, state_bookmark, has_bookmarks = flags
        position = LanePosition(
            batches=batches,
            state=b"state",
            fingerprint="digest" * batches,
            source=source,
            forward=bool(forward) or source in STREAMS,
            inexact=bool(inexact),
            bookmark="bookmark" * bookmark * batches,
            state_bookmark="bookmark" * state_bookmark * batches,
            unsaved=unsaved,
        )
        yield (
            table.first_strategy(position, mode, has_bookmarks=bool(has_bookmarks)),
            position,
            mode,
        )


def chains(strategy, position, mode, tried=()):
    assert strategy not in tried
    # A restore compares nothing, but entering a stream may find it cut short.
    for outcome in (Outcome.EXACT, Outcome.SHORT) if strategy is Strategy.RESTORE else Outcome:
        decision = table.after(strategy, outcome, position, mode)
        if isinstance(decision, Rerouted):
            yield from chains(decision.strategy, decision.position, mode, (*tried, strategy))
        else:
            yield (*tried, strategy), outcome, decision


def test_only_a_reproduced_batch_or_an_unchecked_first_try_is_exact():
    for start in starts():
        for strategies, outcome, decision in chains(*start):
            if isinstance(decision, table.Arrived) and decision.exact:
                assert strategies == (Strategy.RESTORE,) or outcome is Outcome.EXACT
                assert Strategy.RESTORE not in strategies[1:]


def test_a_stream_is_never_sent_back_to_its_start_unless_that_is_asked_for():
    for strategy, position, mode in starts():
        if mode != "state" and (position.forward or position.bookmark):
            for strategies, _, _ in chains(strategy, position, mode):
                assert Strategy.REMAKE not in strategies
                assert Strategy.RESTORE not in strategies or position.state_bookmark


def test_hidden_state_and_an_unknown_source_are_never_restored():
    for strategy, position, mode in starts():
        is_hidden = position.unsaved and not position.unsaved.is_generator
        is_unknown = table.is_unsure(position) and not position.state_bookmark + position.bookmark
        if mode == "auto" and (is_hidden or is_unknown):
            assert {chain[0] for chain in chains(strategy, position, mode)} == {(Strategy.FORWARD,)}


def test_a_lane_that_has_gone_astray_never_goes_on_by_default():
    for start in starts():
        for _, outcome, decision in chains(*start):
            assert (
                start[2] != "auto" or outcome is not Outcome.ASTRAY or type(decision) is table.Lost
            )


def test_buffers_that_fill_otherwise_are_carried_over_once():
    position = LanePosition(batches=1, state=b"state", fingerprint="digest", source="indexed")
    decision = table.after(Strategy.REMAKE, Outcome.ASTRAY, position, "auto")
    decision = table.after(decision.strategy, Outcome.ASTRAY, decision.position, "auto")
    assert decision.strategy is Strategy.CARRY
    assert (
        table.after(Strategy.RESTORE, Outcome.ASTRAY, position, "auto").strategy is Strategy.CARRY
    )
    assert type(table.after(Strategy.CARRY, Outcome.ASTRAY, position, "auto")) is table.Lost


def test_a_fast_forward_that_ends_early_is_a_failure_and_no_decision():
    for _, position, mode in starts():
        for strategy in (Strategy.FORWARD, Strategy.TRY_FORWARD, Strategy.BOOKMARK):
            assert isinstance(table.after(strategy, Outcome.SHORT, position, mode), table.TryAgain)
