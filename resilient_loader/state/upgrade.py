"""Brings our key of a pipeline's state from formats 1 to 3 up to date.

    Format 3   Lacks `delivered`, and all marks but the counts of the user's iterators, which it
               calls "tallies". Its phases say where each lane came to them, and what each source
               had to pass over after a removal. It divides all Hugging Face streams, or none.
               Its skips do not name the source of a mixture that has only one.
    Format 2   Also lacks hidden state, counts, weights, and the bookmark of the state itself.
    Format 1   Also lacks bookmarks, and the part of a fingerprint after the "+".

Their facts stay as they are, and `kinds/changes.py` compares them with the same of this pipeline.
"""

import collections
import copy
import json
import re
from typing import Any

from resilient_loader.errors import StateError
from resilient_loader.state import lossless, marks
from resilient_loader.state.mixtures import mixtures_in
from resilient_loader.state.parsing import CYCLE_KEY, KEY, VERSION, count, field, nodes

_TALLY = "resilient_loader/records"
_BLANK_LANE = {
    **dict.fromkeys(("bookmark", "state_bookmark", "origin_bookmark", "doubt", "rereads"), ""),
    **dict.fromkeys(("bookmarks_failed", "doubt_is_generator", "has_dropped", "is_changed"), False),
    **dict.fromkeys(("read_to", "counted", "trails", "first_records", "samples"), "{}"),
    **{"counts": "[]", "tallies": "[]", "delivered": "", "history": "", "doubt_is_unseeded": False},
    **{"totals": "{}", "packed_positions": 0},
}
_Json = dict[str, Any]


def our_key(node: _Json) -> _Json:
    """Our key in a node of a state, which is left as it is. The key keeps its `version`."""
    ours = field(node, KEY, dict)
    if count(ours, "version") >= VERSION or ours.get("kind") != "lanes":
        return ours
    try:
        phases = json.loads(ours.get("phases", "[]"))
        grains = {name: value for name, value in node.items() if name != KEY}
        states = dict(enumerate(node[CYCLE_KEY] if ours["layout"] == "interleave" else [grains]))
        lanes = [
            _lane(lane, states.get(number), _phases(phases, number), ours["version"])
            for number, lane in enumerate(ours["lanes"])
        ]
        sources = json.loads(ours.get("sources", "[]"))
        if len(sources) == 1 and any(type(m["parents"]) is dict for _, m in mixtures_in(states[0])):
            lanes = [lane | {"skipped": _named(lane["skipped"], sources[0])} for lane in lanes]
        kept = [{n: v for n, v in one.items() if n not in ("starts", "passes")} for one in phases]
    except (TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
        raise StateError(f"the state's {KEY!r} key is damaged: {error!r}") from None
    divided = ["stream"] * bool(ours.get("divides_a_stream"))
    new = {"lanes": lanes, "phases": json.dumps(kept), "divided": json.dumps(divided), "offset": 0}
    return {"sources": "[]"} | ours | new


def _phases(phases: list[_Json], lane: int) -> list[_Json]:
    return [
        one | {name: one[name][lane] if one[name] else {} for name in ("starts", "passes")}
        for one in (phases if len(phases) > 1 else ())
    ]


def _lane(saved: _Json, grains: Any, phases: list[_Json], version: int) -> _Json:
    lane: _Json = _BLANK_LANE | saved
    if version < 3 and lane["source"] == "random":  # it was said of some streams too
        lane["source"] = ""
    for name in ("state", "before", "origin"):
        if lane[name] not in ("", "?"):
            lane[name] = lossless.dumps(_marked(lossless.loads(lane[name]), phases))
    tallies = tuple((number, _cursor(records)) for number, records in json.loads(lane["tallies"]))
    state = _marked(marks.put_back(copy.deepcopy(grains), tallies), phases)
    weights = collections.defaultdict(list)
    for phase in phases:
        for path, own in phase["weights"].items():
            weights[path].append([phase["starts"].get(path, 0), own])
    start = {"state": lane["origin"], "bookmark": lane["origin_bookmark"], "batches": 0}
    start |= {"is_ours": lane["is_changed"], "empties_buffers": False, "left_out": ""}
    start["phases"] = json.dumps(weights)
    return lane | {"start": start, "marks": json.dumps(marks.take_out(state))}


def _named(skipped: str, source: str) -> str:
    skips = json.loads(skipped)
    for skip in skips:
        if found := re.fullmatch(r"((?:piece \d+ of )*\d+)( in lane \d+)?", skip[1]):
            skip[1] = f"{found[1]} of source {source}{found[2] or ''}"
    return json.dumps(skips)


def _cursor(records: int) -> list[Any]:
    return list(marks.Cursor(place=records, total=records))


def _marked(state: Any, phases: list[_Json]) -> Any:
    for node in list(nodes(state)):
        if _TALLY in node:
            node[marks.MARK] = _cursor(node.pop(_TALLY))
    for path, mixture in mixtures_in(state):
        if not path and (passes := _still_to_pass(phases, mixture["index"])):
            mixture[marks.MARK] = passes
    return state


def _still_to_pass(phases: list[_Json], index: int) -> dict[str, int]:
    """A phase passes records as it begins. What it has not passed, it hands on to the next."""
    owed: collections.Counter[str] = collections.Counter()
    for phase, following in zip(phases, [*phases[1:], None], strict=False):
        start = phase["starts"].get("", 0)
        is_due = index <= start and (not following or following["starts"].get("", 0) > start)
        for name, records in phase["passes"].items():
            owed[name] += records * (is_due if name in phase["weights"][""] else not following)
    return dict(+owed)
