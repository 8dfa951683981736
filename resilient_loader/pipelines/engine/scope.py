"""Builds the nodes of a lane, and of each dataset that it interleaves."""

import collections
import copy
import dataclasses
import functools
import importlib
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import grain

from resilient_loader.core.positions import MixturePhase, UnsavedState
from resilient_loader.core.reading import ReaderOptions, RecordObserver
from resilient_loader.errors import ConfigError
from resilient_loader.pipelines.engine import chains
from resilient_loader.pipelines.engine.leaving_out import LeavingOut
from resilient_loader.pipelines.engine.ledger import Ledger
from resilient_loader.pipelines.engine.naming import Epoch, Naming, Route
from resilient_loader.pipelines.engine.node import LookingBack, Node, SourceNode, Unread
from resilient_loader.pipelines.fast.handles import HandleWatch
from resilient_loader.pipelines.plan import hugging_face, mixtures
from resilient_loader.pipelines.plan import internals as g
from resilient_loader.pipelines.plan.stages import Plan, Stage
from resilient_loader.pipelines.plan.table import READER
from resilient_loader.pipelines.plan.workers import below_annotations
from resilient_loader.pipelines.sources import coverage, division
from resilient_loader.pipelines.sources.bookmarks import Bookmarks
from resilient_loader.pipelines.sources.coverage import Coverage
from resilient_loader.pipelines.sources.division import WHOLE, Share
from resilient_loader.pipelines.sources.places import Unsupported
from resilient_loader.pipelines.sources.samples import Samples
from resilient_loader.replay.hidden_state import Findings


@functools.cache
def maker(node: str) -> Any:
    """What a row's `node` names. It is called with a stage, a `Scope` and `looks_back`."""
    module, name = node.split(".")
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)


@dataclasses.dataclass
class Streak:
    """The records that a stage has left out since it last gave one. Some have `failed` anew."""

    left_out: int = 0
    failed: int = 0


