"""Sources that are read from their start to their end: files, streams and the user's iterators."""

import copy
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

from resilient_loader.core.adapter import CutShort
from resilient_loader.core.feed import END
from resilient_loader.core.reading import note_location
from resilient_loader.errors import ConfigError
from resilient_loader.pipelines.engine.node import SourceNode, State
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.plan.stages import Stage
from resilient_loader.pipelines.sources.division import WHOLE
from resilient_loader.pipelines.sources.places import Mismatch, Place
from resilient_loader.state.keys import Lookup

_PLAIN = frozenset({int, str, bool, float, bytes, type(None), Place})


def snapshot(state: State) -> State:
    """A copy, for a state that comes from code that may change it, or goes to such code."""
    is_flat = type(state) is dict and _PLAIN.issuperset(map(type, state.values()))
    return state.copy() if is_flat else copy.deepcopy(state)


class Stream(SourceNode):
    """Counts its rows, names them, and leaves out those that are skipped or another lane's.

    With a `path` it is a file, whose rest can be skipped.
    """

    def __init__(self, stage: Stage, scope: Scope, path: str = "") -> None:
        super().__init__(stage, scope)
        self.path = path
        self._observer, self._share = scope.observer_of(stage), scope.share_of(stage)
        self._cut, self.base = self._observer.skipped_files.get(path, math.inf), self._observer.base
        scope.count(self)

    def rows(self) -> Iterator[Any]:
        """Yield every row from where the stream stands, also those that this lane leaves out."""
        raise NotImplementedError

    def next_row(self) -> int | None:
        """The next row's number, if that is known without reading."""
        raise NotImplementedError

    def last_row(self) -> int:
        return (self.next_row() or 0) - 1

    def offset(self) -> int:
        """A number that rises as a file is read. A skip says from which one on it is left out."""
        return self.next_row() or 0

    def elements(self) -> Iterator[Any]:
        rows, observer, (index, count) = self.rows(), self._observer, self._share
        label, last = self.label, self.last
        while True:
            if self.path and (observer.report or self._cut < math.inf):
                if (offset := self.offset()) >= self._cut:
                    observer.passed_skipped_file(whole=True)
                    return
                observer.reading_file(offset, self.path)
            elif observer.report:
                observer.report(None, "")
            try:
                if (element := next(rows, END)) is END:
                    return
            except Exception as error:
                self.blame(error)
                raise
            row = self.last_row()
            if count > 1 and row % count != index:
                continue
            if observer.report or observer.skipped:
                if observer.drops(row, self.text):
                    continue
                if observer.report:
                    observer.report(row, self.text(row))
            self.position += 1
            last.key = label, row
            yield element

    def blame(self, error: Exception) -> None:
        source = self._scope.naming.source(self._stage)
        note_location(error, source=source, is_from_a_source=True)
        if self.path:
            note_location(error, path=self.path, row=self.next_row(), is_unreadable=True)

    @functools.cached_property
    def lookup(self) -> Lookup:
        naming, file = self._scope.naming, (self.path,) * bool(self.path)
        around = naming.prefixes(names_a_file=bool(file))
        return Lookup(prefixes=(*file, *naming.number(self._stage), *around))

    def text(self, place: int) -> str:
        naming = self._scope.naming
        if self.path:
            return f"{place} of {self.path}"
        number = naming.number(self._stage)
        return naming.text((*number, place) if number else place, is_the_lanes=True)

    def location(self, place: int) -> dict[str, Any]:
        where = {"path": self.path, "row": place} if self.path else {}
        return {"source": self._scope.naming.source(self._stage), **where}


class Rereading:
    """Takes a stream with no bookmark to its place, by reading it again alone."""

    def __init__(self, stage: Stage, scope: Scope) -> None:
        why = scope.covered.rereads.get(stage) if scope.covered else None
        self._is_on = why is not None and scope.reading.recovery.replay == "auto"
        self._name, self._marks = scope.naming.source(stage), scope.engine.marks
        self._has_bookmarks = not why
        if self._is_on and why:
            self._marks.rereads |= {self._name: why}

    def is_needed(self, goal: int | None) -> bool:
        """Whether the stream must be read again to come to `goal`, a state's count of records."""
        if not self._is_on:
            return False
        if goal is None:
            raise Mismatch(f"The state does not count the records of {self._name}.")
        return bool(goal) and not (
            self._has_bookmarks and isinstance(goal, Place) and goal.progress
        )

    def read(self, rows: Iterator[Any], goal: Any, *, given: int) -> None:
        if given:
            raise Mismatch(f"{self._name} has been read, and cannot be set back.")
        for done in range(1, goal + 1):
            if next(rows, END) is END:
                raise CutShort(f"{self._name} ended at record {done - 1}, before record {goal}.")
            self._marks.on_reread(self._name, done, int(goal))


class OwnIterator(Stream):
    """An iterator of the user's. Its state also says how many records it has given.

    Under an interleave over paths it is a file. One that cannot be opened has an empty state, and
    raises when a row is wanted.
    """

    def __init__(self, stage: Stage, scope: Scope, looks_back: bool) -> None:
        super().__init__(stage, scope, scope.naming.path)
        scope.refuse_skips_if_repeated(stage)
        # It takes one of each group of rows, so the division holds even if the count is lost.
        self._group, self._share = self._share, WHOLE
        self._rereading, self._given = Rereading(stage, scope), 0
        self._is_marked |= bool(scope.observer.alone or self._observer.skipped)  # skips need it
        self._iterator: Any = None
        if not self.path:
            self._open()

    def _open(self) -> Any:
        if self._iterator is None:
            self.note_file(self.path)
            self._iterator = self._scope.adopt(self._stage.node.__iter__())
            self.name = type(self._iterator).__name__.lstrip("_")
            self._observer.opened_file()
        return self._iterator

    def rows(self) -> Iterator[Any]:
        iterator, (index, count) = self._open(), self._group
        while count == 1 and (row := next(iterator, END)) is not END:
            self._given += 1
            yield row
        while count > 1 and len(group := list(itertools.islice(iterator, count))) > index:
            self._given += 1
            yield group[index]

    def next_row(self) -> int:
        return self._given * self._group[1]

    def last_row(self) -> int:
        return (self._given - 1) * self._group[1] + self._group[0]

    def state(self) -> State:
        state = {}
        try:
            iterator = self._open() if self._cut else None
        except Exception:
            iterator = None
        if iterator is not None:
            state = snapshot(iterator.get_state())
        if type(state) is dict:
            return self.marked(state, self.next_row(), self.position)
        self._scope.engine.ledger.has_lost_a_count |= not self._scope.route.is_opaque
        if self._scope.observer.alone:
            raise ConfigError(
                f"the state of {self.name} is no dict, so its records cannot be counted, and a "
                "skip could hit another after a restore; have its get_state return a dict"
            )
        return state

    def enter(self, state: State) -> None:
        state, cursor = self.unmarked(state)
        if self._rereading.is_needed(given := cursor and cursor.place // self._group[1]):
            self._rereading.read(self.rows(), given, given=self._given)
            return
        state, self._given = snapshot(state), given or 0
        if self.path and (state == {} or not self._cut):
            self._close_iterator()
            self._iterator = None
        else:
            self._open().set_state(state)

    def close(self) -> None:
        super().close()
        self._close_iterator()

    def _close_iterator(self) -> None:
        if self._iterator is not None:
            self._iterator.close()
