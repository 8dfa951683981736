"""Turns a saved state into a pipeline's position, or says why it is not this pipeline's."""

import collections
import copy
import logging
import re
from typing import Any, Protocol

import cloudpickle

from resilient_loader.core.positions import (
    LanePosition,
    LaneSpec,
    PipelinePosition,
    StateWriter,
    distinct_skips,
    records_by_source,
)
from resilient_loader.errors import StateError
from resilient_loader.pipelines.kinds.formats import Format, Interleave, Lanes
from resilient_loader.state import tallies
from resilient_loader.state.checksum import check_seal
from resilient_loader.state.parsing import KEY, brief
from resilient_loader.state.records import SavedPipeline, State

_logger = logging.getLogger("resilient_loader")
_EXCERPT = 500
_FACT_NAMES = {
    "records": "dataset length",
    "batch_size": "batch size",
    "given_seed": "seed",
    "stream_seed": "Hugging Face seed or epoch",
    "weights": "mixture",
    "stream_files": "list of files",
    "record_files": "list of files",
    "stream_folders": "list of folders",
    "window_size": "window size",
    "row_length": "packed length",
}
_Fact = tuple[str, str, str]


class Target(StateWriter, Protocol):
    """The pipeline that a state is restored into. `BaseAdapter` describes these."""

    spec: LaneSpec
    facts: dict[str, str]
    first_facts: dict[str, str] | None
    free_batch_sizes: list[bool] | None
    cut: str
    any_worker_count: bool
    later_stages: Any

    def format(self, name: str) -> Format | None: ...

    def recognise(self, state: State) -> str: ...


def restore(adapter: Target, state: State, *, allow_changes: bool) -> PipelinePosition:
    for name, value in state.items():
        if name != KEY and isinstance(value, dict) and {"checksum", "kind", "layout"} <= set(value):
            raise StateError(f"the state is damaged: its key {brief(name)} should be {KEY!r}")
    saved = SavedPipeline.read(state) if KEY in state else None
    plain = state if saved is None else saved.grain
    layout = adapter.recognise(plain) if saved is None else saved.spec.layout
    if (form := adapter.format(layout)) is None:
        raise StateError(
            f"the state is of another kind of pipeline: its layout is {brief(layout)}, and this "
            f"pipeline's is {adapter.spec.layout!r}. Restore it into the pipeline that saved "
            "it; or, if both give the same batches, call skip(step) on a new iterator"
        )
    changed = _changed(_facts(adapter, saved) if saved else []) or _changed(form.facts(plain))
    changes = "; ".join(map(_in_words, changed))
    for fact in changed:
        if way_on := _why_not_carried_over(adapter, saved, fact):
            raise StateError(
                f"the state is of another pipeline: {changes}. To go on would repeat or lose "
                f"records, so restore it with the {way_on} that it was saved with"
            )
    if changes and not allow_changes:
        raise StateError(
            f"the state is of another pipeline: {changes}. To go on from its position all the "
            "same, pass allow_changed_pipeline=True to ResilientLoader"
        )
    lanes = form.read(plain, strict=not allow_changes)
    if saved is None:
        return _of_plain(adapter, form, lanes, step=0)
    position = _of_ours(adapter, form, lanes, saved, check=not allow_changes)
    check_seal(state)
    if changes:
        is_harmless = all(name == "batch_size" for name, _, _ in changed)
        harm = "" if is_harmless else ", so records may be repeated or passed over"
        _logger.warning(f"restoring into a changed pipeline, unchecked{harm}: {changes}")
    if changes or saved.cut != adapter.cut:
        if isinstance(form, Interleave):
            lanes = lanes._replace(spec=saved.spec)
        return _with_counts(_of_plain(adapter, form, lanes, step=saved.step), saved)
    if _takes_configured_count(adapter, form, saved):
        return _recut(adapter, saved, position)
    return position


def _facts(adapter: Target, saved: SavedPipeline) -> list[_Fact]:
    own = adapter.first_facts if saved.version == 1 and adapter.first_facts else adapter.facts
    facts = {name: (saved.facts[name], now) for name, now in own.items() if name in saved.facts}
    if len(set(facts.get("given_seed", ()))) > 1:
        facts.pop("seed", None)  # grain derives these from it, and the user has never seen them
    if saved.spec.layout == Interleave.name and adapter.spec.lanes > 1 and saved.spec.workers > 1:
        facts["sequential_slice"] = str(saved.spec.sequential), str(adapter.spec.sequential)
    return [(name, *pair) for name, pair in facts.items()]


def _changed(facts: list[_Fact]) -> list[_Fact]:
    return [(name, then, now) for name, then, now in facts if then != now]


