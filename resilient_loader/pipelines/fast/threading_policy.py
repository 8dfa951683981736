"""Decides whether records are read on the calling thread or on a pool of threads.

Threads cost several times what a quick read does, and are worth it when reads wait for something,
or compute without the GIL while cores are free. So slow reads are studied inline, and a stay on
threads is always for a limited time, after which they are studied again.
"""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

from resilient_loader.system import kernel, processes

SLOW_SECONDS = 100e-6  # A quicker read than this gains nothing from a thread.

_HEAVY_SECONDS = 300e-6
_STUDY_SECONDS = 0.01  # A study ends after this long, given a few reads,
_MIN_STUDY_READS = 3
_MAX_STUDY_SECONDS, _MAX_STUDY_READS = 0.1, 128  # and at either of these in any case.
_REST_SECONDS = 0.1
_RECOUNT_SECONDS = 10.0  # Counting workers lists every process.
_TRIAL_READS = 96
_MIN_SPEEDUP = 1.25
# A decision holds for this many times as long as it took to reach: briefly at first, since the
# first reads of a file often block, and then so long that reaching it costs well under 1%.
_FIRST_HOLD, _LONG_HOLD = 50, 400


@dataclasses.dataclass
class _Study:
    reads: int = 0
    seconds: float = 0.0
    computing: float = 0.0
    blocked: float = 0.0
    longest_block: float = 0.0

    def blocks(self, *, but: float = 0.0) -> bool:
        return self.blocked - but > max(self.reads * SLOW_SECONDS, self.seconds / 4)

    def is_over(self) -> bool:
        if self.reads >= _MAX_STUDY_READS or self.seconds >= _MAX_STUDY_SECONDS:
            return True
        if self.blocks() and not self.blocks(but=self.longest_block):
            return False  # One read may only have waited for the GIL, or then for a core.
        return self.reads >= _MIN_STUDY_READS and self.seconds >= _STUDY_SECONDS


@dataclasses.dataclass
class _Race:
    reads_left: int
    inline_seconds: float  # What these reads would have taken without threads.
    started: float | None = None


class ThreadingPolicy:
    """The choice for a reader whose elements hold `width` records, and that reads `depth` ahead.

    Attributes:
        studying: Whether the next inline read should go through `study`.
    """

    def __init__(self, *, lanes: int, width: int, depth: int) -> None:
        self.studying = False
        # No more than are read ahead, or a slow consumer would make threads look slow.
        self._trial_reads = min(_TRIAL_READS, depth)
        self._heavy_seconds = _HEAVY_SECONDS * width
        self._lanes, self._cores = lanes, kernel.cores()
        self._study = _Study()
        self._trial: _Race | None = None
        self._hold = _FIRST_HOLD
        self._threads_until = 0.0
        self._no_study_until = 0.0
        self._no_trial_until = 0.0

    def wants_threads(self) -> bool:
        """Whether more reads should be handed to threads now."""
        return time.perf_counter() < self._threads_until

    def saw_slow_read(self) -> bool:
        """Note an inline read that took longer than `SLOW_SECONDS`; say if a study begins."""
        self.studying = time.perf_counter() >= self._no_study_until
        return self.studying

    def study(self, read: Callable[[Any], Any], ticket: Any) -> Any:
        """Read inline, and learn from how the time is spent."""
        switches, cpu, start = kernel.voluntary_switches(), time.process_time(), time.perf_counter()
        element = read(ticket)
        seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
        study = self._study
        study.reads += 1
        study.seconds += seconds
        study.computing += cpu
        # Without a switch, lost time went to other processes, if the kernel would have told of one.
        blocked = 0.0
        if kernel.voluntary_switches() > switches:
            blocked = max(seconds - cpu, 0.0)
        elif not self._kernel_counts_switches:
            blocked = seconds - cpu  # Signed, so that a coarse CPU clock evens out.
        study.blocked += blocked
        study.longest_block = max(study.longest_block, blocked)
        if study.is_over():
            self._decide(study)
        return element

    def on_thread(self, read: Callable[[Any], Any], ticket: Any) -> Any:
        """Read on a thread of the pool, and give threads up if they turn out not to help."""
        trial = self._trial
        if trial is None:
            return read(ticket)
        started = trial.started = trial.started or time.perf_counter()
        element = read(ticket)
        trial.reads_left -= 1
        if trial.reads_left <= 0 and self._trial is trial:
            self._trial = None
            now = time.perf_counter()
            if (now - started) * _MIN_SPEEDUP > trial.inline_seconds:
                self._threads_until = 0.0
                self._no_trial_until = now + trial.inline_seconds * _LONG_HOLD
        return element

    @functools.cached_property
    def _kernel_counts_switches(self) -> bool:
        """gVisor does not. One sleep is no proof: it may be over before the thread has blocked."""
        before = kernel.voluntary_switches()
        for _ in range(3):
            time.sleep(SLOW_SECONDS)
            if kernel.voluntary_switches() > before:
                return True
        return False

    def _has_spare_cores(self) -> bool:
        """The workers of the host's other data shards need cores too."""
        if self._cores >= 2 * self._lanes and self._cores >= 2 * processes.running_workers():
            return True
        self._no_trial_until = time.perf_counter() + _RECOUNT_SECONDS
        return False

    def _decide(self, study: _Study) -> None:
        self._study, self._trial = _Study(), None
        now = time.perf_counter()
        blocks = study.blocks()
        heavy = study.computing > study.reads * self._heavy_seconds
        if not blocks and not (heavy and now >= self._no_trial_until and self._has_spare_cores()):
            self.studying = False
            self._hold = _FIRST_HOLD
            self._no_study_until = now + _REST_SECONDS
            return
        if not blocks:  # Only trying tells whether the work holds the GIL.
            reads = self._trial_reads
            self._trial = _Race(reads, reads * study.seconds / study.reads)
        self._threads_until = now + self._hold * study.seconds
        self._hold = _LONG_HOLD
