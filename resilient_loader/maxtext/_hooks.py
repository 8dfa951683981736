"""The functions of MaxText that are replaced. Each hook gets the original and a bound call."""

import dataclasses
import functools
import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any

import jax
from maxtext.common import checkpointing, data_loader, metric_logger
from maxtext.input_pipeline import input_pipeline_interface, multihost_dataloading
from maxtext.utils.exceptions import StopTraining

from resilient_loader import ConfigError, StateError
from resilient_loader.maxtext import _coverage, _restart
from resilient_loader.maxtext._pipelines import Supervised, supervise

_logger = logging.getLogger("resilient_loader")

_Original = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class _Input:
    """One pipeline that was taken over, with the config from which MaxText built it."""

    pipeline: Supervised
    config: Any
    is_training: bool
    saves_state: bool
    why_uncounted: str | None


class _AsGrain:
    """A config that passes for a grain run's, as MaxText saves the iterator of no other."""

    dataset_type = "grain"

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


def _host_iterators(data_iterator: Any) -> list[Any]:
    """MaxText holds one or a list. A host that loads nothing has a placeholder instead."""
    held = data_iterator if isinstance(data_iterator, list) else [data_iterator]
    return [x for x in held if isinstance(x, multihost_dataloading.MultiHostDataLoadIterator)]


class _Hooks:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._inputs: list[_Input] = []
        self._awaits_restore: list[Any] = []  # the iterators of the training data
        self._why_never_resumed: str | None = None
        self._skipped_to_step: int | None = None

    def _input_of(self, data_iterator: Any) -> _Input | None:
        pipelines = [x.dataloader for x in _host_iterators(data_iterator)]
        return next((x for x in self._inputs if pipelines and x.pipeline is pipelines[0]), None)

    def create_iterator(self, original: _Original, call: dict[str, Any]) -> Any:
        config, is_training = call["config"], call["is_training"]
        all_hosts_load = len(call["process_indices"]) == jax.process_count()
        created = original(**call)
        iterators = _host_iterators(created)
        reason = _coverage.why_not_wrapped(config)
        if not reason and not iterators and jax.process_index() in call["process_indices"]:
            reason = f"this trainer reads it with a {type(created).__name__}"
        if reason:
            if is_training:
                self._leave_unprotected(config, reason)
            return created
        if is_training and (notice := _coverage.notice(config, all_hosts_load)):
            _logger.warning(f"resilient_loader: {notice}")
        saves = not _coverage.why_no_state_is_saved(config, all_hosts_load)
        uncounted = _coverage.why_batches_are_uncounted(config, all_hosts_load)
        for iterator in iterators:
            pipeline = supervise(iterator, self._options)
            self._inputs.append(_Input(pipeline, config, is_training, saves, uncounted))
        if is_training:
            self._awaits_restore = iterators
        return created

    def _leave_unprotected(self, config: Any, reason: str) -> None:
        notice = f"the input pipeline is NOT protected against crashes or hangs: {reason}."
        if config.dataset_type in _coverage.NEVER_RESUMED_TYPES:
            self._why_never_resumed = reason
            notice += " It saves no position, so a restart will STOP before training."
        _logger.warning(f"resilient_loader: {notice}")

    def next_batch(self, original: _Original, call: dict[str, Any]) -> Any:
        """Take a batch for MaxText.

        Only the first batch shows that a trainer does not restore through our hook.
        """
        iterators = self._awaits_restore
        if call["self"] in iterators:
            found = self._input_of(iterators)
            if found and not found.pipeline.has_moved():
                _follow_own_checkpoints(iterators, found.config)
            self._awaits_restore = []
        return original(**call)

    def load_ramped_batch(self, original: _Original, call: dict[str, Any]) -> Any:
        loader, manager = call["self"], call["rampup_manager"]
        step, self._skipped_to_step = self._skipped_to_step, None
        if step is not None:
            _restart.resume_ramp_up(loader, manager, step)
        return original(loader, *call["args"], rampup_manager=manager, **call["kwargs"])

    def load_batch(self, original: _Original, call: dict[str, Any]) -> Any:
        """MaxText turns every error into `StopTraining`, on which the job exits with status 0."""
        try:
            return original(**call)
        except StopTraining as stop:
            failure = stop.__cause__
            if failure is None or isinstance(failure, StopIteration):
                raise
        raise failure  # outside the handler, so that it keeps its own cause

    def record_metrics(self, original: _Original, call: dict[str, Any]) -> Any:
        if stats := [(x.is_training, x.pipeline.batches.stats()) for x in self._inputs]:
            scalars = call["metrics"]["scalar"]
            scalars["data/wait_seconds"] = sum(s.wait_seconds for trains, s in stats if trains)
            for name in ("restarts", "inexact_recoveries", "skipped_records", "skipped_files"):
                scalars[f"data/{name}"] = sum(getattr(s, name) for _, s in stats)
            training = [s for trains, s in stats if trains]
            scalars["data/resume_fast_forwards"] = int(
                any(s.resume_fast_forwards for s in training)
            )
            flat = (item for s in training for item in s.as_dict().items())
            scalars.update(
                (f"data/{n}", v) for n, v in flat if n.startswith(("source_", "packing"))
            )
        return original(**call)

    def save(self, original: _Original, call: dict[str, Any]) -> Any:
        found = self._input_of(call["data_iterator"])
        if found and found.saves_state and call["config"] is not None:
            call["config"] = _AsGrain(call["config"])
        return original(**call)

    def restore(self, original: _Original, call: dict[str, Any]) -> Any:
        iterators, manager = _host_iterators(call["data_iterator"]), call["checkpoint_manager"]
        found = self._input_of(iterators)
        if found is None:
            if iterators and call["dataset_type"] in _coverage.WRAPPED_TYPES:
                raise ConfigError("MaxText built its pipeline unseen: call install() before that")
            return self._restore_unprotected(original, call)
        self._awaits_restore, self._skipped_to_step = [], None
        step = None
        if manager is not None:
            step = call["step"] if call["step"] >= 0 else checkpointing.latest_step(manager)
        if found.saves_state and call["dataset_type"] == "hf":
            call["dataset_type"] = "grain"
            if step is not None:
                _check_host_count(manager.directory / str(step) / "iter")
        train_state, parameters = original(**call)
        # Every checkpoint follows a batch, so an iterator that is at its start was given no state.
        if train_state is not None and not found.pipeline.has_moved():
            uncounted = found.why_uncounted
            if call["maxtext_config"] is not found.config:
                uncounted = "this trainer reads its data with another config than it trains with"
            if uncounted:
                _restart.skip_as_told(iterators, found.config, step, uncounted)
            elif step is not None:  # without one, this is reuse_example_batch's first start
                _restart.skip_to_step(iterators[0], found.config, step)
                self._skipped_to_step = step
        for iterator in iterators:
            iterator.dataloader.batches.start_prefetch()  # while the model is being compiled
        return train_state, parameters

    def _restore_unprotected(self, original: _Original, call: dict[str, Any]) -> Any:
        train_state, parameters = original(**call)
        reason = self._why_never_resumed
        if reason and train_state is not None and call["data_iterator"] is not None:
            raise StateError(
                "the checkpoint has no position in the data, which would start again at its first "
                f"record: {reason}. To accept that, run plain MaxText, as resilient_loader does "
                "nothing for this pipeline."
            )
        return train_state, parameters


