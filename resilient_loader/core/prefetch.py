"""A feed whose items are made ahead of time on a thread of their own."""

import _thread
import collections
import threading
from collections.abc import Callable
from typing import Any

from resilient_loader.core import exits
from resilient_loader.core.feed import END, Item, Position
from resilient_loader.core.wakeup import Wakeup
from resilient_loader.errors import ClosedError


class Prefetcher:
    """Calls `produce` at most `depth` items ahead. `on_close` must make a blocked call return."""

    def __init__(
        self,
        produce: Callable[[], Item],
        *,
        first_position: Position,
        depth: int,
        on_close: Callable[[], None],
    ) -> None:
        self.first_position = first_position
        self.has_failed = False
        self._produce = produce
        self._depth = max(depth, 1)
        self._on_close = [on_close]
        self._items: collections.deque[Item] = collections.deque()
        self._error: BaseException | None = None
        self._closed = False
        self._started = self._finished = False
        self._producing = threading.Lock()
        self._filled, self._emptied = Wakeup(), Wakeup()
        exits.register(self)

    def start(self) -> None:
        if not self._started:
            # Ctrl-C inside `Thread.start` leaves its lock broken, so another thread calls that.
            _thread.start_new_thread(self._start_thread, ())
            self._started = True

    def _start_thread(self) -> None:
        try:
            threading.Thread(target=self._run, name="resilient-loader-feed", daemon=True).start()
        except RuntimeError as error:
            self._error = error
            self._filled.wake()

    def peek(self) -> Item:
        self.start()
        while True:
            error = self._error  # before the items, since it follows the last of them
            if self._closed:
                raise ClosedError
            if self._items:
                return self._items[0]
            if error is not None:
                self.has_failed = True
                raise error
            self._emptied.wake()
            self._filled.wait()

    def first_of_each_lane(self) -> list[Any]:
        return []

    def advance(self, item: Item) -> None:
        if item.batch is not END and self._items and self._items[0] is item:
            self._items.popleft()
        self._emptied.wake()

    def close(self) -> None:
        # A raised error refers to its catcher's frames, and would keep the iterator alive.
        self._closed, self._error = True, None
        self._filled.wake()
        self._emptied.wake()
        try:
            on_close = self._on_close.pop()
        except IndexError:
            return
        on_close()

    stop = close

    def join(self, seconds: float) -> None:
        if self._producing.acquire(timeout=seconds):
            self._producing.release()

    def _run(self) -> None:
        # Ctrl-C inside `start` may have it start a second thread.
        if not self._producing.acquire(blocking=False):
            return
        try:
            while not (self._closed or self._finished):
                if len(self._items) >= self._depth:
                    self._emptied.wait()
                    continue
                item = self._produce()
                self._finished = item.batch is END
                self._items.append(item)
                del item  # or this frame would hold its segment until the next is made
                self._filled.wake()
        except BaseException as error:
            self._error, self._finished = error, True
            self._filled.wake()
        finally:
            self._producing.release()
