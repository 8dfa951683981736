"""What we rely on in MaxText, checked as a whole before any of it is replaced."""

import importlib
import inspect
import logging
import operator
from typing import Any

from resilient_loader import ConfigError

TESTED = ("0.2.7",)

# The parameters of each function that is replaced, or on whose behaviour we build.
_EXPECTED = {
    "input_pipeline.input_pipeline_interface": {
        "create_process_specific_iterator": (
            "config mesh process_indices input_iterator is_training"
        ),
    },
    "input_pipeline.multihost_dataloading": {
        "_cleanup_orphaned_multiprocessing_processes": "",
        "MultiHostDataLoadIterator.__init__": (
            "self dataloader global_mesh generate_padding_batch expansion_loading_factor_for_grain"
        ),
        "MultiHostDataLoadIterator.__next__": "self",
        "MultiHostDataLoadIterator.reset": "self",
        "MultiHostDataLoadIterator.close": "self",
    },
    "input_pipeline.grain_data_processing": {
        "_PaddedElasticIterator.__init__": "self ds logical_batch_size physical_batch_size kwargs",
    },
    "common.data_loader": {
        "DataLoader.load_next_batch_pre_sharding": "self",
        "RampUpDataLoader.load_next_batch": "self args rampup_manager kwargs",
    },
    "utils.rampup_batch": {
        "RampupBatchManager.__init__": "self config step_num",
        "RampupBatchManager.update": "self",
    },
    "common.metric_logger": {"MetricLogger.record_train_metrics": "self metrics step step_time"},
    "common.checkpointing": {
        "latest_step": "checkpoint_manager",
        "save_checkpoint": "checkpoint_manager step state config data_iterator force backup",
        "load_state_if_possible": (
            "checkpoint_manager data_iterator load_parameters_from_path load_full_state_from_path "
            "checkpoint_storage_concurrent_gb abstract_unboxed_pre_state "
            "enable_single_replica_ckpt_restoring dataset_type step use_ocdbt use_zarr3 "
            "enable_orbax_v1 checkpoint_conversion_fn source_checkpoint_layout "
            "expansion_factor_real_data maxtext_config snapshotter"
        ),
    },
}


def _refusal(problem: str) -> ConfigError:
    return ConfigError(f"{problem}. Install a MaxText that is tested: {', '.join(TESTED)}")


def find(module: str) -> Any:
    """Import one of MaxText's modules."""
    try:
        return importlib.import_module(f"maxtext.{module}")
    except ImportError as error:
        raise _refusal(f"maxtext.{module} cannot be imported: {error}") from error


def check() -> None:
    for module, functions in _EXPECTED.items():
        for name, expected in functions.items():
            try:
                function = operator.attrgetter(name)(find(module))
            except AttributeError as error:
                raise _refusal(f"maxtext.{module} has no {name}") from error
            if (found := list(inspect.signature(function).parameters)) != expected.split():
                raise _refusal(f"maxtext.{module}.{name} takes {found}, not {expected.split()}")
    if (version := find("version").__version__) not in TESTED:
        logging.getLogger("resilient_loader").warning(
            f"MaxText {version} has the functions that resilient_loader expects, but only "
            f"{', '.join(TESTED)} is tested"
        )
