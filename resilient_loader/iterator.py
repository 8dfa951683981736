"""The iterator that the user holds."""

import asyncio
import math
import os
import threading
import time
import weakref
from collections.abc import Awaitable, Callable
from types import TracebackType
from typing import Any, Self

import grain
import jax

from resilient_loader.core.feed import END, Feed, Item, Opener, fast_forwards
from resilient_loader.core.hosts import this_process
from resilient_loader.errors import ClosedError, LoaderError
from resilient_loader.options import check_count
from resilient_loader.state import files
from resilient_loader.state.parsing import to_json
from resilient_loader.stats import Stats
from resilient_loader.trainer.messages import too_many_skips
from resilient_loader.trainer.reporter import logger
from resilient_loader.trainer.run import Run

_FEW_BATCHES = 16


class _Resources:
    """All that must be freed. Nothing here refers to the iterator, so dropping that frees it."""

    def __init__(self, run: Run, opener: Opener) -> None:
        self.pid = os.getpid()
        self.run = run
        self.opener: Opener | None = opener
        self.feed: Feed | None = opener.open()

    def replace_feed(self, feed: Feed | None) -> None:
        old, self.feed = self.feed, feed
        if old is not None:
            old.close()

    def close(self, *, keep_warm: bool) -> None:
        if os.getpid() == self.pid:  # a forked child must leave its parent's loader alone
            self.opener = None
            try:
                self.replace_feed(None)
            finally:
                self.run.close(keep_warm=keep_warm)


