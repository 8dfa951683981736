"""The position of MaxText's `HFDataSource`: a shard, and the address of the last row read in it."""

from typing import Any

from resilient_loader.core.adapter import CutShort
from resilient_loader.pipelines.sources import hf_stages, keyed
from resilient_loader.pipelines.sources.places import Mismatch, Progress, Unsupported


class MaxTextPosition(keyed.SourcePosition):
    def __init__(self, source: Any) -> None:
        super().__init__(source)
        if len(source.datasets) != 1:
            raise Unsupported("MaxText's HFDataSource has several threads; use num_threads=1.")
        stages = hf_stages.stages_of(source.dataset)
        if len(set(map(id, stages))) < len(stages):
            raise Unsupported("Two parts of the Hugging Face dataset share one position.")
        self._split = source._split_dataset_by_node

    def install(self) -> None:
        source, split = self.source, self._split
        source._split_dataset_by_node = lambda *args, **kw: hf_stages.Pass(split(*args, **kw))
        source.datasets = [hf_stages.Pass(source.datasets[0])]

    def save(self) -> Any:
        source = self.source
        return [source.n_shards, source.dataset_shards[0], source.datasets[0].address()]

    def load(self, saved: Any, progress: Progress) -> None:
        source = self.source
        if not isinstance(saved, list) or saved[:1] != [source.n_shards]:
            raise Mismatch("The bookmark is of a source with another number of shards.")
        _, shard, address = saved
        dataset = self._split(source.dataset, world_size=source.n_shards, rank=shard)
        source.dataset_shards[0] = shard
        source.datasets[0] = hf_stages.Pass(dataset, address, progress)
        source.data_iters = [iter(source.datasets[0])]
        if address and next(source.data_iters[0], None) is None:
            raise CutShort(f"Shard {shard} of the dataset ended before the position.")
