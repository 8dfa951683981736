"""A restart whose checkpoint holds no position in the data: find the position, or stop."""

import logging
from typing import Any

from etils import epath
from maxtext.utils.rampup_batch import RampupBatchManager

from resilient_loader import StateError

_logger = logging.getLogger("resilient_loader")


def last_step_saved(config: Any) -> int | None:
    """Every one of MaxText's trainers names a checkpoint's directory after its step."""
    if not config.checkpoint_dir or not (directory := epath.Path(config.checkpoint_dir)).exists():
        return None
    return max((int(x.name) for x in directory.iterdir() if x.name.isdecimal()), default=None)


def skip_as_told(iterators: list[Any], config: Any, step: int | None, unknown: str) -> None:
    """Skip the batches that the user has written into a file, whose name has the step."""
    name = "batches_used_at_start" if step is None else f"batches_used_at_step_{step}"
    file = epath.Path(config.checkpoint_dir) / name
    if not file.exists():
        raise StateError(
            f"{_checkpoint(step)} gives no position in the data, and its step does not tell how "
            f"many batches were used, as {unknown}. To go on, write the number of batches that "
            f"each host has used into {file}, and run the same command again. 0 starts the data "
            "at its first batch."
        )
    if not (text := file.read_text().strip()).isdecimal():
        raise StateError(f"{file} must hold a number of batches, such as 0, and not {text!r}")
    _skip(iterators, step, int(text), f"as {file} says")


def skip_to_step(iterator: Any, config: Any, step: int) -> None:
    if config.reuse_example_batch:
        return  # every step trains on the first batch
    count = step + 1
    if config.enable_rampup_batch_size:
        _, count, _ = _ramp_up(config, step)
    why = "which is right if the data, the batch size and the hosts have not changed"
    _skip([iterator], step, count, why)


def resume_ramp_up(loader: Any, manager: Any, step: int) -> None:
    """Set a ramp-up right after `skip_to_step`. MaxText would resume it a step late."""
    resumed, _, rows = _ramp_up(loader.config, step)
    vars(manager).update(vars(resumed))
    loader.rampup_active = _is_ramping(manager)
    if rows:
        loader.batch_buffer, loader.buffer_start = loader.load_next_batch_pre_sharding(), rows


def _ramp_up(config: Any, step: int) -> tuple[Any, int, int]:
    """MaxText's schedule after `step`, the batches used up, and the rows used of the next."""
    manager, steps_left = RampupBatchManager(config, 0), step + 1
    while steps_left and _is_ramping(manager):
        manager.update()
        steps_left -= 1
    batches, rows = divmod(manager.total_used_samples, manager.global_batch_size_end)
    if _is_ramping(manager):
        return manager, batches, rows
    return manager, batches + bool(rows) + steps_left, 0  # at its end, it drops a batch's rest


def _is_ramping(manager: Any) -> bool:
    return bool(manager.global_batch_size_current < manager.global_batch_size_end)


def _skip(iterators: list[Any], step: int | None, count: int, why: str) -> None:
    _logger.warning(
        f"resilient_loader: {_checkpoint(step)} has no data state. Skipping {count} batches, {why}."
    )
    for turn, iterator in enumerate(iterators):  # MaxText reads several by turns
        turns = len(range(turn, count, len(iterators)))
        reads_per_turn = max(1, int(iterator.expansion_loading_factor_for_grain))
        iterator.dataloader.batches.skip(turns * reads_per_turn)


def _checkpoint(step: int | None) -> str:
    return "load_full_state_path" if step is None else f"the checkpoint of step {step}"
