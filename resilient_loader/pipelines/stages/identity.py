"""The facts about a pipeline that a state records, so that another pipeline's can be refused.

Saved states hold these strings: a later release may add a fact, but never reword one. Format 1
has `shard`, `records`, `seed` and `batch_size`, and format 2 adds `given_seed` and `stream_seed`.
"""

import json
import os
import re
from collections.abc import Iterable
from typing import Any

import grain
import jax
import xxhash

from resilient_loader.pipelines.stages import files, hugging_face
from resilient_loader.pipelines.stages import internals as g
from resilient_loader.pipelines.stages.plan import Plan, Stage, length
from resilient_loader.pipelines.stages.table import is_grains
from resilient_loader.pipelines.stages.workers import MpPrefetch, is_mp_prefetch

_SIZES = ("_batch_size", "_num_packing_bins")
_LONGEST_FACT = 200
_LONGEST_FILE_LIST = 2000


def of_loader(loader: Any) -> dict[str, str]:
    shard, source = loader._shard_options, loader._data_source
    plan = Plan(grain.MapDataset.source(source))
    nodes = [stage.node for stage in plan.stages]
    return {
        "shard": f"{shard.shard_index} of {shard.shard_count}",
        "records": _fact([length(source)]),
        "seed": _fact([getattr(loader._sampler, "_seed", None), *_seeds(nodes)]),
        "batch_size": _fact(getattr(op, "batch_size", None) for op in loader._operations),
        **_stream_seeds(plan.stages),
        **_of_sources(plan),
    }


def of_dataset(plan: Plan) -> dict[str, str]:
    """By attribute and not by row, since a stage of the user's may have these attributes too."""
    stages = list(plan.stages)
    for stage in stages:  # it grows: an interleave's list of files is sharded and shuffled too
        if stage.makes_datasets and isinstance(stage.contents, grain.MapDataset):
            stages += Plan(stage.contents).stages
    nodes = [stage.node for stage in stages]
    slices = [node for node in nodes if isinstance(node, g.slicing.SliceMapDataset)]
    return {
        "shard": _shortened(", ".join(map(_describe_slice, slices))),
        "records": _fact(length(s.node) for s in stages if s.is_indexed and not s.inputs),
        "seed": _fact(_seeds(nodes)),
        "given_seed": _fact(vars(node).get("_seed_rng_seed") for node in nodes),
        "batch_size": _fact(vars(node).get(name) for node in nodes for name in _SIZES),
        **_stream_seeds(stages),
        **_of_sources(plan),
        "window_size": _fact(vars(node).get("_window_size") for node in nodes),
        "row_length": _fact(n for node in nodes for n in _row_lengths(node)),
    }


def batch_sizes_that_may_change(plan: Plan) -> list[bool]:
    """For each number in the fact `batch_size`, whether no state counts that stage's batches."""
    free, stage = set(), plan.top
    while not stage.is_indexed:
        if is_mp_prefetch(stage):
            stage = MpPrefetch.of(stage).lane
        elif stage.row.gives in ("same", "fewer", "batches") or stage.kind == "RepeatIterDataset":
            free.add(stage)
            (stage,) = stage.inputs
        else:
            break
    return [one in free for one in plan.stages for name in _SIZES if name in vars(one.node)]


def _of_sources(plan: Plan) -> dict[str, str]:
    streams = [path for paths in files.of_streams(plan) for path in _without_common_folder(paths)]
    records = [path for paths in files.of_records(plan) for path in _without_common_folder(paths)]
    return {
        "weights": _shortened("; ".join(filter(None, map(_weights, plan.stages)))),
        "stream_files": _listed(list(map(os.path.basename, streams))),
        "stream_folders": _listed(list(filter(None, map(os.path.dirname, streams)))),
        "record_files": _listed(records),
    }


def _weights(stage: Stage) -> str:
    own = vars(stage.node)
    mixtures = [vars(own.get("_selection_map", stage.node)).get("_proportions")]
    inner = hugging_face.walk(files.hugging_face_rows(stage))
    mixtures += [vars(one).get("probabilities") for one in inner]
    names = own.get("_parents_structure")
    labels = [f"{name} " for name in sorted(names)] if isinstance(names, dict) else []
    return "; ".join(
        ", ".join(
            f"{label}{100 * weight / sum(weights):.6g}%"
            for weight, label in zip(weights, labels + [""] * len(weights), strict=False)
        )
        for weights in mixtures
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
