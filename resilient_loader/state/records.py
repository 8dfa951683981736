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
    divided      Format 3 has `divides_a_stream` in its place, for all Hugging Face streams.
    later_doubt  Only with stages after `mp_prefetch`: the hidden state that one has, or "".
    padded       Only with `uneven="pad"`: the fields of `Padding`.
"""

import dataclasses
import json
import pickle
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar, cast, get_args

from resilient_loader.core.positions import (
    UNKNOWN_STATE,
    Doubt,
    LanePosition,
    LaneSpec,
    Skip,
    SourceKind,
)
from resilient_loader.errors import StateError
from resilient_loader.state import lossless
from resilient_loader.state.checksum import check_seal, seal
from resilient_loader.state.parsing import (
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
from resilient_loader.state.phases import make_plain, numbers, read_phases, write_phases

State = dict[str, Any]
MAX_WORKERS = 4096
MAX_SHARDS = 1 << 20  # far above any real count, so that a damaged state cannot ask for billions
_SINCE_FORMAT_1 = (
    *("bookmark", "bookmarks_failed"),
    *("state_bookmark", "doubt", "doubt_is_generator", "has_dropped"),
    *("rereads", "counts", "tallies", "read_to", "is_changed", "origin_bookmark"),
)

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
        ours = field(node, KEY, dict)
        if (kind := field(ours, "kind", str)) != "lanes":
            raise StateError(f"the state is of kind {brief(kind)}, and this pipeline's is 'lanes'")
        spec = LaneSpec(
            field(ours, "layout", str),
            count(ours, "workers", most=MAX_WORKERS),
            field(ours, "sequential", bool),
            count(ours, "base"),
            _read_division(ours),
            offset=count(ours, "offset") if "offset" in ours else 0,
        )
        lanes, facts = field(ours, "lanes", list), field(ours, "pipeline", dict)
        if len(lanes) != spec.lanes:
            raise StateError(
                f"the state has {len(lanes)} workers, but its {KEY!r} key gives "
                f"{spec.lanes} workers"
            )
        spec = spec._replace(phases=read_phases(ours.get("phases", "[]"), spec.lanes))
        return cls(
            grain={name: value for name, value in node.items() if name != KEY},
            spec=spec,
            step=count(ours, "step"),
            turn=count(ours, "turn", most=spec.lanes - 1),
            cut=field(ours, "cut", str),
            facts={name: field(facts, name, str) for name in facts},
            lanes=tuple(_read_lane(lane, count(ours, "version")) for lane in lanes),
            sources=_read_names(ours, "sources"),
            version=count(ours, "version"),
        )

    def write(self) -> State:
        ours = {
            "version": VERSION,
            "kind": "lanes",
            **self.spec._asdict(),
            "divided": json.dumps(self.spec.divided),
            "phases": write_phases(self.spec.phases),
            "step": self.step,
            "turn": self.turn,
            "cut": self.cut,
            "pipeline": dict(self.facts),
            "sources": json.dumps(self.sources),
            "lanes": [_write_lane(lane) for lane in self.lanes],
        }
        return seal({**self.grain, KEY: ours})


def _read_names(ours: State, key: str) -> list[str]:
    try:
        names = json.loads(expect(repr(key), ours.get(key, "[]"), str))
    except (ValueError, RecursionError) as error:
        raise StateError(f"{key!r} in the state is damaged: {error}") from None
    return [expect(f"a name in {key!r}", name, str) for name in expect(repr(key), names, list)]


def _read_division(ours: State) -> tuple[str, ...]:
    all_streams = expect("'divides_a_stream'", ours.get("divides_a_stream", False), bool)
    return ("stream",) if all_streams else tuple(_read_names(ours, "divided"))


def _write_lane(lane: LanePosition) -> State:
    """Only strings and numbers, so that the state has the same structure at every step.

    batches: How many were made since `origin`.
    ended: Whether the lane has no more.
    state: For the layouts "counter" and "elastic", grain's state of the lane.
    before: grain's state before the last batch.
    origin: The state from which `batches` counts, or "" for the start. These three
        are JSON text, in which tuples, bytes, arrays and dicts with other keys are objects with the
        keys "resilient_loader/type" and "value". "?" is a state that cannot be written so.
    fingerprint, milestones: Digests of the last batch, and of batches 1, 2, 4, 8 and so on. After a
        "+" comes a digest of leaves that NumPy cannot read, or "?" if nothing can.
    source: "indexed", "streams", "unrepeatable", "random", "unknown", "opaque", or "" before it is
        probed.
    forward: Whether grain's state alone is not enough.
    inexact: Whether a replay has failed to reproduce a batch.
    skipped: JSON text. For each dropped record: its place in the lane, its key, the cause,
        whether the key is dropped in later epochs too, its stream, and whether it is a file.
    bookmark: JSON text that takes the lane's streams to `before`, or "".
    bookmarks_failed: Whether a bookmark gave a wrong batch, so that none is used.
    state_bookmark: The same for grain's state after the last batch; "=" if it is `bookmark`.
    doubt: What a transform was seen to keep that no state holds, or "".
    doubt_is_generator: Whether that is only a random generator.
    has_dropped: Whether the lane is known to drop records, so that `skip` must make each batch.
    rereads: The names of the sources that a resume reads again from their start.
    counts: JSON text. The records that each source has given, or [] if they were not counted.
    tallies: JSON text. The counts of the user's iterators in grain's part of the state.
    read_to: JSON text. The index up to which each mixture has been read, by its path.
    is_changed, origin_bookmark: Whether `origin` is where the pipeline changed, and its bookmark.
    lengths: JSON text. Those of the data, wherever it has an end.
    first_records: JSON text. A digest of how each source began that ignores its key.

    Format 3 lacks the last two. Format 2 also lacks the ten before them, and the last two values
    of a skip. Format 1 also lacks the two before those, the part of a digest after the "+", and
    one more value of a skip.
    """
    doubt, shares_bookmark = lane.doubt or Doubt(""), lane.bookmark == lane.state_bookmark != ""
    return {
        "batches": lane.batches,
        "ended": lane.ended,
        "state": _as_text(lane.state),
        "before": _as_text(lane.before),
        "origin": _as_text(lane.origin),
        "fingerprint": lane.fingerprint,
        "milestones": " ".join(lane.milestones),
        "source": lane.source,
        "forward": lane.forward,
        "inexact": lane.inexact,
        "skipped": json.dumps(lane.skipped),
        "bookmark": lane.bookmark,
        "bookmarks_failed": lane.bookmarks_failed,
        "state_bookmark": "=" if shares_bookmark else lane.state_bookmark,
        "doubt": doubt.reason,
        "doubt_is_generator": doubt.is_generator,
        "has_dropped": lane.has_dropped,
        "rereads": lane.rereads,
        "counts": json.dumps(lane.counts),
        "tallies": json.dumps(lane.tallies),
        "read_to": json.dumps(lane.read_to),
        "is_changed": lane.is_changed,
        "origin_bookmark": lane.origin_bookmark,
        "lengths": json.dumps(lane.lengths),
        "first_records": json.dumps(lane.first_records),
    }


def _read_lane(saved: Any, version: int) -> LanePosition:
    saved = expect("a lane", saved, dict)
    if version < 4:
        saved = {"lengths": "{}", "first_records": "{}"} | saved
    if version < 3:
        blank = _write_lane(LanePosition())
        saved = {name: blank[name] for name in _SINCE_FORMAT_1} | saved
        if saved.get("source") == "random":  # it was said of some streams too
            saved["source"] = ""
    source: Any = field(saved, "source", str)
    if source not in get_args(SourceKind):
        raise StateError(f"'source' in the state is {brief(source)}, which is no kind of source")
    names = ["state", "before", "origin", "skipped", "counts", "tallies", "read_to"]
    names += ["lengths", "first_records"]
    texts = {name: field(saved, name, str) for name in names}
    try:
        state, before, origin = (_from_text(texts[name]) for name in ("state", "before", "origin"))
        skipped = tuple(Skip(*skip) for skip in json.loads(texts["skipped"]))
        counts = tuple(map(int, json.loads(texts["counts"])))
        tallies = tuple((int(node), int(records)) for node, records in json.loads(texts["tallies"]))
        read_to, lengths = (numbers(json.loads(texts[name])) for name in ("read_to", "lengths"))
        digests = expect("'first_records'", json.loads(texts["first_records"]), dict)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise StateError(f"a lane in the state is damaged: {error}") from None
    bookmark, state_bookmark = field(saved, "bookmark", str), field(saved, "state_bookmark", str)
    doubt = Doubt(field(saved, "doubt", str), field(saved, "doubt_is_generator", bool))
    return LanePosition(
        batches=count(saved, "batches"),
        state=state,
        before=before,
        origin=origin,
        fingerprint=field(saved, "fingerprint", str),
        milestones=tuple(field(saved, "milestones", str).split()),
        source=source,
        forward=field(saved, "forward", bool),
        inexact=field(saved, "inexact", bool),
        skipped=skipped,
        ended=field(saved, "ended", bool),
        bookmark=bookmark,
        bookmarks_failed=field(saved, "bookmarks_failed", bool),
        state_bookmark=bookmark if state_bookmark == "=" else state_bookmark,
        doubt=doubt if doubt.reason else None,
        has_dropped=field(saved, "has_dropped", bool),
        rereads=field(saved, "rereads", str),
        counts=counts,
        tallies=tallies,
        read_to=read_to,
        lengths=lengths,
        is_changed=field(saved, "is_changed", bool),
        origin_bookmark=field(saved, "origin_bookmark", str),
        first_records={name: field(digests, name, str) for name in digests},
    )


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


def set_whole(state: State, step: int, doubt: str) -> None:
    """Tell the lanes beneath later stages of the whole pipeline.

    Hosts compare its step. `doubt` is what a later transform was seen to keep, or "".
    """
    for node in nodes(state):
        if KEY in node:
            node[KEY] |= {"step": step, "later_doubt": doubt}
            seal(node)


def later_doubt(state: State) -> str | None:
    """None if it is not recorded, as in plain grain's states and those before format 3."""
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
    for extra in extras(parsed):
        if extra.get("offset"):
            raise StateError(
                "the pipeline gained epochs after a short batch, so plain grain would repeat some "
                "records from this state; restore it with ResilientLoader"
            )
        if rules := _read_division(extra):
            raise StateError(
                f"plain grain divides the data between workers in another way {brief(list(rules))}"
                ", and would repeat and lose rows from this state; restore it with ResilientLoader"
            )
    for node in nodes(parsed):
        if KEY in node:
            make_plain(node)
            del node[KEY]
    if isinstance(state, Mapping):
        return cast(_T, parsed)
    text = to_json(parsed, indent=4)
    return cast(_T, text if isinstance(state, str) else text.encode())
