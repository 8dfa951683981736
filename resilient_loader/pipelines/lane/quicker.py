"""Puts a lane on the fast path, and gives its readers their bookmarks and the names of records."""

import functools
from typing import Any

from resilient_loader.core.reading import ReaderOptions
from resilient_loader.pipelines.fast import data_loader, reader, stages
from resilient_loader.pipelines.fast.compiled import compile_dataset
from resilient_loader.pipelines.fast.reader import Names, Reader
from resilient_loader.pipelines.records import keys
from resilient_loader.pipelines.sources import keyed
from resilient_loader.pipelines.stages.internals import iterate_with
from resilient_loader.pipelines.stages.plan import Plan, Stage
from resilient_loader.pipelines.stages.table import READER
from resilient_loader.pipelines.stages.workers import below_annotations

_NAMED_AT_ONCE = 256


def accelerate(plan: Plan, reading: ReaderOptions) -> Any:
    """Change a worker's own, sliced `IterDataset` into a quicker one, and return it."""
    last = below_annotations(plan.top)
    for stage in plan.top.below(sliced_only=True) if reading.needs_our_reader else ():
        if stage.row is READER:
            _swap_reader(
                stage, _names(plan, reading, stage.node.parents[0]), reading, stage is last
            )
        elif reading.fast and not stage.is_indexed:
            stages.swap(stage, is_last=stage is last)
    return plan.top.node


def _swap_reader(stage: Stage, names: Names, reading: ReaderOptions, is_last: bool) -> None:
    def open_as(kind: Any, node: Any) -> Any:
        return reader.of_stage(kind, node, reading, names, last=is_last and kind is Reader)

    if not isinstance(stage.node, keyed.AnchoredStage):
        if reader.can_read(stage.read_options, reading):
            iterate_with(stage.node, lambda node: open_as(Reader, node))
    elif reading.fast and not stage.threads:
        iterate_with(stage.node, lambda node: open_as(_AnchoredReader, node).anchored(node))


def direct(loader: Any, plan: Plan, reading: ReaderOptions) -> Any:
    """An iterator over a lane of a `DataLoader` that bypasses its dataset, or None."""
    return data_loader.direct(loader, reading, functools.partial(_names, plan, reading))


def _names(plan: Plan, reading: ReaderOptions, dataset: Any) -> Names:
    """They are worked out in runs, since a lane that skips records asks for every one."""
    is_batched = any(stage.row.gives == "batches" for stage in Plan(dataset).stages)

    @functools.lru_cache(4)
    def run(start: int) -> list[Any]:
        found = keys.of_elements(dataset, plan)
        indices = range(start, min(start + _NAMED_AT_ONCE, len(dataset)))
        if not reading.fast:
            return [found[index] for index in indices]
        compiled = compile_dataset(found)
        return list(map(compiled.read, compiled.locate(indices)))

    def name(index: int) -> str:
        key = run(index - index % _NAMED_AT_ONCE)[index % _NAMED_AT_ONCE]
        return "" if is_batched else keys.as_text(key) or f"index {index}"

    return name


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
