"""Runs the stages that follow an `mp_prefetch` in the middle: in the trainer, as grain does."""

import contextlib
import copy
import dataclasses
import json
import weakref
from typing import Any, NamedTuple

import grain

from resilient_loader.core.adapter import CutShort, RunLanes
from resilient_loader.core.feed import END, Item
from resilient_loader.core.positions import PipelinePosition, Skip
from resilient_loader.core.prefetch import Prefetcher
from resilient_loader.errors import ClosedError, LoaderError, StateError
from resilient_loader.options import HostOptions
from resilient_loader.pipelines.kinds.adapter import BaseAdapter
from resilient_loader.pipelines.lane import user_code
from resilient_loader.pipelines.plan import fixes
from resilient_loader.pipelines.plan.stages import Plan, Stage
from resilient_loader.pipelines.plan.workers import MpPrefetch
from resilient_loader.replay import approach
from resilient_loader.replay.hidden_state import Findings
from resilient_loader.replay.probe import representatives
from resilient_loader.replay.table import Mode
from resilient_loader.replay.trial import Trial
from resilient_loader.state import records
from resilient_loader.state.equality import difference
from resilient_loader.state.parsing import CYCLE_KEY, expect, nodes, our_node, to_json
from resilient_loader.state.shapes import check_shape, comparable

_DEPTH = 2


class _LanesDataset(grain.IterDataset):  # type: ignore[misc]
    """Stands in the pipeline where `mp_prefetch` stood."""

    def __init__(self, adapter: BaseAdapter, run: RunLanes, options: HostOptions) -> None:
        super().__init__()
        self.adapter, self.run, self.options = adapter, run, options
        self.iterators: weakref.WeakSet[_LanesIterator] = weakref.WeakSet()
        self.spec, self.closed = adapter.spec, False

    def __iter__(self) -> "_LanesIterator":
        iterator = _LanesIterator(self)
        self.iterators.add(iterator)
        return iterator

    def close(self) -> None:
        self.closed = True
        for iterator in list(self.iterators):
            iterator.close()


