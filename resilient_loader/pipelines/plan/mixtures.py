"""The mixtures of a lane that can change at a restart."""

import collections
from collections.abc import Iterator

from resilient_loader.pipelines.plan.stages import Plan, Stage
from resilient_loader.state.mixtures import path_of

_REWIND = ("RepeatIterDataset", "CacheIterDataset")


def changeable(plan: Plan) -> dict[str, Stage]:
    """The mixtures that can change, by path: each `IterDataset.mix` whose index only rises."""
    found = dict(_beneath(plan.top, ""))
    uses = collections.Counter(plan.top.below(sliced_only=True)) if found else {}
    return {path: stage for path, stage in found.items() if uses[stage] == 1}


def _beneath(stage: Stage, path: str) -> Iterator[tuple[str, Stage]]:
    while not stage.branches:
        is_known = stage.kind and stage.kind not in _REWIND
        if not is_known or stage.is_indexed or stage.is_leaf or len(stage.inputs) > 1:
            return
        (stage,) = stage.inputs
    given = stage.node._parents_structure
    if type(given) in (list, tuple) or (type(given) is dict and set(given) == set(stage.branches)):
        yield path, stage
        for name, one in stage.branches.items():
            yield from _beneath(one, path_of(path, name))


def weights(stage: Stage) -> dict[str, int]:
    """grain's whole numbers, in the order in which it tries the sources."""
    return dict(zip(stage.branch_names, stage.node._proportions, strict=True))
