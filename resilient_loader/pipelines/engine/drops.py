"""Drops a record that raises where it stands, and drops it there again in a replay."""

import collections
from bdb import BdbQuit
from typing import Any

from resilient_loader.core.outages import is_retried
from resilient_loader.core.reading import LOCATION, RecordObserver, note_location
from resilient_loader.errors import LoaderError, WorkerFailedError
from resilient_loader.pipelines.engine.node import Record
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.plan.stages import Stage
from resilient_loader.pipelines.plan.table import READER
from resilient_loader.state.keys import Key

_MOST_IN_A_ROW, _MOST_PASSED = 100, 100_000


class Drops:
    """The records that one stage leaves out.

    Attributes:
        places: For the text of each, its places. A stage of a source has these in its observer.
        streak: Shared by that stage of all the datasets of an interleave.
    """

    def __init__(self, stage: Stage, scope: Scope, observer: RecordObserver | None = None) -> None:
        self._stage, self._scope, name = stage, scope, scope.naming.stream(stage)[0]
        self._observer = observer or scope.observer.of(name)
        self.streak = scope.engine.streaks[name]
        self.places: dict[str, set[int]] = collections.defaultdict(set)
        for skip in () if observer else self._observer.skips:
            self.places[skip.key].add(skip.place)

    def has(self, key: Key) -> bool:
        if (
            not (record := Record.of(key, self._scope.engine.ledger))
            or (text := record.text) not in self.places
        ):
            return False
        place = record.unique_place
        if place in self.places[text] or place >= self._observer.skipped_keys.get(text, place + 1):
            self.passed()
            return True
        return False

    def passed(self) -> None:
        """Note a record that is left out since it failed before. Endless data may have no other."""
        self.streak.left_out += 1
        if self.streak.left_out > _MOST_PASSED:
            raise WorkerFailedError(
                "a source has no record left but those that were skipped, which looks like a bug; "
                "leave max_skipped_records out to see the error"
            )

    def drop(self, error: Exception, key: Key) -> bool:
        """Whether the record is dropped. If it is not, the error now says where it came from."""
        if not (record := Record.of(key, self._scope.engine.ledger)):
            return False
        note_location(error, **record.source.location(record.place))
        recovery, text = self._scope.reading.recovery, record.text
        if not (text and recovery.max_skipped_records):
            return False
        if isinstance(error, LoaderError | MemoryError | BdbQuit) or is_retried(error, recovery):
            return False
        location: dict[str, Any] = vars(error)[LOCATION]
        if location.get("is_unreadable") and not location.get("has_readable_rows"):
            return False  # the fault is its file's
        if self._scope.observer.is_replaying:
            note_location(error, is_met_in_a_replay=True)
            return False
        streak = self.streak
        streak.failed = streak.failed + 1 if streak.left_out else 1
        streak.left_out += 1
        # One too many is let through, so that the trainer can list them all.
        if self._scope.observer.count_skips(but=text) > recovery.max_skipped_records:
            why = f"max_skipped_records is {recovery.max_skipped_records}, and all are used up"
        elif streak.failed > _MOST_IN_A_ROW:
            why = f"{_MOST_IN_A_ROW} records before it have failed too, which looks like a bug"
        else:
            place = record.unique_place
            self._observer.skip(place, text, error, lasting=self._fails_in_each_epoch(location))
            self.places[text].add(place)
            return True
        error.add_note(f"Its record is not dropped: {why}.")
        note_location(error, is_final=True)
        return False

    def _fails_in_each_epoch(self, location: dict[str, Any]) -> bool:
        """Whether what raised is sure to be given the same element for that record, in order."""
        stages = list(self._stage.below())
        if self._stage.row is READER:  # only the stages up to the one that raised count
            owners = (
                s for s in stages if s.row.function and s.function is location.get("function")
            )
            stages = [one for owner in owners for one in owner.below()]
        return not any(one.row.varies or one in self._scope.engine.random_stages for one in stages)
