"""`map_workers="auto"`: more while the trainer waits and the host has room, and fewer when not."""

import threading
import time

import psutil

from resilient_loader.system import kernel, processes
from resilient_loader.worker.map_pool import MapPool

_LOOK_SECONDS = 0.5
_SPARE_LOOKS = 20  # in a row, before one is let go
_LEAST_BYTES = 256 << 20


def follow_demand(pool: MapPool, *, lanes: int, inherited_bytes: int) -> None:
    arguments = pool, lanes, inherited_bytes
    threading.Thread(target=_follow, args=arguments, name="map-workers", daemon=True).start()


def _follow(pool: MapPool, lanes: int, inherited_bytes: int) -> None:
    spare_looks, now = 0, _clocks(pool)
    while True:
        time.sleep(_LOOK_SECONDS)
        before, now = now, _clocks(pool)
        seconds, *spent = (b - a for a, b in zip(before, now, strict=True))
        lane_idle, busy, idle_cores = (one / seconds for one in spent)
        is_needed, pool.is_needed = pool.is_needed or busy > 0, False
        is_spare = busy < pool.size - 0.7 and (lane_idle > 0.3 or not is_needed)
        spare_looks = spare_looks + 1 if is_spare else 0
        if spare_looks >= _SPARE_LOOKS:
            pool.resize(pool.size - 1)
            spare_looks -= 2
        elif (
            pool.is_needed
            and lane_idle < 0.05
            and pool.ready == pool.size
            and busy >= pool.size / 2
        ):
            # A map worker loads what the lane has loaded. Half of the free memory is left alone.
            own_bytes = max(kernel.anonymous_bytes() - inherited_bytes, _LEAST_BYTES)
            room = min(
                kernel.cores() - processes.running_workers(),
                round(idle_cores),
                kernel.free_bytes() // (2 * own_bytes),
            )
            if room > 0:
                pool.resize(pool.size + min(max(room // lanes, 1), max(pool.size, 1)))


def _clocks(pool: MapPool) -> tuple[float, ...]:
    return time.monotonic(), pool.idle_seconds, pool.busy_seconds, psutil.cpu_times().idle
