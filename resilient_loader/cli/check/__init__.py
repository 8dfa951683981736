"""Find out, before a long run, whether a pipeline is safe.

Runs a sample of it several times to see whether it can be pickled, whether it is deterministic,
whether grain's own state restores it, whether killed workers give the same stream, and whether
workers duplicate or lose rows.

Exit status: 0 with no findings, 1 with findings, 2 when the pipeline cannot be loaded or run.
"""

import argparse
import contextlib
import logging
import os
import sys
from collections.abc import Iterator

from resilient_loader.cli.arguments import TARGET_HELP, at_least, seconds
from resilient_loader.cli.check import report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, at_least(1)
    add("target", metavar="MODULE:FUNCTION", help=TARGET_HELP)
    add(
        "--batches",
        type=count,
        metavar="N",
        help="batches to sample (default: 200, or more if the workers' buffers need it)",
    )
    add(
        "--records",
        type=count,
        default=2000,
        metavar="N",
        help="records to sample when looking for duplicated and lost rows (default: 2000)",
    )
    add(
        "--step",
        type=count,
        default=100_000,
        metavar="N",
        help="the step for which a fast-forward is estimated (default: 100000)",
    )
    add(
        "--seconds",
        type=seconds,
        default=60.0,
        help="the time allowed for a sample; a run that repeats it gets 3 times that (default: 60)",
    )
    add(
        "--workers",
        type=lambda text: text if text == "auto" else count(text),
        metavar="N",
        help='as workers= of ResilientLoader: a number, or "auto"',
    )
    add(
        "--preload",
        action="append",
        default=[],
        metavar="MODULE",
        help="as preload= of ResilientLoader; may be given several times",
    )
    add("--json", action="store_true", help="print JSON in place of sentences")


def run(args: argparse.Namespace) -> int:
    from resilient_loader.pipelines.versions import fast_path_works

    fast_path_works()  # first, since what follows takes grain apart
    from resilient_loader.cli.check.examine import examine

    with _quiet():
        answers, stages = examine(args)
    print((report.as_json if args.json else report.as_text)(args.target, answers, stages))
    return int(report.has_findings(answers))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Keep what user code prints, here or in a worker, off stdout, and our own kills unlogged."""
    logger = logging.getLogger("resilient_loader")
    was_disabled, logger.disabled = logger.disabled, True
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
        logger.disabled = was_disabled
