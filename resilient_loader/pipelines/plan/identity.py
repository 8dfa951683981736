"""The facts about a pipeline that a state records, so that another pipeline's can be told from it.

Saved states hold these strings: a later release may add a fact, but never reword one.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import grain
import jax
import xxhash

from resilient_loader.pipelines.plan import files, hugging_face, mixtures
from resilient_loader.pipelines.plan import internals as g
from resilient_loader.pipelines.plan.stages import Plan, Stage, length
from resilient_loader.pipelines.plan.table import READER, is_grains
from resilient_loader.pipelines.plan.workers import MpPrefetch, is_mp_prefetch
from resilient_loader.state.mixtures import path_of

_SIZES = ("_batch_size", "_num_packing_bins")
_ROLES = ("batch_size", "indexed_batch_size", "counted_batch_size", "packing_bins")
_GO_BY_LENGTH = ("ShuffleMapDataset", "RepeatMapDataset", "ConcatenateMapDataset")
_LONGEST_FACT = 200
_LONGEST_FILE_LIST = 2000


class Identity(NamedTuple):
    """What a state records of its pipeline.

    Attributes:
        facts: Those of a source in a mixture that can change are named "PATH: FACT", if not empty.
        weights: Of those mixtures, by their paths.
        whole_facts: As format 2 has them, for all sources together.
        first_facts: The same of when the loader was built, which is what format 1 has.
        open_lists: The paths of each source that reads one list of files, in its order.
        size_roles: For each number in their `batch_size`, the fact that has it now.
    """

    facts: dict[str, str]
    weights: dict[str, dict[str, int]]
    whole_facts: dict[str, str]
    first_facts: dict[str, str]
    size_roles: list[str]
    open_lists: Mapping[str, list[str]] = {}


def part_and_name(key: str) -> tuple[str, str]:
    part, _, name = key.rpartition(": ")
    return part, name


def of_loader(loader: Any) -> Identity:
    shard, source = loader._shard_options, loader._data_source
    stages = Plan(grain.MapDataset.source(source)).stages
    nodes = [stage.node for stage in stages]
    whole = {
        "shard": f"{shard.shard_index} of {shard.shard_count}",
        "records": _fact([length(source)]),
        "seed": _fact([getattr(loader._sampler, "_seed", None), *_seeds(nodes)]),
        "batch_size": _fact(getattr(op, "batch_size", None) for op in loader._operations),
        **_stream_seeds(stages),
    }
    return Identity(whole | _of_sources(stages, set()), {}, whole, whole, [])


def of_dataset(plan: Plan, changeable: Mapping[str, Stage] | None = None) -> Identity:
    """A dataset's identity. The sources of the `changeable` mixtures are described one by one."""
    weights = {path: mixtures.weights(stage) for path, stage in (changeable or {}).items()}
    apart = {id(stage.node) for stage in (changeable or {}).values()}
    roles = _size_roles(plan)
    facts: dict[str, str] = {}
    open_lists = {}
    for part, stages in _parts(plan, apart).items():
        nodes = [stage.node for stage in _with_lists_of_files(stages)]
        sizes = [(roles.get(s), vars(s.node).get(name)) for s in stages for name in _SIZES]
        own = {
            **_of_whole(stages),
            **{role: _fact(n for its, n in sizes if its == role) for role in _ROLES},
            **_of_sources(stages, apart),
            "window_size": _fact(vars(node).get("_window_size") for node in nodes),
            "row_length": _fact(n for node in nodes for n in _row_lengths(node)),
            **_of_stages(_with_lists_of_files(stages)),
            **_of_epochs(_with_lists_of_files(stages), roles),
        }
        own["slices"] = own.pop("shard")
        open_lists[part] = _open_list(stages)
        facts |= {f"{part}: {name}": text for name, text in own.items() if text} if part else own
    facts.setdefault("stream_seed", "")
    whole = _of_whole(plan.stages)
    facts["shard"] = whole["shard"]  # for hosts to tell their states apart by
    return Identity(facts, weights, whole, whole, list(roles.values()), open_lists)


def _parts(plan: Plan, apart: set[int]) -> dict[str, list[Stage]]:
    found: dict[str, dict[Stage, None]] = {}

    def visit(stage: Stage, part: str) -> None:
        if stage not in found.setdefault(part, {}):
            is_apart = id(stage.node) in apart
            for name, one in stage.branches.items() if is_apart else ():
                visit(one, path_of(part, name))
            for one in () if is_apart else stage.inputs:
                visit(one, part)
            found[part][stage] = None

    visit(plan.top, "")
    return {part: list(stages) for part, stages in found.items()}


def _with_lists_of_files(given: list[Stage]) -> list[Stage]:
    """An interleave's list of files is sharded and shuffled too."""
    stages = list(given)
    for stage in stages:  # it grows
        if stage.makes_datasets and isinstance(stage.contents, grain.MapDataset):
            stages += Plan(stage.contents).stages
    return stages


