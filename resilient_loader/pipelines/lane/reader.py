"""One lane's iterator, as a worker uses it."""

import functools
from collections.abc import Callable
from typing import Any

from resilient_loader.core.positions import Doubt
from resilient_loader.pipelines.lane import user_code
from resilient_loader.pipelines.lane.assembly import Assembly
from resilient_loader.pipelines.lane.timing import StageTimer
from resilient_loader.pipelines.plan.counting import Regular
from resilient_loader.pipelines.plan.stages import Plan
from resilient_loader.pipelines.sources.endings import Endings
from resilient_loader.replay.hidden_state import Findings
from resilient_loader.state.mixtures import reopened


class LaneReader:
    """Implements `core.adapter.LaneIterator`."""

    def __init__(
        self, plan: Plan, iterator: Any, assembly: Assembly, findings: Findings, endings: Endings
    ) -> None:
        self._endings = endings
        self._plan, self._iterator, self._bookmarks = plan, iterator, assembly.marks
        self._counts, self._mixing = assembly.counts, assembly.mixing
        self._findings, self._regular = findings, Regular.of(plan)
        self._first_records = assembly.first_records
        self._timer = StageTimer(plan, iterator)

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

    def new_counts(self, *, guess: bool = False) -> list[int]:
        return self._counts.guess() if guess else self._counts.take()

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
        return self._mixing.read_to()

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
            self._counts.note_jump(lambda: self._iterator.set_state(state))
        return batches

    def begin_batch(self) -> dict[str, float]:
        return self._timer.begin_batch()

    def end_batch(self) -> None:
        self._timer.end_batch()
