"""Turn command-line arguments into values, and MODULE:FUNCTION into the user's pipeline."""

import argparse
import importlib
import importlib.util
import math
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

TARGET_HELP = "a function that returns the pipeline: package.module:FUNCTION or file.py:FUNCTION"


class UsageError(Exception):
    """Bad input. `main` prints the message and exits with status 2."""


def at_least(least: int) -> Callable[[str], int]:
    """An argparse type for an integer of at least `least`."""

    def parse(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"expected an integer of at least {least}: {text!r}")
        return int(text)

    return parse


def seconds(text: str) -> float:
    """An argparse type for a length of time."""
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of seconds above zero: {text!r}")


def load_function(target: str) -> Callable[..., Any]:
    """The function that MODULE:FUNCTION or path/to/file.py:FUNCTION names.

    The current directory, or the file's, joins `sys.path`, so that workers find the module too.
    """
    where, _, name = target.rpartition(":")
    if not where or not name:
        raise UsageError(f"expected MODULE:FUNCTION or path/to/file.py:FUNCTION, got {target!r}")
    found: Any = _import_file(Path(where)) if where.endswith(".py") else _import_module(where)
    for part in name.split("."):
        if not hasattr(found, part):
            raise UsageError(f"{where} has no function {name!r}")
        found = getattr(found, part)
    if not callable(found):
        raise UsageError(f"{target} is a {type(found).__name__}; name a function that returns it")
    function: Callable[..., Any] = found
    return function


def load_pipeline(target: str) -> Any:
    """What the function returns. If it needs an argument, it is given the whole as one shard."""
    import inspect

    import grain

    function = load_function(target)
    try:
        inspect.signature(function).bind()
        arguments = []
    except TypeError:
        arguments = [grain.sharding.ShardOptions(shard_index=0, shard_count=1)]
    try:
        pipeline = function(*arguments)
    except Exception as error:
        raise UsageError(f"{target} raised:\n{_user_traceback(error)}") from error
    kinds = (grain.DataLoader, grain.IterDataset, grain.MapDataset)
    if not isinstance(pipeline, (*kinds, grain.experimental.ElasticIterator)):
        raise UsageError(
            f"{target} returned a {type(pipeline).__name__}; it must return a grain DataLoader, "
            "IterDataset, MapDataset or ElasticIterator"
        )
    return pipeline


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    path = path.resolve()
    _search_first(str(path.parent))
    spec = None if "." in path.stem else importlib.util.find_spec(path.stem)
    if spec is None or spec.origin is None or Path(spec.origin).resolve() != path:
        raise UsageError(f"workers could not import {path} as {path.stem!r}; rename the file")
    return _import(path.stem)


def _import_module(name: str) -> ModuleType:
    _search_first(os.getcwd())
    return _import(name)


def _search_first(directory: str) -> None:
    if sys.path[:1] != [directory]:
        sys.path.insert(0, directory)
    importlib.invalidate_caches()


def _import(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise UsageError(f"no module {name!r} is installed or in {os.getcwd()}") from error
        raise UsageError(f"importing {name} raised:\n{_user_traceback(error)}") from error


def _user_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    ours = (__file__, importlib.__file__, "<frozen importlib")
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    return "".join(report.format()).rstrip()
