"""An `HFIterDataset`. Each of its shards is a file, which is named in errors and can be skipped."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from resilient_loader.core.reading import RecordObserver, note_location
from resilient_loader.errors import WorkerFailedError
from resilient_loader.pipelines.engine.node import State
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.engine.streams import Rereading, Stream, snapshot
from resilient_loader.pipelines.plan import files, hugging_face
from resilient_loader.pipelines.plan.stages import Stage
from resilient_loader.pipelines.sources.division import WHOLE
from resilient_loader.pipelines.sources.places import Place
from resilient_loader.pipelines.sources.samples import Samples

_COUNT = "count_elements_read"
_MOST_TRAILS = 16  # for each source, of the passes and the datasets that it has read last


class HuggingFace(Stream):
    """Its places are counts of rows, which stand for other rows if a filter within it is edited.

    So a position has its trail at the furthest row that it has read, and that is compared.
    """

    name = "source (HFIterDataset)"

    def __init__(self, stage: Stage, scope: Scope, looks_back: bool) -> None:
        super().__init__(stage, scope)
        self._share, self._rereading = WHOLE, Rereading(stage, scope)  # it is divided within
        watch_shards(stage.contents, self._observer, scope.engine.samples)
        if scope.covered and stage in scope.covered.placed:
            from resilient_loader.pipelines.sources.hf_source import FollowingIterator

            may_move = any(map(hugging_face.may_move_rows, hugging_face.walk(stage.contents)))
            on_row = self._note_trail if may_move else None
            self._iterator = scope.adopt(FollowingIterator(stage.contents, on_row))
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
            if self._scope.reading.goes_on and isinstance(goal, Place) and goal.progress:
                self._compare_trail_now(state, goal.progress)
        self.position = self.position or self.next_row()

    def _compare_trail_now(self, state: State, progress: Callable[[], None]) -> None:
        """No replay reads that far, and the batches until then would already be wrong."""
        furthest, _ = self._scope.engine.trails.get(self._trail_name, (0, 0))
        if furthest > self.next_row():
            for _ in range(furthest - self.next_row()):
                if next(self._iterator, None) is None:
                    raise self._other_rows()
                progress()
            self._iterator.set_state(snapshot(state))

    @property
    def _trail_name(self) -> str:
        return f"{self.branch} (HFIterDataset) {self.label}"

    def _note_trail(self, rows: int, trail: int) -> None:
        trails, name = self._scope.engine.trails, self._trail_name
        if name not in trails:
            own = [one for one in list(trails) if one.startswith(name.rpartition(" ")[0])]
            for old in own[:-_MOST_TRAILS]:
                trails.pop(old, None)
        furthest, expected = trails.get(name, (0, 0))
        if rows == furthest and trail != expected:
            raise self._other_rows()
        if rows >= furthest:
            trails[name] = rows, trail

    def _other_rows(self) -> Exception:
        source = self._scope.naming.source(self._stage)
        return WorkerFailedError(
            f"a filter or a batched map within the stream {source!r} keeps other rows than before, "
            "since it was edited or is random, so rows would be repeated or lost. Restore it "
            "unchanged, and filter with grain after HFIterDataset, where an edit is safe. To go on "
            'all the same, restore it once with Recovery(replay="state")'
        )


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
