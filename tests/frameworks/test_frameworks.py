"""Keras and Kauldron, unedited, end with plain grain's weights after a kill and after a restart."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import orbax.checkpoint as ocp
import pytest
from support.helpers import TESTS

PROGRAMS = Path(__file__).parent / "programs"
RUN = ("-m", "resilient_loader", "run")

pytestmark = pytest.mark.timeout(900)


def python(folder, *arguments, status=0):
    folder.mkdir(exist_ok=True)
    loopback_only = TESTS / "maxtext" / "guard"
    env = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, (PROGRAMS, loopback_only))),
        "KERAS_HOME": str(folder),
        "NO_GCE_CHECK": "true",
        "JAX_PLATFORMS": "cpu",
    }
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def with_a_trap(folder, key):
    folder.mkdir()
    (folder / f"trap-{key}").touch()
    return folder


def assert_a_worker_was_killed(folder, done):
    """And early, so that its successor's batches are trained on."""
    assert (folder / "sprung").exists()
    assert re.search(r"died of SIGKILL at step \d;", done.stderr), done.stderr


def test_keras(tmp_path):
    program = PROGRAMS / "keras_program.py"
    epochs, weights = python(tmp_path / "plain", program).stdout.splitlines()
    assert epochs == "epochs [0, 1, 2]"

    done = python(wrapped := with_a_trap(tmp_path / "wrapped", 100), program, "--wrap")
    assert_a_worker_was_killed(wrapped, done)
    assert done.stdout.splitlines() == [epochs, weights]

    ours = with_a_trap(tmp_path / "ours", 100)
    assert_a_worker_was_killed(ours, python(ours, *RUN, program, "--stop", status=-signal.SIGKILL))
    assert python(ours, *RUN, program).stdout.splitlines() == ["epochs [2]", weights]


def kauldron(folder, *launcher):
    config = f"--cfg={PROGRAMS / 'kauldron_config.py'}"
    return python(folder, *launcher, "-m", "kauldron.main", config, f"--cfg.workdir={folder}")


def final_weights(folder):
    state = ocp.StandardCheckpointer().restore(folder / "checkpoints" / "ckpt_24" / "default")
    return [leaf.tobytes() for leaf in jax.tree.leaves(state["params"])]


def test_kauldron(tmp_path):
    kauldron(tmp_path / "plain")
    assert len(weights := final_weights(tmp_path / "plain")) == 2

    done = kauldron(ours := with_a_trap(tmp_path / "ours", 136), *RUN)
    assert_a_worker_was_killed(ours, done)
    assert final_weights(ours) == weights

    for name, launcher in (("restarted", RUN), ("back to plain", ())):
        folder = shutil.copytree(ours, tmp_path / name)
        shutil.rmtree(folder / "checkpoints" / "ckpt_24")
        done = kauldron(folder, *launcher)
        assert "training loop at step 12" in done.stdout + done.stderr
        assert final_weights(folder) == weights
