"""An `HFIterDataset`. Each of its shards is a file, which is named in errors and can be skipped."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from resilient_loader.core.reading import RecordObserver, note_location
from resilient_loader.pipelines.engine.node import State
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.engine.streams import Rereading, Stream, snapshot
from resilient_loader.pipelines.plan import files, hugging_face
from resilient_loader.pipelines.plan.stages import Stage
from resilient_loader.pipelines.sources.division import WHOLE
from resilient_loader.pipelines.sources.samples import Samples

_COUNT = "count_elements_read"


class HuggingFace(Stream):
    name = "source (HFIterDataset)"

    def __init__(self, stage: Stage, scope: Scope, looks_back: bool) -> None:
        super().__init__(stage, scope)
        self._share, self._rereading = WHOLE, Rereading(stage, scope)  # it is divided within
        watch_shards(stage.contents, self._observer, scope.engine.samples)
        if scope.covered and stage in scope.covered.placed:
            from resilient_loader.pipelines.sources.hf_source import FollowingIterator

            self._iterator = scope.adopt(FollowingIterator(stage.contents))
        else:
            self._iterator = scope.adopt(stage.node.__iter__())

    def rows(self) -> Iterator[Any]:
        return self._iterator  # type: ignore[no-any-return]

    def next_row(self) -> int:
        return int(self._iterator._count_elements_read)

    def state(self) -> State:
        return self.marked(snapshot(self._iterator.get_state()), self.next_row(), self.position)

    def enter(self, state: State) -> None:
        state, _ = self.unmarked(state)
        if self._rereading.is_needed(goal := state.get(_COUNT)):
            self._rereading.read(self._iterator, goal, given=self.next_row())
        else:
            self._iterator.set_state(snapshot(state))
        self.position = self.position or self.next_row()


def watch_shards(dataset: Any, observer: RecordObserver, samples: Samples) -> None:
    """Wrap the functions that read its shards. Copies of its stages keep those."""
    for stage in hugging_face.walk(dataset):
        for name in vars(stage).keys() & {"generate_tables_fn", "generate_examples_fn"}:
            setattr(stage, name, _watched(getattr(stage, name), observer, samples))


def _watched(
    read: Callable[..., Iterator[Any]], observer: RecordObserver, samples: Samples
) -> Callable[..., Any]:
    read = getattr(read, "unwatched", read)

    @functools.wraps(read)
    def read_shard(**arguments: Any) -> Iterator[Any]:
        path, given = ", ".join(files.of_shard(arguments)[:3]), 0
        cut = observer.skipped_files.get(path)
        try:
            for item in itertools.islice(read(**arguments), cut):
                if not given and cut is None:
                    samples.note_shard(path)
                given += 1
                observer.opened_file()
                yield item
        except Exception as error:
            if path:
                note_location(error, path=path, is_unreadable=True)
                observer.reading_file(given, path)
            raise
        if cut is not None:
            observer.passed_skipped_file(whole=True)

    vars(read_shard)["unwatched"] = read
    return read_shard
