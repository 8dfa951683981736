"""Runs the stages that follow an `mp_prefetch` in the middle: in the trainer, as grain does."""

import copy
import logging
import weakref
from typing import Any, NamedTuple

import grain

from resilient_loader.core.adapter import RunLanes
from resilient_loader.core.feed import END, Item
from resilient_loader.core.positions import Skip
from resilient_loader.core.prefetch import Prefetcher
from resilient_loader.errors import ClosedError, LoaderError, StateError
from resilient_loader.pipelines.adapter import Adapter
from resilient_loader.state import records
from resilient_loader.state.parsing import expect
from resilient_loader.state.shapes import check_shape

_logger = logging.getLogger("resilient_loader")
_DEPTH = 2


class _Lanes(grain.IterDataset):  # type: ignore[misc]
    """Stands in the pipeline where `mp_prefetch` stood."""

    def __init__(self, adapter: Adapter, run: RunLanes, allow_changes: bool) -> None:
        super().__init__()
        self.adapter, self.run, self.allow_changes = adapter, run, allow_changes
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
        self.position: Any = lanes.adapter.start()
        self._feed = lanes.run(self.position, 0)
        self._was_set = False
        self._must_warn_of_new_workers = lanes.adapter.worker_init_fn is not None

    def __next__(self) -> Any:
        if self._lanes.closed:
            raise ClosedError
        item = self._feed.peek()
        self._feed.advance(item)
        self.position = item.position
        if item.batch is END:
            raise StopIteration
        return item.batch

    def get_state(self) -> Any:
        return self.position.state()

    def set_state(self, state: Any) -> None:
        node, adapter = expect("the state of mp_prefetch", state, dict), self._lanes.adapter
        position = adapter.read(node, allow_changes=self._lanes.allow_changes)
        if all(lane.ended for lane in self.position.lanes) and self._must_warn_of_new_workers:
            self._must_warn_of_new_workers = False
            _logger.warning(
                "a stage after mp_prefetch has rewound it, and each epoch has new workers, which "
                "run worker_init_fn again; grain keeps its workers. If that function seeds a "
                "generator, every epoch draws the same numbers: repeat before mp_prefetch instead."
            )
        # The saved step is the trainer's, and this node counts its own elements.
        position = position._replace(step=sum(lane.batches for lane in position.lanes))
        if self._was_set and not any(lane.state or lane.ended for lane in position.lanes):
            # A rewind for the next epoch keeps the lanes that a checkpoint has set.
            position = adapter.start(self.position.spec)
        self._was_set = True
        old, self._feed, self.position = self._feed, self._lanes.run(position, 0), position
        old.close()

    def start_prefetch(self) -> None:
        self._feed.start()

    def close(self) -> None:
        self._feed.close()


class _WholePosition(NamedTuple):
    saved: dict[str, Any]
    step: int
    skips: tuple[Skip, ...]

    def state(self) -> dict[str, Any]:
        state = copy.deepcopy(self.saved)
        records.set_step(state, self.step)
        return state


class _Producer:
    def __init__(self, iterator: Any, lanes: _Lanes, step: int) -> None:
        self._iterator = iterator
        self._lanes = lanes
        self._step = step

    def position(self) -> _WholePosition:
        skips = sum((iterator.position.skips for iterator in list(self._lanes.iterators)), ())
        return _WholePosition(copy.deepcopy(self._iterator.get_state()), self._step, skips)

    def __call__(self) -> Item:
        batch = next(self._iterator, END)
        self._step += batch is not END
        return Item(batch, self.position())


def open_later_stages(
    adapter: Adapter, state: dict[str, Any] | None, run: RunLanes, *, skip: int, allow_changes: bool
) -> Prefetcher:
    """A feed of the whole pipeline."""
    assert adapter.later_stages is not None
    lanes = _Lanes(adapter, run, allow_changes)
    try:
        iterator = adapter.later_stages(lanes).__iter__()
        if state is not None:
            _restore(iterator, state)
        step = records.step_of(state or {}) or 0
        step += sum(1 for _ in zip(range(skip), iterator, strict=False))
        producer = _Producer(iterator, lanes, step)
        return Prefetcher(producer, origin=producer.position(), depth=_DEPTH, on_close=lanes.close)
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
