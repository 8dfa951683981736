"""The threads that read ahead, and how many of them there are.

They are named as grain's are, and no two have one name. A read costs a third less than it does
with a `ThreadPoolExecutor`, and their number can change while they run.
"""

import queue
import threading
import time
from collections.abc import Callable
from typing import Any

MOST_THREADS = 64

_READS_PER_THREAD = 4  # for one decision
# Twice the threads, at this much more latency, read a quarter more: the least that is worth it.
_MOST_SLOWDOWN = 1.6
_REST_DECISIONS = 100


class ThreadCount:
    """Doubles while reads are waited for and their latency holds, and halves when it rises."""

    def __init__(self, least: int, most: int) -> None:
        self.count, self._most = least, most
        self._earlier: list[float] = []  # The latency at each smaller count.
        self._reads, self._seconds, self._waited, self._rest = 0, 0.0, False, 0

    def stop_growing(self) -> None:
        self._most = self.count

    def saw(self, seconds: float, *, waited: bool) -> None:
        """Note a read that began at the present count."""
        self._reads += 1
        self._seconds += seconds
        self._waited |= waited
        if self._reads < _READS_PER_THREAD * self.count:
            return
        latency = self._seconds / self._reads
        if self._earlier and latency > _MOST_SLOWDOWN * self._earlier[-1]:
            self._earlier.pop()
            self.count, self._rest = self.count // 2, _REST_DECISIONS
        elif self._rest:
            self._rest -= 1
        elif self._waited and 2 * self.count <= self._most:
            self._earlier.append(latency)
            self.count *= 2
        self._reads, self._seconds, self._waited = 0, 0.0, False


class Read:
    """One read. `pending` is held until it is over. It is not begun once it is `cancelled`."""

    __slots__ = ("cancelled", "error", "pending", "seconds", "threads", "value")
    value: Any
    seconds: float
    threads: int

    def __init__(self) -> None:
        self.cancelled = False
        self.error: BaseException | None = None
        self.pending = threading.Lock()
        self.pending.acquire()


class _Thread(threading.Thread):
    """Code that asks for its thread's name may keep one handle for each of grain's threads."""

    size: ThreadCount

    def __getattribute__(self, attribute: str) -> Any:
        if attribute == "name" and threading.current_thread() is self:
            self.size.stop_growing()
        return super().__getattribute__(attribute)


class ReadPool:
    """Starts its threads as reads are submitted. Only one thread may call its methods."""

    def __init__(self, read: Callable[[Any], Any], size: ThreadCount) -> None:
        self._read, self._size = read, size
        self._tasks: queue.SimpleQueue[tuple[Read, Any] | None] = queue.SimpleQueue()
        self._resized = threading.Condition()
        self._started, self._closed = 0, False

    def submit(self, ticket: Any) -> Read:
        if (number := self._started) < self._size.count:
            name = f"grain-prefetch_{number}"
            thread = _Thread(target=self._serve, args=(number,), name=name, daemon=True)
            thread.size = self._size
            try:
                thread.start()
                self._started += 1
            except RuntimeError:  # At a limit on threads, those that there are will do.
                if not number:
                    raise
        self._tasks.put((read := Read(), ticket))
        return read

    def result(self, read: Read) -> Any:
        waited, count = read.pending.locked(), self._size.count
        read.pending.acquire()
        if read.error is not None:
            raise read.error
        if read.threads == count:
            self._size.saw(read.seconds, waited=waited)
            if self._size.count > count:
                with self._resized:
                    self._resized.notify_all()
        return read.value

    def close(self) -> None:
        with self._resized:
            self._closed = True
            self._resized.notify_all()
        for _ in range(self._started):
            self._tasks.put(None)

    def _serve(self, number: int) -> None:
        while self._run(self._tasks.get()):
            if number >= self._size.count:
                with self._resized:
                    self._resized.wait_for(lambda: number < self._size.count or self._closed)

    def _run(self, task: tuple[Read, Any] | None) -> bool:
        """A method of its own, so that an idle thread holds no record."""
        if task is None:
            return False
        read, ticket = task
        if not read.cancelled:
            read.threads, began = self._size.count, time.perf_counter()
            try:
                read.value = self._read(ticket)
            except BaseException as error:
                read.error = error
            read.seconds = time.perf_counter() - began
            read.pending.release()
        return True
