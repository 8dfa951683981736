"""Train a small language model twice, the second time under faults, and compare the weights.

The first run reads through plain grain. The second reads through ResilientLoader while workers are
killed, a worker hangs and the supervisor is killed, and restores a checkpoint into a new loader
halfway. The exit status is 0 only if every fault struck and the weights are bit-identical.
"""

import argparse
import tempfile
from pathlib import Path

from resilient_loader.cli.arguments import at_least

# With fewer, the run could end on prefetched batches before a fault is felt.
_FEWEST_STEPS = 80


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="*",
        type=Path,
        metavar="TEXT_FILE",
        help="text to train on (default: this Python's standard library)",
    )
    parser.add_argument(
        "--steps",
        type=at_least(_FEWEST_STEPS),
        default=200,
        help=f"training steps in each run, at least {_FEWEST_STEPS} (default: 200)",
    )


def run(args: argparse.Namespace) -> int:
    from resilient_loader.cli.demo import text

    with tempfile.TemporaryDirectory(prefix="resilient-loader-demo-") as scratch:
        folder = Path(scratch)
        files = args.files or text.standard_library()
        records = text.write_records(files, folder / "text.array_record")
        origin = "your text" if args.files else "Python's standard library"
        print(f"Wrote {records:,} windows of {text.WINDOW} bytes of {origin} as ArrayRecord.")

        from resilient_loader.cli.demo import training

        return training.compare(folder / "text.array_record", folder, args.steps)
