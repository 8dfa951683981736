"""Describe a saved state, with no devices, data or pipeline.

PATH is a state file, or a directory of process_I-of-N.json files, or an Orbax checkpoint that
holds one such directory. Of a folder of steps, it describes the latest. The state may be this
library's or plain grain's. A state that is damaged, or a checkpoint that lacks a host,
gives an error and exit status 2.

--json prints these keys, with null for what the state does not record:

  path                       What was read
  steps                      The steps that a folder of checkpoints holds
  format, version            "resilient_loader" and its format version, or "grain"
  layout                     The shape of grain's own state: that of a DataLoader ("loader"), an
                             ElasticIterator, an interleave of workers, or one pipeline ("bare")
  step, data_shards          The batches delivered, and how many shards a factory's data has
  hosts                      How many hosts saved it
  lanes                      The lane count of each pipeline. In plain grain's state, the outermost
                             interleave is taken for mp_prefetch.
  fast_forward               Whether workers must make their batches again from the start. For a
                             source that is not read by key, only a replay can tell.
  bookmarks                  Whether a stream resumes from a bookmark
  rereads                    The sources that a resume reads again from their start, each alone
  sources                    The records that each source has given, by its name
  delivered, tokens, epochs  Likewise, as in stats().sources
  packing_efficiency         The share of packed positions that are not padding
  phases                     For a mixture that was changed: the "step" at which each phase began,
                             its "weights" as text, and the "records" that each source gave in it
  skipped_records            Records that were dropped
  skipped_files              Files whose rest was dropped
  inexact                    Whether a replay has failed to reproduce a batch
"""

import argparse
import dataclasses
import json
from collections import Counter
from typing import Any

from resilient_loader.cli.arguments import UsageError
from resilient_loader.core.positions import (
    LanePosition,
    MixturePhase,
    distinct_skips,
    records_by_source,
    source_stats,
)
from resilient_loader.errors import StateError
from resilient_loader.state import files, merge
from resilient_loader.state.checksum import check_seal
from resilient_loader.state.mixtures import shares
from resilient_loader.state.parsing import (
    CYCLE_KEY,
    ELASTIC_KEY,
    brief,
    count,
    field,
    nodes,
    our_node,
)
from resilient_loader.state.records import (
    SavedHosts,
    SavedPipeline,
    SavedShards,
    State,
    read_joined,
)

_SEARCH_DEPTH = 2  # from an Orbax root, through a step, to an item
_BOOKMARKS = "a resume enters each stream near its position, in the same time at any step"
_ASK_CHECK = "run `resilient-loader check` on the pipeline, which names the cause and its fix"
_TOTALS = ("delivered", "tokens", "epochs")
_FAST_FORWARD = {
    False: "not needed",
    True: "needed: workers make their batches again from the start, which grows with the step",
    None: "not known from the state alone; `resilient-loader check` on the pipeline can tell",
}


@dataclasses.dataclass(frozen=True)
class _Pipeline:
    """What one pipeline's state says. None stands for what it does not record."""

    layout: str
    lanes: int
    version: int | None = None
    step: int | None = None
    fast_forward: bool | None = None
    bookmarks: bool = False
    skipped_records: int = 0
    skipped_files: frozenset[str] = frozenset()
    rereads: frozenset[str] = frozenset()
    sources: dict[str, int] = dataclasses.field(default_factory=dict)
    inexact: bool = False
    positions: tuple[LanePosition, ...] = ()
    phases: tuple[MixturePhase, ...] = ()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a state file or a checkpoint directory")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    try:
        report = _report(files.as_path(args.path))
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or args.path}: {error.strerror}") from error
    print(json.dumps(report, indent=2) if args.json else _text(report))
    return 0


