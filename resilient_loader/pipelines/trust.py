"""Which parts of a pipeline are known to restore exactly from grain's state, and which not to."""

from typing import Any

import grain

from resilient_loader.pipelines import graph
from resilient_loader.pipelines import internals as g
from resilient_loader.pipelines.streams import coverage, hf_stages
from resilient_loader.replay.bytecode import ignores_key

# Besides those that can stand above a bookmark. `mends` makes the first two so.
_EXACT = coverage.EXACT | {
    *("InterleaveIterDataset", "RebatchIterDataset", "CacheIterDataset"),
    "_OperationIterDataset",  # a `DataLoader` knows which of its operations hold records back
}


def keyless(root: Any) -> list[Any]:
    """The sources, and the user's stages above them, that never look at their key."""
    stages = (node for node in graph.walk(root) if isinstance(node, grain.MapDataset))
    readers = (n._source if type(n) is g.source.SourceMapDataset else n for n in stages)
    return [reader for reader in readers if ignores_key(reader)]


def why_not_restorable(root: Any) -> str:
    for source in keyless(root):
        return f"{type(source).__name__} ignores its key, so grain's state starts it again."
    for node in graph.walk(root):
        if graph.is_hugging_face(node) and hf_stages.is_dataset(node._hf_ds):
            return "The state that a Hugging Face stream keeps itself leaves out its buffers."
    return ""


def unknown_stages(root: Any) -> list[Any]:
    """The stages that only a trial can vouch for."""
    stages = (node for node in graph.walk(root) if isinstance(node, grain.IterDataset))
    return [stage for stage in stages if not _is_known(stage)]


def _is_known(stage: Any) -> bool:
    if graph.is_hugging_face(stage) and not hf_stages.is_dataset(stage._hf_ds):
        return False
    return graph.is_grains(stage) and type(stage).__name__ in _EXACT
