"""Real processes, real signals: the stream is unchanged, and the user is told once."""

import logging
import os
import re
import signal
import subprocess
import sys

import grain
import numpy as np
import psutil
import pytest
from support.helpers import (
    assert_same,
    is_alive,
    loader_warnings,
    plain_stream,
    strike,
    take,
    template_pid,
    wait_for,
    worker_pid,
)
from support.parts import Apply, FailsAt, Rows, Trap, data_loader
from support.trapped import Leaky, Outage, StartsChildren, trapped_pipeline

from resilient_loader import (
    Fault,
    FaultKind,
    Recovered,
    Recovery,
    ResilientLoader,
    WorkerFailedError,
)
from resilient_loader.system import kernel

STAGES = ["unpickling", "replay", "source", "transform", "batch", "write"]
MESSAGES = {
    "kill": "died of SIGKILL",
    "segfault": "died of SIGSEGV.*pass_by",
    "os_exit": "exited with status 0",
    "sys_exit": "exited with status 3",
    "os_error": "raised OSError: the disk is away",
    "hang": r"stalled for \d+ s.*Its last stack: .*pass_by \(parts.py:\d+\)",
    "stop": r"stalled for \d+ s.*Its last stack: .*pass_by \(parts.py:\d+\)",
}
SLOW = {"hang": ["replay", "transform"], "stop": ["write"]}


def reference(length):
    """Two lanes of `Rows` in batches of four, as plain grain makes each."""
    lanes = [
        plain_stream(grain.MapDataset.source(Rows(length))[i::2].to_iter_dataset().batch(4))[0]
        for i in range(2)
    ]
    return [batch for pair in zip(*lanes, strict=True) for batch in pair]


@pytest.mark.parametrize("stalls", [False, True])
def test_no_fault_at_any_stage_changes_the_stream(stalls, tmp_path, caplog):
    trap, events = Trap(tmp_path), []
    expected, _ = plain_stream(trapped_pipeline(trap, workers=0), 1200)
    # On a busy machine a short deadline may add a stall, so only a long one gives exact counts.
    recovery = Recovery(stall_timeout=2 if stalls else 300)
    loader = ResilientLoader(trapped_pipeline(trap), recovery=recovery, on_event=events.append)
    table = [(s, fault) for fault in MESSAGES for s in SLOW.get(fault, STAGES)]
    table = [(stage, fault) for stage, fault in table if (fault in SLOW) == stalls]
    with iter(loader) as iterator:
        batches = take(iterator, 1)
        for stage, fault in table:
            events.clear()
            trap.arm(stage, fault)
            if stage in ("unpickling", "replay"):  # only a replacement passes through these
                strike(iterator, worker_pid(iterator), signal.SIGKILL)
            batches += take(iterator, 8)
            faults = [event for event in events if isinstance(event, Fault)]
            assert not trap.armed, (stage, fault)
            assert stalls or len(faults) == 1 + (stage in ("unpickling", "replay")), faults
            told = [one for one in faults if re.search(f"^worker 0 {MESSAGES[fault]}", one.message)]
            assert told, (stage, fault, faults)
            assert f"at step {told[-1].step}" in told[-1].message
            assert events[-1].exact
        assert len(psutil.Process(template_pid(iterator)).children()) == 1
        assert iterator.stats().inexact_recoveries == 0
    assert_same(batches, expected[: len(batches)])
    assert stalls or len(loader_warnings(caplog)) < len(table), "a repeating fault flooded the log"


