"""One lane's iterator, as a worker uses it."""

import functools
import pickle
from collections.abc import Callable
from typing import Any

from resilient_loader.core.positions import Doubt
from resilient_loader.pipelines.engine.node import Node, NodeIterator
from resilient_loader.pipelines.engine.scope import Engine
from resilient_loader.pipelines.engine.timing import StageTimer
from resilient_loader.pipelines.lane import user_code
from resilient_loader.pipelines.plan.counting import Regular
from resilient_loader.pipelines.sources.first_records import FirstRecords
from resilient_loader.state.mixtures import reopened


class LaneReader:
    """Implements `core.adapter.LaneIterator`."""

    def __init__(self, engine: Engine, top: Node, first_records: FirstRecords) -> None:
        self._engine, self._plan, self._endings = engine, engine.plan, engine.endings
        self._iterator, self._bookmarks = NodeIterator(top), engine.marks
        self._findings, self._first_records = engine.findings, first_records
        self._regular, self._timer = Regular.of(engine.plan), StageTimer(engine.plan)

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

    @property
    def lengths(self) -> dict[str, int]:
        return self._endings.lengths

    @property
    def is_cut(self) -> bool:
        return bool(self._endings.cut)

    @property
    def has_met_the_end(self) -> bool:
        return self._endings.has_met_the_end

    def pass_the_end(self) -> dict[str, int] | None:
        held, self._endings.is_over = self._endings.still_held(), True
        return held if len(held) < len(self._endings.cut) else None

    def first_records(self) -> dict[str, str]:
        return self._first_records.digests

    def read_to(self) -> dict[str, int]:
        return {path: mixture.index for path, mixture in self._engine.mixtures.items()}

    @functools.cached_property
    def can_seek(self) -> bool:
        if self._regular is None or self.has_bookmarks:
            return False
        return not user_code.may_drop_records(self._plan)

    @property
    def doubt(self) -> Doubt | None:
        return self._findings.doubt

    @property
    def why_no_bookmark(self) -> str:
        return self._bookmarks.why_not

    def __next__(self) -> Any:
        return next(self._iterator)

    def keys(self) -> bytes:
        return pickle.dumps(self._iterator.node.last.key, pickle.HIGHEST_PROTOCOL)

    def set_state(self, state: Any) -> None:
        self._iterator.set_state(reopened(state))

    def take(self) -> tuple[Any, str]:
        state, bookmark = self._bookmarks.take(self._iterator)
        return state, bookmark or ""

    def resume(self, state: Any, bookmark: str, progress: Callable[..., None]) -> None:
        self._bookmarks.resume(self._iterator, reopened(state), bookmark, progress=progress)

    def is_regular(self, batches: int, origin: Any, state: Any) -> bool:
        assert self._regular is not None
        return self._regular.has_dropped_none(batches, origin, state)

    def seek(self, batches: int, before: Any, state: Any) -> int:
        assert self._regular is not None
        batches, state = self._regular.ahead(batches, before, state)
        if batches:
            self._iterator.set_state(state)
        return batches

    def begin_batch(self) -> dict[str, float]:
        return self._timer.begin_batch()

    def end_batch(self) -> None:
        self._timer.end_batch()