def _of_whole(given: list[Stage]) -> dict[str, str]:
    """The facts of format 2. They go by attributes, which a stage of the user's may have too."""
    stages = _with_lists_of_files(given)
    nodes = [stage.node for stage in stages]
    slices = [node for node in nodes if isinstance(node, g.slicing.SliceMapDataset)]
    return {
        "shard": _shortened(", ".join(map(_describe_slice, slices))),
        "records": _fact(length(s.node) for s in stages if s.is_indexed and not s.inputs),
        "seed": _fact(_seeds(nodes)),
        "given_seed": _fact(vars(node).get("_seed_rng_seed") for node in nodes),
        "batch_size": _fact(vars(node).get(name) for node in nodes for name in _SIZES),
        **_stream_seeds(stages),
    }


def _size_roles(plan: Plan) -> dict[Stage, str]:
    """Whether no state counts a stage's batches, or only the index of the one reader does."""
    free, stage = {}, plan.top
    while not stage.is_indexed:
        if is_mp_prefetch(stage):
            stage = MpPrefetch.of(stage).lane
        elif stage.row.gives in ("same", "fewer", "batches") or stage.kind == "RepeatIterDataset":
            free[stage] = "batch_size"
            (stage,) = stage.inputs
        else:
            break
    is_read_once = all(one.row is READER or not one.row.holds_back for one in free)
    while stage.is_indexed and stage.row.keys == "map":
        (stage,) = stage.inputs
    if stage.kind == "BatchMapDataset" and is_read_once:
        free[stage] = "indexed_batch_size"
    return {
        one: "packing_bins" if name == "_num_packing_bins" else free.get(one, "counted_batch_size")
        for one in plan.stages
        for name in _SIZES
        if name in vars(one.node)
    }


def _of_epochs(stages: list[Stage], roles: dict[Stage, str]) -> dict[str, str]:
    """More epochs add elements at the end, unless a stage goes by the length of its input."""
    batches = [s for s in stages if s.kind == "BatchMapDataset" and not s.batching[1]]
    last = [stage for stage in batches if roles.get(stage) == "indexed_batch_size"]
    moving = [s for s in batches if s not in last and len(s.inputs[0].node) % s.batching[0]]
    moving += [stage for stage in stages if stage.kind in _GO_BY_LENGTH]

    def epochs(among: Iterable[Stage], *others: int | None) -> str:
        repeats = (s for s in among if s.kind in ("RepeatMapDataset", "RepeatIterDataset"))
        counts = [*(stage.node._num_epochs for stage in repeats), *others]
        return _shortened(", ".join(str(count or "endless") for count in counts))

    streams = (stage.contents for stage in stages if stage.is_hugging_face)
    return {
        "epochs": epochs(stages, *(n for rows in streams for n in hugging_face.epochs(rows))),
        "fixed_epochs": epochs(one for stage in moving for one in list(stage.below())[:-1]),
        "batched_records": _fact(len(stage.inputs[0].node) for stage in last),
    }


def shift_batches(plan: Plan, offset: int) -> None:
    """Have the batches that a state's index counts begin that many records later, in place."""
    roles = _size_roles(plan)
    node = next(stage.node for stage, role in roles.items() if role == "indexed_batch_size")
    type(node).__init__(node, node.parents[0][offset:], *Stage(node, []).batching, node._batch_fn)


def _of_stages(stages: list[Stage]) -> dict[str, str]:
    """The facts about stages. `order` has the seeds and windows that choose a source's records."""
    choosing = [s.node for s in stages if s.is_indexed and s.row.keys != "map"]
    splitting = (stage for stage in stages if stage.kind == "FlatMapMapDataset")
    windows = (vars(node).get("_window_size") for node in choosing)
    own = [(s, vars(s.node)) for s in stages if s.kind and not (s.is_indexed or is_mp_prefetch(s))]
    streams = (stage.contents for stage in stages if stage.is_hugging_face)
    return {
        "stream_stages": _shortened("; ".join(", ".join(hugging_face.outline(s)) for s in streams)),
        "order": _fact([*_seeds(choosing), *windows]),
        "stages": _shortened(", ".join(s.kind for s, _ in own if s.row.is_replaceable)),
        "fixed_stages": _shortened(
            ", ".join(s.kind or "your own" for s in stages if _has_fixed_state(s))
        ),
        "fan_out": _fact(getattr(s.function, "max_fan_out", None) for s in splitting),
        "cycle_length": _fact(attributes.get("_cycle_length") for _, attributes in own),
        "limit": _fact(attributes.get("_count") for _, attributes in own),
    }


def _has_fixed_state(stage: Stage) -> bool:
    """grain's workers are left out, since a pipeline may gain or lose those."""
    is_theirs = not stage.kind and is_grains(stage.node)
    return stage.kind in ("RepeatIterDataset", "LimitIterDataset") or (
        stage.is_opaque and not is_theirs
    )