class Engine:
    """What the nodes of one lane share. Its plan is sliced and guarded.

    Attributes:
        by_rows: The sources whose rows the lanes divide, and not their files.
        random_stages: Those that draw from a sampler's generator, which their class does not show.
        mixtures: The nodes of the mixtures that can change, by their paths.
        reached: For each source and each of those, how far it had come at the last element taken.
        files_in_a_pass: For each source, those of all lanes.
        ran_out: The name of the source whose end has stopped a mixture, if one has.
        chains: What map workers can do, by the numbers of the last stages.
        trails: Those of the next position.
        waiting: While the lane is built, grain's iterators that are still to learn which it is.
    """

    def __init__(
        self,
        plan: Plan,
        reading: ReaderOptions,
        findings: Findings,
        phases: tuple[MixturePhase, ...] = (),
        by_rows: Collection[Stage] = (),
    ) -> None:
        self.plan, self.reading, self.ledger = plan, reading, Ledger(reading.start.left_out)
        self.samples = Samples(plan, reading, findings)
        self.trails = dict(reading.trails)
        self.findings, self.phases, self.by_rows = findings, phases, by_rows
        self.marks, self.handles = Bookmarks(reading.recovery), HandleWatch(reading.notify)
        self.paths = {s: path for path, s in mixtures.changeable(plan).items()} if phases else {}
        self.ran_out, self.files_in_a_pass = "", dict[Stage, int]()
        self.mixtures: dict[str, Any] = {}
        self.reached: dict[Node, Callable[[], Any]] = {}
        self.chains: dict[int, chains.ChainSteps] = {}
        self.random_stages: Collection[Stage] = ()
        self.sources: list[SourceNode] = []
        self.streaks: dict[str, Streak] = collections.defaultdict(Streak)
        self._unused: list[set[SourceNode]] = []
        self.counts = [0] * len(plan.leaves)
        self.waiting: list[Any] | None = []
        self._streams: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._read_by: dict[int, tuple[str, int]] = {}

    def scope(self, options: Any = None) -> "Scope":
        """The lane's own scope. `options` are the `DatasetOptions` of the whole pipeline."""
        share = self.reading.index, self.reading.count
        options = options or g.base.DatasetOptions()
        return Scope(self, Naming(self.plan, share), self._cover_lane(), options)

    def forget(self, sources: set[SourceNode]) -> None:
        """Let go of them, and so of their files, once they have been counted."""
        self._unused.append(sources)

    def new_counts(self) -> list[int]:
        """What each source has given since the last call."""
        for source in self.sources:
            source.count_to(self.counts, self.reached[source]())
        while self._unused:
            unused = self._unused.pop()
            self.sources = [one for one in self.sources if one not in unused]
            for source in unused:
                self.reached.pop(source, None)
        taken = self.counts[:]
        self.counts[:] = [0] * len(taken)
        return taken

    def _cover_lane(self) -> Coverage | None:
        plan, marks, reading, phases = self.plan, self.marks, self.reading, self.phases
        try:
            covered = Coverage(plan, reading)
        except Unsupported as reason:
            marks.refuse(str(reason))
            return None
        names = [{path: set(own) for path, own in phase.weights.items()} for phase in phases]
        has_lost_a_source = any(one[""] - names[-1][""] for one in names)
        marks.streams = len(covered.placed)
        marks.may_have_others = any(one != names[0] for one in names)
        marks.available = covered.has_bookmarks or has_lost_a_source  # that one's is kept for it
        marks.why_not = " ".join(filter(None, covered.rereads.values())) or marks.why_not
        inner = reading.source in ("streams", "unknown") or reading.trial or plan.why_not_restorable
        has_streams = covered.rereads or (inner and any(one.is_interleave for one in plan.own))
        unrewound = covered.placed - covered.rereads.keys()
        can_enter = not (unrewound or plan.holds_records_back)
        marks.can_reread = bool(has_streams or has_lost_a_source) and can_enter
        return covered

    def cover_dataset(self, naming: Naming, outer: Coverage | None, of: Stage) -> Coverage | None:
        """The bookmarks' coverage of one dataset of the interleave `of`."""
        plan, reading = naming.plan, self.reading
        try:
            if outer is None:
                raise Unsupported(self.marks.why_not)
            covered = Coverage(plan, reading, is_repeated=outer.is_repeated(of))
            for stream in covered.used:
                self._check_unshared(
                    stream, naming.stream(next(s for s in plan.own if s.is_stream))
                )
        except Unsupported as reason:
            streams = any(coverage.streams(source, reading) for source in plan.sources)
            if streams or reading.trial or plan.why_not_restorable:
                self.findings.add(UnsavedState(f"{plan.why_not_restorable} {reason}".strip()))
            return None
        self.marks.available |= covered.has_bookmarks
        return covered

    def _check_unshared(self, stream: Any, reader: tuple[str, int]) -> None:
        if not hasattr(stream, "__weakref__"):
            return
        if self._streams.get(key := id(stream)) is not stream:
            self._streams[key], self._read_by[key] = stream, reader
            weakref.finalize(stream, self._read_by.pop, key, None)
        if self._read_by[key] != reader:
            raise Unsupported(coverage.SHARED)


