"""Loaders with the same settings share a supervisor and a template, and nothing else."""

import functools
import os
import signal

import grain
import psutil
import pytest
from support.helpers import is_alive, strike, take, template_pid, wait_for, worker_pid
from support.shapes import rows

from resilient_loader import Fault, FaultKind, LoaderError, Recovery, ResilientLoader

pytestmark = pytest.mark.cold


def numbers(start=0, length=10**6):
    return grain.MapDataset.range(start, start + length)


def test_twelve_loaders_keep_two_processes_until_the_last_is_closed():
    loaders, supervisors = [ResilientLoader(numbers(n, 3)) for n in range(12)], set()
    for n, loader in enumerate(loaders):
        batches = iter(loader)
        assert list(batches) == [n, n + 1, n + 2]
        supervisors.add(batches.stats().supervisor_pid)
    (supervisor,) = supervisors
    wait_for(lambda: len(psutil.Process(supervisor).children(recursive=True)) == 1)
    for loader in loaders:
        assert is_alive(supervisor)
        loader.close()
    assert not is_alive(supervisor)


def test_a_loader_hears_of_its_own_workers_and_of_what_it_shares():
    events = [], []
    one, other = (iter(ResilientLoader(numbers(), on_event=own.append)) for own in events)
    assert (next(one), next(other)) == (0, 0)
    strike(one, worker_pid(one), signal.SIGKILL)
    strike(one, template_pid(one), signal.SIGKILL)
    strike(other, one.stats().supervisor_pid, signal.SIGKILL)
    assert take(one, 99) == take(other, 99) == list(range(1, 100))
    shared = [FaultKind.TEMPLATE, FaultKind.SUPERVISOR]
    kinds = [[event.kind for event in own if isinstance(event, Fault)] for own in events]
    assert kinds == [[FaultKind.DIED, *shared], shared]
    worker = worker_pid(one)
    one.close()
    assert not is_alive(worker)
    assert take(other, 99) == list(range(100, 199))
    other.close()


def test_a_loader_counts_only_its_own_shared_memory():
    with iter(ResilientLoader(rows(999).batch(8))) as one, iter(ResilientLoader(rows())) as other:
        take(one, 9)
        assert one.stats().shared_bytes > 0 == other.stats().shared_bytes


def test_other_settings_get_another_supervisor():
    loaders = [ResilientLoader(numbers(), recovery=Recovery(max_attempts=n)) for n in (2, 3)]
    with iter(loaders[0]) as one, iter(loaders[1]) as other:
        assert next(one) == next(other)
        assert one.stats().supervisor_pid != other.stats().supervisor_pid


def test_loaders_that_skip_otherwise_share_a_supervisor_and_keep_their_own_limits():
    def crash_at_three(number):
        return os.kill(os.getpid(), signal.SIGKILL) if number == 3 else number

    pipeline = numbers(length=6).map(crash_at_three).to_iter_dataset(grain.ReadOptions(0, 0))
    lenient = ResilientLoader(pipeline, recovery=Recovery(max_skipped_records=1, stall_timeout=99))
    with iter(ResilientLoader(pipeline)) as strict, iter(lenient) as skipping:
        assert list(skipping) == [0, 1, 2, 4, 5]
        assert take(strict, 3) == [0, 1, 2]
        assert strict.stats().supervisor_pid == skipping.stats().supervisor_pid
        with pytest.raises(LoaderError, match="died of SIGKILL 4 times"):
            next(strict)


def test_on_event_may_not_wait_for_another_loader_on_the_same_thread():
    errors = []

    def on_event(_):
        with pytest.raises(LoaderError, match="cannot be called from on_event") as caught:
            next(other)
        errors.append(str(caught.value))

    loaders = ResilientLoader(numbers(), on_event=on_event), ResilientLoader(numbers())
    with iter(loaders[0]) as one, iter(loaders[1]) as other:
        next(one)
        os.kill(worker_pid(one), signal.SIGKILL)
        wait_for(lambda: errors)


def setting(name, _):
    return __import__(name).SETTING


def test_a_new_loader_beside_a_live_one_gets_a_module_as_it_is_now(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    pipeline, loaders = numbers(length=1).map(functools.partial(setting, "only_in_workers")), []
    for value in (1, 22):
        (path := tmp_path / "only_in_workers.py").write_text(f"SETTING = {value}")
        os.utime(path, (value, value))
        loaders.append(ResilientLoader(pipeline))
        assert list(loaders[-1]) == [value]
