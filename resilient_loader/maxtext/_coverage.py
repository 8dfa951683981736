"""What MaxText's settings let us promise. Nothing here touches MaxText or the loader."""

from typing import Any

WRAPPED_TYPES = ("hf", "grain")

# Unless it is wrapped, MaxText reads one of these from its first record after every restart.
NEVER_RESUMED_TYPES = ("hf", "tfds", "c4_mlperf")

STOPS = "will STOP before training until you say how many batches were used"


def why_not_wrapped(config: Any) -> str | None:
    if config.dataset_type not in WRAPPED_TYPES:
        return f"only hf and grain pipelines are wrapped, not dataset_type={_type(config)}"
    if config.dataset_type == "grain" and config.colocated_python_data_input:
        return "with colocated_python_data_input the pipeline runs on Pathways' remote hosts"
    return None


def why_no_state_is_saved(config: Any, all_hosts_load: bool) -> str | None:
    if config.enable_emergency_checkpoint or config.enable_multi_tier_checkpointing:
        return "emergency and multi-tier checkpoints hold no data state"
    if config.dataset_type == "hf" and _resizes_batches(config):
        return "the state of an hf pipeline would not survive a resize under elastic_enabled"
    if config.dataset_type == "hf" and not all_hosts_load:
        return "the state of an hf pipeline is saved only if every host loads data"
    return None


def why_batches_are_uncounted(config: Any, all_hosts_load: bool) -> str | None:
    """Why the step of a checkpoint does not tell how much data came before it."""
    if config.reuse_example_batch:
        return None
    if config.load_full_state_path:
        return "the steps before load_full_state_path may have read other data"
    if config.dataset_type == "grain" and 0 < config.expansion_factor_real_data < 1:
        return "with expansion_factor_real_data below 1, earlier steps ran on more hosts"
    if _resizes_batches(config):
        return "elastic_enabled with elastic_min_slice_count may change the batch size"
    if config.enable_rampup_batch_size and not all_hosts_load:
        return "enable_rampup_batch_size is set and some hosts load no data"
    return None


def _resizes_batches(config: Any) -> bool:
    return bool(
        config.elastic_enabled
        and config.elastic_min_slice_count != -1  # which waits for every slice
        and config.elastic_global_batch_size_mode == "scaled"
    )


def notice(config: Any, all_hosts_load: bool) -> str | None:
    """What is unprotected in a pipeline that is wrapped, or differs from plain MaxText."""
    parts = []
    if reason := why_no_state_is_saved(config, all_hosts_load):
        then = "skips to its step"
        if unknown := why_batches_are_uncounted(config, all_hosts_load):
            then = f"{STOPS}, as {unknown}"
        parts.append(f"the position in the data is NOT saved: {reason}. A restart {then}.")
    if config.dataset_type == "hf" and config.grain_worker_count == 0 and config.eval_interval > 0:
        parts.append(
            "every evaluation starts at the first row. Plain MaxText's do so only with "
            "grain_worker_count=1, so its evaluation losses differ."
        )
    return " Also, ".join(parts) or None


def _type(config: Any) -> str:
    return str(getattr(config.dataset_type, "value", config.dataset_type))
