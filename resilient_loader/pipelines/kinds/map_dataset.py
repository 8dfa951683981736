"""A `MapDataset`, whose elements the lanes take in turn. Its state is one index."""

import dataclasses
from typing import Any

import grain

from resilient_loader.core.positions import LaneSpec
from resilient_loader.pipelines.kinds.adapter import BaseAdapter, Workers, refuse_overrides
from resilient_loader.pipelines.kinds.formats import Bare, Index
from resilient_loader.pipelines.lane.recipe import Recipe
from resilient_loader.pipelines.plan import identity
from resilient_loader.pipelines.plan import internals as g
from resilient_loader.pipelines.plan.stages import Plan

_COUNTER = "counter"


class MapDatasetAdapter(BaseAdapter):
    wraps = grain.MapDataset
    any_worker_count = True

    def __init__(self, dataset: Any, workers: Workers) -> None:
        total = self.worker_count(0, workers)
        methods = ("__iter__", "to_iter_dataset") if total else ("__iter__",)
        refuse_overrides(dataset, grain.MapDataset, methods, "wrap the IterDataset that it makes")
        self.recipe = _MapRecipe(dataset=dataset, split_by_us=total > 0)
        self.spec = LaneSpec(_COUNTER if total else Bare.name, total)
        self.identity = identity.of_dataset(Plan(dataset))
        self.plan = Plan(dataset.to_iter_dataset())
        counter = Index(_COUNTER, "next_index", length=len(dataset), stride=1, workers=total)
        self.formats = (*self.dataset_formats(), counter)

    def drops_none(self, spec: LaneSpec) -> bool:
        return spec.layout == _COUNTER


@dataclasses.dataclass(frozen=True, kw_only=True)
class _MapRecipe(Recipe):
    def unsliced(self, spec: LaneSpec) -> Any:
        if spec.layout != _COUNTER:
            return self.dataset.to_iter_dataset()
        # Filtered elements keep their turn, so that the order is that of a single reader.
        rest = g.slicing.SliceMapDataset(self.dataset, slice(spec.base, None))
        return rest.to_iter_dataset(allow_nones=True)
