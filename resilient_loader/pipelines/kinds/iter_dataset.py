"""An `IterDataset`. Workers run what lies beneath any `mp_prefetch` or `device_put`."""

from typing import Any

import grain

from resilient_loader.core.adapter import RunLanes
from resilient_loader.core.feed import END, Feed, Item
from resilient_loader.core.positions import LaneSpec, MixturePhase
from resilient_loader.core.prefetch import Prefetcher
from resilient_loader.errors import ConfigError
from resilient_loader.options import HostOptions
from resilient_loader.pipelines.kinds.adapter import BaseAdapter, Workers
from resilient_loader.pipelines.kinds.formats import Bare, Interleave
from resilient_loader.pipelines.kinds.later_stages import LaterStages
from resilient_loader.pipelines.lane.recipe import Recipe
from resilient_loader.pipelines.plan import identity, mixtures
from resilient_loader.pipelines.plan import internals as g
from resilient_loader.pipelines.plan.stages import Plan
from resilient_loader.pipelines.plan.workers import (
    MpPrefetch,
    below_annotations,
    placing_function,
    without_device_put,
)
from resilient_loader.state.records import State


class IterDatasetAdapter(BaseAdapter):
    wraps = grain.IterDataset
    later_stages: LaterStages | None

    def __init__(self, pipeline: Any, workers: Workers) -> None:
        whole, self._placing = without_device_put(given := Plan(pipeline))
        if any(hasattr(type(stage.node), "is_resilient_loader") for stage in given.stages):
            raise ConfigError(
                "the pipeline holds a ResilientLoader, which cannot run in another one's workers; "
                "wrap it once"
            )
        if found := MpPrefetch.find(whole):
            self._take_apart(whole, found, workers)
        else:
            total = self.worker_count(0, workers)
            self.plan, self.spec = whole, LaneSpec(Interleave.name if total else Bare.name, total)
            self.recipe = Recipe(dataset=whole.top.node, split_by_us=total > 0)
        if any(map(placing_function, self.plan.stages)):
            raise ConfigError(
                "workers have no devices, so device_put cannot run in them; make it the last "
                "stage, or call mp_prefetch before it"
            )
        changeable = {} if found and _holds_back(whole, found) else mixtures.changeable(self.plan)
        self.identity = identity.of_dataset(given, changeable)
        self.spec = self.spec._replace(
            divided=self.division(self.spec),
            phases=(MixturePhase(weights=self.identity.weights),) if changeable else (),
        )
        self.formats = self.dataset_formats()

    def _take_apart(self, whole: Plan, found: MpPrefetch, workers: Workers) -> None:
        total = self.worker_count(found.workers, workers)
        self.plan = Plan(found.lane.node)
        self.spec = LaneSpec(Interleave.name, total, found.sequential)
        options = g.prefetch.get_dataset_options(whole.top.node)
        self.recipe = Recipe(dataset=found.lane.node, options=options, parallel=True)
        self.buffer_size, self.worker_init_fn = found.buffer_size, found.worker_init_fn
        if below_annotations(whole.top) is not found.stage:
            self.later_stages = LaterStages(whole, found)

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

        return Prefetcher(
            produce, first_position=feed.first_position, depth=depth, on_close=feed.close
        )


def _holds_back(whole: Plan, found: MpPrefetch) -> bool:
    """Whether a later stage may save an earlier position of the lanes than they have come to."""
    later = set(whole.own) - {found.stage}
    return any(one.row.holds_back and one.kind != "ThreadPrefetchIterDataset" for one in later)
