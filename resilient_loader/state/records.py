"""Our additions to a state, as typed records. No other module writes them.

A pipeline's state is grain's, with `KEY` added to the node that describes the lanes. A joined state
has the sole key `KEY`: its kind is "shards" for a factory, whose data shards any host can run, and
"hosts" for ready pipelines, each of which belongs to one host.

In every kind, `step` counts the batches since the start, or since a state of plain grain's. A
pipeline's keys are the fields of `SavedPipeline`, `LaneSpec` and `LanePosition`, with these notes:

    layout       "loader" (a `DataLoader`), "interleave" (workers), "bare" (none), "counter" (a
                 `MapDataset` on workers) or "elastic". A `DataLoader` with a FlatMap is a dataset.
    turn         The lane that is read next.
    pipeline     The facts. In a mixture they begin with the source's path, as in "web: records".
                 A list of over 2,000 characters is a count and a digest. In format 1 they are of
                 when the loader was built, not of when the pass began.
    phases       JSON text, as are `sources` and `divided`, which keeps their order.
    later_doubt  Only with stages after `mp_prefetch`: the hidden state that one has, or "".
    padded       Only with `uneven="pad"`: the fields of `Padding`.
"""

import dataclasses
import json
import pickle
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, cast, get_args

from resilient_loader.core.positions import (
    OWN_FILE,
    UNKNOWN_STATE,
    LanePosition,
    LaneSpec,
    MixturePhase,
    Skip,
    SourceKind,
    SourceTotal,
    Start,
    UnsavedState,
)
from resilient_loader.errors import StateError
from resilient_loader.state import lossless, marks, upgrade
from resilient_loader.state.checksum import check_seal, seal
from resilient_loader.state.delivered import KeySet, Texts
from resilient_loader.state.mixtures import mixtures_in, numbers, read_phases
from resilient_loader.state.parsing import (
    CYCLE_KEY,
    KEY,
    VERSION,
    brief,
    count,
    expect,
    extras,
    field,
    nodes,
    our_node,
    parse,
    to_json,
)
from resilient_loader.transport.classes import dumps_state

State = dict[str, Any]
MAX_WORKERS = 4096
MAX_SHARDS = 1 << 20  # far above any real count, so that a damaged state cannot ask for billions
_SCALARS = {
    **dict.fromkeys(("fingerprint", "history", "source", "bookmark", "rereads"), str),
    **dict.fromkeys(("ended", "forward", "inexact", "bookmarks_failed", "has_dropped"), bool),
}
_AS_JSON: dict[str, Callable[[Any], Any]] = {
    "skipped": lambda skips: tuple(Skip(*skip) for skip in skips),
    "counts": lambda counts: tuple(map(int, counts)),
    "marks": lambda pairs: tuple((int(node), mark) for node, mark in pairs),
    "totals": lambda own: {n: _read_total(*total) for n, total in own.items()},
    "counted": numbers,
    "trails": lambda trails: {name: (int(n), int(digest)) for name, (n, digest) in trails.items()},
    "read_to": numbers,
    **dict.fromkeys(("first_records", "samples"), lambda own: {n: field(own, n, str) for n in own}),
}
_T = TypeVar("_T")


class Shard(NamedTuple):
    """One of `total` parts of a dataset. States write it as "0 of 2"."""

    number: int
    total: int

    def __str__(self) -> str:
        return f"{self.number} of {self.total}"

    @classmethod
    def read(cls, label: object) -> "Shard | None":
        found = re.fullmatch(r"(\d{1,9}) of (\d{1,9})", str(label))
        return cls(int(found[1]), int(found[2])) if found else None


