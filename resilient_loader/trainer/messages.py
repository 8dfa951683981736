"""What the user is told about a fault: what happened, where, and what to do."""

import operator
import os
import re
import sysconfig

import grain

from resilient_loader.core import messages as p
from resilient_loader.core.feed import Position
from resilient_loader.core.positions import PipelinePosition
from resilient_loader.errors import ConfigError, LoaderError, WorkerFailedError
from resilient_loader.events import FaultKind
from resilient_loader.options import Recovery
from resilient_loader.system import processes
from resilient_loader.transport import exceptions

_FRAME = re.compile(r'^  File "(.*)", line (\S+) in (.*)$', re.MULTILINE)
_LIBRARY = sysconfig.get_path("stdlib")
_NOT_USER_CODE = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(grain.__file__) + os.sep,
    *(os.path.join(_LIBRARY, name) for name in ("threading.py", "queue.py", "concurrent")),
)
_SHOWN_FRAMES = 6
_SHOWN_THREADS = 3
SAME_RECORDS = "read the same records of source"
_SKIP_ADVICE = "To drop records that always fail, set Recovery(max_skipped_records=...)."
_STALL_ADVICE = "If it is only slow, raise Recovery(stall_timeout=...), or startup_timeout."


def last_stack(dump: str) -> str:
    """faulthandler's dump on one line: the user's frames, innermost first."""
    threads = sorted(dump.split("\n\n"), key=lambda text: "Current thread" not in text)
    stacks: dict[str, None] = {}
    for text in threads:
        frames = [
            _frame(path, line, function)
            for path, line, function in _FRAME.findall(text)
            if not path.startswith(_NOT_USER_CODE) and (path, function) != ("<string>", "<module>")
        ]
        if frames:
            stacks[" < ".join(frames[:_SHOWN_FRAMES])] = None
            if "Current thread" in text:
                break
    if not stacks and (frame := _FRAME.search(threads[0])):
        stacks[_frame(*frame.groups())] = None
    shown = "; in another thread: ".join(list(stacks)[:_SHOWN_THREADS])
    return f" Its last stack: {shown}." if shown else ""


def _frame(path: str, line: str, function: str) -> str:
    return f"{function} ({os.path.basename(path.strip('<>'))}:{line})"


def _place(fault: p.FaultReport, step: int) -> str:
    kind = "file" if fault.is_file else "record"
    return f"at step {step}" + (f" ({kind} {fault.record})" if fault.record else "")


def of_worker(fault: p.FaultReport, worker: str, step: int) -> str:
    cause = " ".join(fault.cause.split())
    if fault.map_worker is not None:
        text = f"a map worker of {worker} {cause} at step {step}; starting another."
        return text + last_stack(fault.stack)
    again = f" (try {fault.attempt + 1})" if fault.attempt > 1 else ""
    return f"{worker} {cause} {_place(fault, step)}; replaying it{again}." + last_stack(fault.stack)


def of_host(fault: p.FaultReport) -> str:
    if fault.kind is FaultKind.SHARED_MEMORY:
        return f"{fault.cause}; while shared memory fails, batches go through a socket, slower."
    return f"the {fault.kind.value} {fault.cause}; starting another."


def failure(failed: p.Failed, worker: str, step: int, could_skip: bool) -> BaseException:
    fault = failed.fault
    skip_advice = (
        f" {_SKIP_ADVICE}" if could_skip and failed.at_a_record and not fault.is_file else ""
    )
    times = f" {fault.attempt} times" if fault.attempt > 1 else ""
    if failed.error is not None:
        error = exceptions.unpack(failed.error)
        if fault.kind is FaultKind.TEMPLATE:
            return error
        if isinstance(error, LoaderError) and len(error.args) == 1:
            error.args = (f"{worker}, {_place(fault, step)}: {error}",)
        else:
            limit = processes.limit_advice(error)
            advice = skip_advice if fault.record and not limit else ""
            error.add_note(f"Raised{times} in {worker} {_place(fault, step)}{limit}.{advice}")
        return error
    if fault.kind in (FaultKind.TEMPLATE, FaultKind.SUPERVISOR):
        return WorkerFailedError(
            f"the {fault.kind.value} {fault.cause}{times}, so {worker} cannot run at step "
            f"{step}. Standard error may say why; check the memory and process limits."
        )
    advice = f" {_STALL_ADVICE}" if fault.kind is FaultKind.STALLED else ""
    return WorkerFailedError(
        f"{worker} {fault.cause}{times} {_place(fault, step)}, and max_attempts is used up."
        f"{last_stack(fault.stack)}{advice}{skip_advice}"
    )


def divergence(worker: str, step: int) -> str:
    return (
        f"{worker} could not reproduce its batches at step {step}, so this recovery is "
        "inexact: it goes on with other batches than an undisturbed run's. An edit to a transform "
        "or a filter does this, and so does unseeded randomness, which the generator of a "
        "random_map avoids."
    )


def unchecked(worker: str, step: int) -> str:
    return (
        f"{worker} is back at step {step}, but the replay is unchecked and counts as inexact: its "
        "last batch holds an object whose contents cannot be read. Return arrays and plain values."
    )


def same_records(position: PipelinePosition) -> ConfigError | None:
    """The error to raise, if two lanes have begun a stream with the same records."""
    seen: dict[tuple[str, str], int] = {}
    for number, lane in enumerate(position.lanes):
        for name, digest in lane.first_records.items():
            if (other := seen.setdefault((name, digest), number)) != number:
                return ConfigError(
                    f"workers {other} and {number} {SAME_RECORDS} {name!r}, which "
                    "ignores its key. Have it choose a shard for each worker, as by a "
                    "worker_init_fn; or use one worker, or interleave one dataset for each file"
                )
    return None


def too_many_skips(
    before: Position, after: Position, recovery: Recovery
) -> WorkerFailedError | None:
    """The error to raise, if moving on to `after` drops more records or files than allowed."""
    if all(a.skips is b.skips for a, b in zip(before.pipelines, after.pipelines, strict=False)):
        return None
    limits = {"record": recovery.max_skipped_records, "file": recovery.max_skipped_files}
    files = sum(map(operator.attrgetter("is_file"), skips := after.skips))
    if files <= limits["file"] and len(skips) - files <= limits["record"]:
        return None
    for kind, limit in limits.items():
        old, new = (
            [s for s in at.skips if s.is_file == (kind == "file")] for at in (before, after)
        )
        if len(new) > max(limit, len(old)):
            listed = "; ".join(f"{kind} {skip.key} {skip.cause}" for skip in new)
            return WorkerFailedError(
                f"{len(new)} {kind}s always fail, and max_skipped_{kind}s is {limit}: {listed}. "
                f"Fix the data, or raise Recovery(max_skipped_{kind}s=...)."
            )
    return None
