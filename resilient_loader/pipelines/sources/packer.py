"""Bookmarks beneath `PackAndBatchOperation`, whose content grain's state leaves out.

Between two batches it holds one record: the last that was read, which did not fit. An empty packer
that starts at that record goes on in the same way.
"""

from collections.abc import Iterator
from typing import Any

from grain._src.python import data_loader

from resilient_loader.pipelines.sources.places import EntryPoint, Place, place

_MOVED = EntryPoint(why_not="The packer holds a record from before the last set_state.")


class PackerIterator(data_loader._OperationDatasetIterator):  # type: ignore[misc]
    def __init__(self, parent: Any, operation: Any) -> None:
        super().__init__(parent, operation)
        self._ended: list[bool] = []
        self._iterator: Iterator[Any] = operation(_records(parent, self._ended))
        self._began = False
        self._resting: Place | None = None  # The state until the next batch, after a `set_state`.

    def __next__(self) -> Any:
        batch = next(self._iterator)
        self._began, self._resting = True, None
        return batch

    def get_state(self) -> dict[str, Any]:
        if self._resting is not None:
            return {"next_index": self._resting}
        index = self._parent.get_state()["next_index"]
        entry_point = index.entry_point if isinstance(index, Place) else EntryPoint()
        if self._began:
            entry_point = entry_point._replace(packer="finished" if self._ended else "holding")
        return {"next_index": place(index, entry_point)}

    def set_state(self, state: dict[str, Any]) -> None:
        index = state["next_index"]
        if (
            not isinstance(index, Place)
            or not index.progress
            or index.entry_point.packer == "empty"
        ):
            self._parent.set_state(state)
            self._resting = place(index, _MOVED) if self._began else None
            return
        self._began, self._resting = True, place(index, index.entry_point)
        if index.entry_point.packer == "finished":
            self._iterator = iter(())
        else:
            self._operation._cur_batch = None
            self._parent.set_state(
                {"next_index": place(index - 1, index.entry_point, index.progress)}
            )


def _records(parent: Any, ended: list[bool]) -> Iterator[Any]:
    # Not `yield from`, which would close the parent when this is collected.
    for record in parent:  # noqa: UP028
        yield record
    ended.append(True)
