"""Gives each stream of a lane its way back to a place: a bookmark, or else being read again.

A pipeline gets them only if all of its streams have one. Any other lane fast-forwards.
"""

from typing import Any

from resilient_loader.core.reading import ReaderOptions
from resilient_loader.pipelines.plan import hugging_face
from resilient_loader.pipelines.plan.stages import Plan, Source, Stage, offers_position, sources_of
from resilient_loader.pipelines.plan.table import READER
from resilient_loader.pipelines.sources import hf_stages, keyed
from resilient_loader.pipelines.sources.maxtext_source import MaxTextPosition
from resilient_loader.pipelines.sources.places import Unsupported
from resilient_loader.replay.bytecode import ignores_key


def streams(source: Source, reading: ReaderOptions) -> bool:
    """Whether it may ignore its key. Before a probe, only what is plain to see counts."""
    kind = reading.kind_of_source(source.name)
    if kind == "opaque":  # it was made on demand, and the probe's sample had none like it
        kind = ""
    if source.kind == "indexed" or kind in ("indexed", "random"):
        return False
    return bool(kind) or offers_position(source.reader) or ignores_key(source.reader)


class Coverage:
    """The bookmarks that a lane's streams need. It raises `Unsupported` if one has no way back.

    Attributes:
        rereads: The streams that can be read again up to a place. Each has the reason why it
            always must be, or "" if it has bookmarks.
        placed: The stages whose record numbers carry entry points.
        positions: Those of the sources of each `to_iter_dataset` among them.
        used: Whatever has a position, once for each time that it is read.
    """

    def __init__(self, plan: Plan, reading: ReaderOptions, *, is_repeated: bool = False) -> None:
        self.rereads: dict[Stage, str] = {}
        self.placed: set[Stage] = set()
        self.used: list[Any] = []
        self._reading, self._is_repeated, self._keeps_its_place = reading, is_repeated, False
        self.positions: dict[Stage, list[keyed.SourcePosition]] = {}
        stages = [stage for stage in plan.top.below(sliced_only=True) if not stage.is_indexed]
        self._repeats = [stage for stage in stages if stage.kind == "RepeatIterDataset"]
        if reading.source == "unrepeatable":
            raise Unsupported("Its stream gives other records each time.")
        for stage in stages:
            if stage.row is READER:
                self._cover_reader(stage)
            elif stage.is_hugging_face and stage.kind:
                self._cover_hugging_face(stage)
            elif not (stage.kind or stage.inputs or stage.is_interleave):
                if reading.trial:
                    self._must_reread(stage, reading.trial)
            elif not stage.row.passes_bookmarks:
                raise Unsupported(f"The stage {stage.name} is not known to pass bookmarks on.")
            elif stage.kind == "PackAndBatchOperation":
                self._cover_packer(stage)
        if len(set(map(id, self.used))) < len(self.used):
            raise Unsupported(SHARED)

    @property
    def has_bookmarks(self) -> bool:
        return bool(self.placed or self._keeps_its_place)

    def is_repeated(self, stage: Stage) -> bool:
        return self._is_repeated or any(stage in epochs.below() for epochs in self._repeats)

    def _must_reread(self, stage: Stage, why: str) -> None:
        if self.is_repeated(stage):
            raise Unsupported(f"{why} And RepeatIterDataset does not rewind it.")
        self.rereads[stage] = why

    def _cover_reader(self, reader: Stage) -> None:
        found = [source for source in sources_of(reader) if streams(source, self._reading)]
        if not found:
            return
        if reader.threads > 1:
            raise Unsupported(
                f"{found[0].name} is read on {reader.threads} threads, in no fixed order; "
                "use ReadOptions(num_threads=1)."
            )
        self.used += [source.reader for source in found]
        try:
            positions = _positions(reader, found)
        except Unsupported as reason:
            self._must_reread(reader, str(reason))
            return
        if self._is_repeated:
            raise Unsupported("RepeatIterDataset does not rewind the streams of an interleave.")
        _check_repeats(reader, self._repeats)
        self.positions[reader] = positions
        self.placed.add(reader)
        if not self.is_repeated(reader):
            self.rereads[reader] = ""

    def _cover_hugging_face(self, stage: Stage) -> None:
        from resilient_loader.pipelines.sources import hf_source

        rows = stage.contents
        if not hugging_face.is_dataset(rows) and not hasattr(rows, "shard"):
            # grain's own state is enough, if it passes the trial.
            self.used += [rows] * offers_position(rows)
            if self._reading.trial:
                self._must_reread(stage, self._reading.trial)
            else:
                self._keeps_its_place |= offers_position(rows)
            return
        self.used += hugging_face.walk(rows) or [rows]
        if self.is_repeated(stage) and hugging_face.is_dataset(rows):
            hf_source.check_unread(rows)
        try:
            hf_stages.stages_of(rows)
        except Unsupported as reason:
            if hugging_face.is_dataset(rows):
                self.rereads[stage] = str(reason)
            else:
                self._must_reread(stage, str(reason))
            return
        self.placed.add(stage)
        self.rereads[stage] = ""

    def _cover_packer(self, stage: Stage) -> None:
        (below,) = stage.inputs
        while below.row.is_stateless:
            (below,) = below.inputs
        if below.row is not READER:
            raise Unsupported(f"{stage.name} follows {below.name}, which regroups records.")
        self.placed.add(below)


SHARED = "Two parts of the pipeline read the same stream, and share its position."


def _check_repeats(reader: Stage, repeats: list[Stage]) -> None:
    """grain's `repeat` does not rewind such a source, so reading ahead changes the next epoch."""
    for stage in (stage for epochs in repeats for stage in epochs.inputs[0].below()):
        if stage.row.holds_back and stage is not reader and reader in stage.below():
            raise Unsupported(
                f"{stage.name} lies between a stream and RepeatIterDataset, which does not rewind "
                "the stream; repeat the stream once, before that stage."
            )


def _positions(reader: Stage, sources: list[Source]) -> list[keyed.SourcePosition]:
    for source in sources:
        if not offers_position(source.reader):
            raise Unsupported(f"{source.name} has no state_dict and load_state_dict.")
    for stage in reader.below():
        if stage.inputs and not stage.row.passes_bookmarks:
            raise Unsupported(f"The stage {stage.name} is not known to pass bookmarks on.")
    return [
        (MaxTextPosition if hugging_face.is_maxtexts(s.reader) else keyed.SourcePosition)(s.reader)
        for s in sources
    ]
