"""Turns the supervisor's reports into counts, log lines and the user's events."""

import dataclasses
import logging
import math
import threading
import time
from collections.abc import Callable

from resilient_loader.core import messages as p
from resilient_loader.core.positions import Skip
from resilient_loader.errors import LoaderError
from resilient_loader.events import (
    Event,
    FastForward,
    Fault,
    FaultKind,
    Recovered,
    Skipped,
    SourceEnded,
)
from resilient_loader.trainer import messages
from resilient_loader.trainer.lane_buffer import LaneBuffer

logger = logging.getLogger("resilient_loader")

_BURST = 10
_QUIET_SECONDS = 30.0

_calling: set[int] = set()
"""The threads that are in any loader's `on_event`. One may serve several loaders."""


@dataclasses.dataclass
class _Allowance:
    """A limit on log lines: `burst` at once, and then one every `_QUIET_SECONDS`."""

    burst: int
    spent: float = 0.0
    at: float = -math.inf
    held_back: int = 0

    def take(self) -> bool:
        now = time.monotonic()
        self.spent, self.at = max(self.spent - (now - self.at) / _QUIET_SECONDS, 0.0), now
        if self.spent + 1 > self.burst:
            return False
        self.spent += 1
        return True


class Reporter:
    """Serves all the runs of a pool. `restarts` counts those of templates and supervisors."""

    def __init__(self, on_event: Callable[[Event], object] | None) -> None:
        self.restarts = 0
        self.notices: dict[str, str] = {}
        self._on_event = on_event
        self._allowances: dict[object, _Allowance] = {}
        self._last_causes: dict[str, tuple[str, float]] = {}
        self._shared_memory_failed = False

    def fault(self, fault: p.FaultReport, buffer: LaneBuffer | None) -> None:
        kind = fault.kind
        if kind is FaultKind.SHARED_MEMORY:
            if self._shared_memory_failed:
                return
            self._shared_memory_failed, buffer = True, None
        elif buffer is None:
            self.restarts += 1
        worker = step = None
        if buffer is None:
            message = messages.of_host(fault)
        else:
            if fault.map_worker is None:
                buffer.restarts += 1
            else:
                buffer.map_restarts[fault.map_worker] += 1
            buffer.counters.restarts += 1
            worker, step = buffer.assignment.number, buffer.step_of(fault.batches)
            message = messages.of_worker(fault, buffer.name, step)
        if self._is_repeat(fault, buffer.name if buffer else kind.value):
            logger.debug(message)
        else:
            self._log(logging.WARNING, kind, _BURST, message)
        self._emit(
            Fault(message=message, worker=worker, step=step, kind=kind, attempt=fault.attempt)
        )

    def replayed(self, report: p.Replayed, buffer: LaneBuffer) -> None:
        if buffer.assignment.names_keys:
            return
        step = buffer.step_of(report.batches)
        if report.exact:
            message = f"{buffer.name} is back at step {step} after {report.seconds:.3f} s."
            logger.debug(message)
        else:
            buffer.counters.inexact_recoveries += 1
            message = (messages.unchecked if report.unchecked else messages.divergence)(
                buffer.name, step
            )
            self._log(logging.WARNING, "inexact", 1, message)
        worker = buffer.assignment.number
        self._emit(
            Recovered(
                message=message,
                worker=worker,
                step=step,
                seconds=report.seconds,
                exact=report.exact,
            )
        )

    def forwarding(self, report: p.Forwarding, buffer: LaneBuffer) -> None:
        of_total = f" of {report.total}" if report.total else ""
        what = f"records of {report.source} read" if report.source else "batches made"
        message = f"{buffer.name} is fast-forwarding: {report.done}{of_total} {what} again."
        self._progress("forwarding", buffer, message, report.done, report.total)

    def passed(self, buffer: LaneBuffer) -> None:
        done = buffer.position.batches - buffer.opened_at
        total = buffer.assignment.skip_to - buffer.opened_at
        message = f"{buffer.name} is skipping: {done} of {total} batches passed."
        self._progress("passing", buffer, message, done, total)

    def _progress(
        self, topic: str, buffer: LaneBuffer, message: str, done: int, total: int | None
    ) -> None:
        self._log(logging.INFO, (topic, buffer.name), 2, message, is_counted=False)
        worker, step = buffer.assignment.number, buffer.step_of(buffer.position.batches)
        self._emit(FastForward(message=message, worker=worker, step=step, done=done, total=total))

    def notice(self, notice: p.Notice, buffer: LaneBuffer | None) -> None:
        if notice.topic not in self.notices:
            self.notices[notice.topic] = notice.text
            logger.warning(f"{buffer.name}: {notice.text}" if buffer else notice.text)

    def skipped(self, skip: Skip, buffer: LaneBuffer, step: int) -> None:
        what = "the rest of the file" if skip.is_file else "record"
        cause = f"{buffer.name} {skip.cause.rstrip('.')}"
        message = f"skipped {what} {skip.key} at step {step}, on which {cause}."
        logger.warning(message)  # every one: the limits bound them
        worker = buffer.assignment.number
        self._emit(
            Skipped(message=message, worker=worker, step=step, key=skip.key, cause=skip.cause)
        )

    def source_ended(self, source: str, buffer: LaneBuffer, step: int) -> None:
        """The event comes once in each pass, and the warning once for the loader."""
        if source in buffer.counters.ended_sources:
            return
        buffer.counters.ended_sources.add(source)
        message = (
            f"source {source!r} has run out in {buffer.name} at step {step}. A worker ends with "
            "its first source, and the data ends with the last worker. To go on, "
            "repeat that source or remove it."
        )
        self.notice(p.Notice(f"end of {source}", message), None)
        worker = buffer.assignment.number
        self._emit(SourceEnded(message=message, worker=worker, step=step, source=source))

    def _is_repeat(self, fault: p.FaultReport, subject: str) -> bool:
        """Whether this is the same fault again at one position, and was logged a moment ago."""
        cause, logged_at = self._last_causes.get(subject, ("", -math.inf))
        now, gist = time.monotonic(), fault.cause.partition(":")[0]
        if fault.attempt > 1 and gist == cause and now - logged_at < _QUIET_SECONDS:
            return True
        self._last_causes[subject] = gist, now
        return False

    def _log(
        self, level: int, topic: object, burst: int, message: str, *, is_counted: bool = True
    ) -> None:
        allowance = self._allowances.setdefault(topic, _Allowance(burst))
        if not allowance.take():
            allowance.held_back += is_counted
            logger.debug(message)
            return
        if allowance.held_back:
            message += f" ({allowance.held_back} more like this were not logged.)"
            allowance.held_back = 0
        logger.log(level, message)

    def _emit(self, event: Event) -> None:
        if self._on_event is None:
            return
        thread = threading.get_ident()
        try:
            _calling.add(thread)
            self._on_event(event)
        except (Exception, SystemExit) as error:
            self._log(logging.ERROR, "on_event", 1, f"on_event raised {error!r}; going on.")
        finally:
            _calling.discard(thread)

    def refuse_within_callback(self, method: str) -> None:
        """The thread that runs `on_event` is the one that such a call would wait for."""
        if _calling and threading.get_ident() in _calling:
            raise LoaderError(
                f"{method} cannot be called from on_event; set a flag there, and call it from "
                "the training loop"
            )
