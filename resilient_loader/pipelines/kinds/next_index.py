"""grain's `get_next_index` and `set_next_index`, which it has for one worker."""

import contextlib
import copy
import pickle
from collections.abc import Iterator
from typing import Any

import grain

from resilient_loader.core.feed import Position
from resilient_loader.core.positions import PipelinePosition
from resilient_loader.pipelines.kinds.adapter import BaseAdapter


def index_at(position: Position) -> int:
    with _plain_iterator(position) as iterator:
        if state := position.pipelines[0].lanes[0].state:
            iterator.set_state(pickle.loads(state))
        return int(grain.experimental.get_next_index(iterator))


def state_at(position: Position, index: int) -> Any:
    """A plain state of that position's pipeline."""
    with _plain_iterator(position) as iterator:
        grain.experimental.set_next_index(iterator, index)
        return copy.deepcopy(iterator.get_state())


def check(position: Position) -> BaseAdapter:
    if not isinstance(position, PipelinePosition) or len(position.lanes) > 1:
        raise NotImplementedError(
            "as in grain, only a pipeline on one worker has a next index; use skip, or set_state"
        )
    assert isinstance(position.writer, BaseAdapter)
    return position.writer


@contextlib.contextmanager
def _plain_iterator(position: Position) -> Iterator[Any]:
    """grain's own iterator, made here in the trainer. It is never read from."""
    with contextlib.closing(copy.copy(check(position).plan.top.node).__iter__()) as iterator:
        yield iterator
