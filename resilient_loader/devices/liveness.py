"""Telling a slow host from one that is gone, while a vote stays open.

Every host beats. Reading all the beats on all hosts would cost the square of the host count, so
only the first host to vote does, and it leaves a note for the rest. If the notes stop, they look
for themselves. Only changes are compared, never clocks.

A beat needs the GIL, which one long call may hold. So dead hosts are left to JAX's own heartbeat,
which does not, and the limit here only bounds the wait for one that hangs.
"""

import json
import logging
import time

from resilient_loader.devices.ballot import SAME_ORDER
from resilient_loader.devices.coordination import KeyValues

BEAT_SECONDS = 2.0
LOOK_SECONDS = 5.0
GONE_SECONDS = 600.0
JOIN_SECONDS = 600.0

_IDLE = " idle"

_log = logging.getLogger("resilient_loader")


def name_hosts(hosts: list[int]) -> str:
    more = f" and {len(hosts) - 8} more" if len(hosts) > 8 else ""
    return f"host{'s' * (len(hosts) > 1)} {', '.join(map(str, hosts[:8]))}{more}"


class Heart:
    """This host's sign of life. It is `idle` while nobody has asked it for a first batch."""

    def __init__(self, store: KeyValues, host: int) -> None:
        self.idle = False
        self._store = store
        self._host = host
        self._beats = 0
        self._due = 0.0

    def seconds_left(self) -> float:
        return max(self._due - time.monotonic(), 0)

    def beat_if_due(self) -> None:
        if not self.seconds_left():
            self._beats += 1
            self._store.put(f"beats/{self._host}", f"{self._beats}{_IDLE * self.idle}")
            self._due = time.monotonic() + BEAT_SECONDS


class Lookout:
    """One host's wait for one round of votes."""

    def __init__(
        self,
        store: KeyValues,
        hosts: tuple[int, ...],
        round_: int,
        step: int,
        *,
        first: bool,
        patience_seconds: float,
    ) -> None:
        self._store = store
        self._hosts = hosts
        self._round = round_
        self._step = step
        self._scans = first
        self._gone_seconds = max(GONE_SECONDS, patience_seconds)
        self._began = self._looked = self._noted = time.monotonic()
        self._note: str | None = None
        self._log_after = 0.0
        self._beats: dict[int, tuple[str | None, float]] = {}
        self._idle_since: dict[int, float] = {}

    def look_if_due(self) -> str | None:
        """Log who is awaited. Returns a message if a host is gone."""
        now = time.monotonic()
        if now - self._looked < LOOK_SECONDS:
            return None
        self._looked = now
        if self._scans:
            votes = self._store.by_host(f"{self._round}/votes")
            late = [host for host in self._hosts if host not in votes]
            note: str | None = json.dumps([now, name_hosts(late) if late else None])
            self._store.put(f"{self._round}/note", str(note))
        else:
            note = self._store.get(f"{self._round}/note")
        if note != self._note:
            self._note, self._noted = note, now
        self._scans |= now - self._noted > 3 * LOOK_SECONDS
        waited = now - self._began
        if note and (awaited := json.loads(note)[1]) and waited >= self._log_after:
            _log.warning("Waiting for %s to make batch %d (%.0f s).", awaited, self._step, waited)
            self._log_after = min(2 * waited, waited + 60)
        return self._find_gone(now) if self._scans else None

    def _find_gone(self, now: float) -> str | None:
        beats = self._store.by_host("beats")
        for host in self._hosts:
            beat = beats.get(host)
            if host not in self._beats or self._beats[host][0] != beat:
                self._beats[host] = (beat, now)
            silence = now - self._beats[host][1]
            if beat is not None and silence > self._gone_seconds:
                return (
                    f"host {host} is gone: it gave no sign of life for {silence:.0f} s before "
                    f"batch {self._step}. See its log, and restart from the last checkpoint. If it "
                    "is only busy, raise Recovery(stall_timeout=...)"
                )
            if beat is None and silence > JOIN_SECONDS:
                return (
                    f"host {host} did not join this iterator within {silence:.0f} s. {SAME_ORDER}"
                )
            if beat is not None and beat.endswith(_IDLE):
                idle = now - self._idle_since.setdefault(host, now)
                if idle > JOIN_SECONDS:
                    return (
                        f"host {host} did not ask this iterator for a batch within {idle:.0f} s, "
                        f"and may be waiting on another. {SAME_ORDER}"
                    )
        return None
