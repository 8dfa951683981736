"""Takes a stream that has no bookmark to its place, by reading it alone and dropping the records.

grain's state counts the records of a `to_iter_dataset` and of an `HFIterDataset`. An iterator of
the user's gets a count beside its own state.
"""

from typing import Any

import grain

from resilient_loader.core.adapter import CutShort
from resilient_loader.pipelines.plan.internals import wrap_iterators
from resilient_loader.pipelines.plan.stages import Stage
from resilient_loader.pipelines.plan.table import READER
from resilient_loader.pipelines.sources.bookmarks import Bookmarks
from resilient_loader.pipelines.sources.places import Mismatch, Place
from resilient_loader.state.tallies import TALLY


def install(stage: Stage, name: str, marks: Bookmarks, *, is_placed: bool) -> None:
    """Call it after all else that chooses the stage's iterator."""
    is_reader = stage.row is READER
    key = "next_index" if is_reader else "count_elements_read" if stage.kind else TALLY

    def with_rereading(iterator: Any) -> Any:
        own = iterator.set_state

        def set_state(state: Any) -> None:
            target = state.get(key) if isinstance(state, dict) else None
            if target is None:
                raise Mismatch(f"The state does not count the records of {name}.")
            if not target or (is_placed and isinstance(target, Place) and target.progress):
                own(state)
            elif iterator.get_state()[key]:
                raise Mismatch(f"{name} has been read, and cannot be set back.")
            else:
                _read(iterator, int(target), name, marks, is_reader=is_reader)

        iterator.set_state = set_state
        return iterator

    wrap_iterators(stage.node, with_rereading)


def _read(iterator: Any, target: int, name: str, marks: Bookmarks, *, is_reader: bool) -> None:
    if is_reader:  # so that each `next` takes one index
        allowed, iterator._allow_nones = iterator._allow_nones, True
    for done in range(1, target + 1):
        try:
            next(iterator)
        except StopIteration:
            raise CutShort(f"{name} ended at record {done - 1}, before record {target}.") from None
        marks.on_reread(name, done, target)
    if is_reader:
        iterator._allow_nones = allowed


class Numbered(grain.DatasetIterator):  # type: ignore[misc]
    """An iterator of the user's, whose state also says how many records it has given.

    If that state `is_seen` by a stage of the user's, it is left as it is.
    """

    hands_on = True

    def __init__(self, parent: Any, *, is_seen: bool) -> None:
        super().__init__(parent)
        self.count, self._is_seen = 0, is_seen

    def __next__(self) -> Any:
        record = next(self._parents[0])
        self.count += 1
        return record

    def get_state(self) -> Any:
        state = self._parents[0].get_state()
        return {**state, TALLY: self.count} if type(state) is dict and not self._is_seen else state

    def set_state(self, state: Any) -> None:
        self.count = 0
        if isinstance(state, dict) and TALLY in state:
            state = dict(state)
            self.count = state.pop(TALLY)
        self._parents[0].set_state(state)
