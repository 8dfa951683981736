"""Brings a fresh lane to a position, and checks that it is there.

Restoring grain's state is quick, but some pipelines keep more than their state says. So the last
batch is made again and compared, and if it differs, a fresh process tries a fast-forward.
"""

import pickle
import time
from collections.abc import Callable

from resilient_loader.core import messages as p
from resilient_loader.errors import DivergenceError, WorkerFailedError
from resilient_loader.options import Recovery
from resilient_loader.pipelines.blueprint import LaneIterator
from resilient_loader.state.parsing import same
from resilient_loader.state.shapes import is_past
from resilient_loader.transport.fingerprint import fingerprint


class Reroute(Exception):
    """This process has read from the pipeline, and another try needs a pristine one."""

    def __init__(self, position: p.LanePosition, *, trial: bool = False) -> None:
        self.message = p.Rerouted(position, trial)


class CutShort(Exception):
    """The data ended before the position, as a connection that closes cleanly makes it seem to."""

    def __init__(self) -> None:
        super().__init__(
            "the data ended during a replay, before the last batch that had been delivered. The "
            "source was cut off, or has shrunk since; restore it, and go on from get_state()"
        )


def is_milestone(batches: int) -> bool:
    return batches & (batches - 1) == 0


class Replay:
    """One try. `hidden_state` says that no state of grain's can be trusted, even a plain one."""

    def __init__(
        self,
        lane: LaneIterator,
        job: p.Job,
        recovery: Recovery,
        *,
        hidden_state: bool,
        send: Callable[[object], None],
    ) -> None:
        self._lane = lane
        self._job = job
        self._position = job.position
        self._recovery = recovery
        self._hidden_state = hidden_state or recovery.replay == "from_start"
        self._send = send
        self.unchecked = False
        self._began = self._reported = time.monotonic()

    def run(self) -> tuple[p.LanePosition, bool]:
        """Return the position, with what was learnt, and whether the replay is exact."""
        exact = self._reach_position()
        if not exact:
            self._position = self._position._replace(inexact=True)
            if self._recovery.on_divergence == "raise":
                raise DivergenceError(
                    "the last batch could not be reproduced, so the stream from here on may "
                    "differ from an undisturbed one. Seed every source of randomness, and read a "
                    'streaming source with one thread; or set Recovery(on_divergence="warn").'
                )
        if self.unchecked and self._recovery.on_divergence == "raise":
            raise DivergenceError(
                "the replay is unchecked: the last batch holds an object whose contents cannot be "
                'read. Return arrays and plain values, or set Recovery(on_divergence="warn").'
            )
        return self._position, exact

    def _matches(self, made: str | None, saved: str) -> bool:
        if made is None:
            return False
        if "+" not in saved:  # format 1 knew some leaves only by their class
            made = made.partition("+")[0]
        self.unchecked = made == saved and made.endswith("?")
        return made == saved

    def _reach_position(self) -> bool:
        position, mode = self._position, self._recovery.replay
        if not position.state:
            # An index alone cannot say where in its stream a streaming source was.
            return not (self._job.assignment.spec.base and position.source == "streams")
        unsure = position.source in ("", "unknown")
        must_forward = position.forward or (unsure and not position.batches)
        if mode == "from_start" or (mode == "auto" and must_forward):
            return self._fast_forward(strict=False, by_state=self._hidden_state or unsure)
        if not position.fingerprint or (self._job.trial and position.inexact):
            self._lane.set_state(pickle.loads(position.state))
            return not position.inexact
        if self._job.trial:
            if self._fast_forward(strict=True, by_state=False):
                self._position = position._replace(forward=True)
                return True
        elif self._remake_last():
            return True
        elif mode == "auto" and not position.inexact:
            # A source that could not be probed may stream, and must not go back to record 0.
            raise Reroute(position._replace(forward=unsure), trial=not unsure)
        raise Reroute(position._replace(inexact=True), trial=True)

    def _remake_last(self) -> bool:
        before = self._position.before
        if before == p.UNKNOWN_STATE:
            return False
        if before:
            try:
                self._lane.set_state(pickle.loads(before))
            except self._recovery.retry_on:
                raise
            except Exception:
                return False  # a fast-forward needs no `set_state`
        made, position = self._next_fingerprint(), self._position
        if (
            made is None
            and (position.inexact or self._recovery.replay == "state")
            and position.source != "indexed"
        ):
            raise CutShort
        # Such a fingerprint cannot show that the state was enough.
        partly = made is not None and "+" in made and "+" not in position.fingerprint
        if partly and position.source != "indexed" and self._recovery.replay == "auto":
            return False
        return self._matches(made, position.fingerprint)

    def _fast_forward(self, *, strict: bool, by_state: bool) -> bool:
        """If `strict`, give up at the first batch that differs."""
        position = self._position
        if position.origin:
            if by_state:
                return self._forward_to_state()
            if position.origin == p.UNKNOWN_STATE:
                return False if strict else self._forward_to_state()
            self._lane.set_state(pickle.loads(position.origin))
        milestones = iter(position.milestones)
        made = None
        for done in range(1, position.batches + 1):
            checked = done == position.batches or (strict and is_milestone(done))
            made = self._next_fingerprint(needed=checked)
            if made is None:
                raise CutShort
            if strict and is_milestone(done) and not self._matches(made, next(milestones, made)):
                return False
            self._report(done, position.batches)
        return not position.batches or self._matches(made, position.fingerprint)

    def _forward_to_state(self) -> bool:
        """Plain grain's state has no count of batches, so go on until the states are equal."""
        target = pickle.loads(self._position.state)
        done, made = 0, None
        while True:
            state = self._lane.get_state()
            if not is_past(target, state) and same(state, target):
                return not self._position.fingerprint or self._matches(
                    made, self._position.fingerprint
                )
            if is_past(state, target):
                return False
            if (made := self._next_fingerprint()) is None and is_past(
                target, self._lane.get_state()
            ):
                raise CutShort
            if made is None:
                return same(self._lane.get_state(), target)
            done += 1
            self._report(done, None)

    def _next_fingerprint(self, *, needed: bool = True) -> str | None:
        try:
            batch = next(self._lane)
        except StopIteration:
            return None
        return fingerprint(batch) if needed else ""

    def _report(self, done: int, total: int | None) -> None:
        now, limit = time.monotonic(), self._recovery.max_fast_forward_seconds
        if limit is not None and now - self._began > limit:
            raise WorkerFailedError(
                f"a fast-forward had made {done} of {total or 'an unknown number of'} batches "
                f"after {limit:g} s. Raise Recovery(max_fast_forward_seconds=...), or use a "
                "source that can be read by index."
            )
        if done in (1, total) or now - self._reported >= self._job.limits.progress_interval:
            self._reported = now
            self._send(p.Forwarding(done, total))
