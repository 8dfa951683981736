"""The rows of one Parquet or TFRecord file, which knows its path and its row.

The file is opened only when a row is wanted, so one that is skipped, or that a state merely
names, is never touched.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import grain

from resilient_loader.core.reading import RecordObserver, note_origin
from resilient_loader.pipelines.plan.internals import iterate_with
from resilient_loader.pipelines.plan.stages import Stage
from resilient_loader.pipelines.sources.division import WHOLE, Share

_ROW_BITS = 32
_RUN_ROWS = 256


def reads_one_file(stage: Stage) -> bool:
    is_one_table = stage.kind == "ParquetIterDataset" and len(stage.paths) == 1
    return is_one_table or stage.kind == "TFRecordIterDataset"


def path_of(stage: Stage) -> str:
    return str(stage.paths[0] if stage.kind == "ParquetIterDataset" else stage.paths)


def install(
    stage: Stage, observer: RecordObserver, share: Share = WHOLE, *, in_runs: bool = False
) -> None:
    """Rows come `in_runs` only where none of them is watched."""
    kind: type[FileRows] = _TFRecordRows
    if stage.kind == "ParquetIterDataset":
        kind = _ParquetRuns if in_runs else _ParquetRows
    own, path = type(stage.node).__iter__, path_of(stage)
    iterate_with(stage.node, lambda node: kind(path, functools.partial(own, node), observer, share))


class FileRows(grain.DatasetIterator):  # type: ignore[misc]
    """Attributes:
    row: The number of the next row, or None until it is known.
    """

    start: dict[str, int]
    stage_name: str

    def __init__(
        self, path: str, opener: Callable[[], Any], observer: RecordObserver, share: Share
    ) -> None:
        super().__init__()
        self._share = share
        self.path, self._opener, self._observer = path, opener, observer
        self._cut = observer.skipped_files.get(path, math.inf)
        self._rows: Any = None
        self._state = self.start
        self.row: int | None = 0

    def place_of(self, state: dict[str, int]) -> int:
        """A number that rises as the file is read."""
        raise NotImplementedError

    def count_rows(self) -> int:
        """Those that an open file has given. It may read them again."""
        raise NotImplementedError

    def __next__(self) -> Any:
        record, (index, count) = self._next_row(), self._share
        while count > 1 and self.last_row() % count != index:
            record = self._next_row()
        return record

    def _next_row(self) -> Any:
        if self._observer.report or self._cut < math.inf:
            if (place := self.place_of(self.get_state())) >= self._cut:
                self._observer.passed_skipped_file(whole=True)
                raise StopIteration
            self._observer.reading_file(place, self.path)
        try:
            record = next(self._rows or self._open())
        except StopIteration:
            raise
        except Exception as error:
            note_origin(error, path=self.path, row=self.row, is_unreadable=True)
            raise
        if self.row is not None:
            self.row += 1
        return record

    def _open(self) -> Any:
        rows = self._opener()
        if self._state != self.start:
            rows.set_state(self._state)
        self._rows = rows
        self._observer.opened_file()
        return rows

    def last_row(self) -> int:
        if self.row is None:
            self.row = self.count_rows()
        return self.row - 1

    def start_prefetch(self) -> None:
        if self._rows is None and self._cut == math.inf and not self._observer.report:
            with contextlib.suppress(Exception):  # it shows when a row is wanted
                self._open()

    def get_state(self) -> dict[str, int]:
        return dict(self._rows.get_state() if self._rows else self._state)

    def set_state(self, state: dict[str, int]) -> None:
        self._rows, self._state = None, {name: state[name] for name in self.start}
        self.row = 0 if self._state == self.start else None


class _ParquetRows(FileRows):
    stage_name = "ParquetIterDataset"
    start = {"row_group": 0, "index_within_row_group": 0}  # noqa: RUF012

    def place_of(self, state: dict[str, int]) -> int:
        return (state["row_group"] << _ROW_BITS) + state["index_within_row_group"]

    def _open(self) -> Any:
        rows = super()._open()
        self.row = self.count_rows()
        return rows

    def count_rows(self) -> int:
        state, metadata = self.get_state(), self._rows._pq_file.metadata
        earlier = sum(metadata.row_group(n).num_rows for n in range(state["row_group"]))
        return int(earlier + state["index_within_row_group"])


class _ParquetRuns(_ParquetRows):
    """Needs no thread around it. As grain's thread would, one reads on once a row group is used up.

    Attributes:
        ready: Rows of this row group, the next one last, which its reader may take by itself. The
            group's last row is never among them.
    """

    def __init__(
        self, path: str, opener: Callable[[], Any], observer: RecordObserver, share: Share
    ) -> None:
        super().__init__(path, opener, observer, share)
        self.ready: list[dict[str, Any]] = []
        self._coming: tuple[dict[str, int], Future[Any]] | None = None

    def __next__(self) -> Any:
        if self.ready:
            return self.ready.pop()
        if coming := self._coming:
            row = coming[1].result()
            self._coming = None
        else:
            before = self.get_state()
            try:
                row = super().__next__()
            except StopIteration:  # grain's thread keeps the state of the last row
                self.set_state(before)
                raise
        rows = self._rows
        start, last = rows._index_within_row_group, rows._row_group_len - 1
        if start < last:
            stop = rows._index_within_row_group = min(start + _RUN_ROWS, last)
            self.row = (self.row or 0) + stop - start
            ready: list[dict[str, Any]] = [{} for _ in range(start, stop)]
            for name, column in rows._np_table.items():
                for own, value in zip(ready, column[start:stop], strict=True):
                    own[name] = value
            self.ready = ready[::-1]
        elif start > last and rows._row_group < rows._pq_file.num_row_groups - 1:
            thread = ThreadPoolExecutor(1, "grain-prefetch")
            self._coming = self.get_state(), thread.submit(_ParquetRows.__next__, self)
            thread.shutdown(wait=False)
        return row

    def last_row(self) -> int:
        return self.count_rows() - 1

    def get_state(self) -> dict[str, int]:
        if self._coming:
            return dict(self._coming[0])
        state = super().get_state()
        state["index_within_row_group"] -= len(self.ready)
        return state

    def set_state(self, state: dict[str, int]) -> None:
        if self._coming:
            wait([self._coming[1]])
        self.ready, self._coming = [], None
        super().set_state(state)


class _TFRecordRows(FileRows):
    stage_name = "TFRecordIterDataset"
    start = {"reader_offset": 0}  # noqa: RUF012

    def place_of(self, state: dict[str, int]) -> int:
        return state["reader_offset"]

    def count_rows(self) -> int:
        goal, again, count = self.get_state(), self._opener(), 0
        while self.place_of(again.get_state()) < self.place_of(goal):
            next(again)
            count += 1
        return count