def test_only_the_failed_lane_is_replayed_with_one_warning(caplog):
    events = []

    def faulty_callback(event):
        events.append(event)
        raise RuntimeError("a bug in the callback")

    with iter(ResilientLoader(data_loader(Rows(400)), on_event=faulty_callback)) as iterator:
        batches = take(iterator, 10)
        wait_for(lambda: iterator.stats().buffer_fill == 1)
        assert not caplog.records, "the log must be silent while all is well"
        other = worker_pid(iterator, 0)
        strike(iterator, worker_pid(iterator, 1), signal.SIGKILL)
        batches += take(iterator, 10)
        assert worker_pid(iterator, 0) == other
        assert [worker.restarts for worker in iterator.stats().workers] == [0, 1]
        assert_same(batches + take(iterator), reference(400))
    assert loader_warnings(caplog) == ["worker 1 died of SIGKILL at step 17; replaying it."]
    assert [(type(e), e.worker, e.step) for e in events] == [(Fault, 1, 17), (Recovered, 1, 17)]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_template_and_the_supervisor_are_replaced(number, caplog):
    events, recovery = [], Recovery(stall_timeout=2 if number == signal.SIGSTOP else 300)
    loader = ResilientLoader(data_loader(Rows(800)), recovery=recovery, on_event=events.append)
    with iter(loader) as iterator:
        batches = take(iterator, 5)
        template, survivor = template_pid(iterator), worker_pid(iterator, 1)
        os.kill(template, number)
        os.kill(worker_pid(iterator, 0), signal.SIGKILL)
        batches += take(iterator, 20)
        assert not is_alive(template)
        stalled = [e.worker for e in events if getattr(e, "kind", None) is FaultKind.STALLED]
        assert worker_pid(iterator, 1) == survivor or 1 in stalled
        assert any("the template" in line for line in loader_warnings(caplog))

        supervisor = psutil.Process(iterator.stats().supervisor_pid)
        family = [supervisor, *supervisor.children(recursive=True)]
        supervisor.send_signal(number)
        batches += take(iterator, 20)
        assert not any(is_alive(process.pid) for process in family)
        assert any("the supervisor" in line for line in loader_warnings(caplog))
        assert_same(batches + take(iterator), reference(800))


def test_signals_to_every_child_at_once_cost_nothing():
    with iter(ResilientLoader(data_loader(Rows(800)))) as iterator:
        batches = take(iterator, 5)
        supervisor = psutil.Process(iterator.stats().supervisor_pid)
        family = [supervisor, *supervisor.children(recursive=True)]
        assert len(family) == 4
        for number in (signal.SIGTERM, signal.SIGINT):
            for process in family:
                process.send_signal(number)
            batches += take(iterator, 20)
        assert iterator.stats().restarts == 0
        for number in (signal.SIGSTOP, signal.SIGKILL):  # stopped first, so that all die together
            for process in family:
                os.kill(process.pid, number)
        batches += take(iterator, 20)
        assert iterator.stats().supervisor_pid != supervisor.pid
        assert_same(batches + take(iterator), reference(800))


@pytest.mark.shares(recovery=Recovery(retry_for=1))
@pytest.mark.parametrize(
    "fault, error, message",
    [
        ("segfault", WorkerFailedError, r"worker 1 died of SIGSEGV 4 times at step 5 \(record 19"),
        ("value_error", ValueError, r"bad record\nRaised in worker 1 at step 5"),
        ("os_error", OSError, r"away\nRaised \d+ times in worker 1 at step 5 \(record 19\)"),
    ],
)
def test_a_lasting_fault_is_raised_at_its_position_by_every_next(fault, error, message, caplog):
    loader = ResilientLoader(
        data_loader(Rows(80), FailsAt({19: fault})), recovery=Recovery(retry_for=1)
    )
    with iter(loader) as iterator:
        start = iterator.get_state()
        assert_same(take(iterator, 5), reference(80)[:5])
        state = iterator.get_state()
        for _ in range(3):
            with pytest.raises(error, match=message) as caught:
                next(iterator)
        assert "parts.py" in f"{caught.value} {caught.value.__cause__}"
        assert iterator.get_state() == state
        assert [record.levelno for record in caplog.records].count(logging.ERROR) == 1
        assert len(loader_warnings(caplog)) <= 1
        assert iterator.stats().supervisor_pid is None
        if fault == "value_error":
            iterator.set_state(start)
            assert_same(take(iterator, 5), reference(80)[:5])


def test_an_outage_is_waited_out_but_a_wrong_path_fails_fast(tmp_path):
    outage, events = Outage(tmp_path / "down"), []
    with iter(ResilientLoader(data_loader(Rows(400), outage), on_event=events.append)) as iterator:
        start, batches = iterator.get_state(), take(iterator, 2)
        wait_for(lambda: iterator.stats().buffer_fill == 1)
        outage.path.touch()
        batches += take(iterator, 6)
        wait_for(lambda: any(getattr(event, "attempt", 0) > 6 for event in events))
        outage.path.unlink()
        assert_same(batches + take(iterator), reference(400))

        # A lane that is rewound, as for each epoch, has still proven its path.
        outage.path.touch()
        events.clear()
        iterator.set_state(start)
        iterator.start_prefetch()
        wait_for(lambda: any(getattr(event, "attempt", 0) > 5 for event in events))
        outage.path.unlink()
        assert_same(take(iterator), reference(400))

    outage.path.touch()
    with pytest.raises(OSError, match="Raised 4 times"):
        next(iter(ResilientLoader(data_loader(Rows(400), outage))))


