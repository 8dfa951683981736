"""Find out, before a long run, whether a pipeline is safe.

It runs a sample several times, and answers five questions:

  pickle       Workers load the pipeline and send batches back. A failure names the stage.
  determinism  The function is called twice, and every byte of the two samples is compared. A
               stream with several reader threads is always a finding.
  state        grain's own state goes through JSON and into new workers, at two steps. A stream
               with bookmarks is resumed from them. Any other stream, or a DataLoader operation
               that may hold records back, is always a finding: if `kill` is ok it is safe, but
               each recovery costs a fast-forward, which is timed and scaled to --step. For other
               hidden state one good kill proves little, so follow the fix.
  kill         The workers get SIGKILL half way. New ones must make part of the sample, unchanged.
  rows         The records that all workers read are compared with those that one worker reads.

It cannot see:

  - Anything beyond the sample: a rare random branch, a bad record, the turn of an epoch.
  - Lost or repeated rows, if workers read in another order than one worker does and the data
    outlasts --records. The answer is then unknown.
  - Rows that later stages drop in each worker, such as those of drop_remainder=True.
  - A build that depends on the process, such as list(set(files)): both builds happen in one.
  - How hosts divide the data, and anything about devices.
  - Another machine's speed. The estimate assumes that the sample's pace holds, with warm caches.

--json prints `pipeline`, `sound` (no findings), `stages` and `checks`. Each check has a `status`
(ok, finding or unknown), a `message`, a `fix` and `figures`, such as `fast_forward_seconds`.
Its progress, and whatever the pipeline prints, go to standard error.

Exit status: 0 with no findings, though questions may remain unknown; 1 with findings; 2 when the
pipeline cannot be loaded, raises, or gives no batch, with the reason on standard error.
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
        help="the time for a sample, with the workers' start-up but not your function; it is then "
        "cut short, and a run that repeats it gets 3 times as long (default: 60)",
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
        help="as preload= of ResilientLoader, which makes every run start sooner; may be repeated",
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
