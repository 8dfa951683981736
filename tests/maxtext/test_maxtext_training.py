"""MaxText's real training loop under real faults, against an undisturbed run of plain MaxText."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import types
from pathlib import Path

import psutil
import pytest
from support.helpers import TESTS, is_alive, wait_for

pytestmark = pytest.mark.timeout(900)

PLAIN, OURS = "maxtext.trainers.pre_train.train", "resilient_loader.maxtext"
ONE_DEVICE = {"JAX_NUM_CPU_DEVICES": "1"}
KILL_WORKERS_AT, LAST_CHECKPOINT, KILL_TRAINER_AT = 10, 80, 85


class Host:
    """One trainer process."""

    def __init__(self, stem, module, arguments, hold_at, environment):
        self._log, self._metrics = Path(f"{stem}.log"), Path(f"{stem}.metrics")
        command = [TESTS / "support/maxtext/maxtext_host.py", module]
        if "eval_interval=-1" in arguments and not hold_at:
            command = ["-m", module]
        ours = {"HOLD_AT": json.dumps(hold_at), "ANNOUNCE_INTERPRETERS": "1"}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *command, *arguments, f"metrics_file={self._metrics}"],
                env={**os.environ, **ours, **environment},
                cwd=stem.parent,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )

    @property
    def log(self):
        return self._log.read_text()

    def metric(self, name):
        """Its value at each step."""
        rows = map(json.loads, self._metrics.read_text().splitlines())
        return {int(row["step"]): row[name] for row in rows if name in row}

    def workers_when_held_at(self, step):
        def held():
            assert self.process.poll() is None, self.log
            return re.search(rf"held at {step}: (\[.*\])", self.log)

        return json.loads(wait_for(held, lambda: self.log, seconds=300)[1])

    def family(self):
        return [child.pid for child in psutil.Process(self.process.pid).children(recursive=True)]

    def kill_workers_at(self, step):
        workers = self.workers_when_held_at(step)
        assert workers and set(workers) <= set(self.family())
        for pid in workers:
            os.kill(pid, signal.SIGKILL)
        self.go_on()

    def go_on(self):
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()

    def kill(self):
        if self.process.poll() is None:
            self.process.kill()
        self.process.wait()
        self.process.stdin.close()


class Job:
    """A run directory, and the trainers that are started on it one after another."""

    def __init__(self, corpus, folder, settings, hosts=1):
        self.corpus, self.folder, self.settings, self.hosts = corpus, folder, settings, hosts
        self.checkpoints = folder / "run" / "checkpoints"
        folder.mkdir(exist_ok=True)

    @contextlib.contextmanager
    def started(self, module, *more, hold_at=()):
        cache = {"jax_cache_dir": self.corpus.folder / "jax"}
        arguments = [*self.corpus.arguments(self.folder, {**cache, **self.settings}), *more]
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        attempt = len(list(self.folder.glob("*.log"))) // self.hosts
        with contextlib.ExitStack() as stack:
            hosts = []
            for index in range(self.hosts):
                joined = {}
                if self.hosts > 1:
                    joined = {"TEST_HOST": f"{index} {self.hosts} {port}", **ONE_DEVICE}
                stem = self.folder / f"attempt{attempt}-host{index}"
                hosts.append(Host(stem, module, arguments, hold_at, joined))
                stack.callback(hosts[-1].kill)
            yield hosts

    def run(self, module, *more, status=0):
        with self.started(module, *more) as hosts:
            for host in hosts:
                assert host.process.wait() == status, host.log
        return hosts[0]

    def run_until_killed(self, kill_workers_at, checkpoint, kill_trainer_at):
        """Kill the last host's workers, and later every trainer. Return the last host."""
        holds = [kill_workers_at, kill_trainer_at]
        with self.started(OURS, "--loader.on_divergence=raise", hold_at=holds) as hosts:
            for host in hosts[:-1]:
                host.go_on()
            hosts[-1].kill_workers_at(kill_workers_at)
            for host in hosts:
                host.workers_when_held_at(kill_trainer_at)
            wait_for((self.checkpoints / str(checkpoint)).exists, "the checkpoint's commit")
            family = [pid for host in hosts for pid in host.family()]
        assert hosts[0].process.returncode == -signal.SIGKILL
        wait_for(lambda: not any(map(is_alive, family)), "the loader's processes to end")
        return hosts[-1]


def assert_same_losses(ours, plain, first, last):
    for name in ("learning/loss", "eval/avg_loss"):
        expected = {step: x for step, x in plain.metric(name).items() if first <= step <= last}
        assert expected and len(set(expected.values())) == len(expected)
        assert ours.metric(name) == expected


def last_step(host):
    return max(host.metric("learning/loss"))


def disturb(corpus, folder, settings):
    """Each trainer that is not killed goes on until the data ends."""
    plain_job, job = Job(corpus, folder / "plain", settings), Job(corpus, folder / "ours", settings)
    return types.SimpleNamespace(
        plain_job=plain_job,
        job=job,
        plain=plain_job.run(PLAIN),
        killed=job.run_until_killed(KILL_WORKERS_AT, LAST_CHECKPOINT, KILL_TRAINER_AT),
        restarted=job.run("maxtext_own_trainer"),
    )