class ResilientIterator:
    """Yields a pipeline's batches. Get one from `iter(loader)`; any thread may call its methods."""

    def __init__(self, run: Run, opener: Opener, callbacks: object = None) -> None:
        self._callbacks = callbacks  # the run refers to them weakly, and the loader may go first
        self._resources = resources = _Resources(run, opener)
        self._free = weakref.finalize(self, resources.close, keep_warm=True)
        assert resources.feed is not None
        self._position = resources.feed.first_position
        self._state_is_bytes = opener.state_is_bytes
        self._spans_hosts = opener.spans_hosts
        self._lock = threading.RLock()
        self._interrupted: Item | None = None  # taken from the feed, and not yet handed over
        self._error: tuple[BaseException, TracebackType | None] | None = None
        self._batches = 0
        self._first_asked_at: float | None = None
        self._waited: tuple[float, float] = 0.0, math.inf  # before the wait that began then
        run.warm_up()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._check_process()
        self._resources.run.reporter.refuse_within_callback("next")
        undo = None
        try:
            with self._lock:
                item = self._take()
                if item.batch is not END:
                    # Python runs no signal handler between these lines, as they make no call.
                    undo = item, self._position
                    self._interrupted, self._batches = None, self._batches + 1
                self._position = item.position
        except BaseException:
            if undo is not None:  # Ctrl-C came as the lock was released
                self._interrupted, self._position = undo
                self._batches -= 1
            raise
        if item.batch is END:
            raise StopIteration
        return item.batch

    def _take(self) -> Item:
        feed = self._resources.feed
        if self._resources.opener is None:
            raise ClosedError
        if self._error is not None:
            raise self._error[0].with_traceback(self._error[1])
        assert feed is not None
        began, refusal = time.perf_counter(), None
        if self._first_asked_at is None:
            self._first_asked_at = began
        try:
            self._waited = self._waited[0], began
            if self._interrupted is None:
                with jax.profiler.TraceAnnotation("resilient_loader.wait"):
                    self._interrupted = feed.peek()
            # Each data shard has kept to the limit, which is for all of them together.
            recovery = self._resources.run.options.recovery
            if refusal := too_many_skips(self._position, self._interrupted.position, recovery):
                raise refusal
            feed.advance(self._interrupted)
            return self._interrupted
        except BaseException as error:
            if feed.has_failed or error is refusal:  # as against the user's signal handler
                self._fail(error)
            raise
        finally:
            self._waited = self._waited[0] + time.perf_counter() - began, math.inf

    def _fail(self, error: BaseException) -> None:
        """Keep an error for every later `next`."""
        if self._resources.opener is None:
            return
        self._error = error, error.__traceback__
        notes = " ".join(getattr(error, "__notes__", ()))
        cause = f"{type(error).__name__}: {error}".removesuffix(".")
        logger.error(f"the loader has stopped: {cause}. {notes}".strip())
        self._resources.replace_feed(None)
        self._resources.run.rest()

    def _check_process(self) -> None:
        if os.getpid() != self._resources.pid:
            raise LoaderError("this iterator belongs to the parent process; call iter(loader) here")

    def get_state(self) -> Any:
        """The position after the last batch delivered. It never waits for a worker.

        It is JSON bytes for a `DataLoader`, and a dict for any other pipeline, as grain's is.
        """
        state = self._position.state()
        return to_json(state, indent=4).encode() if self._state_is_bytes else state

    def set_state(self, state: Any) -> None:
        """Go on from a state, ours or plain grain's, given as bytes, text or parsed JSON.

        Raises:
            StateError: The state is damaged or of another pipeline. The iterator is unaffected.
        """
        self._reopen("set_state", lambda opener: opener.restore(state))

    def skip(self, n: int) -> None:
        """Go to where `n` calls of `next` would, or to the end of the data, without their batches.

        With several hosts, all must call it. If it raises, or is interrupted, nothing is skipped.
        A few batches are simply taken and dropped. A longer skip starts with a replay, as
        `set_state` does, and the workers pass its batches.
        """
        check_count("n", n, 0)
        self._check_process()
        self._resources.run.reporter.refuse_within_callback("skip")
        with self._lock:
            start, feed = self._position, self._resources.feed
            is_running = feed is not None and feed.first_position is not start
            # Hosts must choose alike, so on several only what they all know may count.
            is_cheaper = not self._spans_hosts and n <= start.step and fast_forwards(start)
            if is_running and (n <= _FEW_BATCHES or is_cheaper):
                self._drop(int(n))
            elif n:
                self._reopen("skip", lambda opener: opener.restore(start.state(), int(n)))

    def _drop(self, batches: int) -> None:
        start, delivered = self._position, self._batches
        try:
            for _ in zip(range(batches), self, strict=False):
                pass
        except BaseException:
            self._position = start
            self._reopen("skip", lambda opener: opener.restore(start.state()))
            raise
        finally:
            self._batches = delivered

    def record_keys(self) -> list[Any]:
        """The source's keys of the records in the last batch, in row order.

        With several sources, each is a pair of the source's number and the key. After packing,
        each row has a list.

        Raises:
            LoaderError: There is no last batch, or its records cannot be known.
        """
        self._check_process()
        self._resources.run.reporter.refuse_within_callback("record_keys")
        if (opener := self._resources.opener) is None:
            raise ClosedError
        return opener.record_keys(self._position)

    def _reopen(self, method: str, new_feed: Callable[[Opener], Feed]) -> None:
        self._check_process()
        self._resources.run.reporter.refuse_within_callback(method)
        with self._lock:
            if (opener := self._resources.opener) is None:
                raise ClosedError
            feed = new_feed(opener)
            position, old = feed.first_position, self._resources.feed
            self._resources.feed, self._position = feed, position
            self._interrupted = self._error = None
            if old is not None:
                old.close()
            if self._resources.opener is None:  # closed meanwhile, from another thread
                self._resources.replace_feed(None)

    def start_prefetch(self) -> None:
        """Start the workers now, without waiting for them. The first `next` does so too."""
        self._check_process()
        # If the lock is taken, a `next` has started them or a `set_state` is replacing them.
        if self._lock.acquire(timeout=0.1):
            try:
                if self._resources.opener is None:
                    raise ClosedError
                if (feed := self._resources.feed) is not None:
                    feed.start()
            finally:
                self._lock.release()

    def close(self) -> None:
        """End every process that no other iterator or loader uses.

        Delivered batches, `get_state` and `stats` stay usable.
        """
        if self._free.detach():
            self._resources.close(keep_warm=False)

    def stats(self) -> Stats:
        """Whether training waits for data, and what each worker is doing."""
        first, (waited, since), now = self._first_asked_at, self._waited, time.perf_counter()
        return self._resources.run.stats(
            batches=self._batches,
            position=self._position,
            wait_seconds=waited + max(now - since, 0.0),
            seconds=0.0 if first is None else now - first,
        )

    async def save(self, directory: Any) -> Awaitable[None]:
        """Orbax's v1 protocol: take the state now, and return what writes it."""
        text, process = to_json(self._position.state(), indent=4), this_process()
        pending = hasattr(directory, "await_creation")
        path = None if pending else files.as_path(directory)

        async def write() -> None:
            where = files.as_path(await directory.await_creation()) if pending else path
            await asyncio.to_thread(files.write_state, where, text, *process)

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        """Orbax's v1 protocol: return what restores from the files of any number of hosts."""
        path, process = files.as_path(directory), this_process()

        def restore() -> None:
            self.set_state(
                files.read_checkpoint(
                    path, self._position.state() if process[1] > 1 else {}, *process
                )
            )

        # All of it off the loop, since `set_state` may wait for a `next` or for a later stage.
        return asyncio.to_thread(restore)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class ResilientDatasetIterator(ResilientIterator, grain.DatasetIterator):  # type: ignore[misc]
    """The iterator of a pipeline whose state is a dict. Orbax's handlers dispatch on its base."""

    _index_less_step: int | None = 0

    def __init__(self, run: Run, opener: Opener, callbacks: object = None) -> None:
        grain.DatasetIterator.__init__(self)
        ResilientIterator.__init__(self, run, opener, callbacks)

    def set_state(self, state: Any) -> None:
        super().set_state(state)
        self._index_less_step = None

    def _get_next_index(self) -> int:
        """The next element's index. As in grain, it is counted on from where it was last known."""
        from resilient_loader.pipelines.kinds import next_index

        next_index.check(position := self._position)
        if self._index_less_step is None:
            self._index_less_step = next_index.index_at(position) - position.step
        return self._index_less_step + position.step

    def _set_next_index(self, index: int) -> None:
        from resilient_loader.pipelines.kinds import next_index

        self.set_state(next_index.state_at(self._position, index))
        self._index_less_step = index - self._position.step

    def __del__(self) -> None:
        """The finalizer frees everything, also if `__init__` did not finish."""


class StageInput(ResilientDatasetIterator):
    """What a stage after the loader reads. Its state is a dict, even for a `DataLoader`."""

    def __init__(self, run: Run, opener: Opener, callbacks: object = None) -> None:
        super().__init__(run, opener, callbacks)
        self._state_is_bytes = False

    def set_state(self, state: Any) -> None:
        from resilient_loader.pipelines.plan import fixes

        fixes.fix_callers()
        super().set_state(state)

    def close(self) -> None:
        """A stage closes its input when it is dropped, so the loader keeps its processes."""
        self._free()
