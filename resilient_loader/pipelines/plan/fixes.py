"""Fixes the faults by which grain's own stages lose or repeat records, mostly at a restore."""

import sys
import traceback
from typing import Any

import grain
import jax
import numpy as np
from grain._src.python.dataset.transformations import interleave, rebatch
from grain._src.python.dataset.transformations import packing_concat_then_split as concat

from resilient_loader.pipelines.plan.stages import Stage
from resilient_loader.state.parsing import nodes


class _RebatchDatasetIterator(rebatch._RebatchDatasetIterator):  # type: ignore[misc]
    """Restored at the end of an input batch, grain's takes an empty slice of it for a batch.

    Once it `has_met_the_end`, its state counts rows of an input batch that is not there.
    """

    _current_batch: Any
    has_met_the_end = False

    def set_state(self, state: dict[str, Any]) -> None:
        self.has_met_the_end = False
        super().set_state(state)

    def __next__(self) -> Any:
        if self._current_batch is None and self._batch_idx:
            self._current_batch = self._flatten(next(self._parent))
        batch = super().__next__()
        self.has_met_the_end = len(self._flatten(batch)[0]) < self._batch_size
        return batch


class InterleaveIterator(interleave.InterleaveDatasetIterator):  # type: ignore[misc]
    """A `repeat` rewinds it with the same state for each epoch.

    grain's changes that state as it goes, and so reads the wrong datasets from the third epoch on.
    It also goes on saying that they are exhausted, so a restore drops the rest of each.
    """

    def set_state(self, state: dict[str, Any]) -> None:
        self._exhausted_iterator_state = [None] * self._cycle_length
        indices = list(state["iterators_in_use_indices"])
        slots = zip(state["exhausted"], indices, state["iterators_in_use_states"], strict=True)
        exhausted = [int(flag and self._is_at_end(index, inner)) for flag, index, inner in slots]
        super().set_state({**state, "iterators_in_use_indices": indices, "exhausted": exhausted})

    def _is_at_end(self, index: int, state: Any) -> bool:
        """Whether a dataset is at its end, in a state that grain's own interleave wrote."""
        iterator = self._datasets[index].__iter__()
        try:
            iterator.set_state(state)
            return not any(True for _ in iterator)
        finally:
            iterator.close()


_HOLDING = ("WindowShuffle", "Packing", "ConcatThenSplit", "FlatMap", "Rebatch", "Cache")
_FIXED = {cls.__base__: cls for cls in (_RebatchDatasetIterator, InterleaveIterator)}


def use_plain_integers(stage: Stage) -> None:
    """grain keeps a size or a seed as it was given, and arithmetic on an `int32` overflows."""
    for name, value in vars(stage.node).items() if stage.kind else ():
        if isinstance(value, np.integer | jax.Array) and not value.ndim:
            vars(stage.node)[name] = value.item()


class _ConcatThenSplitDatasetIterator(concat._ConcatThenSplitDatasetIterator):  # type: ignore[misc]
    """Gives each token once. grain's repeats a feature that fits, if another does not."""

    def _maybe_add_to_buffer(
        self, element: Any, *, buffer: list[Any], tokens_in_buffer: Any
    ) -> Any:
        earlier = dict(tokens_in_buffer)
        rest = super()._maybe_add_to_buffer(
            element, buffer=buffer, tokens_in_buffer=tokens_in_buffer
        )
        if rest is not None and rest is not element:
            for name, (start, stop) in element.slices.items():
                if start > 0 and tokens_in_buffer[name] - earlier[name] == stop - start:
                    buffer[-1].slices[name], rest.slices[name] = (start, stop), (stop, stop)
        return rest


def fix_process() -> None:
    """Apply the fixes to a whole worker, which reaches the stages that user code makes later."""
    rebatch._RebatchDatasetIterator = _RebatchDatasetIterator
    concat._ConcatThenSplitDatasetIterator = _ConcatThenSplitDatasetIterator
    interleave.InterleaveDatasetIterator = InterleaveIterator


def fix_iterator(iterator: Any) -> Any:
    """Apply the fixes to one iterator in the trainer, whose grain is left as it is."""
    iterator.__class__ = _FIXED.get(type(iterator), type(iterator))
    for parent in getattr(iterator, "_parents", ()):
        fix_iterator(parent)
    return iterator


def fix_callers() -> None:
    """Fix the stages after a loader. They are plain grain's, and show only as they restore it."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == "set_state" and frame.f_globals["__name__"].startswith("grain."):
            stage, state = map(frame.f_locals.get, ("self", "state"))
            if type(stage) is _RebatchDatasetIterator.__base__:
                stage.__class__ = _RebatchDatasetIterator
            fix_state({"remainder_slices": getattr(state, "remainder_slices", None)})


def holding_caller() -> str:
    """The name of a stage after the loader that is restoring it, and may read some of it again."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        is_restoring = frame.f_code.co_name in ("set_state", "__next__")
        if is_restoring and isinstance(stage := frame.f_locals.get("self"), grain.DatasetIterator):
            name, package = type(stage).__name__, type(stage).__module__.partition(".")[0]
            if package not in ("grain", "resilient_loader") or any(map(name.count, _HOLDING)):
                return name.lstrip("_")
    return ""


def fix_state(state: dict[str, Any]) -> None:
    """Concat-then-split compares these with a tuple, and drops a document if JSON made lists."""
    for node in nodes(state):
        if isinstance(slices := node.get("remainder_slices"), dict):
            slices.update(
                {name: tuple(span) for name, span in slices.items() if type(span) is list}
            )