class _LanesIterator(grain.DatasetIterator):  # type: ignore[misc]
    def __init__(self, lanes: _LanesDataset) -> None:
        super().__init__()
        self._lanes = lanes
        self.position: Any = lanes.adapter.start(lanes.spec)
        self._feed = lanes.run(self.position, 0)
        self._was_set = False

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
        position = adapter.read(node, self._lanes.options)
        if all(lane.ended for lane in self.position.lanes) and adapter.worker_init_fn:
            adapter.warn_once(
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
    pipelines: tuple[PipelinePosition, ...]
    unsaved: str

    @property
    def skips(self) -> list[Skip]:
        return [skip for one in self.pipelines for skip in one.skips]

    def state(self) -> dict[str, Any]:
        state = copy.deepcopy(self.saved)
        records.set_whole(state, self.step, self.unsaved)
        return state


class LaterStages:
    """The stages above the `mp_prefetch` of a pipeline.

    Their transforms and sources are the user's own objects, and no fresh process resets them. So
    if one keeps something, a state can be restored only before they have run.
    """

    def __init__(self, plan: Plan, mp_prefetch: MpPrefetch) -> None:
        self._plan, self._mp_prefetch = plan, mp_prefetch
        self._of_maps, self._of_others = Findings(), Findings()
        self._trial: str | None = None
        self._has_run = False

    @property
    def _kept(self) -> str:
        """A map's generator is left as it is, as in grain, since it chooses no record."""
        unsaved = self._of_maps.unsaved
        unsaved = self._of_others.unsaved or (None if unsaved and unsaved.is_generator else unsaved)
        return unsaved.reason if unsaved else ""

    def _guard(self, stage: Stage) -> None:
        user_code.guard_stage(stage, self._of_maps if stage.row.keys == "map" else self._of_others)

    def open(
        self,
        adapter: BaseAdapter,
        state: dict[str, Any] | None,
        run: RunLanes,
        *,
        skip: int,
        options: HostOptions,
    ) -> Prefetcher:
        """A feed of the whole pipeline."""
        lanes = _LanesDataset(adapter, run, options)
        dataset = self._mp_prefetch.replaced(self._plan, lanes, on_copy=self._guard)
        replay, step = options.recovery.replay, records.step_of(state or {}) or 0
        is_unvouched = (
            state is not None and replay != "state" and records.later_unsaved(state) is None
        )

        def position(step: int) -> _WholePosition:
            beneath = tuple(one.position for one in list(lanes.iterators))
            return _WholePosition(copy.deepcopy(iterator.get_state()), step, beneath, self._kept)

        def produce() -> Item:
            nonlocal step
            self._has_run = True
            batch = next(iterator, END)
            if self._kept and is_unvouched:
                raise StateError(
                    f"the state does not say what a stage after mp_prefetch had kept: {self._kept} "
                    "Otherwise call skip(step) on a new iterator, of a pipeline that is built anew"
                )
            step += batch is not END
            return Item(batch, position(step))

        try:
            if state is None:
                iterator = fixes.fix_iterator(dataset.__iter__())
            else:
                iterator = self._at(dataset, lanes, state, replay)
            step += sum(1 for _ in zip(range(skip), iterator, strict=False))
            self._has_run |= skip > 0
            first_position = position(step)
            return Prefetcher(
                produce, first_position=first_position, depth=_DEPTH, on_close=lanes.close
            )
        except BaseException:
            lanes.close()
            raise

    def _at(self, dataset: Any, lanes: _LanesDataset, state: dict[str, Any], replay: Mode) -> Any:
        iterator = fixes.fix_iterator(dataset.__iter__())
        check_shape(state, iterator.get_state())
        reason = "" if replay == "state" else self._why_not_restored(Plan(dataset), state)
        if not reason:
            _restore(iterator, state)
            return iterator
        # The lanes check their part of the state, and take their count from it.
        strict = dataclasses.replace(lanes.options, allow_changed_pipeline=False)
        lanes.spec = lanes.adapter.read(_part_of(state, iterator), strict).spec
        lanes.adapter.warn_once(f"The stages after mp_prefetch fast-forward. {reason}")
        self._has_run = True
        return _forwarded(fixes.fix_iterator(dataset.__iter__()), state)

    def _why_not_restored(self, plan: Plan, state: dict[str, Any]) -> str:
        kept = self._kept or records.later_unsaved(state)
        for source in plan.keyless:
            kept = f"{type(source).__name__} ignores its key."
        if kept and self._has_run:
            raise StateError(
                f"a stage after mp_prefetch has run in this process, and cannot be set back: "
                f"{kept} Otherwise move it before mp_prefetch, or build the pipeline anew"
            )
        if reason := kept or plan.why_not_restorable:
            return reason
        if self._trial is None:
            stages = [stage for stage in plan.unknown_stages if type(stage) is not _LanesDataset]
            self._trial = next(filter(None, map(_why_not_exact, representatives(stages))), "")
        return self._trial


def _why_not_exact(stage: Any) -> str:
    """An iterator that raises on a state from JSON would do so in a real restore too."""
    for saved in (_through_json, copy.deepcopy):
        try:
            return Trial(stage, saved=saved, before_read=int).why_not_exact()
        except (LookupError, TypeError, ValueError, AttributeError, NotImplementedError) as error:
            reason = f"Saving and restoring {type(stage).__name__} raised {error!r}."
    return reason


def _through_json(state: Any) -> Any:
    """A state of these stages after a trip through JSON, as users keep it, if it allows one."""
    with contextlib.suppress(TypeError):
        state = json.loads(to_json(state))
        fixes.fix_state(state)
    return copy.deepcopy(state)


def _part_of(state: Any, iterator: Any) -> dict[str, Any]:
    """The part of a state that is `mp_prefetch`'s."""
    found = our_node(state) or next((node for node in nodes(state) if CYCLE_KEY in node), None)
    return found or our_node(iterator.get_state()) or {}


def _forwarded(iterator: Any, state: dict[str, Any]) -> Any:
    """Fast-forward to a state: by its count of batches if it has one, or until it is met."""
    lanes = records.SavedPipeline.read(node).lanes if (node := our_node(state)) else None
    if lanes is None or any(lane.start.state for lane in lanes):
        try:
            approach.go_to(state, iterator.get_state, lambda: next(iterator, END) is not END)
        except CutShort:
            raise StateError("the data ends before the state; it is of another pipeline") from None
        return iterator
    step = records.step_of(state) or 0
    for _ in zip(range(step), iterator, strict=False):
        pass
    if found := difference(*map(comparable, (iterator.get_state(), state))):
        raise StateError(
            f"making {step} batches again did not lead to the state (at {found}), so to go on "
            "would repeat or lose records. Restore it into the pipeline that saved it, built anew"
        )
    return iterator


def _restore(iterator: Any, state: dict[str, Any]) -> None:
    try:
        iterator.set_state(state)
    except LoaderError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise StateError(
            f"a stage after mp_prefetch refused the state ({type(error).__name__}: {error})"
        ) from error
