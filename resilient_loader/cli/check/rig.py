"""Runs samples of pipelines under one supervisor, each within a time limit.

They share a pool, which keeps their supervisor running between them.
"""

import contextlib
import dataclasses
import os
import signal
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import jax
import numpy as np
import xxhash

from resilient_loader.core.feed import END, Feed, Position
from resilient_loader.core.messages import NO_BOOKMARK
from resilient_loader.errors import ClosedError
from resilient_loader.events import Event
from resilient_loader.options import HostOptions, Recovery
from resilient_loader.pipelines.kinds.adapter import BaseAdapter
from resilient_loader.pipelines.versions import fast_path_works
from resilient_loader.stats import StageStats, Stats
from resilient_loader.trainer.opener import HostOpener
from resilient_loader.trainer.pool import ProcessPool
from resilient_loader.trainer.run import Run
from resilient_loader.transport.fingerprint import fingerprint

_PROGRESS_SECONDS = 5.0
_REPEAT_ALLOWANCE = 3  # a repeat may have to fast-forward, and must not fail for being a bit slower


def digests(batch: Any) -> dict[str, str]:
    """A digest of each leaf, by its path. Unlike a fingerprint, it covers every byte."""
    leaves = jax.tree_util.tree_leaves_with_path(batch, is_leaf=_is_flat_list)
    return {jax.tree_util.keystr(path): _digest(leaf) for path, leaf in leaves}


def _is_flat_list(value: Any) -> bool:
    return type(value) is list and bool(value) and isinstance(value[0], int | float | str | bytes)


def _digest(leaf: Any) -> str:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind != "O" and not leaf.dtype.names:
        leaf = leaf.astype(np.complex128) if leaf.dtype.char in "gG" else leaf  # they hold padding
        return f"{leaf.dtype}{leaf.shape}{xxhash.xxh3_64_hexdigest(leaf.tobytes())}"
    return fingerprint(leaf)


@dataclasses.dataclass
class Sample:
    """What one run gave.

    Attributes:
        items: What was kept of each batch.
        positions: The position after each batch.
        events: The loader's events, each with the time at which it came.
        stages: Where the workers' time went.
        ended: Whether the data ended.
        error: What stopped the run, other than the time limit.
    """

    items: list[Any] = dataclasses.field(default_factory=list)
    positions: list[Position] = dataclasses.field(default_factory=list)
    events: list[tuple[float, Event]] = dataclasses.field(default_factory=list)
    stages: tuple[StageStats, ...] = ()
    ended: bool = False
    error: Exception | None = None


class Rig:
    def __init__(self, *, seconds: float, preload: Sequence[str]) -> None:
        self.seconds = seconds
        self._events: list[tuple[float, Event]] = []
        self._options = HostOptions(import_main=False, preload=tuple(preload))
        self._pool = ProcessPool(lambda event: self._events.append((time.monotonic(), event)))

    def close(self) -> None:
        self._pool.release()

    @property
    def why_no_bookmark(self) -> str:
        """What a worker that had to fast-forward has said of that, as sentences."""
        return self._pool.reporter.notices.get(NO_BOOKMARK, "").partition(". ")[2]

    def run(
        self,
        adapter: BaseAdapter,
        count: int,
        *,
        first: bool = False,
        state: Any = None,
        replay: Literal["auto", "state", "from_start"] = "auto",
        kill_after: int | None = None,
        keep: Callable[[Any], Any] = digests,
    ) -> Sample:
        """Read up to `count` batches. `first` says that no earlier sample sets their number."""
        sample = Sample()
        self._events = sample.events
        options = dataclasses.replace(
            self._options,
            recovery=Recovery(replay=replay, retry_for=0),
            # That mode is to show what grain itself does.
            fast_path=replay != "state" and fast_path_works(),
        )
        run = Run(self._pool, options, always_probe=True)
        seconds = self.seconds * (1 if first else _REPEAT_ALLOWANCE)
        try:
            opener = HostOpener(adapter, run)
            feed = opener.open() if state is None else opener.restore(state)
            timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), feed.close)
            with contextlib.ExitStack() as stack:
                stack.callback(feed.close)
                stack.callback(timer.cancel)
                stack.enter_context(_progress(sample, count, seconds))
                timer.start()
                self._read(run, feed, sample, count, kill_after, keep)
        except ClosedError:
            pass  # the time is up
        except Exception as error:
            sample.error = error
        finally:
            run.close(keep_warm=True)
        self._events, sample.stages = [], _stats(run).stages
        return sample

    def _read(
        self,
        run: Run,
        feed: Feed,
        sample: Sample,
        count: int,
        kill_after: int | None,
        keep: Callable[[Any], Any],
    ) -> None:
        while len(sample.items) < count:
            if len(sample.items) == kill_after:
                _kill_workers(run)
            item = feed.peek()
            if item.batch is END:
                sample.ended = True
                return
            feed.advance(item)
            sample.items.append(keep(item.batch))
            sample.positions.append(item.position)


@contextlib.contextmanager
def _progress(sample: Sample, count: int, seconds: float) -> Iterator[None]:
    """Show progress from a thread, since a worker may take minutes over one batch."""
    began, done = time.monotonic(), threading.Event()

    def report() -> None:
        while not done.wait(_PROGRESS_SECONDS):
            spent = f"{time.monotonic() - began:.0f} s of at most {seconds:g}"
            print(f"      read {len(sample.items):,} of {count:,} in {spent}", file=sys.stderr)

    thread = threading.Thread(target=report)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _stats(run: Run) -> Stats:
    nowhere: Any = types.SimpleNamespace(skips=(), pipelines=())
    return run.stats(batches=0, position=nowhere, wait_seconds=0, seconds=0)


def _kill_workers(run: Run) -> None:
    for worker in _stats(run).workers:
        if worker.pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker.pid, signal.SIGKILL)
