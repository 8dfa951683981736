"""A lane's map workers. Each has a thread here, which starts it, feeds it and replaces it."""

import collections
import concurrent.futures
import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Protocol

from resilient_loader.core import messages as p
from resilient_loader.core.map_workers import MapAnswer, MapRun
from resilient_loader.core.outages import is_retried
from resilient_loader.core.restarts import backoff
from resilient_loader.errors import LoaderError, WorkerFailedError
from resilient_loader.events import FaultKind
from resilient_loader.options import Recovery
from resilient_loader.transport.exceptions import summary_of
from resilient_loader.worker.map_worker import MapWorkerLost

_SWITCH_SECONDS = 0.0005  # A map worker is idle until its thread has the GIL.
_LOOK_SECONDS, _START_SECONDS, _NEEDED_WITHIN_SECONDS = 0.1, 10.0, 60.0
_UNUSED = (
    "The trainer waits for it, and its map workers have nothing to do. Its maps are light, or lie "
    "within an interleave or a Hugging Face dataset. Move a heavy one after that, or add lanes."
)


class MapWorker(Protocol):
    """A lane's end of one map worker. Making one, and asking it, may raise `MapWorkerLost`."""

    running: p.Running

    def answer(self, run: MapRun) -> MapAnswer: ...

    def close(self) -> None: ...


class MapPool:
    """Implements `core.map_workers.MapWorkers`.

    Attributes:
        size: How many there are to be.
        busy_seconds: The time that they have spent on runs.
    """

    def __init__(
        self,
        start: Callable[[], MapWorker],
        send: Callable[[object], None],
        recovery: Recovery,
        *,
        is_local: bool,
    ) -> None:
        self._start, self._send, self._recovery, self.is_local = start, send, recovery, is_local
        self.ready = self.size = 0
        self.is_needed = self.has_answered = False
        self.busy_seconds = self._idle_seconds = 0.0
        self._idle_since = self._down_since = math.inf
        self._batch_began = time.monotonic()
        self._needed_by = self._batch_began + _NEEDED_WITHIN_SECONDS
        self._failure: BaseException | None = None
        self._changed = threading.Condition()
        self._queue: collections.deque[tuple[MapRun, Future[MapAnswer | None]]] = (
            collections.deque()
        )
        self._threads: set[int] = set()
        self._failures: collections.Counter[int] = collections.Counter()
        self._running: dict[int, p.Running] = {}

    def resize(self, size: int) -> None:
        with self._changed:
            self.size = size
            for number in set(range(size)) - self._threads:
                sys.setswitchinterval(_SWITCH_SECONDS)
                self._threads.add(number)
                threading.Thread(
                    target=self._serve, args=[number], name="map-worker", daemon=True
                ).start()
            self._changed.notify_all()

    def submit(self, run: MapRun, *, is_urgent: bool = False) -> Future[MapAnswer | None]:
        future: Future[MapAnswer | None] = Future()
        with self._changed:
            (self._queue.appendleft if is_urgent else self._queue.append)((run, future))
            self._changed.notify()
        return future

    def wait(self, future: Future[MapAnswer | None]) -> None:
        quarter = self._recovery.stall_timeout / 4
        due = time.monotonic() + min(quarter, 1.0)
        while not (future.done() or (not self.ready and future.cancel())):
            concurrent.futures.wait([future], min(quarter, _LOOK_SECONDS))
            # Time for a run to hang twice. Beyond that, it is the lane that makes no progress.
            if due < time.monotonic() < self._batch_began + 10 * quarter:
                due += quarter
                self._send(p.Waiting())

    @contextlib.contextmanager
    def resting(self) -> Iterator[None]:
        """Time the lane's wait for the trainer. It then raises if no map worker can be started."""
        self._idle_since = time.monotonic()
        yield
        self._idle_seconds, self._idle_since = self.idle_seconds, math.inf
        self._batch_began = now = time.monotonic()
        # Ray keeps an actor waiting for as long as the cluster has no room, so that never fails.
        if not self.is_local and now - self._down_since > self._recovery.retry_for + _START_SECONDS:
            self._give_up("the Ray cluster is away, or has no free resources for an actor")
        if self._failure:
            raise self._failure
        if now > self._needed_by and self.size:
            if not self.is_needed and self._idle_seconds < 0.1 * _NEEDED_WITHIN_SECONDS:
                self._send(p.Notice("idle map workers", _UNUSED))
            self._needed_by = math.inf

    def wait_for_one(self, seconds: float) -> None:
        """Wait for a map worker, so that a cluster that cannot run the pipeline shows at once."""
        with self._changed:
            began = time.monotonic()
            self._down_since = math.inf if self.ready else began
        while not (self.ready or self._failure) and time.monotonic() < began + seconds:
            time.sleep(_LOOK_SECONDS)
        if self._failure:
            raise self._failure

    @property
    def idle_seconds(self) -> float:
        """The time that the lane has waited for the trainer."""
        return self._idle_seconds + max(time.monotonic() - self._idle_since, 0.0)

    def _serve(self, number: int) -> None:
        while True:
            try:
                with contextlib.closing(self._start()) as own:
                    self._note(number, own.running)
                    try:
                        self._feed(number, own)
                    finally:
                        self._note(number, None)
            except MapWorkerLost as lost:
                self._lost(number, lost.report)
            except BaseException as error:
                if isinstance(error, LoaderError) or not is_retried(error, self._recovery):
                    self._failure = error
                    return
                self._lost(number, p.FaultReport(FaultKind.RAISED, f"raised {summary_of(error)}"))
            with self._changed:
                if number >= self.size or self._failure:
                    self._threads.remove(number)
                    return
            time.sleep(backoff(self._failures[number]))

    def _feed(self, number: int, worker: MapWorker) -> None:
        limit = self._recovery.worker_memory_limit or math.inf
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or number >= self.size)
                if number >= self.size:
                    return
                run, future = self._queue.popleft()
            if future.set_running_or_notify_cancel():
                answer = None
                try:
                    answer = worker.answer(run)
                finally:
                    future.set_result(answer)
                self.busy_seconds += answer.seconds
                self._failures[number] = 0
                if answer.private_bytes > limit:
                    cause = f"holds {answer.private_bytes} private bytes, above worker_memory_limit"
                    raise MapWorkerLost(FaultKind.MEMORY, cause)

    def _note(self, number: int, running: p.Running | None) -> None:
        with self._changed:
            if running is None:
                del self._running[number]
            else:
                self._running[number] = running
            self.ready = len(self._running)
            self._down_since = math.inf
            self._send(p.MapWorkersRunning(dict(self._running)))

    def _lost(self, number: int, fault: p.FaultReport) -> None:
        self._failures[number] += 1
        tries, now, recovery = self._failures[number], time.monotonic(), self._recovery
        self._send(fault._replace(map_worker=number, attempt=tries))
        if not self.ready:
            self._down_since = min(self._down_since, now)
            if now - self._down_since > recovery.retry_for and tries >= recovery.max_attempts:
                self._give_up(f"the last {fault.cause}")

    def _give_up(self, cause: str) -> None:
        self._failure = WorkerFailedError(
            f"no map worker could be started for {self._recovery.retry_for:g} s: {cause}. Raise "
            "Recovery(retry_for=...), or leave map_workers= out"
        )