def _report(path: Any) -> dict[str, Any]:
    hosts: int | None
    steps: dict[int, Any] = {}
    if path.is_dir():
        steps = {
            int(one.name): one for one in path.iterdir() if one.name.isdecimal() and one.is_dir()
        }
        path = _state_directory(steps[max(steps)] if steps else path)
        paths = files.host_files(path)
        state, hosts = files.read_all(paths), len(paths)
    else:
        state, hosts = files.read_state(path), files.host_count(path)
    try:
        return {"path": str(path), "steps": sorted(steps) or None, **_describe(state, hosts)}
    except StateError as error:
        raise StateError(f"{path}: {error}") from None


def _state_directory(top: Any) -> Any:
    level = [top]
    for _ in range(_SEARCH_DEPTH + 1):
        found = [place for place in level if any(map(files.host_count, place.iterdir()))]
        if len(found) > 1:
            raise UsageError(
                f"{top} holds {len(found)} saved iterators; name one, such as {found[-1]}"
            )
        if found:
            return found[0]
        level = [child for place in level for child in sorted(place.iterdir()) if child.is_dir()]
    return top  # for the error that says what it lacks


def _describe(state: State, hosts: int | None) -> dict[str, Any]:
    joined, parts, shards = read_joined(state), [state], None
    if isinstance(joined, SavedShards):
        parts, shards = list(joined.shards.values()), joined.total
    elif isinstance(joined, SavedHosts):
        parts, hosts = joined.hosts, len(joined.hosts)
    pipelines = [_pipeline(part) for part in parts]
    if not pipelines:
        raise StateError("the state holds no shards")
    version = max((p.version for p in pipelines if p.version), default=None)
    forwards = {p.fast_forward for p in pipelines}
    sources, packing_efficiency = source_stats((list(p.sources), p.positions) for p in pipelines)
    is_counted = any(lane.totals for p in pipelines for lane in p.positions)
    return {
        "format": "resilient_loader" if version else "grain",
        "version": version,
        "layout": ", ".join(sorted({p.layout for p in pipelines})),
        "step": joined.step if isinstance(joined, SavedShards) else pipelines[0].step,
        "hosts": hosts,
        "data_shards": shards,
        "lanes": [p.lanes for p in pipelines],
        "fast_forward": True if True in forwards else None if None in forwards else False,
        "bookmarks": any(p.bookmarks for p in pipelines),
        "rereads": sorted({name for p in pipelines for name in p.rereads}),
        "sources": {one.name: one.records for one in sources} or None,
        **{
            what: {one.name: getattr(one, what) for one in sources} if is_counted else None
            for what in _TOTALS
        },
        "packing_efficiency": packing_efficiency,
        "phases": _phases(pipelines),
        "skipped_records": sum(p.skipped_records for p in pipelines),
        "skipped_files": len({path for p in pipelines for path in p.skipped_files}),
        "inexact": any(p.inexact for p in pipelines),
    }


def _phases(pipelines: list[_Pipeline]) -> list[dict[str, Any]]:
    found: dict[int, dict[str, Any]] = {}
    for pipeline in (one for one in pipelines if len(one.phases) > 1):
        ends = [*(phase.records for phase in pipeline.phases[1:]), pipeline.sources]
        for number, (phase, end) in enumerate(zip(pipeline.phases, ends, strict=True)):
            weights = (f"{path}: " * bool(path) + shares(w) for path, w in phase.weights.items())
            first = {"step": phase.step, "weights": "; ".join(weights), "records": Counter()}
            given = Counter(end) - Counter(phase.records)
            found.setdefault(number, first)["records"].update(given)
    return list(found.values())


