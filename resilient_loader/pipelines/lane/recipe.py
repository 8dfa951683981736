"""What is sent to workers, from which each builds its own lane."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from resilient_loader.core.adapter import Traits
from resilient_loader.core.map_workers import MapAnswer, MapRun
from resilient_loader.core.positions import LaneSpec, SourceKind
from resilient_loader.core.reading import ReaderOptions
from resilient_loader.pipelines.engine.node import Node
from resilient_loader.pipelines.engine.scope import Engine, Scope, maker
from resilient_loader.pipelines.lane import user_code
from resilient_loader.pipelines.lane.reader import LaneReader
from resilient_loader.pipelines.plan import identity, table, workers
from resilient_loader.pipelines.plan.stages import Plan, offers_position, sources_of
from resilient_loader.pipelines.sources import division, samples
from resilient_loader.replay.hidden_state import Findings

# Now, so that the template has imported every node before it forks.
for _row in table.ROWS.values():
    if "." in _row.node:
        maker(_row.node)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """The `LaneRecipe` of a dataset. Other kinds of pipeline say how they become one.

    Attributes:
        dataset: What the user gave, not yet sliced.
        options: The `DatasetOptions` of the whole pipeline.
        parallel: Whether batches come as they do from grain's worker processes.
        split_by_us: Whether it has several lanes only because of `workers=`.
        lengths: Those of the sources when it was sent.
    """

    dataset: Any = None
    options: Any = None
    parallel: bool = False
    split_by_us: bool = False
    lengths: list[int | None] | None = None

    def parts(self) -> list[tuple[str, Any]]:
        """The named parts, each after those that it holds, to find one that does not pickle."""
        return [(_stage_name(stage.node), stage.node) for stage in Plan(self.dataset).stages]

    def unsliced(self, spec: LaneSpec) -> Any:
        """The `IterDataset` of which each lane is a slice."""
        return self.dataset

    def guarded(self, spec: LaneSpec, findings: Findings) -> Plan:
        """The plan of the same, made ready for a worker in place."""
        plan = Plan(self.unsliced(spec))
        for stage in plan.stages:
            workers.stop_using_named_memory(stage.node)
        user_code.guard(plan, findings)
        return plan

    def build(self, scope: Scope) -> Node:
        return scope.build(scope.plan.top)

    @functools.cached_property
    def _plan(self) -> Plan:
        return Plan(self.unsliced(LaneSpec("", 0)))

    @functools.cached_property
    def traits(self) -> Traits:
        plan = self._plan
        kind: SourceKind = ""
        if not plan.makes_datasets and all(s.kind == "indexed" for s in plan.sources):
            kind = "indexed" if plan.sources else "opaque"
        readers = [stage for stage in plan.stages if stage.threads]
        racing = [r.threads for r in readers if any(s.kind != "indexed" for s in sources_of(r))]
        sliced = plan.top.below(sliced_only=True)
        to_probe = [source for source in plan.sources if source.kind != "indexed"]
        held = (source.reader for source in to_probe)
        return Traits(
            source=kind,
            makes_datasets=plan.makes_datasets,
            # A dataset that is made on demand is never taken for indexed. And a probe uses up the
            # records of a queue, so speed is no reason to read what may be one.
            gains_from_probe=bool(readers) and not (plan.makes_datasets or plan.seems_to_stream),
            divides_sources=self.split_by_us and any(stage.is_indexed for stage in sliced),
            seems_to_stream=plan.seems_to_stream,
            has_keyless_source=bool(plan.keyless),
            racing_threads=max(racing, default=0),
            holds_records_back=plan.holds_records_back,
            needs_trial=plan.makes_datasets or bool(plan.unknown_stages),
            why_not_restorable=plan.why_not_restorable,
            has_unknown_stage=any(s.inputs and not (s.kind or s.is_indexed) for s in plan.own),
            classes_to_probe=len({source.name for source in to_probe}),
            has_unplaced_source=plan.makes_datasets or not all(map(offers_position, held)),
        )

    def sources_to_probe(self) -> list[Any]:
        sources = (source for plan in self._plan.with_samples for source in plan.sources)
        return [source.reader for source in sources if source.kind != "indexed"]

    def unknown_stages(self) -> list[Any]:
        return [stage for plan in self._plan.with_samples for stage in plan.unknown_stages]

    def check_data(self, known: Mapping[str, str]) -> None:
        if self.lengths is not None:
            samples.check_lengths(self._plan, self.lengths)
        samples.check_grains_sources(self._plan, known)

    def sampled_sources(self, known: Mapping[str, str]) -> list[tuple[str, Any, list[Any]]]:
        found = samples.of_sources(self._plan, known)
        return [(self._plan.names[leaf], leaf.reader, own) for leaf, own in found if not leaf.paths]

    def as_delivered(self, batch: Any) -> Any:
        """grain's workers sort the keys of dicts, and copy an array for each place that it has."""
        return jax.tree_util.tree_map(_distinct, batch) if self.parallel else batch

    def open(self, spec: LaneSpec, reading: ReaderOptions) -> LaneReader:
        scope = self._scope(spec, reading)
        top = scope.leaving_out(self.build(scope))
        scope.finish()
        return LaneReader(scope.engine, top)

    def open_chains(self, spec: LaneSpec, reading: ReaderOptions) -> Callable[[MapRun], MapAnswer]:
        scope = self._scope(spec, reading)
        engine, _ = scope.engine, self.build(scope)

        def answer(run: MapRun) -> MapAnswer:
            if run.chain not in engine.chains:
                scope.build(scope.plan.own[run.chain])
            engine.findings.barred = run.unwatched
            engine.samples.unwrap_if_done()
            return engine.chains[run.chain].answer(run)._replace(unsaved=engine.findings.unsaved)

        return answer

    def _scope(self, spec: LaneSpec, reading: ReaderOptions) -> Scope:
        findings = Findings()
        if spec.offset:
            identity.shift_batches(Plan(self.dataset), spec.offset)
        plan = self.guarded(spec, findings)
        if reading.observer.alone:
            user_code.before_varying_stage = reading.observer.before_varying_stage
        by_rows, files = set(), {leaf: division.count_files(leaf) for leaf in plan.leaves}
        if reading.count > 1:
            share = reading.index, reading.count
            by_rows = division.slice_lane(plan, share, spec.divided, spec.sequential)
            if any(rule.startswith("uneven") for rule in spec.divided):
                reading.notify("uneven shards", division.UNEVEN)
        engine = Engine(plan, reading, findings, spec.phases, by_rows)
        engine.files_in_a_pass = files
        return engine.scope(self.options)


def _distinct(leaf: Any) -> Any:
    return leaf.view() if type(leaf) is np.ndarray else leaf


def _stage_name(node: Any) -> str:
    if any("__str__" in vars(cls) for cls in type(node).__mro__[:-1]):
        # Of a copy, since naming a stage caches the name on it.
        copied = object.__new__(type(node))
        vars(copied).update(vars(node))
        # grain parses a function's source file to name it, and that may have been edited since.
        with contextlib.suppress(Exception):
            return f"the stage {copied}"
    return f"the stage {type(node).__name__}"
