"""`map_workers="auto"`: more while the trainer waits and the host has room, and fewer when not."""

import threading
import time
from typing import NamedTuple

import psutil

from resilient_loader.system import kernel, processes
from resilient_loader.worker.map_pool import MapPool

_LOOK_SECONDS = 0.5
_SPARE_LOOKS = 20  # in a row, before one is let go
_LEAST_BYTES = 256 << 20


class Usage(NamedTuple):
    """How busy a lane and its map workers have been since the last look.

    Attributes:
        is_needed: Whether the lane has had work that is worth handing out.
        lane_idle: The share of the time in which it waited for the trainer.
        busy: How many of its map workers were at work, on average.
        room: For how many more the host has cores and memory.
    """

    is_needed: bool
    lane_idle: float
    busy: float
    room: int


class Demand:
    """Decides on one lane's count. There is no I/O and no clock here."""

    def __init__(self, lanes: int) -> None:
        self._lanes, self._spare_looks = lanes, 0

    def size(self, size: int, usage: Usage) -> int:
        is_spare = usage.busy < size - 0.7 and (usage.lane_idle > 0.3 or not usage.is_needed)
        self._spare_looks = self._spare_looks + 1 if is_spare else 0
        if self._spare_looks >= _SPARE_LOOKS:
            self._spare_looks -= 2
            return size - 1
        if usage.is_needed and usage.lane_idle < 0.05 and usage.busy >= size / 2 and usage.room > 0:
            return size + max(min(usage.room // self._lanes, size), 1)
        return size


def follow_demand(pool: MapPool, *, lanes: int, inherited_bytes: int) -> None:
    arguments = pool, Demand(lanes), inherited_bytes
    threading.Thread(target=_follow, args=arguments, name="map-workers", daemon=True).start()


def _follow(pool: MapPool, demand: Demand, inherited_bytes: int) -> None:
    now = _clocks(pool)
    while True:
        time.sleep(_LOOK_SECONDS)
        before, now = now, _clocks(pool)
        seconds, *spent = (b - a for a, b in zip(before, now, strict=True))
        lane_idle, busy, idle_cores = (one / seconds for one in spent)
        is_needed, pool.is_needed, room = pool.is_needed or busy > 0, False, 0
        if is_needed and pool.ready == pool.size:
            # A map worker loads what the lane has loaded. Half of the free memory is left alone.
            own_bytes = max(kernel.anonymous_bytes() - inherited_bytes, _LEAST_BYTES)
            cores = min(kernel.cores() - processes.running_workers(), round(idle_cores))
            room = min(cores, kernel.free_bytes() // (2 * own_bytes))
        pool.resize(demand.size(pool.size, Usage(is_needed, lane_idle, busy, room)))


def _clocks(pool: MapPool) -> tuple[float, ...]:
    return time.monotonic(), pool.idle_seconds, pool.busy_seconds, psutil.cpu_times().idle
