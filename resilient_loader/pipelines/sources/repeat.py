"""Keeps the anchors of one epoch out of the next.

grain's `repeat` begins each epoch by setting the state that it saw first, and stages beneath it
keep that state as their own. So each epoch gets new places, whose anchors the streams fill in.
"""

from typing import Any

import grain

from resilient_loader.pipelines.sources import places


def install(stage: Any) -> None:
    stage._parents = (_RenewingStage(stage._parent),)


class _RenewingStage(grain.IterDataset):  # type: ignore[misc]
    def __iter__(self) -> "_RenewingIterator":
        return _RenewingIterator(self._parent.__iter__())


class _RenewingIterator(grain.DatasetIterator):  # type: ignore[misc]
    def __next__(self) -> Any:
        return next(self._parent)

    def get_state(self) -> Any:
        return self._parent.get_state()

    def set_state(self, state: Any) -> None:
        renewed = places.replaced(state, lambda _, old: places.place(old, old.anchor, old.progress))
        self._parent.set_state(renewed)