def _pipeline(state: State) -> _Pipeline:
    node = our_node(state)
    if node is None:
        return _plain(state)
    check_seal(node)
    saved = SavedPipeline.read(node)
    begun = [lane for lane in saved.lanes if not lane.ended and (lane.start.state or lane.batches)]
    without_bookmark = [
        lane for lane in begun if not (lane.bookmark or lane.state_bookmark or lane.rereads)
    ]
    # Unless its source has been read by key, only a replay can tell what a lane needs.
    unsure = any(lane.source not in ("indexed", "random") for lane in without_bookmark)
    needed, skips = any(lane.replays_from_start for lane in begun), distinct_skips(saved.lanes)
    return _Pipeline(
        layout=saved.spec.layout,
        lanes=len(saved.lanes),
        version=saved.version,
        step=saved.step,
        fast_forward=True if needed else None if unsure else False,
        bookmarks=any(lane.bookmark for lane in begun),
        skipped_records=sum(not skip.is_file for skip in skips),
        skipped_files=frozenset(skip.key for skip in skips if skip.is_file),
        rereads=frozenset(lane.rereads for lane in begun if lane.rereads),
        sources=records_by_source(saved.sources, saved.lanes),
        inexact=any(lane.inexact for lane in saved.lanes),
        phases=saved.spec.phases,
        positions=saved.lanes,
    )


def _plain(state: State) -> _Pipeline:
    if "last_seen_indices" in state:
        workers = count(state, "worker_count")
        return _Pipeline("loader", max(workers, 1))
    if merge.is_elastic(state):
        count(state, ELASTIC_KEY)
        return _Pipeline("elastic", 1)
    for node in nodes(state):
        if CYCLE_KEY in node:
            return _Pipeline("interleave", len(field(node, CYCLE_KEY, list)))
    for node in nodes(state):
        if "next_index" in node:
            count(node, "next_index")
            return _Pipeline("bare", 1)
    raise StateError(f"this is no state that grain's stages write: its keys are {brief([*state])}")


def _source_line(report: dict[str, Any], name: str) -> str:
    known = ((what, report[what][name]) for what in _TOTALS if report[what])
    totals = "".join(f", {round(n, 2):,} {what}" for what, n in known if n is not None)
    return f"{name}: {report['sources'][name]:,} records{totals}"


def _text(report: dict[str, Any]) -> str:
    lanes, version, shards = report["lanes"], report["version"], report["data_shards"]
    counts = " or ".join(map(str, sorted(set(lanes))))
    alone = ", ".join(report["rereads"]) * (not report["fast_forward"])
    alone = alone and f"needed for {alone} alone, which grows with the step"
    sources = f"\n{'':<14}".join(_source_line(report, name) for name in report["sources"] or ())
    phases = f"\n{'':<14}".join(
        f"from step {phase['step']:,}: {phase['weights']}; records: "
        + (", ".join(f"{name} {n:,}" for name, n in phase["records"].items()) or "none yet")
        for phase in report["phases"]
    )
    rows = {
        "path": report["path"],
        **({"checkpoints": ", ".join(map(str, steps))} if (steps := report["steps"]) else {}),
        "format": f"resilient_loader, version {version}" if version else "plain grain",
        "layout": report["layout"],
        "step": report["step"],
        "hosts": report["hosts"],
        **({"data shards": f"{len(lanes)} of {shards}"} if shards else {}),
        "lanes": counts if len(lanes) == 1 else f"{counts} in each of {len(lanes)} pipelines",
        "fast-forward": alone or _FAST_FORWARD[report["fast_forward"]],
        **({"bookmarks": _BOOKMARKS} if report["bookmarks"] else {}),
        **({"to avoid it": _ASK_CHECK} if report["fast_forward"] or alone else {}),
        **({"sources": sources} if sources else {}),
        **({"packing": f"{n:.1%} filled"} if (n := report["packing_efficiency"]) else {}),
        **({"phases": phases} if phases else {}),
        **({"skipped": f"{n} record(s)"} if (n := report["skipped_records"]) else {}),
        **({"skipped files": n} if (n := report["skipped_files"]) else {}),
        **({"inexact": "a replay did not reproduce its batch"} if report["inexact"] else {}),
    }
    return "\n".join(
        f"{name:<14}{'not recorded' if value is None else value}" for name, value in rows.items()
    )
