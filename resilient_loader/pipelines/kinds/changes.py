"""What differs between a state's pipeline and this one, in the user's terms."""

import collections
import re
from typing import NamedTuple

from resilient_loader.core.positions import MixturePhase
from resilient_loader.errors import StateError
from resilient_loader.pipelines.plan.identity import Identity, has_only_gained, part_and_name
from resilient_loader.state.mixtures import is_within, mixtures_in, path_of, shares
from resilient_loader.state.parsing import brief, nodes
from resilient_loader.state.records import SavedPipeline, State

_EXCERPT, _MOST_CHANGES = 500, 12
# What these facts are called if the order of the sources' records is the same.
_ABOVE_SOURCES = {"seed": "stage_seed", "given_seed": "stage_seed", "window_size": "buffer_size"}
_OF_A_LIST = ("stream_files", "stream_folders", "records")
_LABELS = {
    "records": "dataset length",
    **dict.fromkeys(("batch_size", "indexed_batch_size", "counted_batch_size"), "batch size"),
    "packing_bins": "count of packing bins",
    **dict.fromkeys(("given_seed", "stage_seed"), "seed"),
    "stages": "list of buffers and counting maps",
    "cycle_length": "cycle length",
    "fixed_stages": "list of repeats, limits and other stages",
    "fan_out": "max_fan_out",
    "stream_seed": "Hugging Face seed or epoch",
    "stream_stages": "Hugging Face stream",
    "weights": "mixture",
    **dict.fromkeys(("stream_files", "appended_files"), "list of files"),
    "record_counts": "count of records in each file",
    "record_files": "list of files",
    "stream_folders": "list of folders",
    **dict.fromkeys(("window_size", "buffer_size"), "window size"),
    "row_length": "packed length",
    "names": "list of sources",
    "slices": "shard",
    "epochs": "count of epochs",
    "fixed_epochs": "count of epochs beneath a shuffle, a repeat or a short batch",
    "batched_records": "count of records",
}


class Fact(NamedTuple):
    """A fact's saved and present values. `part` is the path of a mixture's source, or ""."""

    name: str
    then: str
    now: str
    part: str = ""

    @property
    def label(self) -> str:
        return _LABELS.get(self.name, self.name)

    def __str__(self) -> str:
        name, then, now, part = self
        where = f"for source {part!r}, " if part else ""
        if name.endswith("_files") and "#" not in then + now:
            old, new = (collections.Counter(filter(None, t.split(", "))) for t in (then, now))
            parts = [
                f"{verb} {brief(list(names))}"
                for verb, names in (("has gained", new - old), ("has lost", old - new))
                if names
            ]
            return f"{where}its {self.label} {' and '.join(parts) or 'is in another order'}"
        return (
            f"{where}its {self.label} is {_excerpt(then, now)}, and here it is "
            f"{_excerpt(now, then)}"
        )


class Changes(NamedTuple):
    """The differences between two pipelines.

    Attributes:
        mixtures: The old and the new shares of those that can change, and have.
        added, removed: The paths of sources.
    """

    facts: list[Fact]
    mixtures: tuple[Fact, ...] = ()
    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return any(map(len, self))

    def __str__(self) -> str:
        moved = (("added", self.added), ("removed", self.removed))
        words = [f"the source {path!r} is {verb}" for verb, paths in moved for path in paths]
        for _, then, now, part in self.mixtures:
            mixture = f"the mixture in {part!r}" if part else "the mixture"
            words.append(f"{mixture} was {_excerpt(then, now)}, and is now {_excerpt(now, then)}")
        # Counts say nothing that the files' names do not, and a new stage brings its seed.
        listed = {fact.part for fact in self.facts if fact.name in ("stream_files", "record_files")}
        said = {(part, name) for part in listed for name in ("records", "record_counts")}
        said |= {(fact.part, "stage_seed") for fact in self.facts if fact.name == "stages"}
        words += [str(fact) for fact in self.facts if (fact.part, fact.name) not in said]
        return "; ".join(words[:_MOST_CHANGES]) + "; and more" * (len(words) > _MOST_CHANGES)


