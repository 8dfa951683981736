"""The check for leftovers sees all that a test adds to the supervisor that the tests share."""

import socket
import threading

from support import leftovers
from support.helpers import wait_for, worker_pid
from support.shapes import rows

from resilient_loader import ResilientLoader


def test_a_shared_supervisor_hides_no_worker_descriptor_or_thread():
    before, done = leftovers.held(), threading.Event()
    thread = threading.Thread(target=done.wait, name="resilient-loader")
    thread.start()
    with iter(ResilientLoader(rows(10_000))) as iterator, socket.socket() as stray:
        next(iterator)
        found, worker = leftovers.held() - before, worker_pid(iterator)
        done.set()
        assert iterator.stats().supervisor_pid in before
        assert {worker, thread} <= found
        assert str(stray.fileno()) in [thing[0] for thing in found if isinstance(thing, tuple)]
    wait_for(lambda: not leftovers.held() - before)
