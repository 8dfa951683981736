"""Waking one waiting thread, in a way that Ctrl-C cannot leave in a bad state."""

import queue


class Wakeup:
    """The waiter checks its condition before every `wait`, so a lost or stale ring is harmless."""

    def __init__(self) -> None:
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()

    def wake(self) -> None:
        if self._wakes.empty():
            self._wakes.put(None)

    def wait(self) -> None:
        self._wakes.get()
