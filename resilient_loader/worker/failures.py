"""Turns an exception into a worker's last message: where it came from, and whether to try again."""

import bdb
from typing import NoReturn

from resilient_loader.core import messages as p
from resilient_loader.core.adapter import CutShort
from resilient_loader.core.outages import Prospect, is_retried, prospect
from resilient_loader.core.positions import STREAMS
from resilient_loader.core.reading import ErrorLocation
from resilient_loader.errors import ConfigError, LoaderError, PicklingError, WorkerFailedError
from resilient_loader.options import Recovery
from resilient_loader.shipping.pipeline_file import UnpicklingFailed
from resilient_loader.system import processes
from resilient_loader.transport import exceptions

_NO_TERMINAL = (
    "your code has reached a breakpoint, and a worker has no terminal for a debugger. To debug it, "
    "iterate the pipeline itself, with no ResilientLoader, no workers and ReadOptions(0, 0). To "
    "pass over breakpoints, set PYTHONBREAKPOINT=0"
)
_CUT_SHORT = (
    "the data ended during a replay, before the last batch that had been delivered. The source was "
    "cut off, or has shrunk since; restore it, and go on from get_state()"
)


def refuse_breakpoint(*_: object, **__: object) -> NoReturn:
    raise ConfigError(_NO_TERMINAL)


def report(
    error: BaseException, location: ErrorLocation, job: p.Job, recovery: Recovery
) -> p.Raised:
    if isinstance(error, CutShort):
        packed = exceptions.pack(WorkerFailedError(_CUT_SHORT))
        return p.Raised(packed, retryable=True, final=False, short=True)
    if isinstance(error, UnpicklingFailed):
        error = _of_unpickling(error, recovery)
    if isinstance(error, bdb.BdbQuit):  # `pdb.set_trace` has found no input
        error = ConfigError(_NO_TERMINAL).with_traceback(error.__traceback__)
    retryable, final = is_retried(error, recovery), isinstance(error, LoaderError)
    outlook = prospect(error)
    if not final and (where := _in_words(location)):
        error.add_note(where)
    if location.is_from_a_source and not (retryable or final or outlook is Prospect.PERMANENT):
        names = [kind.__name__ for kind in (*(recovery.retry_on or (OSError,)), type(error))]
        error.add_note(
            "It came from a source, and was not retried. If it is a passing failure of storage, "
            "raise an OSError from it there, or retry only what you list: "
            f"Recovery(retry_on=({', '.join(names)}))."
        )
    record = location.record if job.position.source not in STREAMS or location.path else ""
    if location.path and not record:
        record = location.path if location.is_unreadable else f"{location.row} of {location.path}"
    is_file, is_outage = record == location.path != "", retryable and outlook is Prospect.OUTAGE
    if location.is_unreadable and recovery.max_skipped_files and not final:
        error.add_note(
            "A file is skipped only if its worker can read another file of that source, and if no "
            "replay needs rows that were read from it earlier."
        )
    elif location.is_unreadable and not (is_outage or final):
        error.add_note(
            "To drop the rest of a file that always fails, set Recovery(max_skipped_files=...)."
        )
    return p.Raised(
        exceptions.pack(error),
        retryable,
        final or location.is_final,
        record,
        False,
        is_outage,
        is_file,
    )


def _in_words(location: ErrorLocation) -> str:
    row = "" if location.row is None else f"row {location.row}"
    source = location.source and f"source {location.source!r}"
    file = location.path and f"file {location.path}"
    if not (where := ", ".join(filter(None, (source, file, row)))):
        return ""
    return f"The data was that of {where}."


def _of_unpickling(failure: UnpicklingFailed, recovery: Recovery) -> BaseException:
    if (cause := failure.__cause__) is None:
        return failure
    if is_retried(cause, recovery) or processes.limit_advice(cause):
        cause.add_note(f"It was raised while {failure} was unpickled.")
        return cause
    error = PicklingError(
        f"{failure} cannot be unpickled in a worker ({type(cause).__name__}: {cause})"
    )
    error.__cause__ = cause
    return error
