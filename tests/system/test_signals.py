"""A scheduler's signal to every process costs nothing, at any moment."""

import contextlib
import os
import signal
import subprocess

import grain
import psutil
import pytest
from support.helpers import take, template_pid, wait_for, worker_pid
from support.parts import INLINE

from resilient_loader import ResilientLoader

WARNINGS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
SIGNALS = (*WARNINGS, signal.SIGINT, signal.SIGTERM)


@pytest.mark.cold
@pytest.mark.parametrize("fresh", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_signals_from_the_first_moment_on_cost_nothing(capfd, fresh):
    def signal_all():
        if pid := iterator.stats().supervisor_pid:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
                    for number in SIGNALS:
                        process.send_signal(number)
                    struck.add(process.pid)
        return any(worker.buffered for worker in iterator.stats().workers)

    struck, env = set(), {"RESILIENT_LOADER_PORTABLE": "1"} if fresh else {}
    with iter(ResilientLoader(grain.MapDataset.range(1000), worker_env=env)) as iterator:
        iterator.start_prefetch()
        wait_for(lambda: signal_all() or iterator.stats().restarts, "a batch")
        signal_all()
        assert {template_pid(iterator), worker_pid(iterator)} < struck
        assert take(iterator) == [*range(1000)]
        assert iterator.stats().restarts == 0
    assert capfd.readouterr().err == ""


def test_a_program_that_user_code_starts_meets_each_signal_as_usual():
    def status(number):
        with subprocess.Popen(["sleep", "20"]) as program:
            program.send_signal(number)
        return program.returncode

    pipeline = grain.MapDataset.source(list(map(int, SIGNALS))).map(status)
    assert list(ResilientLoader(pipeline)) == [-number for number in SIGNALS]


def test_a_fork_of_user_code_outlives_warnings_and_can_be_terminated():
    def status(_):
        if (pid := os.fork()) == 0:
            for number in (*WARNINGS, signal.SIGTERM):
                signal.raise_signal(number)
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    pipeline = grain.MapDataset.range(1).map(status).to_iter_dataset(INLINE)
    assert list(ResilientLoader(pipeline)) == [-signal.SIGTERM]
