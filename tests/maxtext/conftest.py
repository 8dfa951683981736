"""These tests run only where MaxText is installed: see `make test-maxtext`."""

import importlib.metadata
import os
import runpy
from pathlib import Path

import jax
import pytest

GUARD = Path(__file__).parent / "guard"

# Not `find_spec`, which takes this folder for the package where there is no other.
if not any(importlib.metadata.distributions(name="maxtext")):
    collect_ignore_glob = ["*"]
else:
    runpy.run_path(str(GUARD / "sitecustomize.py"))
    os.environ.update(
        PYTHONPATH=os.pathsep.join(filter(None, [str(GUARD), os.environ.get("PYTHONPATH")])),
        DECOUPLE_GCLOUD="TRUE",
        NO_GCE_CHECK="true",
        HF_HUB_OFFLINE="1",
        JAX_PLATFORMS="cpu",
        JAX_NUM_CPU_DEVICES="2",
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        TOKENIZERS_PARALLELISM="false",
    )
    jax.config.update("jax_num_cpu_devices", 2)  # this process has read its environment already


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    from support.maxtext.maxtext_corpus import write_corpus

    folder = tmp_path_factory.mktemp("corpus")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", str(folder / "hf"))
        yield write_corpus(folder)
