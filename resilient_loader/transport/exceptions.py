"""Carries an exception from a worker to the trainer, with as much of it as can be pickled."""

import pickle
import traceback
from typing import Any

from resilient_loader.core.messages import ErrorReport
from resilient_loader.errors import WorkerFailedError
from resilient_loader.transport.classes import dumps_reply


class WorkerTraceback(Exception):
    """Shows a worker's traceback, as the cause of the exception that it raised."""


def _rebuild(cls: type[BaseException], args: tuple[Any, ...], names: dict[str, Any]) -> Any:
    error = cls.__new__(cls)
    error.args = args
    vars(error).update(names)
    return error


class _WithoutInit:
    """Unpickles as an exception whose `__init__`, which may want other arguments, is not called."""

    def __init__(self, *parts: Any) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._parts


def _noted(error: BaseException, notes: list[str]) -> BaseException:
    error.__notes__ = notes
    return error


class _WithNotes(_WithoutInit):
    """Unpickles as an exception with its notes, which some lose, as `JSONDecodeError` does."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _noted, self._parts


def _travels(value: Any) -> bool:
    try:
        pickle.loads(dumps_reply(value))
    except Exception:
        return False
    return True


def summary_of(error: BaseException) -> str:
    return traceback.format_exception_only(error)[0].strip()


def pack(error: BaseException) -> ErrorReport:
    summary = summary_of(error)
    trace = "".join(traceback.format_exception(error))
    # None, and not left out: urllib's errors raise KeyError for an attribute that is missing.
    names = {name: value if _travels(value) else None for name, value in vars(error).items()}
    for stand_in in (
        lambda: _WithNotes(error, notes) if (notes := names.get("__notes__")) else error,
        lambda: _WithoutInit(type(error), error.args, names),
        lambda: _WithoutInit(type(error), (str(error),), names),
    ):
        try:
            data = dumps_reply(stand_in())
            copy = pickle.loads(data)
            if type(copy) is type(error) and str(copy) == str(error):
                return ErrorReport(data, summary, trace)
        except Exception:
            continue
    return ErrorReport(b"", summary, trace)


def unpack(report: ErrorReport) -> BaseException:
    try:
        error: BaseException = pickle.loads(report.pickled)
    except Exception:
        error = WorkerFailedError(f"{report.summary} (this exception could not be pickled)")
    if isinstance(error, StopIteration):  # it would pass for the end of the data
        error = WorkerFailedError(f"{report.summary} was raised outside the reading of a batch")
    error.__cause__ = WorkerTraceback(f"\n{report.traceback.rstrip()}")
    return error
