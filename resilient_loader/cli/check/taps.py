"""Cuts a pipeline off where its workers divide the data, so that the division can be examined.

Later stages batch, pack and augment each worker's share on its own, so their output depends on the
worker count even when all is well. The records at the cut do not.
"""

from collections.abc import Callable
from typing import Any

import grain

from resilient_loader.pipelines.kinds.adapter import BaseAdapter
from resilient_loader.pipelines.plan.stages import Plan, Stage, sources_of
from resilient_loader.pipelines.plan.table import READER

Tap = Callable[[int], Any]
"""Given a worker count, returns a pipeline of the records at one cut."""


def taps(adapter: BaseAdapter, label: Callable[[Any], Any], *, streams: bool) -> list[Tap]:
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

    cuts = dict.fromkeys(_cuts(adapter.plan.top))
    return [tap(reader) for stage in cuts for reader in _readers(stage, streams)]


def unit(pipeline: Any) -> str:
    """What a tap yields. Workers divide a `MapDataset` only after its own batching."""
    batched = any(s.is_indexed and s.row.gives == "batches" for s in Plan(pipeline).stages)
    return "batches" if batched else "records"


def _cuts(stage: Stage) -> list[Stage]:
    # grain's own stages that read an `IterDataset` pass a slice on to it.
    slices = stage.is_interleave or (hasattr(stage.node, "set_slice") and not stage.kind)
    if slices or not stage.inputs or any(one.is_indexed for one in stage.inputs):
        return [stage]
    return [cut for one in stage.inputs for cut in _cuts(one)]


def _readers(stage: Stage, streams: bool) -> list[Any]:
    if stage.row is not READER:
        return [stage.node]
    sources = (grain.MapDataset.source(source.reader) for source in sources_of(stage))
    # Filtered records keep their turn, so that the workers' order is that of a single reader.
    read = sources if streams else stage.node.parents
    return [each.to_iter_dataset(stage.read_options, allow_nones=True) for each in read]