def between(saved: SavedPipeline, own: Identity) -> Changes:
    if saved.version < 3:
        facts = own.first_facts if saved.version == 1 else own.whole_facts
        found = [Fact(n, saved.facts[n], now) for n, now in facts.items() if n in saved.facts]
        return Changes(_differing([one for fact in found for one in _by_role(fact, own)]))
    phases = saved.spec.phases or (MixturePhase(),)
    old, new = phases[-1].weights, own.weights
    added, removed = _sources_only_in(new, old), _sources_only_in(old, new)
    had = {
        path_of(path, n) for phase in phases for path, names in phase.weights.items() for n in names
    }
    apart = {*removed, *(path for path in added if path not in had)}
    known = {path: weights for phase in phases for path, weights in phase.weights.items()}
    for path in sorted((new.keys() - known.keys()) | (old.keys() - new.keys())):
        if not is_within(path, apart):
            raise StateError(
                f"the state is of another pipeline: only one of the two has a mixture "
                f"{f'within {path!r} ' if path else ''}that can change. Restore it into the stages "
                "that saved it. A run that may gain sources can begin as a mixture of one"
            )
    then, found = phases[-1].facts | saved.facts, []
    for key in then | own.facts:
        part, name = part_and_name(key)
        is_absent = key in phases[-1].facts and not is_within(part, set(added))
        if name in saved.facts and name in own.facts and not (is_absent or is_within(part, apart)):
            found.append(Fact(name, then.get(key, ""), own.facts.get(key, ""), part))
    found = [fact for fact in found if fact.name != "shard" or "slices" not in own.facts]
    # A source that was removed in format 3 has no such fact.
    found = [fact for fact in found if fact.name != "stream_stages" or fact.then]
    reweighted = tuple(
        Fact("weights", shares(known[path]), shares(weights), path)
        for path, weights in new.items()
        if known.get(path, weights) != weights
    )
    found = _with_appended_files(found, own)
    if "order" in saved.facts and "order" in own.facts:
        reordered = {f.part for f in found if f.name == "order" and f.then != f.now}
        found = [
            f if f.part in reordered else f._replace(name=_ABOVE_SOURCES.get(f.name, f.name))
            for f in _differing(found)
            if f.name != "order"
        ]
    return Changes(_differing(found), reweighted, added, removed)


def _with_appended_files(facts: list[Fact], own: Identity) -> list[Fact]:
    """One fact in place of all that files at the end of a list change."""
    then = {(fact.part, fact.name): fact.then for fact in facts}
    grown = {
        part
        for part, paths in own.open_lists.items()
        if paths
        and (part, "stream_files") in then
        and has_only_gained(
            paths, then[part, "stream_files"], then.get((part, "stream_folders"), "")
        )
    }
    return [
        fact._replace(name="appended_files") if is_grown else fact
        for fact in facts
        if not (is_grown := fact.part in grown and fact.name in _OF_A_LIST)
        or fact.name == "stream_files"
    ]


def of_names(state: State, own: Identity) -> list[Fact]:
    """Changes in the sources' names, for a state with no phases: grain's part has them."""
    lane = next((node for node in nodes(state) if "stop" in node), None)
    return [
        Fact("names", ", ".join(sorted(node["parents"])), ", ".join(own.weights[path]), path)
        for path, node in mixtures_in(lane)
        if isinstance(node["parents"], dict)
        and path in own.weights
        and node["parents"].keys() != own.weights[path].keys()
    ]


def _sources_only_in(
    one: dict[str, dict[str, int]], other: dict[str, dict[str, int]]
) -> tuple[str, ...]:
    found: list[str] = []
    for path in (path for path in one if path in other and one[path].keys() != other[path].keys()):
        if any(list(own[path]) == list(map(str, range(len(own[path])))) for own in (one, other)):
            raise StateError(
                "the state is of a mixture of other sources, and they have no names. Restore it "
                "with the list that it was saved with; its weights may change. To add or remove a "
                "source, a run must give IterDataset.mix dicts from its start"
            )
        found += [path_of(path, name) for name in one[path] if name not in other[path]]
    return tuple(found)


def _by_role(fact: Fact, own: Identity) -> list[Fact]:
    """Earlier formats have one list of all batch sizes and packing bins."""
    if fact.name != "batch_size":
        return [fact]
    old, new = fact.then.split(", "), fact.now.split(", ")
    if not len(old) == len(new) == len(own.size_roles):
        return [fact._replace(name="counted_batch_size") if own.size_roles else fact]
    return list(map(Fact, own.size_roles, old, new))


def _differing(facts: list[Fact]) -> list[Fact]:
    found = [fact for fact in facts if fact.then != fact.now]
    # grain derives the other seeds from a given one, and the user has never seen them.
    given = {fact.part for fact in found if fact.name == "given_seed"}
    return [
        f
        for f in found
        if f.name != "seed" or not any(is_within(f.part, {p}) or not p for p in given)
    ]


def _excerpt(text: str, other: str) -> str:
    """The part of a long text in which it first differs from `other`."""
    if re.fullmatch(r"[\d of]+(, [\d of]+)+", text):  # one value for each stage
        text, other = f"[{text}]", f"[{other}]"
    differs = (i for i, pair in enumerate(zip(text, other, strict=False)) if pair[0] != pair[1])
    start = max(next(differs, min(len(text), len(other))) - _EXCERPT // 2, 0)
    shown = text[start : start + _EXCERPT] or "not set"
    return "..." * (start > 0) + shown + "..." * (start + _EXCERPT < len(text))
