"""What MaxText's settings let us promise. Nothing here touches MaxText or the loader."""

from typing import Any

WRAPPED_TYPES = ("hf", "grain")

# With any of these, a step is not always one batch of one size, counted from step 0.
_UNCERTAIN = (
    "enable_rampup_batch_size",
    "reuse_example_batch",
    "use_tunix_gradient_accumulation",
    "elastic_enabled",
    "load_full_state_path",
)


def why_not_wrapped(config: Any) -> str | None:
    if config.dataset_type not in WRAPPED_TYPES:
        return f"only hf and grain pipelines are wrapped, not dataset_type={_type(config)}"
    if config.dataset_type == "grain" and config.colocated_python_data_input:
        return "with colocated_python_data_input the pipeline runs on Pathways' remote hosts"
    return None


def why_no_state_is_saved(config: Any, all_hosts_load: bool) -> str | None:
    if config.enable_emergency_checkpoint or config.enable_multi_tier_checkpointing:
        return "emergency and multi-tier checkpoints hold no data state"
    if config.dataset_type == "hf" and config.elastic_enabled:
        return "the state of an hf pipeline would not survive a resize under elastic_enabled"
    if config.dataset_type == "hf" and not all_hosts_load:
        return "the state of an hf pipeline is saved only if every host loads data"
    return None


def why_steps_are_not_batches(config: Any) -> str | None:
    if 0 < config.expansion_factor_real_data < 1:
        return "expansion_factor_real_data is below 1"
    return next((f"{key} is set" for key in _UNCERTAIN if getattr(config, key)), None)


def notice(config: Any, all_hosts_load: bool) -> str | None:
    """What is unprotected in a pipeline that is wrapped, or differs from plain MaxText."""
    parts = []
    if reason := why_no_state_is_saved(config, all_hosts_load):
        uncertain = why_steps_are_not_batches(config)
        then = f"starts the data again, as {uncertain}" if uncertain else "skips to its step"
        parts.append(f"the position in the data is NOT saved: {reason}. A restart {then}.")
    if config.dataset_type == "hf" and config.grain_worker_count == 0 and config.eval_interval > 0:
        parts.append(
            "every evaluation starts at the first row. Plain MaxText's do so only with "
            "grain_worker_count=1, so its evaluation losses differ."
        )
    return " Also, ".join(parts) or None


def _type(config: Any) -> str:
    return str(getattr(config.dataset_type, "value", config.dataset_type))