def _why_not_carried_over(adapter: Target, saved: SavedPipeline | None, fact: _Fact) -> str:
    """The name of what must not change, even with `allow_changed_pipeline`; otherwise ""."""
    name, then, now = fact
    counts_batches = saved and any(lane.needs_forward or lane.bookmark for lane in saved.lanes)
    if counts_batches and name in ("batch_size", "window_size", "row_length"):
        return _FACT_NAMES[name]
    if name == "batch_size" and (free := adapter.free_batch_sizes) is not None:
        old, new = then.split(", "), now.split(", ")
        kept = zip(old, new, free, strict=False)
        is_carried = len(old) == len(new) and all(a == b or may for a, b, may in kept)
        return "" if is_carried else "batch size"
    return {"weights": "weights and sources", "stream_files": "files"}.get(name, "")


def _in_words(fact: _Fact) -> str:
    name, then, now = fact
    label = _FACT_NAMES.get(name, name)
    if name.endswith("_files") and "#" not in then + now:
        old, new = (collections.Counter(filter(None, text.split(", "))) for text in (then, now))
        parts = [
            f"{verb} {brief(list(names))}"
            for verb, names in (("has gained", new - old), ("has lost", old - new))
            if names
        ]
        return f"its {label} {' and '.join(parts) or 'is in another order'}"
    return f"its {label} is {_excerpt(then, now)}, and here it is {_excerpt(now, then)}"


def _excerpt(text: str, other: str) -> str:
    """Of a long text, the part in which it first differs from `other`."""
    if re.fullmatch(r"[\d of]+(, [\d of]+)+", text):  # one value for each stage
        text, other = f"[{text}]", f"[{other}]"
    differs = (i for i, pair in enumerate(zip(text, other, strict=False)) if pair[0] != pair[1])
    start = max(next(differs, min(len(text), len(other))) - _EXCERPT // 2, 0)
    shown = text[start : start + _EXCERPT] or "not set"
    return "..." * (start > 0) + shown + "..." * (start + _EXCERPT < len(text))


def _of_ours(
    adapter: Target, form: Format, lanes: Lanes, saved: SavedPipeline, *, check: bool
) -> PipelinePosition:
    states = lanes.states if form.holds_lanes else [None] * saved.spec.lanes
    if len(states) != saved.spec.lanes:
        raise StateError(
            f"the state has {len(states)} workers, but its {KEY!r} key gives {saved.spec.lanes}"
        )
    unchecked = check and not form.check(lanes)
    positions = tuple(
        lane._replace(
            state=lane.state or cloudpickle.dumps(_with_tallies(state or {}, lane)),
            unchecked_shape=unchecked,
        )
        if lane.batches or lane.origin
        else lane._replace(state=b"")
        for lane, state in zip(saved.lanes, states, strict=True)
    )
    skips = distinct_skips(positions)
    return PipelinePosition(adapter, saved.spec, saved.turn, positions, saved.step, skips)


def _with_tallies(state: State, lane: LanePosition) -> State:
    return tallies.put_back(copy.deepcopy(state), lane.tallies) if lane.tallies else state


def _of_plain(adapter: Target, form: Format, lanes: Lanes, *, step: int) -> PipelinePosition:
    unchecked, positions = not form.check(lanes), []
    for state, exhausted in zip(lanes.states, lanes.ended, strict=True):
        # grain computes its step-0 state on the unsliced pipeline, and cannot always restore it.
        pickled = b"" if state is None or form.is_start(state) else cloudpickle.dumps(state)
        # Once a later stage has rewound it, grain goes on marking every worker as exhausted. A
        # lane that really has ended finds that out again at its turn.
        ended = exhausted and adapter.later_stages is None
        positions.append(
            LanePosition(state=pickled, origin=pickled, ended=ended, unchecked_shape=unchecked)
        )
    return PipelinePosition(adapter, lanes.spec, lanes.turn, tuple(positions), step)


def _takes_configured_count(adapter: Target, form: Format, saved: SavedPipeline) -> bool:
    """Whether the state is one index in effect, from which any number of lanes can be cut."""
    return (
        adapter.any_worker_count
        and saved.spec.lanes != adapter.spec.lanes
        and not isinstance(form, Interleave)
        and not any(lane.needs_forward or lane.bookmark for lane in saved.lanes)
    )


def _recut(adapter: Target, saved: SavedPipeline, position: PipelinePosition) -> PipelinePosition:
    form = adapter.format(adapter.spec.layout)
    assert form is not None
    cut = _of_plain(adapter, form, form.read(saved.grain, strict=True), step=saved.step)
    # Places are those of the old lanes, so records are now left out by their keys, or found again.
    skips = tuple(skip._replace(place=-1) for skip in position.skips)
    return _with_counts(
        cut._replace(lanes=tuple(lane._replace(skipped=skips) for lane in cut.lanes), skips=skips),
        saved,
    )


def _with_counts(position: PipelinePosition, saved: SavedPipeline) -> PipelinePosition:
    """For lanes that were cut anew. The first takes over what the old ones had counted."""
    totals = [*records_by_source(saved.sources, saved.lanes).values()]
    if len(totals) != len(position.writer.source_names) or not any(totals):
        return position
    counts = [tuple(totals), *[(0,) * len(totals)] * (len(position.lanes) - 1)]
    pairs = zip(position.lanes, counts, strict=True)
    return position._replace(lanes=tuple(lane._replace(counts=own) for lane, own in pairs))
