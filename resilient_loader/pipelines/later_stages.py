"""Runs the stages that follow an `mp_prefetch` in the middle: in the trainer, as grain does."""

import copy
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import grain

from resilient_loader.core.feed import END, Item
from resilient_loader.core.messages import Skip
from resilient_loader.core.prefetch import Prefetcher
from resilient_loader.errors import ClosedError, LoaderError, StateError
from resilient_loader.pipelines.cursor import PipelinePosition
from resilient_loader.state.parsing import KEY, count, extras, nodes, seal
from resilient_loader.state.shapes import check_shape
from resilient_loader.trainer.reporter import logger
from resilient_loader.trainer.round_robin import RoundRobin

_DEPTH = 2


class _Lanes(grain.IterDataset):  # type: ignore[misc]
    """Stands in the pipeline where `mp_prefetch` stood."""

    def __init__(
        self,
        start: PipelinePosition,
        run: Callable[[PipelinePosition], RoundRobin],
        read: Callable[[Any], PipelinePosition],
    ) -> None:
        super().__init__()
        self.start, self.run, self.read = start, run, read
        self.iterators: weakref.WeakSet[_LanesIterator] = weakref.WeakSet()
        self.closed = False

    def __iter__(self) -> "_LanesIterator":
        iterator = _LanesIterator(self)
        self.iterators.add(iterator)
        return iterator

    def close(self) -> None:
        self.closed = True
        for iterator in list(self.iterators):
            iterator.close()


class _LanesIterator(grain.DatasetIterator):  # type: ignore[misc]
    def __init__(self, lanes: _Lanes) -> None:
        super().__init__()
        self._lanes = lanes
        self._feed = lanes.run(lanes.start)
        self._was_set = False
        self._must_warn_of_new_workers = lanes.start.plan.worker_init_fn is not None
        self.cursor: Any = lanes.start

    def __next__(self) -> Any:
        if self._lanes.closed:
            raise ClosedError
        item = self._feed.peek()
        self._feed.advance(item)
        self.cursor = item.position
        if item.batch is END:
            raise StopIteration
        return item.batch

    def get_state(self) -> Any:
        return self.cursor.state()

    def set_state(self, state: Any) -> None:
        cursor = self._lanes.read(state)
        if all(lane.ended for lane in self.cursor.lanes) and self._must_warn_of_new_workers:
            self._must_warn_of_new_workers = False
            logger.warning(
                "a stage after mp_prefetch has rewound it, and each epoch has new workers, which "
                "run worker_init_fn again; grain keeps its workers. If that function seeds a "
                "generator, every epoch draws the same numbers: repeat before mp_prefetch instead."
            )
        # The saved step is the trainer's, and this node counts its own elements.
        cursor = cursor._replace(step=sum(lane.batches for lane in cursor.lanes))
        if self._was_set and not any(lane.state or lane.ended for lane in cursor.lanes):
            # A rewind for the next epoch keeps the lanes that a checkpoint has set.
            cursor = PipelinePosition.at_start(cursor.plan, self.cursor.spec)
        self._was_set = True
        old, self._feed, self.cursor = self._feed, self._lanes.run(cursor), cursor
        old.close()

    def start_prefetch(self) -> None:
        self._feed.start()

    def close(self) -> None:
        self._feed.close()


class _Snapshot(NamedTuple):
    saved: dict[str, Any]
    step: int
    skips: tuple[Skip, ...]

    def state(self) -> dict[str, Any]:
        state = copy.deepcopy(self.saved)
        for node in nodes(state):
            if KEY in node:  # hosts compare steps, and a filter makes their element counts differ
                node[KEY]["step"] = self.step
                seal(node)
        return state


class _Producer:
    def __init__(self, iterator: Any, lanes: _Lanes, step: int) -> None:
        self._iterator = iterator
        self._lanes = lanes
        self._step = step

    def snapshot(self) -> _Snapshot:
        skips = sum((iterator.cursor.skips for iterator in list(self._lanes.iterators)), ())
        return _Snapshot(copy.deepcopy(self._iterator.get_state()), self._step, skips)

    def __call__(self) -> Item:
        batch = next(self._iterator, END)
        self._step += batch is not END
        return Item(batch, self.snapshot())


def open_downstream(
    start: PipelinePosition,
    state: dict[str, Any] | None,
    *,
    run: Callable[[PipelinePosition], RoundRobin],
    read: Callable[[Any], PipelinePosition],
) -> Prefetcher:
    """A feed of the whole pipeline. `read` makes a cursor of our node's state, and `run` a feed."""
    assert start.plan.downstream is not None
    lanes = _Lanes(start, run, read)
    try:
        iterator = start.plan.downstream(lanes).__iter__()
        if state is not None:
            _restore(iterator, state)
        step = next((count(extra, "step") for extra in extras(state or {})), 0)
        producer = _Producer(iterator, lanes, step)
        return Prefetcher(producer, origin=producer.snapshot(), depth=_DEPTH, on_close=lanes.close)
    except BaseException:
        lanes.close()
        raise


def _restore(iterator: Any, state: dict[str, Any]) -> None:
    check_shape(state, iterator.get_state())
    try:
        iterator.set_state(state)
    except LoaderError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise StateError(
            f"a stage after mp_prefetch refused the state ({type(error).__name__}: {error})"
        ) from error