def _check_host_count(directory: Any) -> None:
    saved = len(list(directory.glob("process_*-of-*.json"))) if directory.exists() else None
    if saved not in (None, jax.process_count()):
        raise StateError(
            f"{directory} holds the data state of {saved} hosts, and an hf pipeline cannot move to "
            f"{jax.process_count()}. Use as many hosts as before. Or remove that directory, to "
            "skip to the same step of the new hosts' stream, which repeats and misses some rows."
        )


def _follow_own_checkpoints(iterators: list[Any], config: Any) -> None:
    if (step := _restart.last_step_saved(config)) is not None:
        _restart.skip_as_told(iterators, config, step, "this trainer has checkpoints of its own")
    elif config.enable_checkpointing:
        _logger.warning(
            "resilient_loader: this trainer has checkpoints of its own. Unless it saves the "
            f"position in the data itself, a restart {_coverage.STOPS}."
        )


def _replace(owner: Any, name: str, hook: Callable[[_Original, dict[str, Any]], Any]) -> None:
    original = getattr(owner, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        return hook(original, call.arguments)

    setattr(owner, name, replacement)


def _leave_processes_alone() -> None:
    """MaxText's clean-up kills every orphan of `multiprocessing` on the machine. We leave none."""


def install(options: Mapping[str, Any]) -> None:
    if multihost_dataloading._cleanup_orphaned_multiprocessing_processes is _leave_processes_alone:
        raise ConfigError("install() has been called already in this process")
    multihost_dataloading._cleanup_orphaned_multiprocessing_processes = _leave_processes_alone
    hooks = _Hooks(options)
    _replace(input_pipeline_interface, "create_process_specific_iterator", hooks.create_iterator)
    _replace(multihost_dataloading.MultiHostDataLoadIterator, "__next__", hooks.next_batch)
    _replace(data_loader.DataLoader, "load_next_batch_pre_sharding", hooks.load_batch)
    _replace(data_loader.RampUpDataLoader, "load_next_batch", hooks.load_ramped_batch)
    _replace(metric_logger.MetricLogger, "record_train_metrics", hooks.record_metrics)
    _replace(checkpointing, "save_checkpoint", hooks.save)
    _replace(checkpointing, "load_state_if_possible", hooks.restore)
