"""Sets the watch on a pipeline's records, for a lane that skips them, traces them or has failed."""

import functools
import math
from typing import Any

from resilient_loader.core.outages import is_retried
from resilient_loader.core.reading import ReaderOptions, RecordObserver
from resilient_loader.pipelines.fast.handles import HandleWatch
from resilient_loader.pipelines.plan.internals import wrap_iterators
from resilient_loader.pipelines.plan.stages import Plan, Stage
from resilient_loader.pipelines.records import keys, watching
from resilient_loader.pipelines.records.naming import Naming
from resilient_loader.pipelines.sources.file_rows import FileRows, reads_one_file

_NAMED_AT_ONCE = 256
_HANDS_ON = ("pass", "map", "filter")


def is_wanted(reading: ReaderOptions) -> bool:
    return reading.traced or reading.observer.is_active


class ReaderWatch:
    """The records of one `to_iter_dataset`. `streaming` are its sources that may ignore keys."""

    def __init__(
        self,
        stage: Stage,
        naming: Naming,
        reading: ReaderOptions,
        streaming: list[Any],
        handles: HandleWatch,
    ) -> None:
        self.handles, self.guard = handles, handles.guard(stage, self._sources_at)
        self._stage, self._naming, self.reading = stage, naming, reading
        self._dataset, self._streaming = stage.node.parents[0], streaming
        self._is_batched = any(one.row.gives == "batches" for one in stage.below())
        self._run = functools.lru_cache(4)(self._keys_from)
        if reading.observer.skipped_files:
            reading.observer.is_in_skipped_file = self._is_in_skipped_file

    @property
    def suits_our_reader(self) -> bool:
        """That one watches indexed sources by itself, and no others."""
        return self.reading.indexed or not self.reading.observer.is_active

    @functools.cached_property
    def _keys(self) -> Any:
        found = keys.of_elements(self._dataset, self._naming.plan)
        if not self.reading.fast:
            return functools.partial(map, found.__getitem__)
        from resilient_loader.pipelines.fast.compiled import compile_dataset

        compiled = compile_dataset(found)
        return lambda indices: map(compiled.read, compiled.locate(indices))

    def _keys_from(self, start: int) -> list[Any]:
        return list(self._keys(range(start, min(start + _NAMED_AT_ONCE, len(self._dataset)))))

    def key_at(self, index: int) -> Any:
        """They are worked out in runs, since a lane that skips records asks for every one."""
        return self._run(index - index % _NAMED_AT_ONCE)[index % _NAMED_AT_ONCE]

    def _sources_at(self, index: int) -> list[Stage]:
        found = [self.key_at(index)]
        for key in found:  # it grows
            found += key if type(key) is list else ()
        return [self._naming.plan.leaves[key[0]] for key in found if type(key) is tuple]

    def name(self, index: int) -> str:
        if self._is_batched:
            return ""
        key = self.key_at(index)
        return self._naming.text(key, is_the_lanes=bool(self._streaming)) or f"index {index}"

    def _is_in_skipped_file(self, index: int) -> bool:
        observer, found = (
            self.reading.observer,
            keys.source_of(self.key_at(index), self._naming.plan),
        )
        file = found and found[0].file_of(found[1])
        is_skipped = bool(
            file and observer.base + index >= observer.skipped_files.get(file[0], math.inf)
        )
        if is_skipped:
            observer.passed_skipped_file(whole=False)
        return is_skipped

    def _pass_over(self, index: int) -> None:
        found = keys.source_of(self.key_at(index), self._naming.plan)
        if found and any(found[0].reader is one for one in self._streaming):
            try:
                found[0].reader[found[1]]
            except Exception as error:  # if the stream has not moved on, its next read fails too
                if isinstance(error, StopIteration) or is_retried(error, self.reading.recovery):
                    raise

    def _traced(self, element: Any, index: int) -> Any:
        return keys.Traced(element, self._naming.key(self.key_at(index)))

    def install(self) -> None:
        """For grain's own reader."""
        node, observer = self._stage.node, self.reading.observer
        if not (self.reading.traced or observer.is_active):
            return
        finish = self._traced if self.reading.traced else None
        watched = watching.WatchedIndices(
            self._dataset, observer, self.name, self._pass_over, finish
        )
        keys.replace_input(node, watched, one_thread=self.reading.traced)
        wrap_iterators(node, functools.partial(watching.read_on_demand, observer=observer))


def stream(stage: Stage, naming: Naming, observer: RecordObserver, *, traced: bool) -> None:
    """Of a file, a Hugging Face stream, or an iterator of the user's."""
    is_file = reads_one_file(stage)

    def watched(iterator: Any) -> Any:
        def place() -> int:
            return int(iterator.last_row() if is_file else keys.given(iterator) - 1)

        def last() -> watching.Record:
            if isinstance(iterator, FileRows):
                return place(), f"{place()} of {iterator.path}"
            return place(), naming.text(naming.numbered(stage, place()), is_the_lanes=True)

        def finish(element: Any) -> Any:
            key = naming.numbered(stage, (iterator.path, place()) if is_file else place())
            return (
                None
                if element is None
                else keys.Traced(element, naming.key(key, names_a_file=is_file))
            )

        return watching.WatchedStream(iterator, observer, last, finish if traced else None)

    if traced or observer.is_active:
        wrap_iterators(stage.node, watched)


def later_stages(naming: Naming, lane: RecordObserver) -> None:
    plan: Plan = naming.plan
    has_one_stream = naming.outer is None and sum(stage.is_stream for stage in plan.own) == 1
    for stage in (s for s in plan.own if not (s.is_indexed or s.is_stream or s.is_operation)):
        if stage.kind == "WindowShuffleIterDataset":
            if (observer := lane.of(*naming.stream(stage))).is_active:
                watching.watch_window(stage.node, observer, lane)
        elif not lane.report:
            continue
        elif stage.kind == "ThreadPrefetchIterDataset":
            wrap_iterators(stage.node, functools.partial(watching.hold_thread, observer=lane))
        elif stage.row.keys not in _HANDS_ON + ("flat map",) * has_one_stream:
            watching.blame_none_after(stage.node, lane)