def _of_sources(stages: list[Stage], apart: set[int]) -> dict[str, str]:
    records = [one for paths in files.of_records(stages) for one in _without_common_folder(paths)]
    fixed = (stage for stage in stages if id(stage.node) not in apart)
    return {
        "weights": _shortened("; ".join(filter(None, map(_weights, fixed)))),
        **_of_streams(files.of_streams(stages)),
        "record_files": _listed(records),
        "record_counts": _fact(n for stage in stages for n in stage.records_of_files),
    }


def _of_streams(lists: list[list[str]]) -> dict[str, str]:
    streams = [one for paths in lists for one in _without_common_folder(paths)]
    return {
        "stream_files": _listed(list(map(os.path.basename, streams))),
        "stream_folders": _listed(list(filter(None, map(os.path.dirname, streams)))),
    }


def _open_list(stages: list[Stage]) -> list[str]:
    """A list's paths, if one that is appended comes after all the others. Otherwise none."""
    lists, stages = files.of_streams(stages), _with_lists_of_files(stages)
    others = [s for s in stages if s.is_indexed and not s.row.keeps_order]
    kinds = [stage.kind for stage in others if stage.kind != "SliceMapDataset"]
    has_list = any(stage.makes_datasets for stage in stages)
    is_in_order = kinds == ["SourceMapDataset"] * has_list
    is_in_order &= all(files.hugging_face_rows(stage) is None for stage in stages)
    return lists[0] if len(lists) == 1 and is_in_order else []


def has_only_gained(paths: list[str], files_then: str, folders_then: str) -> bool:
    """Whether the facts of a state are those of the first of these paths."""
    found = re.match(r"(\d+) in all: ", files_then)
    count = int(found[1]) if found else len(files_then.split(", "))
    return count < len(paths) and [*_of_streams([paths[:count]]).values()] == [
        files_then,
        folders_then,
    ]


def _weights(stage: Stage) -> str:
    own = vars(stage.node)
    found = [vars(own.get("_selection_map", stage.node)).get("_proportions")]
    inner = hugging_face.walk(files.hugging_face_rows(stage))
    found += [vars(one).get("probabilities") for one in inner]
    names = own.get("_parents_structure")
    labels = [f"{name} " for name in sorted(names)] if isinstance(names, dict) else []
    return "; ".join(
        ", ".join(
            f"{label}{100 * weight / sum(weights):.6g}%"
            for weight, label in zip(weights, labels + [""] * len(weights), strict=False)
        )
        for weights in found
        if weights is not None and stage.kind
    )


def _row_lengths(node: Any) -> list[Any]:
    config = vars(node).get("_config") if is_grains(node) else None
    return jax.tree.leaves(getattr(config, "length_struct", vars(node).get("_length_struct")))


def _without_common_folder(paths: list[str]) -> list[str]:
    """A dataset that was copied elsewhere is the same, and so is a URL with another signature."""
    paths = [re.sub(r"(?<=://)(.*?)\?.*", r"\1", path.rpartition("::")[2]) for path in paths]
    cut = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 (a URL is no path)
    return [path[cut:] for path in paths]


def _listed(names: list[str]) -> str:
    text = ", ".join(names)
    if len(text) <= _LONGEST_FILE_LIST:
        return text
    digest = xxhash.xxh3_64_hexdigest(text.encode(errors="surrogatepass"))
    return f"{len(names)} in all: {names[0]} ... {names[-1]} #{digest}"


def _describe_slice(node: Any) -> str:
    if node._stop == node._parent_length and 0 <= node._start < node._step:
        return f"{node._start} of {node._step}"
    return f"[{node._start}:{node._stop}:{node._step}]"


def _seeds(nodes: list[Any]) -> list[Any]:
    return [vars(vars(node).get("_rng_pool", node)).get("_seed") for node in nodes]


def _stream_seeds(stages: list[Stage]) -> dict[str, str]:
    """A digest, since `datasets` keeps a generator and not the seed that it was made from."""
    ordered = sorted(stages, key=lambda stage: not stage.is_hugging_face)
    streams = [rows for rows in map(files.hugging_face_rows, ordered) if rows is not None]
    if not streams:
        return {}
    states = [state for one in streams for state in hugging_face.randomness(one)]
    text = json.dumps(states, sort_keys=True, default=lambda array: array.tolist())
    return {"stream_seed": f"#{xxhash.xxh3_64_hexdigest(text.encode())}" if states else ""}


def _fact(values: Iterable[Any]) -> str:
    return _shortened(", ".join(str(int(v)) for v in values if hasattr(v, "__index__")))


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_FACT:
        return text
    return f"{text[:_LONGEST_FACT]}... #{xxhash.xxh3_64_hexdigest(text.encode())}"
