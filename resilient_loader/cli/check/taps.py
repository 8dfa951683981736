"""Cuts a pipeline off where its workers divide the data, so that the division can be examined.

Later stages batch, pack and augment each worker's share on its own, so their output depends on the
worker count even when all is well. The records at the cut do not.
"""

from collections.abc import Callable
from typing import Any

import grain

from resilient_loader.pipelines import graph
from resilient_loader.pipelines import internals as g
from resilient_loader.pipelines.plan import Plan

Tap = Callable[[int], Any]
"""Given a worker count, returns a pipeline of the records at one cut."""


class _Apply(grain.transforms.Map):  # type: ignore[misc]
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def map(self, element: Any) -> Any:
        return self._function(element)


def taps(plan: Plan, label: Callable[[Any], Any], *, streams: bool) -> list[Tap]:
    """One tap for each cut. It yields `label(record)`, which is computed in the worker.

    For a record that a `MapDataset` filters out, it yields None. If a source `streams`, the cut
    moves down to it: a `random_map` would disguise its repeats.
    """
    if (arguments := plan.blueprint.loader) is not None:
        bare = {**arguments, "operations": [_Apply(label)]}
        return [lambda count: grain.DataLoader(**bare, worker_count=count)]

    def tap(node: Any) -> Tap:
        return lambda count: node.map(label).mp_prefetch(
            grain.multiprocessing.MultiprocessingOptions(
                num_workers=count, per_worker_buffer_size=max(plan.buffer_size, 16)
            ),
            worker_init_fn=plan.worker_init_fn,
            sequential_slice=plan.spec.sequential,
        )

    return [tap(reader) for node in _cuts(_iterable(plan)) for reader in _readers(node, streams)]


def reader_threads(plan: Plan) -> int:
    """The most threads that read one `MapDataset` at a time, in one worker."""
    found = (vars(node).get("_read_options") for node in graph.walk(_iterable(plan)))
    counts = (
        min(int(options.num_threads), int(options.prefetch_buffer_size))
        for options in found
        if options is not None
    )
    return max(counts, default=0)


def _iterable(plan: Plan) -> Any:
    if not isinstance(plan.lane, grain.MapDataset):
        return plan.lane
    elastic = plan.blueprint.elastic
    return plan.lane.to_iter_dataset(elastic[2] if elastic else None)


def _cuts(root: Any) -> list[Any]:
    found, stack = {}, [root]
    while stack:
        node = stack.pop()
        # grain's own stages that read an `IterDataset` pass a slice on to it.
        slices = hasattr(node, "set_slice") and not type(node).__module__.startswith("grain.")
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
