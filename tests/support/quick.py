"""Assembles a lane in this process, as a worker would."""

import functools

from resilient_loader.pipelines.kinds.data_loader import _lane_of
from resilient_loader.pipelines.lane import quicker
from resilient_loader.pipelines.lane.assembly import Assembly
from resilient_loader.pipelines.plan.internals import set_slice
from resilient_loader.pipelines.plan.stages import Plan
from resilient_loader.replay.hidden_state import Findings


def assemble(dataset, reading):
    return Assembly(Plan(dataset), reading, Findings())


def accelerate(dataset, reading):
    return assemble(dataset, reading).dataset()


def direct(loader, reading):
    lane = _lane_of(loader)
    if reading.count > 1:
        set_slice(lane, slice(reading.index, None, reading.count))
    return assemble(lane, reading).bypass(functools.partial(quicker.direct, loader))
