"""One lane's iterator, as a worker uses it."""

import functools
import operator
import pickle
from collections.abc import Callable, Mapping
from typing import Any

from resilient_loader.core.adapter import OtherRecords
from resilient_loader.core.positions import LanePosition, UnsavedState
from resilient_loader.pipelines.engine import timing
from resilient_loader.pipelines.engine.node import Node, NodeIterator
from resilient_loader.pipelines.engine.scope import Engine
from resilient_loader.pipelines.engine.timing import StageTimer
from resilient_loader.pipelines.engine.totals import Totals
from resilient_loader.pipelines.lane import user_code
from resilient_loader.pipelines.plan.counting import Regular
from resilient_loader.state.delivered import Chunk
from resilient_loader.state.marks import hold_the_same
from resilient_loader.state.mixtures import reopened


class LaneReader:
    """Implements `core.adapter.LaneIterator`."""

    def __init__(self, engine: Engine, top: Node) -> None:
        self._engine, self._plan = engine, engine.plan
        self._iterator, self._bookmarks = NodeIterator(top), engine.marks
        self._findings, self._samples = engine.findings, engine.samples
        self._regular, self._timer = Regular.of(engine.plan), StageTimer(engine.plan)
        self._ledger, self._totals = engine.ledger, Totals(engine)

    @property
    def has_bookmarks(self) -> bool:
        return self._bookmarks.available

    @property
    def takes_bookmarks(self) -> bool:
        return not self._bookmarks.is_refused

    @property
    def can_reread(self) -> bool:
        return self._bookmarks.can_reread

    @property
    def rereads(self) -> dict[str, str]:
        return self._bookmarks.rereads

    def watch_rereads(self, report: Callable[[str, int, int], None]) -> None:
        self._bookmarks.on_reread = report

    def new_counts(self) -> list[int]:
        return self._engine.new_counts()

    def progress(self, old: LanePosition, state: Any) -> dict[str, Any]:
        engine, ledger, keys = self._engine, self._ledger, self.keys()
        counts = tuple(map(operator.add, old.counts, engine.new_counts()))
        read_again = engine.sources if ledger.has_buffers or ledger.left_out else ()
        # A thread may have read further ahead in an earlier worker.
        read_to = {path: max(n, old.read_to.get(path, 0)) for path, n in self.read_to().items()}
        return {
            "counts": counts,
            **self._totals.after(self._iterator.node.last.key, old, counts),
            "counted": {**old.counted, **{one.branch: one.counted for one in read_again}},
            "trails": dict(engine.trails),
            "read_to": {**old.read_to, **read_to},
            "first_records": {**self._samples.first_records, **old.first_records},
            "samples": self._samples.known,
            "keys": keys,
            "delivered": self.delivered(old.delivered, keys, state),
        }

    def progress_of_seek(self, old: LanePosition) -> dict[str, Any]:
        passed = self.new_counts()
        counts = tuple(map(operator.add, old.counts, passed))
        return {"counts": counts, "totals": self._totals.passed(old, passed)}

    @property
    def ran_out(self) -> str:
        return self._engine.ran_out

    def count_from(self, counted: Mapping[str, int]) -> None:
        for source in self._engine.sources:
            source.counted = max(source.counted, counted.get(source.branch, 0))

    def delivered(self, chunks: tuple[Chunk, ...], keys: bytes, state: Any) -> tuple[Chunk, ...]:
        return self._ledger.chunks(chunks, keys, state)

    def ask_filters_twice(self, *, is_on: bool) -> None:
        self._findings.asks_twice = is_on

    def read_to(self) -> dict[str, int]:
        return {path: self._engine.reached[one]() for path, one in self._engine.mixtures.items()}

    @functools.cached_property
    def can_seek(self) -> bool:
        if self._regular is None or self.has_bookmarks or self._engine.reading.start.left_out:
            return False
        return not user_code.may_drop_records(self._plan)

    @property
    def unsaved(self) -> UnsavedState | None:
        return self._findings.unsaved

    @property
    def why_no_bookmark(self) -> str:
        return self._bookmarks.why_not

    def __next__(self) -> Any:
        batch = next(self._iterator)
        self._ledger.note_batch(self._iterator.node.last.key, self._iterator.get_state)
        return batch

    def keys(self) -> bytes:
        return pickle.dumps(self._iterator.node.last.key, pickle.HIGHEST_PROTOCOL)

    def set_state(self, state: Any, *, carries: bool = False) -> None:
        state = reopened(state)
        state = self._iterator.node.carried(state) if carries else state
        self._iterator.set_state(state)
        if not hold_the_same(state, self._iterator.get_state()):
            raise OtherRecords

    def take(self) -> tuple[Any, str]:
        state, bookmark = self._bookmarks.take(self._iterator)
        return state, bookmark or ""

    def resume(
        self, state: Any, bookmark: str, progress: Callable[..., None], *, carries: bool = False
    ) -> None:
        enter = functools.partial(self.set_state, carries=carries)
        self._bookmarks.resume(enter, state, bookmark, progress=progress)

    def is_regular(self, batches: int, start_state: Any, state: Any) -> bool:
        assert self._regular is not None
        return self._regular.has_dropped_none(batches, start_state, state)

    def seek(self, batches: int, before: Any, state: Any) -> int:
        assert self._regular is not None
        batches, state = self._regular.ahead(batches, before, state)
        if batches:
            self._iterator.set_state(state)
        return batches

    def begin_batch(self) -> dict[str, float]:
        if timing.sample is None:  # or its wrappers lie on top
            self._samples.unwrap_if_done()
        return self._timer.begin_batch()

    def end_batch(self) -> None:
        self._timer.end_batch()
