"""The facts about a pipeline that a state records, so that another pipeline's can be refused.

Saved states hold these strings: a later release may add a fact, but never reword one. Format 1
lacks `given_seed` and `stream_seed`.
"""

import json
from collections.abc import Iterable
from typing import Any

import grain
import xxhash

from resilient_loader.pipelines import graph
from resilient_loader.pipelines import internals as g
from resilient_loader.pipelines.streams import hf_stages, maxtext

_LONGEST_FACT = 200


def of_loader(loader: Any) -> dict[str, str]:
    shard, source = loader._shard_options, loader._data_source
    seeds = [getattr(loader._sampler, "_seed", None)]
    if isinstance(source, grain.MapDataset):
        seeds += _seeds(graph.walk(source))
    return {
        "shard": f"{shard.shard_index} of {shard.shard_count}",
        "records": _fact([_length(source)]),
        "seed": _fact(seeds),
        "batch_size": _fact(getattr(op, "batch_size", None) for op in loader._operations),
        **_stream_seeds([source]),
    }


def of_dataset(nodes: list[Any]) -> dict[str, str]:
    nodes = list(nodes)
    for node in nodes:  # it grows: an interleave's list of files is sharded and shuffled too
        if graph.makes_datasets(node) and isinstance(node._datasets, grain.MapDataset):
            nodes += graph.walk(node._datasets)
    slices = [node for node in nodes if isinstance(node, g.slicing.SliceMapDataset)]
    leaves = [n for n in nodes if isinstance(n, grain.MapDataset) and not graph.inputs(n)]
    return {
        "shard": _shortened(", ".join(map(_describe_slice, slices))),
        "records": _fact(map(_length, leaves)),
        "seed": _fact(_seeds(nodes)),
        "given_seed": _fact(vars(node).get("_seed_rng_seed") for node in nodes),
        "batch_size": _fact(
            vars(node).get(name) for node in nodes for name in ("_batch_size", "_num_packing_bins")
        ),
        **_stream_seeds(nodes),
    }


def _describe_slice(node: Any) -> str:
    if node._stop == node._parent_length and 0 <= node._start < node._step:
        return f"{node._start} of {node._step}"
    return f"[{node._start}:{node._stop}:{node._step}]"


def _seeds(nodes: list[Any]) -> list[Any]:
    return [vars(vars(node).get("_rng_pool", node)).get("_seed") for node in nodes]


def _stream_seeds(nodes: list[Any]) -> dict[str, str]:
    """A digest, since `datasets` keeps a generator and not the seed that it was made from."""
    sources = [n._source if type(n) is g.source.SourceMapDataset else n for n in nodes]
    streams = [node._hf_ds for node in nodes if graph.is_hugging_face(node)]
    streams += [one.dataset for one in sources if maxtext.is_source(one)]
    if not streams:
        return {}
    states = [state for one in streams for state in hf_stages.randomness(one)]
    text = json.dumps(states, sort_keys=True, default=lambda array: array.tolist())
    return {"stream_seed": f"#{xxhash.xxh3_64_hexdigest(text.encode())}" if states else ""}


def _length(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, OverflowError, NotImplementedError):
        return None


def _fact(values: Iterable[Any]) -> str:
    return _shortened(", ".join(str(int(v)) for v in values if hasattr(v, "__index__")))


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_FACT:
        return text
    return f"{text[:_LONGEST_FACT]}... #{xxhash.xxh3_64_hexdigest(text.encode())}"
