"""Puts our stand-ins into a worker's own pipeline, and into each dataset that it interleaves.

Each goes around the iterators that the ones before it have chosen: bookmarks, files, the fast path,
rereading, the watch on records, the phases of mixtures, and the counts.
"""

import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection
from typing import Any

import grain

from resilient_loader.core.positions import Doubt, MixturePhase
from resilient_loader.core.reading import ReaderOptions, RecordObserver
from resilient_loader.errors import ConfigError
from resilient_loader.pipelines.fast import handles
from resilient_loader.pipelines.lane import watch
from resilient_loader.pipelines.plan import hugging_face
from resilient_loader.pipelines.plan.internals import wrap_iterators
from resilient_loader.pipelines.plan.stages import Plan, Stage, offers_position, sources_of
from resilient_loader.pipelines.plan.table import READER
from resilient_loader.pipelines.records import keys, watching
from resilient_loader.pipelines.records.counts import Counts
from resilient_loader.pipelines.records.naming import Naming
from resilient_loader.pipelines.sources import (
    coverage,
    division,
    file_rows,
    interleaving,
    rereading,
)
from resilient_loader.pipelines.sources.bookmarks import Bookmarks
from resilient_loader.pipelines.sources.coverage import Coverage
from resilient_loader.pipelines.sources.division import WHOLE, Share
from resilient_loader.pipelines.sources.first_records import FirstRecords
from resilient_loader.pipelines.sources.mixing import Mixing
from resilient_loader.pipelines.sources.places import Unsupported
from resilient_loader.replay.bytecode import ignores_key
from resilient_loader.replay.hidden_state import Findings