class Scope:
    """One pipeline: a lane, or a dataset of an interleave. Each node is made with one.

    Attributes:
        options: grain's `DatasetOptions`, which hold for all of its stages.
        last: The stage whose elements go straight to the trainer, if it is the lane.
    """

    def __init__(
        self,
        engine: Engine,
        naming: Naming,
        covered: Coverage | None,
        options: Any,
        rows: Share = WHOLE,
    ) -> None:
        self.engine, self.naming, self.covered, self._rows = engine, naming, covered, rows
        self.plan = naming.plan
        self.reading = engine.reading
        self.observer = engine.reading.observer
        self.last = None if naming.outer else below_annotations(self.plan.top)
        for stage in reversed(self.plan.own):
            if stage.kind == "WithOptionsIterDataset":
                options = options.merge(stage.node.options)
        self.options = options
        self.route = Route()

    def under(
        self, step: str | int | Epoch, opaque: Stage | None = None, sources: int = 0
    ) -> "Scope":
        """The scope for the input of a node whose elements need that step in their names.

        `sources` counts those that the node's earlier inputs read.
        """
        scope = copy.copy(self)
        scope.route = Route(
            *self.route.steps,
            step,
            is_opaque=self.route.is_opaque or opaque is not None,
            is_hidden=self.route.is_hidden or not (opaque is None or opaque.kind),
            first_source=self.route.first_source + (0 if self.naming.outer else sources),
        )
        return scope

    def build(self, stage: Stage, looks_back: bool = False) -> Node:
        """A new node. If it `looks_back`, it will be asked for its `state_before`."""
        if stage.row.node == "" and not stage.is_indexed:  # it only attaches options or a seed
            return self.build(stage.inputs[0], looks_back)
        is_of_a_chain = stage.row is READER or stage.row.node.startswith("transforms.")
        if self.reading.is_map_worker and not is_of_a_chain:
            return Unread()
        make = maker("opaque.of_stage" if stage.is_indexed else stage.row.node)
        node = self.chained(make(stage, self, looks_back), stage)
        return LookingBack(node) if looks_back and not node.can_look_back else node

    def chained(self, node: Node, stage: Stage) -> Node:
        """Make a node part of a chain, if map workers could do its work."""
        is_shared = self.reading.map_workers or self.reading.is_map_worker
        return chains.joined(node, stage, self) if is_shared and not self.naming.outer else node

    def leaving_out(self, node: Node, features: Sequence[str] | None = ()) -> Node:
        """Drop what was delivered before, beneath a stage that holds elements or atop the lane."""
        delivered = self.engine.ledger.left_out
        return LeavingOut(node, delivered, features) if delivered else node

    def count(self, source: SourceNode) -> None:
        if not self.naming.outer:  # an interleave counts for all of its datasets
            self.engine.reached[source] = source.reached
            self.engine.sources.append(source)

    def observer_of(self, stage: Stage) -> RecordObserver:
        return self.observer.of(*self.naming.stream(stage))

    def share_of(self, stage: Stage) -> Share:
        """The rows of a source that this lane takes."""
        return self.naming.share if stage in self.engine.by_rows else self._rows

    def adopt(self, iterator: Any) -> Any:
        """Tell one of grain's iterators its options, and which lane it is in."""
        context = iterator._ctx
        context.dataset_options = self.options.merge(context.dataset_options)
        if self.naming.outer or self.engine.waiting is None:
            context.mp_context = g.base.MultiprocessingContext(
                process_index=self.naming.share[0], process_count=self.naming.share[1]
            )
        else:
            self.engine.waiting.append(iterator)
        return iterator

    def finish(self) -> None:
        """Tell grain's iterators their lane, as grain does once all are made. Some shard by it."""
        waiting, self.engine.waiting = self.engine.waiting or [], None
        for iterator in waiting:
            self.adopt(iterator)

    def refuse_skips_if_repeated(self, stream: Stage) -> None:
        """Refuse skips in a repeated stream, whose places would stand for other records."""
        if self.reading.recovery.max_skipped_records and self.naming.is_repeated(stream):
            raise ConfigError(
                f"max_skipped_records cannot single out a record of {self.naming.source(stream)}, "
                "which RepeatIterDataset may not rewind; let that source repeat by itself"
            )

    def within(self, interleave: Stage, dataset: Any, number: int, path: str) -> "Scope":
        """The scope of an interleave's dataset. That is copied, since it may be open twice."""
        is_indexed = isinstance(dataset, grain.MapDataset)
        plan = Plan(dataset.to_iter_dataset() if is_indexed else dataset).copy()
        for stage in (one for one in plan.own if one.is_hugging_face and one.kind):
            stage.contents = hugging_face.with_own_stages(stage.contents)
        rows = self.share_of(interleave)
        naming = self.naming.within(interleave, number, plan, path, is_whole=rows != WHOLE)
        # The lanes take turns at the first row, so that each has some of even the shortest file.
        if (share := ((rows[0] - number) % rows[1], rows[1])) != WHOLE:
            division.slice_dataset(plan, share)
        covered = self.engine.cover_dataset(naming, self.covered, interleave)
        scope = Scope(self.engine, naming, covered, self.options, share)
        scope.route = self.route
        return scope