class Padding(NamedTuple):
    """How many blank batches followed a ready pipeline's last, and the rows of each batch."""

    steps: int = 0
    rows: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class SavedPipeline:
    """The node of a state that describes one pipeline's lanes.

    Attributes:
        grain: grain's own part of the node.
        cut: What the lanes depend on and grain's part does not, such as an elastic batch size.
        facts: What identifies the pipeline.
        lanes: Their `state` is empty wherever grain's part holds it.
        sources: Their names, in the order of each lane's counts.
    """

    grain: State
    spec: LaneSpec
    step: int
    turn: int
    cut: str
    facts: dict[str, str]
    lanes: tuple[LanePosition, ...]
    sources: list[str]
    version: int = VERSION

    @classmethod
    def read(cls, node: State) -> "SavedPipeline":
        """The caller checks the checksum last, since any other error says more."""
        ours = upgrade.our_key(node)
        if (kind := field(ours, "kind", str)) != "lanes":
            raise StateError(f"the state is of kind {brief(kind)}, and this pipeline's is 'lanes'")
        spec = LaneSpec(
            field(ours, "layout", str),
            count(ours, "workers", most=MAX_WORKERS),
            field(ours, "sequential", bool),
            count(ours, "base"),
            tuple(_read_names(ours, "divided")),
            read_phases(field(ours, "phases", str)),
            count(ours, "offset"),
        )
        lanes, facts = field(ours, "lanes", list), field(ours, "pipeline", dict)
        if len(lanes) != spec.lanes:
            raise StateError(
                f"the state has {len(lanes)} workers, but its {KEY!r} key gives "
                f"{spec.lanes} workers"
            )
        return cls(
            grain={name: value for name, value in node.items() if name != KEY},
            spec=spec,
            step=count(ours, "step"),
            turn=count(ours, "turn", most=spec.lanes - 1),
            cut=field(ours, "cut", str),
            facts={name: field(facts, name, str) for name in facts},
            lanes=tuple(map(_read_lane, lanes)),
            sources=_read_names(ours, "sources"),
            version=count(ours, "version"),
        )

    def write(self, lanes: list[State]) -> State:
        """The node as a state. `lanes` are its own, as a `LaneWriter` gives them."""
        ours = {
            "version": VERSION,
            "kind": "lanes",
            **self.spec._asdict(),
            "divided": json.dumps(self.spec.divided),
            "phases": json.dumps([phase._asdict() for phase in self.spec.phases]),
            "step": self.step,
            "turn": self.turn,
            "cut": self.cut,
            "pipeline": dict(self.facts),
            "sources": json.dumps(self.sources),
            "lanes": lanes,
        }
        return seal({**self.grain, KEY: ours}, is_new=True)


def _read_names(ours: State, key: str) -> list[str]:
    try:
        names = json.loads(field(ours, key, str))
    except (ValueError, RecursionError) as error:
        raise StateError(f"{key!r} in the state is damaged: {error}") from None
    return [expect(f"a name in {key!r}", name, str) for name in expect(repr(key), names, list)]


class LaneWriter:
    """Writes one lane's positions. It keeps the last, since a step moves only one of the lanes."""

    def __init__(self) -> None:
        self._texts = Texts()
        self._last: tuple[LanePosition | None, bytes, State] = None, b"", {}

    def write(self, position: LanePosition, grain_holds_it: bool) -> tuple[Any, State]:
        """grain's state of the lane, or None at its start, and our own entry for it."""
        last, pickled, ours = self._last
        if last is position:
            state = pickle.loads(pickled)
        else:
            state = pickle.loads(position.state) if position.state else None
            lane = position._replace(delivered=(self._texts.of(position.delivered, state),))
            if grain_holds_it:
                lane = lane._replace(state=b"", marks=marks.take_out(state))
            self._last = position, dumps_state(state), (ours := _write_lane(lane))
        return state, {**ours, "start": {**ours["start"]}}


def _write_lane(lane: LanePosition) -> State:
    """A lane's position in strings and numbers, so that each step's state has one structure.

    The keys are fields of `LanePosition` and of `Start`. Lists and dicts are JSON text. So are
    grain's states, in which tuples, bytes, arrays and dicts with other keys are objects with the
    keys "resilient_loader/type" and "value"; "?" is a state that cannot be written so. Besides:

    state: It is "" but for the layouts "counter" and "elastic".
    fingerprint, milestones: After a "+" comes a digest of leaves that NumPy cannot read, or "?" if
        nothing can.
    state_bookmark: "=" if it is `bookmark`.
    delivered, left_out: As `KeySet.text` writes them.
    """
    unsaved = lane.unsaved or UnsavedState("")
    shares_bookmark = lane.bookmark == lane.state_bookmark != ""
    start, samples = lane.start._asdict(), lane.samples.items()
    lane = lane._replace(samples={n: text for n, text in samples if not n.startswith(OWN_FILE)})
    return {
        **{name: getattr(lane, name) for name in _SCALARS},
        **{name: _as_json(getattr(lane, name)) for name in _AS_JSON},
        "batches": lane.batches,
        "packed_positions": lane.packed_positions,
        "state": _as_text(lane.state),
        "before": _as_text(lane.before),
        "start": start | {"state": _as_text(start["state"]), "phases": _as_json(start["phases"])},
        "milestones": " ".join(lane.milestones),
        "state_bookmark": "=" if shares_bookmark else lane.state_bookmark,
        "doubt": unsaved.reason,
        "doubt_is_generator": unsaved.is_generator,
        "doubt_is_unseeded": unsaved.is_unseeded,
        "delivered": "".join(cast(tuple[str, ...], lane.delivered)),
    }


