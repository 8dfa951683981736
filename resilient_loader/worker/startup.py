"""A worker's start: loading the user's code, and probing its sources where that is needed."""

import collections
import importlib
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any

from resilient_loader.core import messages as p
from resilient_loader.core.adapter import LaneRecipe, data_changed
from resilient_loader.core.outages import is_retried
from resilient_loader.core.positions import STREAMS, LanePosition, SourceKind
from resilient_loader.errors import ConfigError, LoaderError
from resilient_loader.options import Recovery
from resilient_loader.replay import probe, table
from resilient_loader.replay.trial import Trial
from resilient_loader.shipping.pipeline_file import unpack
from resilient_loader.shipping.settings import Settings
from resilient_loader.shipping.worker_options import WorkerOptions
from resilient_loader.system import kernel
from resilient_loader.transport.classes import dumps_state
from resilient_loader.worker import cleanup
from resilient_loader.worker.link import Link
from resilient_loader.worker.slow_imports import ImportTimer

_QUICK_LOAD_SECONDS = 1.0
_HABITS = {
    "streams": "is a streaming source, which ignores its key",
    "unrepeatable": "is a streaming source, which ignores its key",
    "random": "gives a different record each time",
    "unknown": "could not be told from a streaming source",
    "opaque": "is not read by key",
    "": "could not be probed",
}


class Startup:
    """Loads a job's pipeline. Until the user's `options` are loaded, defaults stand in for them."""

    def __init__(self, job: p.Job, pipeline_fd: int) -> None:
        self._job, self.pipeline_fd = job, pipeline_fd
        self._parts = unpack(pipeline_fd, job.assignment.span)
        self._began = time.monotonic()
        self.options = WorkerOptions(recovery=Recovery(), fast_path=False, always_probe=False)

    def load(self, send: Callable[[p.Notice], None]) -> LaneRecipe:
        settings: Settings = next(self._parts)
        if kernel.CAN_FORK:
            sys.meta_path.insert(0, ImportTimer(settings.preload, send))
        _take_on(settings)
        self.options = next(self._parts)
        lane = self._job.assignment.number, self._job.assignment.spec.lanes
        next(self._parts)(*lane)  # grain's own set-up
        if (worker_init_fn := next(self._parts)) is not None:
            worker_init_fn(*lane)
        recipe: LaneRecipe = list(self._parts)[-1]
        settings.register_imported_pytrees()
        return recipe

    def check_sources(self, recipe: LaneRecipe) -> p.Rerouted | None:
        """Have the probe look at those that do not give their samples again. Raises for other data.

        A source that may stream is left alone, since to read it would move it.
        """
        position = self._job.position
        if self.options.recovery.replay == "state":
            recipe.check_data({})
            return None
        recipe.check_data(position.samples)
        if position.unsaved or self._job.strategy or self.options.recovery.replay != "auto":
            return None
        source_kinds = position.source_kinds or {}
        may_read = position.source in ("indexed", "opaque")
        sampled = [
            (name, source, samples)
            for name, source, samples in recipe.sampled_sources(position.samples)
            if source_kinds.get(type(source).__name__, "indexed" * may_read) == "indexed"
        ]
        for name in (name for name, _, _ in sampled if position.suspects.get(name)):
            raise data_changed(f"the source {name} gives other records for the same keys")
        # Any other suspect that is still taken for indexed augments some of its records.
        if not position.suspects and (suspects := probe.changed_sources(sampled)):
            return p.Rerouted(position._replace(source="", suspects=suspects), self._job.strategy)
        return None

    def probe(self, recipe: LaneRecipe, link: Link) -> p.Probed | None:
        """Read from the pipeline to learn of it, which spoils this process, if that is of use."""
        position = self._job.position
        if not self._job.may_probe:
            return None
        probed = self._probe_sources(recipe, link)
        source = probed.source if probed else recipe.traits.source or position.source
        if (probed and probed.reads) or not self._wants_trial(recipe, source):
            return probed
        source_kinds = probed.source_kinds if probed else position.source_kinds
        found = p.Probed(source, source_kinds=source_kinds)
        stages = probe.representatives(recipe.unknown_stages())
        untried = collections.Counter(map(type, stages))
        for stage in stages:
            try:
                trial = Trial(stage, saved=_copied, before_read=lambda: link.send(p.Probing()))
                if reason := trial.why_not_exact():
                    is_lost = not stage.parents and not trial.repeats
                    return found._replace(
                        source="unrepeatable" if is_lost else source, trial=reason
                    )
            except Exception as error:
                untried[type(stage)] -= 1
                if untried[type(stage)] and self.options.recovery.max_skipped_files:
                    continue  # its file may be skipped, and another of its class is tried
                if is_retried(error, self.options.recovery):
                    raise
                name = type(stage).__name__
                return found._replace(trial=f"Saving and restoring {name} raised {error!r}.")
        return found._replace(trial="")

    def _wants_trial(self, recipe: LaneRecipe, source: SourceKind) -> bool:
        position, traits = self._job.position, recipe.traits
        restores = source in ("indexed", "random", "opaque") and not traits.why_not_restorable
        may_be_entered = not traits.has_unknown_stage and source != "unrepeatable"
        return (
            bool(position.state)
            and position.trial is None
            and self.options.recovery.replay == "auto"
            and traits.needs_trial
            and (restores or may_be_entered)
        )

    def _probe_sources(self, recipe: LaneRecipe, link: Link) -> p.Probed | None:
        job, position = self._job, self._job.position
        if recipe.traits.source or (position.bookmark and not recipe.traits.has_unplaced_source):
            return None
        # A probe uses up the records of a queue, so one is not read unless it has to be.
        may_read = not recipe.traits.has_keyless_source
        matters = bool(position.state or job.assignment.spec.base)
        matters |= job.options.skipping or recipe.traits.divides_sources
        matters |= self.options.always_probe or (may_read and job.assignment.skip_to > 0)
        hands_out = bool(job.assignment.map_workers and recipe.traits.classes_to_probe)
        hands_out &= not recipe.traits.seems_to_stream
        helps = may_read and (job.careful or recipe.traits.gains_from_probe or hands_out)
        # If one class of source streams, the others need not be read again with it.
        is_mixed = position.source == "streams" and recipe.traits.classes_to_probe > 1
        is_unsure = table.is_unsure(position) or (is_mixed and position.source_kinds is None)
        wanted = (matters and is_unsure) or (helps and not position.source)
        if not (wanted or job.probe_reads):
            return None
        cause, sampled = None, recipe.sampled_sources(position.samples)
        try:
            kind, reads, classes = probe.probe(
                recipe.sources_to_probe(),
                earlier=job.probe_reads,
                seed=job.assignment.number + position.batches,
                before_read=lambda: link.send(p.Probing()),
                suspects=[source for name, source, _ in sampled if name in position.suspects],
            )
        except probe.UnreadableSource as failure:
            problem, cause = f"{failure} raised {failure.__cause__!r}", failure.__cause__
        if cause is not None:  # outside the handler, which would change what it seems to wrap
            if is_retried(cause, self.options.recovery):
                raise cause
            return p.Probed(position.source, problem=f"{problem} for every key")
        if recipe.traits.makes_datasets and kind in ("indexed", "random"):
            kind = "opaque"  # only a sample of its datasets was seen
        # Telling a stream from a random source costs one more load, and can wait for a replay.
        again = matters or time.monotonic() - self._began < _QUICK_LOAD_SECONDS
        return p.Probed(kind, reads if again else b"", source_kinds=classes)

    def position(self, recipe: LaneRecipe, link: Link) -> LanePosition:
        """The job's position, with what the recipe says. Raises if the source will not do."""
        job, lanes = self._job, self._job.assignment.spec.lanes
        source, trial = job.position.source, job.position.trial
        if source != "unrepeatable" or trial == "":
            source = recipe.traits.source or source
        if recipe.traits.divides_sources and source not in ("indexed", "random", "opaque"):
            if source in STREAMS or recipe.traits.seems_to_stream:
                raise ConfigError(
                    f"the source ignores its key and streams, so with workers={lanes} each worker "
                    "would deliver the same records; leave workers= out, or interleave one "
                    "dataset for each file"
                )
            text = (
                f"Its source {_HABITS[source]}. If that source ignores its key, each of the "
                f"{lanes} workers delivers the same records."
            )
            link.send(p.Notice("divided source", text))
        if source == "unrepeatable" and job.options.skipping:
            raise ConfigError(
                "a record of this source cannot be singled out to skip it, since the source gives "
                "other records each time that it is read from its start"
            )
        if self._wants_trial(recipe, source):
            trial = "Its stages could not be tried."
        forward = source in STREAMS or recipe.traits.holds_records_back or bool(trial)
        forward |= job.position.forward or bool(recipe.traits.why_not_restorable)
        return job.position._replace(source=source, forward=forward, trial=trial)


