"""Puts a lane on the fast path in this process, as a worker would."""

from resilient_loader.pipelines.lane import quicker
from resilient_loader.pipelines.stages.plan import Plan


def accelerate(dataset, reading):
    return quicker.accelerate(Plan(dataset), reading)


def direct(loader, reading):
    return quicker.direct(loader, Plan(loader._dataset), reading)
