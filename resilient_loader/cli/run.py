"""Run a program unedited, with its grain workers supervised.

  resilient-loader run train.py ARGS
  resilient-loader run -m module ARGS

Every DataLoader that has workers, and every mp_prefetch, then survives a worker that dies or hangs.
The batches and the exit status are the program's own, and its checkpoints gain one key.

Give the options of ResilientLoader and Recovery anywhere, as --loader.NAME=VALUE. A value is JSON
or a bare word. If the program has such options of its own, put ours first, and then `--`:

  resilient-loader run --loader.stall_timeout=60 -- train.py --loader.batch_size=8
"""

import argparse
import functools
import os
import runpy
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path

from resilient_loader.adoption import install
from resilient_loader.adoption import options as loader_options
from resilient_loader.cli.arguments import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe the arguments for the help alone: argparse would take the program's for its own."""
    parser.usage = "%(prog)s [--loader.NAME=VALUE ...] (SCRIPT | -m MODULE) [ARGS ...]"


def prepare(arguments: Sequence[str]) -> Callable[[], object]:
    """Set this process up as `python` would, and return what runs the program."""
    ours, theirs = list(arguments), []
    first = next((a for a in ours if not a.startswith(loader_options.PREFIX)), None)
    if first == "--":
        ours, theirs = ours[: ours.index(first)], ours[ours.index(first) + 1 :]
    options, rest = loader_options.from_command_line(ours, loader_options.CHANGE_THE_BATCHES)
    program: Callable[[], object]
    match rest + theirs:
        case ["-m", module, *program_arguments]:
            name, folder = "-m", os.getcwd()
            # What `python -m` calls. The public functions take `__main__` away as they return.
            program = functools.partial(runpy._run_module_as_main, module)  # type: ignore[attr-defined]
        case [name, *program_arguments] if not name.startswith("-"):
            if not os.path.isfile(name):
                raise UsageError(f"there is no file {name}; to run a module, write -m MODULE")
            folder = os.path.dirname(os.path.realpath(name))
            program = functools.partial(_run_script, os.path.abspath(name))
        case _:
            raise UsageError("expected a script or -m MODULE, and then its arguments")
    install(**options)
    sys.argv[:] = [name, *program_arguments]
    if not sys.flags.safe_path:
        sys.path[0] = folder
    sys.modules["__main__"] = types.ModuleType("__main__")
    return program


def _run_script(path: str) -> None:
    main = sys.modules["__main__"]
    main.__file__ = path
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
