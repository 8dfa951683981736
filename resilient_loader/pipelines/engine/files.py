"""One Parquet or TFRecord file. It is opened only when a row is wanted.

So a file that is skipped, or that a state merely names, is never touched.
"""

import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import grain

from resilient_loader.pipelines.engine import timing
from resilient_loader.pipelines.engine.node import State
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.engine.streams import Stream
from resilient_loader.pipelines.plan.files import START_STATES
from resilient_loader.pipelines.plan.stages import Stage
from resilient_loader.pipelines.sources import contents
from resilient_loader.pipelines.sources.division import WHOLE

_ROW_BITS = 32
_RUN_ROWS = 256


class _RowGroup(NamedTuple):
    number: int
    first_row: int
    length: int
    columns: dict[str, Any]


class Parquet(Stream):
    """Reads a row group at a time. In an interleave, a thread reads on once one is used up."""

    name = "source (ParquetIterDataset)"
    _number: int  # of the row group
    _made: int  # its rows that have been given, or are ready
    _ready: list[dict[str, Any]]  # the next one last
    _group: _RowGroup | None

    def __init__(self, stage: Stage, scope: Scope, looks_back: bool) -> None:
        super().__init__(stage, scope, str(stage.paths[0]))
        self._reads_ahead = bool(scope.naming.outer) and self._cut == math.inf
        is_plain = self._share == WHOLE and not self._observer.is_active
        self.can_look_back = self._reads_ahead and is_plain
        self._file: Any = None
        self._before: State = None
        self._coming: Future[_RowGroup | None] | None = None
        self._thread = ThreadPoolExecutor(1, "grain-prefetch")  # it starts when it is first used
        self.enter(START_STATES[stage.kind])

    def elements(self) -> Iterator[Any]:
        return self.rows() if self.can_look_back else super().elements()

    def rows(self) -> Iterator[Any]:
        label, last = self.label, self.last
        while True:
            self._before = self.state()
            if not self._ready and not self._make_rows():
                return
            ready = self._ready
            if len(ready) == 1 and self._group and self._made == self._group.length:
                self._read_ahead()
            first = self.next_row() or 0
            last.key = label, first
            yield ready.pop()
            self._before = None
            for row in range(first + 1, first + len(ready)):
                last.key = label, row
                yield ready.pop()

    def _make_rows(self) -> bool:
        if (group := self._group) is None or self._made >= group.length:
            try:
                group = self._coming.result() if self._coming else self._read(self._wanted())
            except Exception as error:
                self.blame(error)
                raise
            self._coming = None
            if group is None:
                self._file, self._group = None, self._group and self._group._replace(columns={})
                return False
            self._made *= group.number == self._number
            self._group, self._number = group, group.number
        start, self._made = self._made, min(self._made + _RUN_ROWS, group.length)
        columns = [
            (name, column[start : self._made][::-1]) for name, column in group.columns.items()
        ]
        first, values = columns[0] if columns else ("", ())
        self._ready = [{first: value} for value in values] or [{} for _ in range(start, self._made)]
        for name, values in columns[1:]:
            for row, value in zip(self._ready, values, strict=True):
                row[name] = value
        return True

    def _wanted(self) -> tuple[int, int]:
        return self._number, self._made

    def _read(self, place: tuple[int, int]) -> _RowGroup | None:
        """The first row group with a row at that place or after it. It may run on any thread."""
        if self._file is None:
            import pyarrow.parquet

            self.note_file(self.path)

            self._file = pyarrow.parquet.ParquetFile(
                self._stage.paths[0], **self._stage.node._read_kwargs
            )
            self._observer.opened_file()
            groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
            sizes = [(group.num_rows, group.total_byte_size) for group in groups]
            self._lengths = [rows for rows, _ in sizes]
            self.length = sum(self._lengths)
            if not self._contents:
                self.note_contents(contents.of_footer(self.path, sizes, self.contents))
        (number, index), lengths = place, self._lengths
        while number < len(lengths) and index >= lengths[number]:
            number, index = number + 1, 0
        if number >= len(lengths):
            return None
        table = self._file.read_row_group(number, use_threads=len(self._file.schema) > 1)
        columns = {n: c.to_numpy() for n, c in zip(table.column_names, table.columns, strict=True)}
        return _RowGroup(number, sum(lengths[:number]), len(table), columns)

    def start(self) -> None:
        if self._group is None:
            self._read_ahead()

    def _read_ahead(self) -> None:
        if self._reads_ahead and not (self._coming or self._scope.observer.holds_threads):
            self._coming = self._thread.submit(timing.call, self.name, self._read, self._wanted())

    def close(self) -> None:
        super().close()
        self._thread.shutdown(wait=False)

    def next_row(self) -> int | None:
        index = self._made - len(self._ready)
        if self._group:
            return self._group.first_row + index
        return self._entered_row if self._number else index

    def offset(self) -> int:
        return (self._number << _ROW_BITS) + self._made - len(self._ready)

    def state(self, back: int = 0) -> State:
        index = self._made - len(self._ready) - back
        state = {"row_group": self._number, "index_within_row_group": index}
        return self.marked(state, (self.next_row() or 0) - back, self.position)

    def state_before(self) -> State:
        return self._before or self.state(back=1)

    def enter(self, state: State) -> None:
        if self._coming:
            self._coming.exception()  # two threads must not share the file
        self._number, self._made = state["row_group"], state["index_within_row_group"]
        self._ready, self._group, self._coming = [], None, None
        _, cursor = self.unmarked(state)
        # With no cursor to go by, an earlier state has had zero there.
        self._entered_row = (cursor and cursor.place) or None


class TFRecord(Stream):
    name = "source (TFRecordIterDataset)"
    _iterator: Any
    _start: int
    _row: int | None

    def __init__(self, stage: Stage, scope: Scope, looks_back: bool) -> None:
        super().__init__(stage, scope, str(stage.paths))
        self.enter(START_STATES[stage.kind])

    def rows(self) -> Iterator[Any]:
        if self._iterator is None:
            self.note_file(self.path)
            self._iterator = self._stage.node.__iter__()
            self._iterator.set_state({"reader_offset": self._start})
            self._observer.opened_file()
        for record in self._iterator:
            if self._row is not None:
                self._row += 1
            yield record

    def next_row(self) -> int | None:
        return self._row

    def last_row(self) -> int:
        if self._row is None:  # a state has only the offset, so the rows before it are counted
            goal, again, self._row = self.offset(), self._stage.node.__iter__(), 0
            while again.get_state()["reader_offset"] < goal:
                next(again)
                self._row += 1
        return self._row - 1

    def offset(self) -> int:
        return int(self._iterator.get_state()["reader_offset"]) if self._iterator else self._start

    def state(self) -> State:
        return self.marked({"reader_offset": self.offset()}, self._row or 0, self.position)

    def enter(self, state: State) -> None:
        self._iterator, self._start = None, state["reader_offset"]
        _, cursor = self.unmarked(state)
        self._row = ((cursor and cursor.place) or None) if self._start else 0


class Unmade(grain.IterDataset):  # type: ignore[misc]
    """Stands for the dataset of a path that raised as it was made, so that it can be skipped."""

    def __init__(self, error: Exception) -> None:
        super().__init__()
        self._error = error

    def __iter__(self) -> Any:
        raise self._error
