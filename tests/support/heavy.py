"""Transforms that are slow enough to be handed to map workers. Workers import this."""

import os
import signal
import sys
import time
from pathlib import Path

import grain

INLINE = grain.ReadOptions(0, 0)
_leaked = []


def is_map_worker():
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.endswith(("map_worker.py", "ray_workers.py")):
        frame = frame.f_back
    return frame is not None


def slow(number):
    time.sleep(0.001)
    return number


def where(number):
    return slow(number), is_map_worker()


def numbers(*functions, count=10**6):
    rows = grain.MapDataset.range(count).to_iter_dataset(INLINE)
    for function in functions:
        rows = rows.map(function)
    return rows


def until_elsewhere(iterator):
    """Read a pipeline of `where` until a map worker has made an element. Returns the numbers."""
    seen, deadline = [], time.monotonic() + 100
    while not seen or not seen[-1][1]:
        assert time.monotonic() < deadline
        seen.append(next(iterator))
    return [number for number, _ in seen]


def strikes_once(flag, fault, number):
    """The first map worker that finds the file takes it, and fails."""
    if is_map_worker():
        try:
            Path(flag).unlink()
        except FileNotFoundError:
            return number
        if fault == "leak":
            _leaked.append(b"x" * (300 << 20))
        else:
            time.sleep(3600) if fault == "hang" else os.kill(os.getpid(), signal.SIGSEGV)
    return number


def is_bad(folder, fault, number):
    if Path(folder, str(number)).exists():
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        raise KeyError(f"bad {number}")
    return number
