"""Finds what a loader has left behind."""

import gc
import os
import sys
import threading
import traceback

import grain
import psutil

from resilient_loader import ResilientLoader
from support.helpers import collect_grains_iterators, is_alive, template_pid, wait_for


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


def idle_family(neighbours, *others):
    """Keep a supervisor running for the default settings, and for each of the other options.

    Returns them and their templates.
    """
    loaders = [ResilientLoader(grain.MapDataset.range(1), **options) for options in ({}, *others)]
    iterators, family = list(map(iter, loaders)), set()
    neighbours[:] = loaders
    for batches in iterators:
        family |= {wait_for(lambda one=batches: one.stats().supervisor_pid), template_pid(batches)}
    return family


def grain_blocks_the_collector():
    """Whether another thread is within a finalizer of plain grain's, and in no code of ours."""
    for frame in sys._current_frames().values():
        stack = traceback.extract_stack(frame)
        is_ours = any("/resilient_loader/" in one.filename for one in stack)
        if not is_ours and any(
            one.name == "__del__" and "/grain/" in one.filename for one in stack
        ):
            return True
    return False


def nothing_is_left(request, neighbours):
    """Fails a test that leaves a process, a descriptor or a thread of a loader behind."""
    keeps_sockets = request.node.get_closest_marker("keeps_sockets")
    os.environ.pop("PYTEST_CURRENT_TEST", None)
    family = idle_family(neighbours, *(m.kwargs for m in request.node.iter_markers("shares")))
    before = held(keeps_sockets=keeps_sockets)
    failures = request.session.testsfailed
    yield
    collect_grains_iterators()
    if request.session.testsfailed > failures:  # its traceback holds what it had made
        return

    def left():
        if not all(map(is_alive, family)):  # the test has struck it, and another has started
            for loader in neighbours:
                loader.close()
        return held(keeps_sockets=keeps_sockets) - before

    def is_clean():
        if not left():
            return True
        gc.collect()
        is_stuck = grain_blocks_the_collector()  # so a loader in a cycle keeps its pipeline's file
        return not [one for one in left() if not (is_stuck and "loader-pipeline" in str(one))]

    def explain():
        stacks = map(traceback.format_stack, sys._current_frames().values())
        return f"left behind: {left()}; threads: {[stack[-6:] for stack in stacks]}"

    wait_for(is_clean, explain, seconds=20)
