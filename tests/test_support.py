"""Tests share supervisors, and the check for leftovers sees through that."""

import os
import signal
import socket
import threading

import pytest
from support import leftovers
from support.helpers import is_alive, strike, template_pid, wait_for, worker_pid
from support.shapes import rows

from resilient_loader import ResilientLoader


def started():
    iterator = iter(ResilientLoader(rows(10_000)))
    next(iterator)
    return iterator


def test_a_supervisor_serves_the_next_loader_unless_it_has_met_a_fault():
    with started() as first:
        supervisor = first.stats().supervisor_pid
    with started() as second:
        assert second.stats().supervisor_pid == supervisor
        strike(second, template_pid(second), signal.SIGKILL)
    assert not is_alive(supervisor)


@pytest.mark.cold
def test_a_cold_test_ends_its_supervisor():
    with started() as iterator:
        supervisor = iterator.stats().supervisor_pid
    assert not is_alive(supervisor)


def test_a_supervisor_that_is_not_given_back_is_a_leftover(shelf):
    with started() as iterator:
        family = {iterator.stats().supervisor_pid, template_pid(iterator), worker_pid(iterator)}
        assert family <= leftovers.held(shelf)
    wait_for(lambda: not family & leftovers.held(shelf))


def test_an_idle_supervisor_hides_no_worker_descriptor_or_thread(shelf):
    with started() as iterator:
        supervisor, worker = iterator.stats().supervisor_pid, worker_pid(iterator)
        os.kill(supervisor, signal.SIGSTOP)  # so that it cannot end the worker
    done = threading.Event()
    thread = threading.Thread(target=done.wait, name="resilient-loader")
    thread.start()
    try:
        with socket.socket() as stray:
            fd, found = str(stray.fileno()), leftovers.held(shelf)
    finally:
        os.kill(supervisor, signal.SIGCONT)
        done.set()
        thread.join()
    assert supervisor not in found
    assert {worker, thread} <= found
    assert fd in [thing[0] for thing in found if isinstance(thing, tuple)]
