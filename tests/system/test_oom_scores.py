"""The kernel is told to kill a worker first. Only scores are read; no memory is used up."""

import os
import signal
from pathlib import Path

import pytest
from support.helpers import strike, take, template_pid, worker_pid
from support.parts import Rows, data_loader

from resilient_loader import ResilientLoader
from resilient_loader.system import kernel


def adjustment(pid):
    return int(Path(f"/proc/{pid}/oom_score_adj").read_text())


@pytest.mark.skipif(not kernel.CAN_FORK, reason="only Linux has the score")
def test_a_worker_and_its_replacement_are_killed_before_the_trainer():
    own = adjustment(os.getpid())
    with iter(ResilientLoader(data_loader(Rows(4000), workers=1))) as iterator:
        next(iterator)
        assert adjustment(worker_pid(iterator)) == 1000
        strike(iterator, worker_pid(iterator), signal.SIGKILL)
        take(iterator, 100)
        assert adjustment(worker_pid(iterator)) == 1000
        others = os.getpid(), iterator.stats().supervisor_pid, template_pid(iterator)
        assert set(map(adjustment, others)) == {own}
