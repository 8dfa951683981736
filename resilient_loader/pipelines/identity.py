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

from resilient_loader.pipelines import data, graph
from resilient_loader.pipelines import internals as g
from resilient_loader.pipelines.streams import hf_stages

_SIZES = ("_batch_size", "_num_packing_bins")
_UNCOUNTING = {
    *("BatchIterDataset", "MapIterDataset", "FilterIterDataset", "RepeatIterDataset"),
    *("RandomMapIterDataset", "MapWithIndexIterDataset"),  # their counts decide no record's place
    *("ThreadPrefetchIterDataset", "WithOptionsIterDataset", "_WithSeedIterDataset"),
}
_LONGEST_FACT = 200
_LONGEST_FILE_LIST = 2000


def of_loader(loader: Any) -> dict[str, str]:
    shard, source = loader._shard_options, loader._data_source
    seeds = [getattr(loader._sampler, "_seed", None)]
    nodes = graph.walk(
        source if isinstance(source, grain.MapDataset) else grain.MapDataset.source(source)
    )
    if isinstance(source, grain.MapDataset):
        seeds += _seeds(nodes)
    return {
        "shard": f"{shard.shard_index} of {shard.shard_count}",
        "records": _fact([data.length(source)]),
        "seed": _fact(seeds),
        "batch_size": _fact(getattr(op, "batch_size", None) for op in loader._operations),
        **_stream_seeds([source]),
        **_of_sources(nodes),
    }


def of_dataset(nodes: list[Any]) -> dict[str, str]:
    own, nodes = nodes, list(nodes)
    for node in nodes:  # it grows: an interleave's list of files is sharded and shuffled too
        if graph.makes_datasets(node) and isinstance(node._datasets, grain.MapDataset):
            nodes += graph.walk(node._datasets)
    slices = [node for node in nodes if isinstance(node, g.slicing.SliceMapDataset)]
    leaves = [n for n in nodes if isinstance(n, grain.MapDataset) and not graph.inputs(n)]
    return {
        "shard": _shortened(", ".join(map(_describe_slice, slices))),
        "records": _fact(map(data.length, leaves)),
        "seed": _fact(_seeds(nodes)),
        "given_seed": _fact(vars(node).get("_seed_rng_seed") for node in nodes),
        "batch_size": _fact(vars(node).get(name) for node in nodes for name in _SIZES),
        **_stream_seeds(nodes),
        **_of_sources(own),
        "window_size": _fact(vars(node).get("_window_size") for node in nodes),
        "row_length": _fact(n for node in nodes for n in _row_lengths(node)),
    }


def batch_sizes_that_may_change(root: Any) -> list[bool]:
    """For each number in the fact `batch_size`, whether no state counts that stage's batches."""
    free, node = set(), root
    while graph.is_mp_prefetch(node) or (
        graph.is_grains(node) and type(node).__name__ in _UNCOUNTING
    ):
        free.add(id(node))
        node = graph.worker_dataset(node) if graph.is_mp_prefetch(node) else node._parent
    return [id(n) in free for n in graph.walk(root) for name in _SIZES if name in vars(n)]


def _of_sources(nodes: list[Any]) -> dict[str, str]:
    streams = [_without_common_folder(paths) for paths in data.stream_files(nodes)]
    records = [_without_common_folder(paths) for paths in data.record_files(nodes)]
    folders = (os.path.dirname(path) for paths in streams for path in paths)
    return {
        "weights": _shortened("; ".join(filter(None, map(_weights, nodes)))),
        "stream_files": _listed([os.path.basename(path) for paths in streams for path in paths]),
        "stream_folders": _listed(list(filter(None, folders))),
        "record_files": _listed([path for paths in records for path in paths]),
    }


def _weights(node: Any) -> str:
    mixtures = [vars(vars(node).get("_selection_map", node)).get("_proportions")]
    for rows in data.hugging_face_streams([node]):
        mixtures += [vars(stage).get("probabilities") for stage in hf_stages.walk(rows)]
    names = vars(node).get("_parents_structure")
    labels = [f"{name} " for name in sorted(names)] if isinstance(names, dict) else []
    return "; ".join(
        ", ".join(
            f"{label}{100 * weight / sum(weights):.6g}%"
            for weight, label in zip(weights, labels + [""] * len(weights), strict=False)
        )
        for weights in mixtures
        if weights is not None and graph.is_grains(node)
    )


def _row_lengths(node: Any) -> list[Any]:
    config = vars(node).get("_config") if graph.is_grains(node) else None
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


def _stream_seeds(nodes: list[Any]) -> dict[str, str]:
    """A digest, since `datasets` keeps a generator and not the seed that it was made from."""
    if not (streams := data.hugging_face_streams(nodes)):
        return {}
    states = [state for one in streams for state in hf_stages.randomness(one)]
    text = json.dumps(states, sort_keys=True, default=lambda array: array.tolist())
    return {"stream_seed": f"#{xxhash.xxh3_64_hexdigest(text.encode())}" if states else ""}


def _fact(values: Iterable[Any]) -> str:
    return _shortened(", ".join(str(int(v)) for v in values if hasattr(v, "__index__")))


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_FACT:
        return text
    return f"{text[:_LONGEST_FACT]}... #{xxhash.xxh3_64_hexdigest(text.encode())}"