@pytest.fixture(scope="module")
def hf(corpus, tmp_path_factory):
    return disturb(corpus, tmp_path_factory.mktemp("hf"), corpus.hf())


@pytest.fixture(scope="module")
def grain(corpus, tmp_path_factory):
    return disturb(corpus, tmp_path_factory.mktemp("grain"), corpus.grain(grain_worker_count=2))


# By group, so that each set of trainings is run once when the tests are spread over processes.
@pytest.fixture(
    params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("hf", "grain")]
)
def runs(request):
    return request.getfixturevalue(request.param)


def test_killed_workers_change_no_loss(runs):
    assert re.search(r"worker \d.* SIGKILL", runs.killed.log)
    assert_same_losses(runs.killed, runs.plain, 0, KILL_TRAINER_AT)


def test_a_killed_trainer_resumes_with_the_same_losses(runs):
    assert "no data state" not in runs.restarted.log
    assert_same_losses(runs.restarted, runs.plain, LAST_CHECKPOINT + 1, last_step(runs.plain))


def test_the_end_of_the_data_ends_the_job_normally(runs):
    assert "You may have run out of training data" in runs.restarted.log
    assert runs.restarted.process.returncode == 0


def test_waiting_and_restarts_are_among_the_metrics(runs):
    restarts, waited = runs.killed.metric("data/restarts"), runs.killed.metric("data/wait_seconds")
    assert restarts[KILL_WORKERS_AT] == 0 < restarts[KILL_TRAINER_AT]
    assert 0 < waited[0] < waited[KILL_TRAINER_AT]
    assert set(runs.killed.metric("data/inexact_recoveries").values()) == {0}


def test_an_evaluation_starts_no_new_interpreter(runs):
    def interpreters_after_the_first_evaluation(host):
        later = host.log.partition("completed step: 2,")[2]
        assert "Starting eval" in later
        return later.count("a new interpreter has started")

    assert interpreters_after_the_first_evaluation(runs.plain) > 0
    assert "a new interpreter has started" in runs.killed.log
    assert interpreters_after_the_first_evaluation(runs.killed) == 0


def test_the_clean_up_that_kills_other_processes_is_never_reached(runs):
    assert "clean-up was reached" in runs.plain.log
    assert "clean-up was reached" not in runs.restarted.log


@pytest.mark.xdist_group("hf")
def test_a_restart_late_in_an_hf_run_uses_a_bookmark(hf):
    file = hf.job.checkpoints / str(LAST_CHECKPOINT) / "iter" / "process_0-of-1.json"
    [lane] = json.loads(file.read_text())["resilient_loader"]["lanes"]
    assert lane.get("bookmark")
    assert "event Recovered" in hf.restarted.log
    assert "event FastForward" not in hf.restarted.log


@pytest.mark.xdist_group("hf")
def test_an_hf_checkpoint_of_plain_maxtext_is_continued_by_skipping(hf, corpus, tmp_path):
    job = Job(corpus, tmp_path, corpus.hf(steps=55))
    shutil.copytree(hf.plain_job.checkpoints / "40", job.checkpoints / "40")
    continued = job.run(OURS)
    assert "Skipping 41 batches" in continued.log
    assert_same_losses(continued, hf.plain, 41, 54)


def test_a_corrupt_shard_fails_the_job(corpus, tmp_path):
    for name in ("train-00.parquet", "train-01.parquet"):
        shutil.copy(corpus.folder / name, tmp_path)
    os.truncate(tmp_path / "train-01.parquet", 1000)
    files = f"{tmp_path}/train-*.parquet"
    settings = corpus.hf(hf_train_files=files, enable_data_shuffling=False, eval_interval=-1)
    failed = Job(corpus, tmp_path, settings).run(OURS, status=1)
    assert failed.metric("learning/loss"), "the sound shard was trained on"
    assert "ArrowInvalid" in failed.log
    assert "Training stopped" not in failed.log


def test_two_hosts_keep_their_losses_through_a_killed_worker_and_a_restart(corpus, tmp_path):
    # Only host 0 writes JAX's cache, so with it the hosts would not come by their programs alike.
    settings = corpus.hf(steps=16, checkpoint_period=8, eval_interval=11, jax_cache_dir="")
    plain = Job(corpus, tmp_path / "plain", settings, hosts=2).run(PLAIN)
    job = Job(corpus, tmp_path / "ours", settings, hosts=2)

    killed = job.run_until_killed(kill_workers_at=2, checkpoint=8, kill_trainer_at=13)
    restarted = job.run(OURS)

    assert killed.metric("data/restarts")[13] > 0
    assert len(list((job.checkpoints / "8" / "iter").glob("process_?-of-2.json"))) == 2
    assert "no data state" not in restarted.log
    assert_same_losses(killed, plain, 0, 13)
    assert_same_losses(restarted, plain, 9, 15)
