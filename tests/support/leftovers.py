"""Finds what a loader has left behind."""

import faulthandler
import gc
import os
import sys
import threading

import grain
import psutil

from resilient_loader import ResilientLoader
from support.helpers import is_alive, template_pid, wait_for


def our_processes():
    """Descendants that belong to a loader; plain grain's helpers are not ours to account for."""
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            zombie = process.status() == psutil.STATUS_ZOMBIE
            if not zombie and any("resilient_loader." in word for word in process.cmdline()):
                found.append(process.pid)
        except psutil.NoSuchProcess:
            continue
    return set(found)


def our_descriptors():
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        try:
            target = os.readlink(f"/proc/self/fd/{fd}")
        except OSError:
            continue
        if "resilient-loader" in target or target.startswith("socket:") or "eventfd" in target:
            found.add((fd, target))
    return found


def our_threads():
    return {t for t in threading.enumerate() if t.name.startswith("resilient-loader")}


def held(*, keeps_sockets=False):
    descriptors = our_descriptors()
    if keeps_sockets:
        descriptors = {entry for entry in descriptors if "resilient-loader" in entry[1]}
    return our_processes() | descriptors | our_threads()


def idle_family(neighbours):
    """Keep a supervisor with today's default settings running. Returns it and its template."""
    batches = iter(loader := ResilientLoader(grain.MapDataset.range(1)))
    neighbours[:] = [loader]
    supervisor = wait_for(lambda: batches.stats().supervisor_pid)
    return {supervisor, template_pid(batches)}


def nothing_is_left(request, neighbours):
    """Fails a test that leaves a process, a descriptor or a thread of a loader behind."""
    keeps_sockets = request.node.get_closest_marker("keeps_sockets")
    os.environ.pop("PYTEST_CURRENT_TEST", None)
    family = idle_family(neighbours)
    before = held(keeps_sockets=keeps_sockets)
    failures = request.session.testsfailed
    yield
    if request.session.testsfailed > failures:  # its traceback holds what it had made
        return

    def left():
        if not all(map(is_alive, family)):  # the test has struck it, and another has started
            neighbours[0].close()
        return held(keeps_sockets=keeps_sockets) - before

    def is_clean():
        if not left():
            return True
        gc.collect()
        return not left()

    def explain():
        faulthandler.dump_traceback(sys.__stderr__)  # a thread may be stuck in a finalizer
        return f"left behind: {left()}"

    wait_for(is_clean, explain, seconds=20)
