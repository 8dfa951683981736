"""`to_iter_dataset` on grain's own iterator, for sources that may stream and know its threads."""

import collections
import concurrent.futures
import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import grain

from resilient_loader.core.feed import END
from resilient_loader.core.outages import is_retried
from resilient_loader.core.reading import LOCATION, note_location
from resilient_loader.errors import WorkerFailedError
from resilient_loader.pipelines.engine.readers import Reader
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.plan import internals as g
from resilient_loader.pipelines.plan import keys
from resilient_loader.pipelines.plan.stages import Plan, Stage, replace_inputs

# Without grain's profiling wrappers.
_next = inspect.unwrap(g.prefetch.PrefetchDatasetIterator.__next__)
_DIED = (
    "a streaming source ended right after it had raised, as a generator does, so to drop that "
    "record would lose the rest. Catch the error within the source"
)


class GrainsReader(Reader):
    """Runs grain's own iterator. A source that streams may know its threads."""

    def __init__(self, stage: Stage, scope: Scope) -> None:
        super().__init__(stage, scope)
        self._noting = noting_rows(Plan(self._dataset).top, self._plan)
        self._source_error: Exception | None = None  # of the last read, if it was dropped
        dataset, leaves_none = _ReadThrough(self._dataset, self.read), stage.node._allow_nones
        iterator = g.prefetch.PrefetchDatasetIterator(dataset, stage.read_options, leaves_none)
        if stage.threads:
            iterator._executor = _Executor(iterator._executor, self)
        self._iterator = scope.adopt(iterator)

    def read(self, index: int) -> Any:
        """The element at an index, on whichever thread grain chooses."""
        observer = self._observer
        if observer.skipped and observer.drops(index, self.text):
            self._passed()
            self._pass_over(index)
            return None
        if report := observer.report:
            report(index, self.text(index))
        try:
            element = self._noting[index]
        except StopIteration:
            if self._source_error is not None:
                raise WorkerFailedError(_DIED) from self._source_error
            raise
        except Exception as error:
            if not self.drops(error, index):
                raise
            if self._streaming and vars(error)[LOCATION].get("is_from_a_source"):
                self._source_error = error
            return None
        self._source_error = None
        if element is not None:
            self._drops.streak.left_out = 0
        return element

    def _pass_over(self, index: int) -> None:
        """Move a streaming source past a record that is dropped."""
        found = keys.source_of(self._key_at(index), self._plan)
        if found and any(found[0].reader is one.reader for one in self._streaming):
            try:
                found[0].reader[found[1]]
            except Exception as error:  # if the stream has not moved on, its next read fails too
                if isinstance(error, StopIteration) or is_retried(
                    error, self._scope.reading.recovery
                ):
                    raise
                self._source_error = error

    def elements(self) -> Iterator[Any]:
        iterator, entry_points, label = self._iterator, self._entry_points, self.label
        while True:
            if entry_points and iterator._next_buffered_index >= entry_points.due:
                entry_points.drop(iterator._next_buffered_index)
            try:
                element = _next(iterator)
            except StopIteration:
                element = END
            self.position = iterator._next_returned_index
            if entry_points:
                entry_points.note_stop() if element is END else entry_points.note_read()
            if element is END:
                return
            self.last.key = label, self.position - 1
            yield element

    def each_index(self) -> Iterator[Any]:
        iterator, leaves_none = self._iterator, self._iterator._allow_nones
        elements = self.elements()
        while True:
            iterator._allow_nones = True
            element, iterator._allow_nones = next(elements, END), leaves_none
            yield element

    def between_reads(self, function: Callable[..., Any], *arguments: Any) -> Any:
        run = self._iterator._executor.submit if self._stage.threads else super().between_reads
        return run(function, *arguments)

    def jump(self, index: int) -> None:
        super().jump(index)
        self._iterator.set_state({"next_index": self.position})

    def close(self) -> None:
        super().close()
        self._iterator.close()


def noting_rows(stage: Stage, plan: Plan) -> Any:
    """Wrap a `MapDataset`, so that an error in a row of a batch notes that row's key."""
    if not stage.kind or not any(one.row.gives == "batches" for one in stage.below()):
        return stage.node
    inputs = {id(one.node): noting_rows(one, plan) for one in stage.inputs}
    if stage.row.gives == "batches":
        (rows,), original = inputs.values(), stage.inputs[0].node

        def read(index: int) -> Any:
            try:
                return rows[index]
            except Exception as error:
                note_location(error, key=keys.of_elements(original, plan)[index])
                raise

        inputs = {id(original): _ReadThrough(rows, read)}
    replace_inputs(node := copy.copy(stage.node), inputs)
    return node


class _ReadThrough(grain.MapDataset):  # type: ignore[misc]
    def __init__(self, dataset: Any, read: Callable[[int], Any]) -> None:
        super().__init__(dataset)
        self._read = read

    def __len__(self) -> int:
        return len(self._parent)

    def __getitem__(self, index: int) -> Any:
        return self._read(index)


class _Executor:
    """Stands in for that of grain's reader. It keeps its threads, which a source may know.

    While a failure has to be pinned on one record, it runs calls only as results are wanted.
    """

    def __init__(self, executor: Any, reader: Reader) -> None:
        self._executor, self.shutdown = executor, executor.shutdown
        self._observer, self._guard = reader._observer, reader._guard
        self._waiting: collections.deque[_Call] = collections.deque()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._guard:  # only a read is submitted to that many threads
            function, arguments = self._guard, (*arguments, function, *arguments)
        if self._observer.report:
            self._waiting.append(call := _Call(self, function, arguments))
            return call
        self.start(None)
        return self._executor.submit(function, *arguments)

    def start(self, last: "_Call | None") -> None:
        while self._waiting and not (last and last.future):
            if not (call := self._waiting.popleft()).is_cancelled:
                call.future = self._executor.submit(call.function, *call.arguments)


class _Call:
    def __init__(self, owner: _Executor, function: Callable[..., Any], arguments: Any) -> None:
        self._owner, self.function, self.arguments = owner, function, arguments
        self.future: concurrent.futures.Future[Any] | None = None
        self.is_cancelled = False

    def result(self) -> Any:
        self._owner.start(self)
        assert self.future is not None
        return self.future.result()

    def done(self) -> bool:
        return self.future is not None and self.future.done()

    def cancel(self) -> None:
        self.is_cancelled = True
