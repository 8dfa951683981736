"""Rounds of votes between hosts, through the coordination service.

In a round each host posts its vote and counts itself. The one that completes the count counts
the votes and posts the decision, which all wait for: three requests a host, and three more.

- A decision can be set only once, so all hosts see the same one. A host that fails, closes, or
  finds another gone proposes an error as the decision, without waiting for the count.
- A round is deleted once the next is complete, since everyone has then read its decision.
- One thread makes all of a host's requests, and its last is to count itself out. So the last host
  out can delete every key, and none is written afterwards.
"""

import json
import queue
import threading
from collections.abc import Callable

from resilient_loader.core import exits
from resilient_loader.devices import liveness
from resilient_loader.devices.ballot import Decision, Vote, decide, is_last
from resilient_loader.devices.coordination import KeyValues
from resilient_loader.errors import HostError

# The longest that a close waits behind a request; the coordinator cannot be asked to cancel one.
_WAIT_SECONDS = 1.0


class Alone:
    """The agreement of a host with itself."""

    failure = None

    def __init__(self, host: int) -> None:
        self._host = host

    def vote(self, step: int, vote: Vote) -> Decision:
        return decide({self._host: vote})

    def leave(self, reason: str) -> None:
        pass

    def on_failure(self, callback: Callable[[], None]) -> None:
        pass

    def set_idle(self, idle: bool) -> None:
        pass


class Together:
    """This host's part in the votes under one name. It beats from now until it leaves.

    `failure` is the error that was decided, if any.
    """

    def __init__(
        self, name: str, host: int, hosts: tuple[int, ...], patience_seconds: float
    ) -> None:
        self._patience_seconds = patience_seconds
        self.failure: str | None = None
        self._store = KeyValues(name)
        self._host = host
        self._hosts = hosts
        self._heart = liveness.Heart(self._store, host)
        self._round = 0
        self._reason: str | None = None
        self._on_failure: Callable[[], None] | None = None
        # Simple queues, because `leave` may run in a finalizer that interrupts any other code.
        self._requests: queue.SimpleQueue[tuple[int, Vote] | None] = queue.SimpleQueue()
        self._decisions: queue.SimpleQueue[Decision] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="resilient-loader-vote", daemon=True)
        self._thread.start()
        exits.register(self)

    def vote(self, step: int, vote: Vote) -> Decision:
        """Wait for the decision of the next round."""
        self._requests.put((step, vote))
        return self._decisions.get()

    def leave(self, reason: str) -> None:
        """Vote no more, and give the others `reason` as an error. Never waits."""
        if self._reason is None:
            self._reason = reason
        self._requests.put(None)

    def on_failure(self, callback: Callable[[], None]) -> None:
        """Have `callback` called once an error is decided, now if one is. It may run twice."""
        # `_run` writes the failure and then reads the callback, so one of the two sees both.
        self._on_failure = callback
        if self.failure is not None:
            self._on_failure = None
            callback()

    def set_idle(self, idle: bool) -> None:
        """Say whether this host waits to be asked for a first batch, and so is making none."""
        self._heart.idle = idle

    def stop(self) -> None:
        self.leave(f"host {self._host} has exited")

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    def _run(self) -> None:
        try:
            while not is_last(decision := self._next_round()):
                self._decisions.put(decision)
        except Exception as error:
            decision = {"error": f"host {self._host} could not vote: {error}"}
        self.failure = decision.get("error")
        self._decisions.put(decision)
        callback, self._on_failure = self._on_failure, None
        if self.failure is not None and callback is not None:
            callback()
        try:
            if self.failure is not None:
                # Had this round been decided just before, the others would wait in the next.
                self._propose(self._round, decision)
                self._propose(self._round + 1, decision)
            if self._store.increment("left") == len(self._hosts):
                self._store.delete()
        except HostError:
            pass  # The service is gone, and its keys with it.

    def _next_round(self) -> Decision:
        while self._reason is None:
            self._heart.beat_if_due()
            try:
                request = self._requests.get(timeout=self._heart.seconds_left())
            except queue.Empty:
                if (early := self._store.get(f"{self._round}/decision")) is not None:
                    return dict(json.loads(early))
                continue
            if request is not None:
                return self._vote(*request)
        return {"error": self._reason}

    def _vote(self, step: int, vote: Vote) -> Decision:
        store, round_ = self._store, self._round
        store.put(f"{round_}/votes/{self._host}", json.dumps(vote))
        arrived = store.increment(f"{round_}/count")
        if arrived == len(self._hosts):
            votes = store.by_host(f"{round_}/votes")
            self._propose(round_, decide({host: json.loads(v) for host, v in votes.items()}))
            if round_:
                store.delete(str(round_ - 1))
        lookout = liveness.Lookout(
            store,
            self._hosts,
            round_,
            step,
            first=arrived == 1,
            patience_seconds=self._patience_seconds,
        )
        while (decision := store.wait(f"{round_}/decision", _WAIT_SECONDS)) is None:
            if self._reason is not None:
                return {"error": self._reason}
            self._heart.beat_if_due()
            if (gone := lookout.look_if_due()) is not None:
                self._propose(round_, {"error": gone})
        self._round += 1
        return dict(json.loads(decision))

    def _propose(self, round_: int, decision: Decision) -> None:
        self._store.propose(f"{round_}/decision", json.dumps(decision))


Agreement = Alone | Together
