"""`to_iter_dataset`: how its records are named and counted, and grain's own reader as a node."""

import collections
import concurrent.futures
import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import grain

from resilient_loader.core.feed import END
from resilient_loader.core.outages import is_retried
from resilient_loader.core.reading import ORIGIN, note_origin
from resilient_loader.errors import ConfigError, WorkerFailedError
from resilient_loader.pipelines.engine.drops import Drops
from resilient_loader.pipelines.engine.hugging_face import watch_shards
from resilient_loader.pipelines.engine.node import Made, Record, SourceNode, State
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.engine.streams import Rereading
from resilient_loader.pipelines.fast.compiled import compile_dataset
from resilient_loader.pipelines.plan import hugging_face, keys
from resilient_loader.pipelines.plan import internals as g
from resilient_loader.pipelines.plan.stages import Plan, Stage, replace_inputs, sources_of
from resilient_loader.pipelines.sources import coverage
from resilient_loader.pipelines.sources.keyed import AnchoringIterator

_NAMED_AT_ONCE = 256
_SAMPLE = 4096
_DIED = (
    "a streaming source ended right after it had raised, as a generator does, so to drop that "
    "record would lose the rest. Catch the error within the source"
)


class Reader(SourceNode):
    """Reads a `MapDataset` in order. Its `position` is the next index, and a place is an index."""

    def __init__(self, stage: Stage, scope: Scope) -> None:
        self._stage, self._scope, self._plan = stage, scope, scope.plan
        self._dataset, self._observer = stage.node.parents[0], scope.observer_of(stage)
        self._drops, self.base = Drops(stage, scope, self._observer), self._observer.base
        self._streaming = [s for s in sources_of(stage) if coverage.streams(s, scope.reading)]
        self._run = functools.lru_cache(4)(self._keys_from)
        self._guard = scope.engine.handles.guard(stage, self._sources_at)
        beneath = list(stage.inputs[0].below())
        self._is_batched = any(one.row.gives == "batches" for one in beneath)
        self._is_one_for_one = all(one.row.gives in ("same", "fewer") for one in beneath[1:])
        self._is_one_for_one &= sum(not one.inputs for one in beneath) == 1
        if self._observer.skipped_files:
            self._observer.is_in_skipped_file = self._is_in_skipped_file
        if self._streaming and stage.threads > 1 and scope.reading.recovery.max_skipped_records:
            raise ConfigError(
                f"max_skipped_records cannot single out a record of {self._streaming[0].name}, "
                f"which is read on {stage.threads} threads; use ReadOptions(num_threads=1)"
            )
        if self._streaming:
            scope.refuse_skips_if_repeated(stage)
        scope.count(self, stage)

    @functools.cached_property
    def _keys(self) -> Callable[[range], Iterator[Any]]:
        found = keys.of_elements(self._dataset, self._plan)
        if not self._scope.reading.fast:
            return functools.partial(map, found.__getitem__)
        compiled = compile_dataset(found)
        return lambda indices: map(compiled.read, compiled.locate(indices))

    def _keys_from(self, start: int) -> list[Any]:
        return list(self._keys(range(start, min(start + _NAMED_AT_ONCE, len(self._dataset)))))

    def _key_at(self, index: int) -> Any:
        """They are worked out in runs, since a lane that skips records asks for every one."""
        return self._run(index - index % _NAMED_AT_ONCE)[index % _NAMED_AT_ONCE]

    def _sources_at(self, index: int) -> list[Stage]:
        return [self._plan.leaves[k[0]] for k in keys.flat(self._key_at(index)) if type(k) is tuple]

    def _file_of(self, key: Any) -> tuple[str, int] | None:
        found, path = keys.source_of(key, self._plan), self._scope.naming.path
        return found and (found[0].file_of(found[1]) or ((path, found[1]) if path else None))

    def _is_in_skipped_file(self, index: int) -> bool:
        observer, file = self._observer, self._file_of(self._key_at(index))
        if not file or self.base + index < observer.skipped_files.get(file[0], math.inf):
            return False
        observer.passed_skipped_file(whole=False)
        return True

    def _passed(self) -> None:
        if not self._observer.skipped_files:  # those have a limit of their own
            self._drops.passed()

    def record(self) -> Made:
        return Record(self, self.position - 1)

    def key(self, place: int) -> Any:
        key, naming = self._key_at(place), self._scope.naming
        return naming.key(
            (naming.path, key) if naming.path else key, names_a_file=bool(naming.path)
        )

    def text(self, place: int) -> str:
        if self._is_batched:
            return ""
        text = self._scope.naming.text(self._key_at(place), is_the_lanes=bool(self._streaming))
        return text or f"index {place}"

    def origin(self, place: int) -> dict[str, Any]:
        return self._origin(self._key_at(place))

    def _origin(self, key: Any, *, is_unreadable: bool = False) -> dict[str, Any]:
        if (found := keys.source_of(key, self._plan)) is None:
            return {}
        (leaf, number), naming = found, self._scope.naming
        origin: dict[str, Any] = {"record": naming.text(key)}
        if is_inner := bool(naming.outer):
            origin["source"] = naming.source(self._stage)
        elif len(self._plan.leaves) > 1:
            origin["source"] = self._plan.names[leaf]
        if file := self._file_of(key):
            origin |= {"path": file[0], "row": file[1], "is_unreadable": is_unreadable}
        if file and is_unreadable:
            is_grains = leaf.file_of(number) is not None
            origin["has_readable_rows"] = not is_grains or leaf.can_read_beside(number)
            origin["has_readable_files"] = is_inner or leaf.can_read_another_file(number)
        return origin

    def drops(self, error: Exception, index: int) -> bool:
        """Whether the record whose read raised is dropped. The error is told its origin."""
        known = vars(error).get(ORIGIN, {})
        key = known.get("key", self._key_at(index))
        for row in known.pop("rows", ()):
            key = key[row]
        if type(key) is not list:
            is_the_sources = known.get("is_from_a_source", True)
            note_origin(
                error, is_from_a_source=True, **self._origin(key, is_unreadable=is_the_sources)
            )
        return self._drops.drop(error, Record(self, index))

    def count(self, counts: list[int], number: int) -> None:
        position = self.position
        indices, self.counted = range(self.counted, position), position
        if self._is_one_for_one:
            counts[number] += len(indices)
            return
        sample = indices[:_SAMPLE] if self._has_jumped else indices
        found = keys.flat(list(map(self._key_at, sample)))
        numbers = collections.Counter(key[0] if type(key) is tuple else number for key in found)
        for own, records in numbers.items():
            counts[own] += records * len(indices) // len(sample)

    _has_jumped = False

    def move_to(self, index: int) -> None:
        """What a jump ahead passes over is counted from a sample."""
        if not self._scope.naming.outer:
            counts, number = self._scope.engine.counts, self._plan.first_source_of[self._stage]
            self.count(counts, number)
            self.position, self._has_jumped = max(index, self.position), True
            self.count(counts, number)
        self.position, self.counted, self._has_jumped = index, index, False


