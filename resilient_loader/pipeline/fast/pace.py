"""Decides whether records are read on the calling thread or on a pool of threads.

Threads cost several times what a quick read does, and are worth it when reads wait for something,
or compute without the GIL while cores are free. So slow reads are studied inline, and a stay on
threads is always for a limited time, after which they are studied again.
"""

import dataclasses
import os
import resource
import time
from collections.abc import Callable
from typing import Any

SLOW_SECONDS = 100e-6  # A quicker read than this gains nothing from a thread.

_HEAVY_SECONDS = 300e-6
_STUDY_SECONDS = 0.01
_STUDY_READS = range(3, 128)
_TRIAL_READS = 96
_MIN_SPEEDUP = 1.25
# A verdict holds for this many times as long as it took to reach: briefly at first, since the first
# reads of a file often block, and at last so long that reaching it costs well under 1%.
_FIRST_HOLD, _LAST_HOLD = 25, 400


@dataclasses.dataclass
class _Study:
    reads: int = 0
    seconds: float = 0.0
    computing: float = 0.0
    blocked: float = 0.0


@dataclasses.dataclass
class _Trial:
    started: float
    inline_seconds: float  # What the trial's reads would have taken without threads.
    reads: int = 0


class Pace:
    """The choice for one reader.

    Attributes:
        studying: Whether the next inline read should go through `study`.
    """

    def __init__(self, lanes: int) -> None:
        self.studying = False
        self._spare_cores = len(os.sched_getaffinity(0)) >= 2 * lanes
        self._study = _Study()
        self._trial: _Trial | None = None
        self._hold = _FIRST_HOLD
        self._threads_until = 0.0
        self._no_study_until = 0.0
        self._no_trial_until = 0.0

    def wants_threads(self) -> bool:
        """Whether more reads should be handed to threads now."""
        return time.perf_counter() < self._threads_until

    def saw_slow_read(self) -> None:
        """Note an inline read that took longer than `SLOW_SECONDS`."""
        self.studying = time.perf_counter() >= self._no_study_until

    def study(self, read: Callable[[Any], Any], ticket: Any) -> Any:
        """Read inline, and learn from how the time is spent."""
        switches, cpu, start = _voluntary_switches(), time.process_time(), time.perf_counter()
        element = read(ticket)
        seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
        study = self._study
        study.reads += 1
        study.seconds += seconds
        study.computing += cpu
        if _voluntary_switches() > switches:  # Without one, lost time went to other processes.
            study.blocked += max(seconds - cpu, 0.0)
        enough = study.reads >= _STUDY_READS.start and study.seconds >= _STUDY_SECONDS
        if enough or study.reads >= _STUDY_READS.stop:
            self._decide(study)
        return element

    def on_thread(self, read: Callable[[Any], Any], ticket: Any) -> Any:
        """Read on a thread of the pool, and give threads up if they turn out not to help."""
        element = read(ticket)
        if trial := self._trial:
            trial.reads += 1
            if trial.reads >= _TRIAL_READS:
                self._trial = None
                now = time.perf_counter()
                if (now - trial.started) * _MIN_SPEEDUP > trial.inline_seconds:
                    self._threads_until = 0.0
                    self._no_trial_until = now + trial.inline_seconds * _LAST_HOLD
        return element

    def _decide(self, study: _Study) -> None:
        self.studying, self._study, self._trial = False, _Study(), None
        now = time.perf_counter()
        blocks = study.blocked > max(study.reads * SLOW_SECONDS, study.seconds / 4)
        heavy = study.computing > study.reads * _HEAVY_SECONDS
        if not blocks and not (heavy and self._spare_cores and now >= self._no_trial_until):
            self._hold = _FIRST_HOLD
            self._no_study_until = now + 5 * _STUDY_SECONDS
            return
        if not blocks:  # Only trying tells whether the work holds the GIL.
            self._trial = _Trial(now, _TRIAL_READS * study.seconds / study.reads)
        self._threads_until = now + self._hold * study.seconds
        self._hold = min(4 * self._hold, _LAST_HOLD)


def _voluntary_switches() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