def test_start_up_has_its_own_deadline_and_a_pause_is_no_stall(tmp_path):
    trap, events = Trap(tmp_path), []
    recovery = Recovery(stall_timeout=1, startup_timeout=20)
    loader = ResilientLoader(trapped_pipeline(trap), recovery=recovery, on_event=events.append)
    with iter(loader) as iterator:
        trap.arm("unpickling", "stop")
        iterator.start_prefetch()
        worker = psutil.Process(worker_pid(iterator))
        wait_for(lambda: worker.status() == psutil.STATUS_STOPPED)
        with pytest.raises(psutil.TimeoutExpired):
            worker.wait(2)
        assert events == []
        worker.resume()
        next(iterator)
        wait_for(lambda: iterator.stats().buffer_fill == 1)
        worker, before = psutil.Process(worker_pid(iterator)), list(events)
        with pytest.raises(psutil.TimeoutExpired):
            worker.wait(2)
        assert events == before
        assert len(take(iterator, 5)) == 5


def test_a_leaking_worker_is_replaced_between_batches():
    events, limit = [], 40 << 20
    loader = ResilientLoader(
        data_loader(Rows(80), Leaky(3 << 20)),
        recovery=Recovery(worker_memory_limit=limit),
        on_event=events.append,
    )
    batches, peak = [], 0
    with iter(loader) as iterator:
        for batch in iterator:
            batches.append(batch)
            peak = max(peak, *(worker.private_bytes for worker in iterator.stats().workers))
    assert_same(batches, reference(80))
    assert limit / 2 < peak < 2 * limit
    kinds = [event.kind for event in events if isinstance(event, Fault)]
    assert len(kinds) >= 4
    assert set(kinds) == {FaultKind.MEMORY}


@pytest.mark.cold
def test_a_dead_workers_children_die_with_it(tmp_path):
    pipeline = data_loader(Rows(400), StartsChildren(tmp_path), workers=1)
    with iter(ResilientLoader(pipeline)) as iterator:
        next(iterator)
        grouped, detached = (int(pid) for pid in (tmp_path / "children").read_text().split())
        strike(iterator, worker_pid(iterator), signal.SIGKILL)
        wait_for(lambda: not is_alive(grouped))
    if not kernel.CAN_FORK:  # nothing there adopts a process that has left the session
        os.kill(detached, signal.SIGKILL)
        return
    assert not is_alive(detached)


def test_an_exception_that_cannot_be_pickled_keeps_its_text_and_type():
    class Picky(Exception):
        def __init__(self, code, *, handle):
            super().__init__(f"code {code}")
            self.code, self.handle = code, handle

    def fail(row):
        raise Picky(7, handle=subprocess.Popen([sys.executable, "-V"], stdout=subprocess.PIPE))

    with pytest.raises(Picky, match="code 7") as caught:
        next(iter(ResilientLoader(data_loader(Rows(8), Apply(fail)))))
    assert caught.value.code == 7
    assert "in fail" in str(caught.value.__cause__)


def test_stats_tell_whether_training_waits_and_why():
    with iter(ResilientLoader(data_loader(Rows(4000, width=10_000)))) as iterator:
        take(iterator, 10)
        wait_for(lambda: iterator.stats().buffer_fill == 1)
        stats = iterator.stats()
    assert (stats.batches, stats.restarts, stats.skipped_records) == (10, 0, 0)
    assert 0 < stats.wait_fraction <= 1
    assert stats.shared_bytes >= 6 * 160_000
    assert all(w.pid and w.private_bytes > 0 and w.buffered == 3 for w in stats.workers)
    flat = stats.as_dict()
    assert flat["worker_1/buffered"] == 3
    assert all(isinstance(value, int | float) and np.isfinite(value) for value in flat.values())
