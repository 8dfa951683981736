"""`to_iter_dataset`: its state, and how its records are named, counted and dropped."""

import collections
import concurrent.futures
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from resilient_loader.core.adapter import data_changed
from resilient_loader.core.reading import LOCATION, note_location
from resilient_loader.errors import ConfigError
from resilient_loader.pipelines.engine.drops import Drops
from resilient_loader.pipelines.engine.hugging_face import watch_shards
from resilient_loader.pipelines.engine.node import SourceNode, State
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.engine.streams import Rereading
from resilient_loader.pipelines.fast.compiled import compile_dataset
from resilient_loader.pipelines.plan import hugging_face, keys
from resilient_loader.pipelines.plan.stages import Plan, Stage, sources_of
from resilient_loader.pipelines.sources import coverage
from resilient_loader.pipelines.sources.contents import ORDER
from resilient_loader.pipelines.sources.keyed import EntryPoints
from resilient_loader.state.keys import NO_KEYS, Lookup
from resilient_loader.transport.fingerprint import fingerprint

_NAMED_AT_ONCE = 256
_SAMPLE = 4096


class Reader(SourceNode):
    """Reads a `MapDataset` in order. Its `position` is the next index, and a place is an index."""

    def __init__(self, stage: Stage, scope: Scope) -> None:
        super().__init__(stage, scope)
        self._plan = scope.plan
        self._dataset, self._observer = stage.node.parents[0], scope.observer_of(stage)
        self._drops, self.base = Drops(stage, scope, self._observer), self._observer.base
        self._streaming = [s for s in sources_of(stage) if coverage.streams(s, scope.reading)]
        self._run = functools.lru_cache(4)(self._keys_from)
        self._guard = scope.engine.handles.guard(stage, self._sources_at)
        beneath = list(stage.inputs[0].below())
        self._is_batched = any(one.row.gives == "batches" for one in beneath)
        self._is_one_for_one = all(one.row.gives in ("same", "fewer") for one in beneath[1:])
        self._is_one_for_one &= sum(not one.inputs for one in beneath) == 1
        self.is_of_several = not (self._is_one_for_one or scope.naming.outer)
        if self._observer.skipped_files:
            self._observer.is_in_skipped_file = self._is_in_skipped_file
        if self._streaming and stage.threads > 1 and scope.reading.recovery.max_skipped_records:
            raise ConfigError(
                f"max_skipped_records cannot single out a record of {self._streaming[0].name}, "
                f"which is read on {stage.threads} threads; use ReadOptions(num_threads=1)"
            )
        if self._streaming:
            scope.refuse_skips_if_repeated(stage)
        scope.count(self)
        self.length, self._rereading = len(self._dataset), Rereading(stage, scope)
        for source in (s.reader for s in self._streaming if hugging_face.is_maxtexts(s.reader)):
            for rows in (source.dataset, *source.datasets):
                watch_shards(rows, self._observer, scope.engine.samples)
        if scope.naming.outer:
            self._note_order()
        self._entry_points: EntryPoints | None = None
        if scope.covered and (positions := scope.covered.positions.get(stage)):
            size = math.prod(one.batching[0] for one in beneath if one.row.gives == "batches")
            self._entry_points = EntryPoints(self, positions, size, scope.engine.marks)

    def _note_order(self) -> None:
        """Check and note the order of a dataset that is made on demand, which no fact describes."""
        then, found = self.contents, keys.of_elements(self._dataset, self._plan)
        self.note_file(self._scope.naming.path)
        first = (next(keys.flat(found[index]), None) for index in range(min(self.length, 8)))
        order = fingerprint(list(first))[:8]
        if then.partition(ORDER)[2] not in ("", order):
            name = (
                self._scope.naming.path or f"a dataset of {self._scope.naming.source(self._stage)}"
            )
            raise data_changed(f"{name} is now read in another order")
        self._contents += ORDER + order

    def state(self) -> State:
        return self.state_at(self._entry_points.place() if self._entry_points else self.position)

    def state_at(self, index: int) -> State:
        return self.marked({"next_index": index}, int(index))

    def enter(self, state: State) -> None:
        if self._rereading.is_needed(index := state["next_index"]):
            self._rereading.read(self.each_index(), index, given=self.position)
        elif self._entry_points:
            self._entry_points.enter(index)
        else:
            self.jump(index)

    def each_index(self) -> Iterator[Any]:
        """Yield what `elements` does, with None for each record that is dropped."""
        raise NotImplementedError

    def between_reads(self, function: Callable[..., Any], *arguments: Any) -> Any:
        done: concurrent.futures.Future[Any] = concurrent.futures.Future()
        done.set_result(function(*arguments))
        return done

    @functools.cached_property
    def _keys(self) -> Callable[[Sequence[int]], Iterator[Any]]:
        found = keys.of_elements(self._dataset, self._plan)
        if not self._scope.reading.fast:
            return functools.partial(map, found.__getitem__)
        compiled = compile_dataset(found)
        return lambda indices: map(compiled.read, compiled.locate(indices))

    def _keys_from(self, start: int) -> list[Any]:
        return list(self._keys(range(start, min(start + _NAMED_AT_ONCE, len(self._dataset)))))

    def _key_at(self, index: int) -> Any:
        """The key at an index. Keys are found in runs, since a lane that skips asks for each."""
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

    @functools.cached_property
    def lookup(self) -> Lookup:
        naming, plan = self._scope.naming, Plan(self._dataset)
        for stage in (one for one in plan.stages if one.inputs and not one.row.keys):
            return Lookup(problem=NO_KEYS.format(stage.name))
        file, limit = (naming.path,) * bool(naming.path), self._scope.reading.lookup_bytes
        return Lookup(
            keys.pickled(keys.of_elements(self._dataset, self._plan), limit),
            (*file, *naming.prefixes(names_a_file=bool(file))),
        )

    def text(self, place: int) -> str:
        if self._is_batched:
            return ""
        text = self._scope.naming.text(self._key_at(place), is_the_lanes=bool(self._streaming))
        return text or f"index {place}"

    def location(self, place: int) -> dict[str, Any]:
        return self._location(self._key_at(place))

    def _location(self, key: Any, *, is_unreadable: bool = False) -> dict[str, Any]:
        if (found := keys.source_of(key, self._plan)) is None:
            return {}
        (leaf, number), naming = found, self._scope.naming
        location: dict[str, Any] = {"record": naming.text(key)}
        if is_inner := bool(naming.outer):
            location["source"] = naming.source(self._stage)
        elif len(self._plan.leaves) > 1:
            location["source"] = self._plan.names[leaf]
        if file := self._file_of(key):
            location |= {"path": file[0], "row": file[1], "is_unreadable": is_unreadable}
        if file and is_unreadable:
            is_grains = leaf.file_of(number) is not None
            location["has_readable_rows"] = not is_grains or leaf.can_read_beside(number)
            location["has_readable_files"] = is_inner or leaf.can_read_another_file(number)
        return location

    def drops(self, error: Exception, index: int) -> bool:
        """Whether the record whose read raised is dropped. The error is told its location."""
        known = vars(error).get(LOCATION, {})
        key = known.get("key", self._key_at(index))
        for row in known.pop("rows", ()):
            key = key[row]
        if type(key) is not list:
            is_the_sources = known.get("is_from_a_source", True)
            note_location(
                error, is_from_a_source=True, **self._location(key, is_unreadable=is_the_sources)
            )
        return self._drops.drop(error, (self.label, index))

    def count(self, counts: list[int], position: int, sample_size: int | None = None) -> None:
        indices, self.counted = range(self.counted, position), max(position, self.counted)
        if self._is_one_for_one:
            counts[self.first_source] += len(indices)
            return
        sample = indices[:sample_size]
        numbers = collections.Counter(itertools.chain.from_iterable(self.sources_in(sample)))
        for own, records in numbers.items():
            counts[own] += records * len(indices) // len(sample)

    def sources_in(self, places: Sequence[int]) -> list[list[int]]:
        """For each place, the number of the source of each of its records."""
        is_scattered = type(places) is list and max(places) - min(places) > 2 * _NAMED_AT_ONCE
        return [
            [key[0] if type(key) is tuple else self.first_source for key in keys.flat(found)]
            for found in (self._keys(places) if is_scattered else map(self._key_at, places))
        ]

    def jump(self, index: int) -> None:
        """What a jump ahead passes over is counted from a sample."""
        if not 0 <= (index := int(operator.index(index))) <= self.length:
            raise IndexError(f"index {index} is out of range for dataset of length {self.length}")
        if index < self.position:
            return self.rewind(index)
        if not self._scope.naming.outer:
            counts = self._scope.engine.counts
            self.count_to(counts, self.reached())
            self.count(counts, index, _SAMPLE)
        self.position = self.counted = index
