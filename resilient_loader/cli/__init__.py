"""The `resilient-loader` command.

Each command is a module here, with `add_arguments(parser)` and `run(args) -> int`. Its docstring is
its help. It imports grain and JAX only when it runs, so that `--help` answers at once. The command
`run` differs, since its arguments and its exit status are another program's.

Exit status: 0 for success, 1 when the command found a failure, 2 for bad input.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence

from resilient_loader.cli.arguments import UsageError
from resilient_loader.errors import ConfigError, LoaderError, StateError

COMMANDS = (
    "run",
    "demo",
    "bench",
    "check",
    "inspect",
)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv[:1] == ["run"] and argv[1:2] not in (["-h"], ["--help"]):
        return _run_program(argv[1:])
    try:
        args = _parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        return int(args.module.run(args))
    except (UsageError, LoaderError) as error:
        print(f"resilient-loader {args.command}: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError | ConfigError | StateError) else 1
    except KeyboardInterrupt:
        print(f"resilient-loader {args.command}: interrupted", file=sys.stderr)
        return 130


def _run_program(arguments: list[str]) -> int:
    from resilient_loader.cli.run import prepare

    try:
        program = prepare(arguments)
    except (UsageError, ConfigError) as error:
        print(f"resilient-loader run: error: {error}", file=sys.stderr)
        return 2
    program()  # What it raises, and how it exits, are its own.
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="resilient-loader", description="Tools for supervised grain pipelines."
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        text = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=text.partition("\n")[0],
            description=text,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(module=module)
    return parser
