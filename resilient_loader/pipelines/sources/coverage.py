"""Decides whether a lane can have bookmarks, and changes it only if all of it can."""

import functools
import math
from collections.abc import Callable
from typing import Any

from resilient_loader.pipelines.sources import hf_stages, keyed, packer, repeat
from resilient_loader.pipelines.sources.bookmarks import Bookmarks
from resilient_loader.pipelines.sources.maxtext_source import MaxTextPosition
from resilient_loader.pipelines.sources.places import Unsupported
from resilient_loader.pipelines.stages import hugging_face
from resilient_loader.pipelines.stages.plan import Plan, Stage, offers_position, sources_of
from resilient_loader.pipelines.stages.table import READER


def attach(plan: Plan, *, indexed: bool) -> Bookmarks:
    """Give bookmarks to a worker's own, sliced `IterDataset`, which is changed in place if so.

    Args:
        indexed: Whether all sources that are read by key are known to honour it.
    """
    marks = Bookmarks()
    try:
        changes = _changes(plan, indexed, marks)
    except Unsupported as reason:
        return Bookmarks(str(reason))
    for change in changes:
        change()
    return marks


def _keeps_its_own_position(rows: Any) -> bool:
    """Whether grain's own state of `HFIterDataset(rows)` is enough.

    It is not for a Hugging Face dataset, nor for anything else that a restore may `shard` again.
    """
    return offers_position(rows) and not hasattr(rows, "shard")


def _changes(plan: Plan, indexed: bool, marks: Bookmarks) -> list[Callable[[], None]]:
    changes: list[Callable[[], None]] = []
    used: list[Any] = []  # Whatever has a position, once for each time that it is read.
    placed: set[Stage] = set()  # The stages whose record numbers carry anchors.
    stages = [stage for stage in plan.top.below(sliced_only=True) if not stage.is_indexed]
    repeats = [stage for stage in stages if stage.kind == "RepeatIterDataset"]
    for stage in stages:
        _check_passes_bookmarks(stage)
        if stage.row is READER and not indexed:
            if positions := _positions(stage):
                _check_repeats(stage, repeats)
                used += [position.source for position in positions]
                size = math.prod(s.batching[0] for s in stage.below() if s.row.gives == "batches")
                changes.append(functools.partial(keyed.install, stage.node, positions, size, marks))
                placed.add(stage)
        elif stage.is_hugging_face and _keeps_its_own_position(stage.contents):
            used.append(stage.contents)
        elif stage.is_hugging_face:
            from resilient_loader.pipelines.sources import hf_source

            used += hf_stages.stages_of(stage.contents)
            if repeats:
                hf_source.check_unread(stage.contents)
            changes.append(functools.partial(hf_source.install, stage.node))
            placed.add(stage)
        elif stage.kind == "PackAndBatchOperation":
            (below,) = stage.inputs
            while below.row.is_stateless:
                (below,) = below.inputs
            if below.row is not READER:
                raise Unsupported(f"{stage.name} follows {below.name}, which regroups records.")
            changes.append(functools.partial(packer.install, stage.node))
            placed.add(below)
    if not changes and not used:
        raise Unsupported("The pipeline reads no stream, so it needs no bookmark.")
    if len(set(map(id, used))) < len(used):
        raise Unsupported("Two parts of the pipeline read the same stream, and share its position.")
    marks.streams = len(placed)
    return changes + [functools.partial(repeat.install, stage.node) for stage in repeats]


def _check_passes_bookmarks(stage: Stage) -> None:
    if not stage.row.passes_bookmarks:
        raise Unsupported(f"The stage {stage.name} is not known to pass bookmarks on.")


def _check_repeats(reader: Stage, repeats: list[Stage]) -> None:
    """grain's `repeat` does not rewind such a source, so reading ahead changes the next epoch."""
    for stage in (stage for epochs in repeats for stage in epochs.inputs[0].below()):
        if stage.row.holds_back and stage is not reader and reader in stage.below():
            raise Unsupported(
                f"{stage.name} lies between a stream and RepeatIterDataset, which does not rewind "
                "the stream; repeat the stream once, before that stage."
            )


def _positions(reader: Stage) -> list[keyed.SourcePosition]:
    positions = []
    for source in sources_of(reader):
        if offers_position(source.reader):
            if reader.threads > 1:
                raise Unsupported(
                    f"{source.name} is read on {reader.threads} threads, in no fixed order; "
                    "use ReadOptions(num_threads=1)."
                )
            is_maxtexts = hugging_face.is_maxtexts(source.reader)
            kind = MaxTextPosition if is_maxtexts else keyed.SourcePosition
            positions.append(kind(source.reader))
        elif source.verdict != "indexed":
            raise Unsupported(f"{source.name} has no state_dict and load_state_dict.")
    for stage in reader.below():
        if stage.inputs:
            _check_passes_bookmarks(stage)
    return positions