class Assembly:
    """Of one lane, whose plan is sliced and guarded."""

    def __init__(
        self,
        plan: Plan,
        reading: ReaderOptions,
        findings: Findings,
        phases: tuple[MixturePhase, ...] = (),
        by_rows: Collection[Stage] = (),
    ) -> None:
        self._by_rows, self._handles = by_rows, handles.HandleWatch(reading.notify)
        self.marks, self.counts = Bookmarks(reading.recovery), Counts(plan)
        self.mixing = Mixing(plan, phases, reading.index, self.counts.aside)
        self._reading, self._findings = reading, findings
        self._naming = Naming(plan, (reading.index, reading.count))
        self._streams: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._read_by: dict[int, tuple[str, int]] = {}
        self._covered = self._cover_lane(plan)
        self.first_records = FirstRecords(plan, reading)

    def _cover_lane(self, plan: Plan) -> Coverage | None:
        marks, reading = self.marks, self._reading
        try:
            covered = Coverage(plan, reading)
        except Unsupported as reason:
            marks.refuse(str(reason))
            return None
        covered.install(marks)
        marks.streams, marks.may_have_others = len(covered.placed), self.mixing.has_other_sources
        marks.available |= self.mixing.has_lost_a_source  # its bookmark is kept for its return
        marks.why_not = " ".join(filter(None, covered.rereads.values())) or marks.why_not
        inner = reading.source in ("streams", "unknown") or reading.trial or plan.why_not_restorable
        has_streams = covered.rereads or (inner and any(one.is_interleave for one in plan.own))
        unrewound = covered.placed - covered.rereads.keys()
        can_enter = not (unrewound or plan.holds_records_back)
        marks.can_reread = bool(has_streams or self.mixing.has_lost_a_source) and can_enter
        return covered

    @property
    def is_plain(self) -> bool:
        """Whether the lane's stages may be bypassed, for a reader that does their work itself."""
        reading, covered = self._reading, self._covered
        is_watched = watch.is_wanted(reading) and not reading.indexed
        return not (
            reading.traced or is_watched or self.marks.available or (covered and covered.rereads)
        )

    def bypass(self, make: Callable[[Callable[[Any], Any], ReaderOptions], Any]) -> Any:
        """The iterator, if any, that `make` gives for a plain lane with one reader."""
        naming = self._naming
        reader, *others = (stage for stage in naming.plan.own if stage.row is READER)
        if others:
            return None
        records = self._records(reader, naming)
        if (iterator := make(lambda _: records, records.reading)) is not None:
            self.counts.of_reader(reader, iterator, records.key_at)
        return iterator

    def dataset(self) -> Any:
        plan = self._naming.plan
        readers = self._install(self._naming, self._covered)
        self.mixing.install()
        for stage in (stage for stage in plan.own if stage.is_stream):
            if stage in readers:
                count = functools.partial(
                    self.counts.of_reader, stage, key_at=readers[stage].key_at
                )
            else:
                count = functools.partial(self.counts.of_stream, stage)
            wrap_iterators(stage.node, count)
        return keys.only_keys(plan.top.node) if self._reading.traced else plan.top.node

    def _records(self, reader: Stage, naming: Naming) -> watch.ReaderWatch:
        reading, sources = self._reading, sources_of(reader)
        streaming = [one for one in sources if coverage.streams(one, reading)]
        if streaming and reader.threads > 1 and reading.recovery.max_skipped_records:
            raise ConfigError(
                f"max_skipped_records cannot single out a record of {streaming[0].name}, which is "
                f"read on {reader.threads} threads; use ReadOptions(num_threads=1)"
            )
        if streaming:
            self._refuse_skips_if_repeated(reader, naming)
        indexed = all("indexed" in (s.verdict, reading.verdict_on(s.name)) for s in sources)
        observer = reading.observer.of(*naming.stream(reader))
        own = dataclasses.replace(reading, indexed=indexed, observer=observer)
        return watch.ReaderWatch(
            reader, naming, own, [source.reader for source in streaming], self._handles
        )

    def _refuse_skips_if_repeated(self, stream: Stage, naming: Naming) -> None:
        """Its places would begin again with each epoch, and stand for other records."""
        if self._reading.recovery.max_skipped_records and naming.is_repeated(stream):
            raise ConfigError(
                f"max_skipped_records cannot single out a record of {naming.source(stream)}, which "
                "RepeatIterDataset may not rewind; let that source repeat by itself"
            )

    def _install(
        self, naming: Naming, covered: Coverage | None, rows: Share = WHOLE
    ) -> dict[Stage, watch.ReaderWatch]:
        plan, reading = naming.plan, self._reading
        readers = {one: self._records(one, naming) for one in plan.own if one.row is READER}
        observers: dict[Stage, RecordObserver] = {}
        for stage in (stage for stage in plan.own if stage.is_stream and stage not in readers):
            share = (reading.index, reading.count) if stage in self._by_rows else rows
            if interleaving.interleaves(stage):
                is_repeated = covered is None or covered.is_repeated(stage)
                prepare = functools.partial(
                    self._prepare, naming, stage, covered, is_repeated, share
                )
                interleaving.install(stage, naming.source(stage), prepare)
                continue
            observers[stage] = reading.observer.of(*naming.stream(stage))
            if file_rows.reads_one_file(stage):
                file_rows.install(stage, observers[stage], share)
            elif not stage.kind:
                self._refuse_skips_if_repeated(stage, naming)
                if share != WHOLE:
                    wrap_iterators(
                        stage.node, functools.partial(division.StridedRelay, share=share)
                    )
                # A stage of the user's may look into the state that it is given.
                is_seen = any(stage in s.below() for s in plan.own if s.inputs and not s.kind)
                wrap_iterators(stage.node, functools.partial(rereading.Numbered, is_seen=is_seen))
        if reading.traced:
            keys.trace(plan)
        swapped = _accelerate(plan, reading, readers, is_lane=naming.outer is None)
        for stage in (stage for stage in readers if stage.threads and stage not in swapped):
            guard = functools.partial(handles.watch_grains_reader, guard=readers[stage].guard)
            wrap_iterators(stage.node, guard)
        for stage, why in covered.rereads.items() if covered else ():
            if reading.recovery.replay == "auto":
                rereading.install(stage, naming.source(stage), self.marks, is_placed=not why)
                self.marks.rereads |= {naming.source(stage): why} if why else {}
        if watch.is_wanted(reading):
            for records in (records for stage, records in readers.items() if stage not in swapped):
                records.install()
            for stage, observer in observers.items():
                watch.stream(stage, naming, observer, traced=reading.traced)
            watch.later_stages(naming, reading.observer)
        return readers

    def _prepare(
        self,
        around: Naming,
        interleave: Stage,
        outer: Coverage | None,
        is_repeated: bool,
        rows: Share,
        dataset: Any,
        number: int,
        ahead: int,
    ) -> Any:
        """A dataset of an interleave. It is copied, since it may be opened again, and at once."""
        is_indexed = isinstance(dataset, grain.MapDataset)
        plan = Plan(dataset.to_iter_dataset() if is_indexed else dataset).copy()
        for stage in (one for one in plan.own if one.is_hugging_face and one.kind):
            stage.contents = hugging_face.with_own_stages(stage.contents)
        naming = around.within(interleave, number, plan, is_whole=rows != WHOLE)
        # The lanes take turns at the first row, so that each has some of even the shortest file.
        share, observer = ((rows[0] - number) % rows[1], rows[1]), self._reading.observer
        if share != WHOLE:
            self._slice(plan, share)
        is_one_table = plan.top.kind == "ParquetIterDataset" and file_rows.reads_one_file(plan.top)
        if (
            is_one_table
            and share == WHOLE
            and self._reading.fast
            and not watch.is_wanted(self._reading)
        ):
            file_rows.install(plan.top, observer, in_runs=True)
            return plan.top.node
        self._install(naming, self._cover_dataset(naming, outer, is_repeated=is_repeated), share)
        node = plan.top.node
        if not is_indexed:
            node = grain.experimental.ThreadPrefetchIterDataset(node, prefetch_buffer_size=ahead)
        if observer.alone or observer.report:
            hold = functools.partial(watching.hold_thread, observer=observer)
            wrap_iterators(node := copy.copy(node), watching.Relay if is_indexed else hold)
        return node

    def _slice(self, plan: Plan, share: Share) -> None:
        for source in (
            s for s in plan.sources if offers_position(s.reader) or ignores_key(s.reader)
        ):
            raise ConfigError(
                f"a source has fewer files than there are workers, and {source.name} ignores its "
                "key, so its rows cannot be divided; give it more files, or use fewer workers"
            )
        division.slice_dataset(plan, share)

    def _cover_dataset(
        self, naming: Naming, outer: Coverage | None, *, is_repeated: bool
    ) -> Coverage | None:
        plan, reading = naming.plan, self._reading
        try:
            if outer is None:
                raise Unsupported(self.marks.why_not)
            covered = Coverage(plan, reading, is_repeated=is_repeated)
            for stream in covered.used:
                self._check_unshared(
                    stream, naming.stream(next(s for s in plan.own if s.is_stream))
                )
        except Unsupported as reason:
            streams = any(coverage.streams(source, reading) for source in plan.sources)
            if streams or reading.trial or plan.why_not_restorable:
                self._findings.add(Doubt(f"{plan.why_not_restorable} {reason}".strip()))
            return None
        covered.install(self.marks)
        return covered

    def _check_unshared(self, stream: Any, reader: tuple[str, int]) -> None:
        if not hasattr(stream, "__weakref__"):
            return
        if self._streams.get(key := id(stream)) is not stream:
            self._streams[key], self._read_by[key] = stream, reader
            weakref.finalize(stream, self._read_by.pop, key, None)
        if self._read_by[key] != reader:
            raise Unsupported(coverage.SHARED)


def _accelerate(
    plan: Plan, reading: ReaderOptions, readers: dict[Stage, watch.ReaderWatch], *, is_lane: bool
) -> set[Stage]:
    """Returns the readers that now do their own watching."""
    if reading.traced:
        return set()
    swapped: set[Stage] = set()
    if reading.fast or any(one.reading.needs_our_reader for one in readers.values()):
        from resilient_loader.pipelines.lane import quicker

        own = {s: (one.reading, one) for s, one in readers.items() if one.suits_our_reader}
        swapped = quicker.accelerate(plan, own, fast=reading.fast, is_lane=is_lane)
    for stage in plan.own:
        if stage.row.gives == "batches" and not stage.is_indexed:
            held, name = vars(stage.node), stage.row.function
            held[name] = reading.observer.before_batching(held[name])
    return swapped
