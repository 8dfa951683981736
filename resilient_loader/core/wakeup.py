"""Waking one waiting thread, in a way that Ctrl-C cannot leave in a bad state."""

import queue


class Bell:
    """The waiter checks its condition before every `wait`, so a lost or stale ring is harmless."""

    def __init__(self) -> None:
        self._rings: queue.SimpleQueue[None] = queue.SimpleQueue()

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)

    def wait(self) -> None:
        self._rings.get()
