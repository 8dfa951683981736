"""Puts a pipeline on the fast path, and gives its readers their bookmarks."""

from collections.abc import Callable, Mapping
from typing import Any

from resilient_loader.core.reading import ReaderOptions
from resilient_loader.pipelines.fast import data_loader, reader, stages
from resilient_loader.pipelines.fast.reader import Names, Reader
from resilient_loader.pipelines.plan.internals import iterate_with
from resilient_loader.pipelines.plan.stages import Plan, Stage
from resilient_loader.pipelines.plan.table import READER
from resilient_loader.pipelines.plan.workers import below_annotations
from resilient_loader.pipelines.sources import keyed


def accelerate(
    plan: Plan, readers: Mapping[Stage, tuple[ReaderOptions, Names]], *, fast: bool, is_lane: bool
) -> set[Stage]:
    """Change a worker's own, sliced `IterDataset`. Returns those of `readers` that were swapped."""
    last = below_annotations(plan.top) if is_lane else None
    users = [s for s in plan.own if not (s.kind or s.is_indexed or s.is_operation)]
    # These twins keep states and hand them out again. A stage of the user's may edit one, and two
    # of the user's sources may move together.
    unsafe = {"mixed"} if users else set()
    unsafe |= {"windowed", "concatenated"} if any(stage.inputs for stage in users) else set()
    for stage in plan.own if fast else ():
        if not (stage.is_indexed or stage.row is READER or stage.row.twin in unsafe):
            stages.swap(stage, is_last=stage is last)
    return {stage for stage, own in readers.items() if _swap_reader(stage, *own, stage is last)}


def _swap_reader(stage: Stage, reading: ReaderOptions, names: Names, is_last: bool) -> bool:
    def open_as(kind: Any, node: Any) -> Any:
        return reader.of_stage(kind, node, reading, names, last=is_last and kind is Reader)

    if not isinstance(stage.node, keyed.AnchoredStage):
        if suits := reading.needs_our_reader and reader.can_read(stage.read_options, reading):
            iterate_with(stage.node, lambda node: open_as(Reader, node))
    elif suits := reading.fast and not stage.threads:
        iterate_with(stage.node, lambda node: open_as(_AnchoredReader, node).anchored(node))
    return suits


def direct(loader: Any, namer: Callable[[Any], Names], reading: ReaderOptions) -> Any:
    """An iterator over a lane of a `DataLoader` that bypasses its dataset, or None."""
    return data_loader.direct(loader, reading, namer)


class _AnchoredReader(keyed.Anchoring, Reader):
    """Leaves the reader's plain loop only where an anchor is due, so other records cost no more."""

    def _returned(self) -> int:
        return self.position

    def _skips(self, index: int) -> bool:
        if index >= self._due:
            self._drop_anchor(index)
        try:
            return super()._skips(index)
        except StopIteration:
            self._note_stop()
            raise

    def _read_with_care(self, index: int) -> Any:
        element = super()._read_with_care(index)
        self._plain_until = min(self._plain_until, self._due)
        if self._stopped:
            self._note_read_after_stop()
        return element

    def _failed(self, error: BaseException) -> None:
        super()._failed(error)
        self._plain_until = 0
        self._note_stop()
