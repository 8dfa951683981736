"""An `IterDataset`. Workers run what lies beneath any `mp_prefetch` or `device_put`."""

from collections.abc import Callable
from typing import Any

import grain

from resilient_loader.core.adapter import RunLanes
from resilient_loader.core.feed import END, Feed, Item
from resilient_loader.core.positions import LaneSpec
from resilient_loader.core.prefetch import Prefetcher
from resilient_loader.errors import ConfigError
from resilient_loader.options import HostOptions
from resilient_loader.pipelines import graph, identity
from resilient_loader.pipelines import internals as g
from resilient_loader.pipelines.adapter import Adapter, Workers
from resilient_loader.pipelines.formats import Bare, Interleave
from resilient_loader.pipelines.later_stages import LaterStages
from resilient_loader.pipelines.recipe import Recipe
from resilient_loader.state.records import State


class IterDatasetAdapter(Adapter):
    wraps = grain.IterDataset
    later_stages: LaterStages | None

    def __init__(self, pipeline: Any, workers: Workers) -> None:
        self._placing: tuple[Callable[[Any], Any], int] | None = None
        self.facts = identity.of_dataset(graph.walk(pipeline))
        self.free_batch_sizes = identity.batch_sizes_that_may_change(pipeline)
        below = pipeline._parent if _prefetches(pipeline) else pipeline
        if _places_on_devices(below):
            self._placing = (
                below._map_fn,
                pipeline._prefetch_buffer_size if below is not pipeline else 1,
            )
            pipeline = below._parent._parent
        found = [node for node in graph.walk(pipeline) if graph.is_mp_prefetch(node)]
        if len(found) > 1:
            raise ConfigError(
                f"the pipeline has {len(found)} mp_prefetch stages, and only one can be "
                "supervised; mix or join the datasets first, and call mp_prefetch once on the "
                "result"
            )
        if found:
            self._take_apart(pipeline, found[0], workers)
        else:
            self._take_whole(pipeline, workers)
        if any(map(_places_on_devices, graph.walk(self.lane))):
            raise ConfigError(
                "workers have no devices, so device_put cannot run in them; make it the last "
                "stage, or call mp_prefetch before it"
            )
        self.spec = self.spec._replace(divides_a_stream=self.has_stream_to_divide(self.spec.lanes))
        self.formats = self.dataset_formats()

    def _take_whole(self, pipeline: Any, workers: Workers) -> None:
        total = self.worker_count(0, workers)
        self.lane, self.spec = pipeline, LaneSpec(Interleave.name if total else Bare.name, total)
        self.recipe = Recipe(dataset=pipeline, split_by_us=total > 0)

    def _take_apart(self, pipeline: Any, node: Any, workers: Workers) -> None:
        first, self.lane = node._datasets[0], graph.worker_dataset(node)
        sliced = first._parent._parent
        sequential = sliced is not self.lane and sliced._sequential_slice
        total = self.worker_count(len(node._datasets), workers)
        self.spec = LaneSpec(Interleave.name, total, sequential)
        options = g.prefetch.get_dataset_options(pipeline)
        self.recipe = Recipe(dataset=self.lane, options=options, parallel=True)
        self.buffer_size, self.worker_init_fn = first._buffer_size, graph.user_init_fn(first)
        if graph.below_annotations(pipeline) is not node:
            self.later_stages = LaterStages(pipeline, node)

    def own_feed(self, state: State | None, run: RunLanes, skip: int, options: HostOptions) -> Feed:
        if self.later_stages is None:
            feed = super().own_feed(state, run, skip, options)
        else:
            feed = self.later_stages.open(self, state, run, skip=skip, options=options)
        if self._placing is None:
            return feed
        place, depth = self._placing

        def produce() -> Item:
            item = feed.peek()
            feed.advance(item)
            return item if item.batch is END else Item(place(item.batch), item.position)

        return Prefetcher(produce, origin=feed.origin, depth=depth, on_close=feed.close)


def _prefetches(node: Any) -> bool:
    return type(node) is g.prefetch.ThreadPrefetchIterDataset


def _places_on_devices(node: Any) -> bool:
    """Whether this is the map within grain's `device_put`, which lies between two prefetches."""
    function = vars(node).get("_map_fn")
    module = getattr(function, "__module__", "") or ""
    return module.startswith("grain.") and module.endswith(".device_put")