def _take_on(settings: Settings) -> None:
    cleanup.forget_inherited()
    settings.set_up_interpreter()
    for name in settings.preload:
        _require(name)
    if settings.script is not None:
        try:
            settings.script.run()
        except (Exception, SystemExit) as error:
            raise _of_top_level(error) from error
    # The trainer runs its script's exit handlers. Ours may come in the middle of the run.
    cleanup.forget_inherited()
    settings.apply()


def _require(name: str) -> None:
    try:
        importlib.import_module(name)
    except LoaderError:
        raise
    except Exception as cause:
        raise ConfigError(
            f"workers cannot import {name!r} ({type(cause).__name__}: {cause})"
        ) from cause


def _of_top_level(error: BaseException) -> BaseException:
    if isinstance(error, LoaderError) and not isinstance(error, ConfigError):
        raise error  # a module has changed, which is no fault of the script's
    advice = (
        'Move what only the trainer should do under `if __name__ == "__main__":`, or pass '
        "import_main=False to ResilientLoader"
    )
    if is_retried(error, Recovery()):  # it may pass, so it keeps its type and is retried
        error.add_note(f"It was raised by the main script's top level. {advice}.")
        raise error
    return ConfigError(
        f"the main script's top level raised {type(error).__name__} ({error}) when a worker ran "
        f"it. {advice}"
    )


def _copied(state: Any) -> Any:
    return pickle.loads(dumps_state(state))
