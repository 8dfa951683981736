"""An `ElasticIterator`, whose state is one index that holds for any number of hosts."""

import dataclasses
from typing import Any

import grain

from resilient_loader.core.positions import LaneSpec
from resilient_loader.errors import ConfigError
from resilient_loader.pipelines.kinds.adapter import BaseAdapter, Workers, refuse_overrides
from resilient_loader.pipelines.kinds.formats import Index
from resilient_loader.pipelines.lane.recipe import Recipe
from resilient_loader.pipelines.plan import identity
from resilient_loader.pipelines.plan import internals as g
from resilient_loader.pipelines.plan.stages import Plan
from resilient_loader.pipelines.plan.workers import RUNNING_ITERATORS
from resilient_loader.state.parsing import ELASTIC_KEY


class ElasticAdapter(BaseAdapter):
    wraps = g.elastic_iterator.ElasticIterator
    any_worker_count = True

    def __init__(self, elastic: Any, workers: Workers) -> None:
        fix = "wrap a plain ElasticIterator, and make your change around the ResilientLoader"
        refuse_overrides(
            elastic, self.wraps, ("__iter__", "__next__", "get_state", "set_state"), fix
        )
        dataset, shard = elastic._ds, elastic._shard_options
        if not isinstance(dataset, grain.MapDataset):
            raise ConfigError("an ElasticIterator can be wrapped only if it is over a MapDataset")
        stride = int(elastic._global_batch_size)
        batch_size, remainder = divmod(stride, shard.shard_count)
        if remainder or batch_size < 1:
            raise ConfigError(
                f"the ElasticIterator's global batch size, {stride}, is not a multiple of its "
                f"shard count, {shard.shard_count}"
            )
        options = elastic._multiprocessing_options
        own = options.num_workers if options else 0
        total = self.worker_count(own, workers)
        running = next(filter(None, map(vars(elastic).get, RUNNING_ITERATORS)), None)
        self.spec = LaneSpec("elastic", total, base=running._global_next_index if running else 0)
        self.recipe = _ElasticRecipe(
            dataset=dataset,
            batch_size=batch_size,
            shard=shard,
            read_options=elastic._read_options,
            parallel=own > 0,
            split_by_us=total > own,
        )
        self.identity = identity.of_dataset(Plan(dataset))
        self.plan = Plan(self.recipe.unsliced(self.spec))
        self.formats = (
            Index("elastic", ELASTIC_KEY, length=len(dataset), stride=stride, workers=total),
        )
        self.cut = f"{batch_size} rows of shard {shard.shard_index} of {shard.shard_count}"
        self.buffer_size = options.per_worker_buffer_size if options else 1

    def for_pass(self, pipeline: Any, workers: Workers) -> BaseAdapter:
        """Every pass starts where the iterator stood when it was wrapped."""
        adapter = super().for_pass(pipeline, workers)
        adapter.spec = adapter.spec._replace(base=self.spec.base)
        adapter.plan = Plan(adapter.recipe.unsliced(adapter.spec))
        return adapter

    def why_not_skippable(self) -> str:
        return "an ElasticIterator cannot drop a record; catch the error in your own transform"


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ElasticRecipe(Recipe):
    batch_size: int
    shard: Any
    read_options: Any

    def unsliced(self, spec: LaneSpec) -> Any:
        rows = self.dataset[spec.base + self.shard.shard_index :: self.shard.shard_count]
        return rows.batch(self.batch_size, drop_remainder=True).to_iter_dataset(self.read_options)
