"""The examples, run as a user would run them."""

import os
import re
import runpy
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from support.helpers import TESTS, is_alive, plain_stream, run, script_env, wait_for

EXAMPLES = TESTS.parent / "examples"


def train_until_sigterm(command):
    """Return what it prints once the signal has gone to it and to every process below it."""
    with subprocess.Popen(command, env=script_env(), stdout=subprocess.PIPE, text=True) as trainer:
        try:
            assert trainer.stdout.readline().startswith("step 100:")
            family = [child.pid for child in psutil.Process(trainer.pid).children(recursive=True)]
            assert len(family) >= 4, "a supervisor, a template and two workers"
            for pid in family:
                os.kill(pid, signal.SIGTERM)
            trainer.send_signal(signal.SIGTERM)
            output = trainer.stdout.read()
            assert trainer.wait() == 128 + signal.SIGTERM, output
        finally:
            trainer.kill()
    wait_for(lambda: not any(map(is_alive, family)), "the loader's processes to end")
    return output


@pytest.mark.slow
def test_training_saves_on_sigterm_and_resumes_to_the_weights_that_plain_grain_gives(tmp_path):
    script = EXAMPLES / "train_with_orbax.py"
    command = [sys.executable, script, tmp_path, f"--save-every={10**9}"]
    output = train_until_sigterm([*command, f"--steps={10**9}"])
    stopped = int(re.search(r"saved at step (\d+) on SIGTERM, 0 restarts", output)[1])
    steps = stopped + 50

    resumed = run([*command, f"--steps={steps}"]).stdout

    example = runpy.run_path(str(script))
    model = example["initial_model"]()
    for batch in plain_stream(example["pipeline"](), steps)[0]:
        model, _ = example["train_step"](model, batch)
    assert resumed.startswith(f"resumed at step {stopped}\n")
    assert resumed.endswith(f"done at step {steps}, weights {example['digest'](model)}\n")


@pytest.mark.slow
def test_the_image_classifier_resumes_to_the_weights_that_plain_grain_gives(tmp_path):
    command = [
        sys.executable,
        EXAMPLES / "classify_images.py",
        "--epochs=2",
        f"--checkpoints={tmp_path}",
    ]
    plain = run([*command, "--plain"]).stdout
    shutil.rmtree(tmp_path / "200")
    wrapped = run(command)
    assert "100/200" in wrapped.stderr and "200/200" in wrapped.stderr
    assert wrapped.stdout == plain
    assert float(plain.split()[1].rstrip(",")) > 0.6


@pytest.mark.slow
@pytest.mark.hugging_face
def test_the_mixture_gets_past_its_bad_file_and_resumes_to_the_same_batch(tmp_path):
    def output(folder, steps):
        command = [sys.executable, EXAMPLES / "mix_files.py", tmp_path / folder, f"--steps={steps}"]
        return run(command).stdout

    whole, first = output("whole", 60), output("halves", 30)
    assert output("halves", 30) == whole != first
    assert "skipped files: 1" in whole and "books: " in whole