def _read_lane(saved: Any) -> LanePosition:
    saved = expect("a lane", saved, dict)
    known: State = {name: field(saved, name, kind) for name, kind in _SCALARS.items()}
    if known["source"] not in get_args(SourceKind):
        raise StateError(
            f"'source' in the state is {brief(known['source'])}, which is no kind of source"
        )
    try:
        known |= {
            name: read(json.loads(field(saved, name, str))) for name, read in _AS_JSON.items()
        }
        known |= {name: _from_text(field(saved, name, str)) for name in ("state", "before")}
        start = _read_start(field(saved, "start", dict))
    except StateError:
        raise
    except (TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise StateError(f"a lane in the state is damaged: {error}") from None
    state_bookmark, delivered = field(saved, "state_bookmark", str), field(saved, "delivered", str)
    kind = (field(saved, f"doubt_is_{name}", bool) for name in ("generator", "unseeded"))
    unsaved = UnsavedState(field(saved, "doubt", str), *kind)
    return LanePosition(
        batches=count(saved, "batches", start.batches),
        packed_positions=count(saved, "packed_positions"),
        start=start,
        milestones=tuple(field(saved, "milestones", str).split()),
        state_bookmark=known["bookmark"] if state_bookmark == "=" else state_bookmark,
        unsaved=unsaved if unsaved.reason else None,
        delivered=(delivered,) * bool(delivered),
        **known,
    )


def _read_total(delivered: Any, tokens: Any, epochs: Any) -> SourceTotal:
    return SourceTotal(int(delivered), int(tokens), None if epochs is None else float(epochs))


def _read_start(saved: State) -> Start:
    phases = json.loads(field(saved, "phases", str)).items()
    return Start(
        count(saved, "batches"),
        _from_text(field(saved, "state", str)),
        field(saved, "bookmark", str),
        field(saved, "is_ours", bool),
        field(saved, "empties_buffers", bool),
        field(saved, "left_out", str),
        {path: [(int(index), numbers(weights)) for index, weights in own] for path, own in phases},
    )


def _as_json(value: Any) -> str:
    return json.dumps(value) if value else "{}" if isinstance(value, Mapping) else "[]"


def _as_text(pickled: bytes) -> str:
    if pickled in (b"", UNKNOWN_STATE):
        return pickled.decode()
    try:
        return lossless.dumps(pickle.loads(pickled))
    except (TypeError, ValueError):
        return UNKNOWN_STATE.decode()


def _from_text(text: str) -> bytes:
    if text in ("", UNKNOWN_STATE.decode()):
        return text.encode()
    return pickle.dumps(lossless.loads(text))


class SavedShards(NamedTuple):
    """A factory's state, which holds some or all of its `total` data shards."""

    step: int
    total: int
    padded_rows: int
    shards: Mapping[int, State]

    def write(self) -> State:
        ours = {
            "version": VERSION,
            "kind": "shards",
            "step": self.step,
            "data_shards": self.total,
            "padded_rows": self.padded_rows,
            "shards": {str(index): self.shards[index] for index in sorted(self.shards)},
        }
        return seal({KEY: ours})


class SavedHosts(NamedTuple):
    """The states of ready pipelines, in the order of their hosts."""

    step: int | None
    hosts: list[State]

    def write(self) -> State:
        ours = {"version": VERSION, "kind": "hosts", "step": self.step, "hosts": self.hosts}
        return seal({KEY: ours})


def read_joined(state: State) -> SavedShards | SavedHosts | None:
    """A joined state, checked for damage; None for the state of one pipeline."""
    if set(state) != {KEY} or (kind := field(field(state, KEY, dict), "kind", str)) == "lanes":
        return None
    if kind not in ("shards", "hosts"):
        raise StateError(f"the state is of kind {brief(kind)}, not 'lanes', 'shards' or 'hosts'")
    check_seal(state)
    ours = state[KEY]
    if kind == "hosts":
        if not (hosts := [expect("a host", host, dict) for host in field(ours, "hosts", list)]):
            raise StateError("the state holds no hosts")
        return SavedHosts(step_of(hosts[0]), hosts)
    total, shards = count(ours, "data_shards", 1, MAX_SHARDS), {}
    for name, shard in field(ours, "shards", dict).items():
        if not re.fullmatch(r"[0-9]{1,18}", str(name)) or int(name) >= total:
            raise StateError(f"the state has a shard {brief(name)}, outside 0 to {total - 1}")
        shards[int(name)] = expect(f"shard {name}", shard, dict)
    return SavedShards(count(ours, "step"), total, count(ours, "padded_rows"), shards)


def step_of(state: State) -> int | None:
    """The batches delivered, if the state records that."""
    for extra in extras(state):
        if extra.get("step", 0) is None:  # the joined states of plain grain
            return None
        # Only at the top does a node's step include the blank batches after its data.
        is_short = KEY not in state and "padded" in extra
        blank = count(field(extra, "padded", dict), "steps") if is_short else 0
        return count(extra, "step") + blank
    return None


def shard_of(state: State) -> Shard | None:
    """The shard of one pipeline's state, ours or plain grain's, if it records one."""
    for extra in extras(state):
        return Shard.read(field(extra, "pipeline", dict).get("shard"))
    found = re.search(r"shard_index=(\d{1,9}), shard_count=(\d{1,9})", str(state.get("sampler")))
    return Shard(int(found[1]), int(found[2])) if found else None


def set_whole(state: State, step: int, unsaved: str) -> None:
    """Tell the lanes beneath later stages of the whole pipeline.

    Hosts compare its step. `unsaved` is what a later transform was seen to keep, or "".
    """
    for node in nodes(state):
        if KEY in node:
            node[KEY] |= {"step": step, "later_doubt": unsaved}
            seal(node)


def later_unsaved(state: State) -> str | None:
    """What a later stage was seen to keep. None if that is not recorded, as before format 3."""
    return next((field(e, "later_doubt", str) for e in extras(state) if "later_doubt" in e), None)


def add_padding(state: State, padding: Padding) -> None:
    if (node := our_node(state)) is not None:
        node[KEY]["padded"] = padding._asdict()
        if node is state:
            node[KEY]["step"] += padding.steps
        seal(node)


def remove_padding(state: State) -> Padding:
    """Undo `add_padding`, if it was done."""
    node = our_node(state)
    if node is None or "padded" not in field(node, KEY, dict):
        return Padding()
    check_seal(node)
    record = field(node[KEY], "padded", dict)
    padding = Padding(count(record, "steps"), count(record, "rows"))
    del node[KEY]["padded"]
    if node is state:
        node[KEY]["step"] = count(node[KEY], "step", padding.steps) - padding.steps
    seal(node)
    return padding


def plain_state(state: _T) -> _T:
    """Return `state` without this library's additions, in the form that it was given in.

    Plain grain can restore the result. Records that were skipped are forgotten.
    """
    parsed = parse(state)
    if set(parsed) == {KEY} and parsed[KEY].get("kind") != "lanes":
        raise StateError("this state joins several shards or hosts, so plain grain has no such one")
    for node in nodes(parsed):
        if KEY in node:
            _make_plain(node)
    if isinstance(state, Mapping):
        return cast(_T, parsed)
    text = to_json(parsed, indent=4)
    return cast(_T, text if isinstance(state, str) else text.encode())


def _make_plain(node: State) -> None:
    ours = upgrade.our_key(node)
    del node[KEY]
    if ours.get("offset"):
        raise StateError(
            "the pipeline gained epochs after a short batch, so plain grain would repeat some "
            "records from this state; restore it with ResilientLoader"
        )
    if rules := _read_names({"divided": "[]"} | ours, "divided"):
        raise StateError(
            f"plain grain divides the data between workers in another way {brief(rules)}, and "
            "would repeat and lose rows from this state; restore it with ResilientLoader"
        )
    states = node[CYCLE_KEY] if ours.get("layout") == "interleave" else [node]
    *_, phase = MixturePhase(), *read_phases(ours.get("phases", "[]"))
    for lane, state in zip(map(_read_lane, ours.get("lanes", ())), states, strict=False):
        if _is_changing(lane.start, marks.put_back(state, lane.marks), phase):
            raise StateError(
                "the pipeline has just been changed, and buffers still hold records of the "
                "old one, so plain grain would repeat and lose some; use a later state"
            )
        marks.take_out(state)
        for path, mixture in mixtures_in(state):
            if isinstance(sources := mixture["parents"], dict) and path in phase.weights:
                mixture["parents"] = {n: sources[n] for n in sources if n in phase.weights[path]}


def _is_changing(start: Start, state: State, phase: MixturePhase) -> bool:
    left_out = KeySet([start.left_out])
    for path, mixture in mixtures_in(state):
        names, parents = phase.weights.get(path, {}), mixture["parents"]
        if any(mixture["index"] < index for index, _ in start.phases.get(path, ())):
            return True
        if names.keys() & mixture.get(marks.MARK, {}).keys():
            return True
        for gone in parents.keys() - names.keys() if names and isinstance(parents, dict) else ():
            marks.take_out(parents[gone])  # so that its records do not count
    left_out.forget_before(state)
    is_shrinking = any(cursor.contents == marks.SHRINKING for cursor in marks.cursors(state))
    return start.empties_buffers or bool(left_out) or is_shrinking