class GrainsReader(Reader):
    """Runs grain's own iterator. A source that streams needs its threads, or bookmarks."""

    def __init__(self, stage: Stage, scope: Scope) -> None:
        super().__init__(stage, scope)
        observer, self._noting = self._observer, noting_rows(Plan(self._dataset).top, self._plan)
        self._source_error: Exception | None = None  # of the last read, if it was dropped
        for source in (s.reader for s in self._streaming if hugging_face.is_maxtexts(s.reader)):
            for rows in (source.dataset, *source.datasets):
                watch_shards(rows, observer)
        arguments = (
            _ReadThrough(self._dataset, self.read),
            stage.read_options,
            stage.node._allow_nones,
        )
        if scope.covered and (positions := scope.covered.positions.get(stage)):
            size = math.prod(s.batching[0] for s in stage.below() if s.row.gives == "batches")
            iterator = AnchoringIterator(arguments, positions, size, scope.engine.marks)
        else:
            iterator = g.prefetch.PrefetchDatasetIterator(*arguments)
        if hasattr(iterator, "_executor"):
            iterator._executor = _Executor(iterator._executor, self)
        self._iterator, self._rereading = (
            scope.adopt(iterator),
            Rereading(stage, scope, "next_index"),
        )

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
            if self._streaming and vars(error)[ORIGIN].get("is_from_a_source"):
                self._source_error = error
            return None
        self._source_error = None
        if element is not None:
            self._drops.in_a_row = 0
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
        iterator = self._iterator
        while True:
            element, self.position = next(iterator, END), iterator._next_returned_index
            if element is END:
                return
            yield element

    def state(self) -> State:
        return self._iterator.get_state()

    def enter(self, state: State) -> None:
        iterator = self._iterator
        if self._rereading.is_needed(state):  # each `next` must take one index
            allowed, iterator._allow_nones = iterator._allow_nones, True
            self._rereading.read(iterator, state, given=self.position)
            iterator._allow_nones = allowed
        else:
            iterator.set_state(state)
        self.move_to(int(iterator._next_returned_index))

    def close(self) -> None:
        self._iterator.close()


def noting_rows(stage: Stage, plan: Plan) -> Any:
    """The same `MapDataset`, in which an error in a row of a batch notes that row's key."""
    if not stage.kind or not any(one.row.gives == "batches" for one in stage.below()):
        return stage.node
    inputs = {id(one.node): noting_rows(one, plan) for one in stage.inputs}
    if stage.row.gives == "batches":
        (rows,), original = inputs.values(), stage.inputs[0].node

        def read(index: int) -> Any:
            try:
                return rows[index]
            except Exception as error:
                note_origin(error, key=keys.of_elements(original, plan)[index])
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
