"""Builds a lane's nodes in this process, as a worker would."""

import grain

from resilient_loader.pipelines.engine import operations
from resilient_loader.pipelines.engine.node import NodeIterator
from resilient_loader.pipelines.engine.scope import Engine
from resilient_loader.pipelines.kinds.data_loader import _lane_of
from resilient_loader.pipelines.plan.internals import set_slice
from resilient_loader.pipelines.plan.stages import Plan
from resilient_loader.replay.hidden_state import Findings


class Assembled(grain.IterDataset):
    """The dataset of a lane that is sliced already. It can be iterated once."""

    def __init__(self, dataset, reading, build=lambda scope: scope.build(scope.plan.top)):
        super().__init__()
        engine = Engine(Plan(dataset), reading, Findings())
        self.marks, self._scope, self._build = engine.marks, engine.scope(), build

    def __iter__(self):
        iterator = NodeIterator(self._build(self._scope))
        self._scope.finish()
        return iterator


accelerate = Assembled


def direct(loader, reading):
    lane = _lane_of(loader)
    if reading.count > 1:
        set_slice(lane, slice(reading.index, None, reading.count))
    return iter(Assembled(lane, reading, lambda scope: operations.build(loader, scope)))
