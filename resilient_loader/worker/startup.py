"""A worker's start: from a parcel to a lane that is ready to be replayed."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from resilient_loader.core import messages as p
from resilient_loader.errors import ConfigError
from resilient_loader.options import Recovery
from resilient_loader.pipelines.blueprint import Blueprint, enter_worker, known_to_be_indexed
from resilient_loader.pipelines.plan import Plan
from resilient_loader.replay import probe
from resilient_loader.shipping import pipeline_file as pickled
from resilient_loader.shipping.settings import Settings
from resilient_loader.worker import forks
from resilient_loader.worker.replay import Reroute


@dataclasses.dataclass(frozen=True)
class WorkerOptions:
    recovery: Recovery
    fast_path: bool


def pack(file: pickled.PipelineFile, plan: Plan, orders: WorkerOptions) -> pickled.PickledPipeline:
    """In the trainer. The parts stand in the order in which `Startup` takes them."""
    return file.pack(
        [
            ("the script's settings", Settings.of_this_process()),
            ("Recovery.retry_on", orders),
            ("worker_init_fn", plan.worker_init_fn),
            *plan.blueprint.stages(),
            ("the pipeline", plan.blueprint),
        ]
    )


class Startup:
    """Loads no user code until `load`, so that `orders` can say what to do if that fails."""

    def __init__(self, job: p.Job, pipeline_fd: int) -> None:
        self._job = job
        self.reads_by_key = False
        self._unpack = functools.partial(pickled.unpack, pipeline_fd, job.assignment.pickled)
        self._parts: Iterator[Any] = self._unpack()
        self._settings: Settings = next(self._parts)
        self._settings.apply()
        self.orders: WorkerOptions = next(self._parts)

    def load(self) -> tuple[Blueprint, p.LanePosition]:
        """Return the pipeline, and the job's position with the verdict on its sources."""
        spec, number, _ = self._job.assignment
        enter_worker(number, spec.lanes)
        descriptors = forks.open_descriptors()
        init_fn: Callable[[int, int], None] | None = next(self._parts)
        if init_fn is not None:
            init_fn(number, spec.lanes)
        blueprint: Blueprint = list(self._parts)[-1]
        self._settings.register_imported_pytrees()
        position = self._job.position
        if not position.source:
            connected = forks.open_descriptors() != descriptors
            position = self._probed(blueprint, position, connected=connected)
        if position.source == "streams" and blueprint.split_by_us and blueprint.sliced_sources():
            raise ConfigError(
                f"the source ignores its key and streams, so with workers={spec.lanes} each "
                "worker would deliver the same records; leave workers= out, or interleave one "
                "dataset for each file"
            )
        if self._job.limits.skipping and position.source not in ("indexed", ""):
            raise ConfigError(
                "max_skipped_records needs a source that gives the same record for a key every "
                f"time, so that a record can be singled out; this one {_HABITS[position.source]}. "
                "Read the source by key, and move any randomness into a random_map"
            )
        self.reads_by_key = position.source != "streams"
        forward = position.source == "streams" or blueprint.may_hold_records_back
        return blueprint, position._replace(forward=position.forward or forward)

    def _probed(
        self, blueprint: Blueprint, position: p.LanePosition, *, connected: bool
    ) -> p.LanePosition:
        sources = blueprint.sources()
        if not blueprint.makes_datasets and all(map(known_to_be_indexed, sources)):
            return position._replace(source="indexed" if sources else "opaque")
        limits = self._job.limits
        kind = probe.probe(
            self._doubtful_sources,
            seed=self._job.assignment.number,
            load_seconds=limits.startup_timeout / 6,
            read_seconds=limits.patience * 2,
        )
        if blueprint.makes_datasets and kind in ("indexed", "random"):
            kind = "opaque"  # only a sample of its datasets was seen
        if connected:
            # The forks shared whatever loading has opened, and may have consumed from it.
            raise Reroute(position._replace(source=kind or "unknown"))
        return position._replace(source=kind)

    def _doubtful_sources(self) -> list[Any]:
        """Of a new copy of the pipeline."""
        blueprint: Blueprint = list(self._unpack())[-1]
        return [s for s in blueprint.sources(make_datasets=True) if not known_to_be_indexed(s)]


_HABITS = {
    "streams": "is a streaming source, which ignores its key",
    "random": "gives a different record each time",
    "unknown": "could not be told from a streaming source",
    "opaque": "is not read by key",
}
