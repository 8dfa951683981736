"""Builds a lane's nodes in this process, as a worker would."""

import pickle

import grain

from resilient_loader.pipelines.engine import operations
from resilient_loader.pipelines.engine.node import NodeIterator
from resilient_loader.pipelines.engine.scope import Engine
from resilient_loader.pipelines.kinds.data_loader import _lane_of
from resilient_loader.pipelines.plan.internals import set_slice
from resilient_loader.pipelines.plan.stages import Plan
from resilient_loader.replay.hidden_state import Findings
from resilient_loader.state.marks import take_out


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


class accelerate(Assembled):
    """Its states have only grain's part."""

    def __iter__(self):
        iterator = super().__iter__()
        iterator.get_state = lambda: unmarked(iterator.node.state())
        return iterator


def direct(loader, reading):
    lane = _lane_of(loader)
    if reading.count > 1:
        set_slice(lane, slice(reading.index, None, reading.count))
    return iter(accelerate(lane, reading, lambda scope: operations.build(loader, scope)))


def unmarked(state):
    """grain's part of a node's state."""
    take_out(state := pickle.loads(pickle.dumps(state)))
    return state
