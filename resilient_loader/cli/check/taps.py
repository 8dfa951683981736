"""Cuts a pipeline off where its workers divide the data, so that the division can be examined.

Later stages batch, pack and augment each worker's share on its own, so their output depends on the
worker count even when all is well. The records at the cut do not.
"""

from collections.abc import Callable
from typing import Any

import grain

from resilient_loader.pipelines import graph
from resilient_loader.pipelines import internals as g
from resilient_loader.pipelines.adapter import Adapter

Tap = Callable[[int], Any]
"""Given a worker count, returns a pipeline of the records at one cut."""


def taps(adapter: Adapter, label: Callable[[Any], Any], *, streams: bool) -> list[Tap]:
    """One tap for each cut. It yields `label(record)`, which is computed in the worker.

    For a record that a `MapDataset` filters out, it yields None. If a source `streams`, the cut
    moves down to it: a `random_map` would disguise its repeats.
    """

    def labelled(record: Any) -> Any:
        return label(record.data if isinstance(record, grain.Record) else record)

    def tap(node: Any) -> Tap:
        return lambda count: node.map(labelled).mp_prefetch(
            grain.multiprocessing.MultiprocessingOptions(
                num_workers=count, per_worker_buffer_size=max(adapter.buffer_size, 16)
            ),
            worker_init_fn=adapter.worker_init_fn,
            sequential_slice=adapter.spec.sequential,
        )

    return [tap(reader) for node in _cuts(adapter.lane) for reader in _readers(node, streams)]


def unit(pipeline: Any) -> str:
    """What a tap yields. Workers divide a `MapDataset` only after its own batching."""
    batched = any(isinstance(node, g.batch.BatchMapDataset) for node in graph.walk(pipeline))
    return "batches" if batched else "records"


def _cuts(root: Any) -> list[Any]:
    found, stack = {}, [root]
    while stack:
        node = stack.pop()
        # grain's own stages that read an `IterDataset` pass a slice on to it.
        slices = hasattr(node, "set_slice") and not graph.is_grains(node)
        parents = node.parents
        if slices or not parents or any(isinstance(p, grain.MapDataset) for p in parents):
            found[id(node)] = node
        else:
            stack.extend(reversed(parents))
    return list(found.values())


def _readers(node: Any, streams: bool) -> list[Any]:
    if type(node) is not g.prefetch.PrefetchIterDataset:
        return [node]
    read = map(grain.MapDataset.source, graph.sources(node)) if streams else node.parents
    # Filtered records keep their turn, so that the workers' order is that of a single reader.
    return [each.to_iter_dataset(node._read_options, allow_nones=True) for each in read]
