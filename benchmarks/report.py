"""Rewrite the figures in benchmarks/README.md, and the charts, from the benchmarks' JSON files."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks import chart, record, recovery, streaming, throughput

_ROOT = Path(__file__).parent.parent
_PEERS = {peer for _, bounds in throughput.CASES.values() for peer in bounds}
_TABLES = {
    "real_files": throughput.summary,
    "throughput": throughput.summary,
    "map_workers": None,
    "scaling": None,
    "recovery": recovery.tables,
    "streaming": streaming.tables,
    "everyday": None,
    "reader_threads": None,
    "soak": None,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=_ROOT / "benchmarks" / "results")
    parser.add_argument("--page", type=Path, default=_ROOT / "benchmarks" / "README.md")
    parser.add_argument("--charts", type=Path, default=_ROOT / "docs", help="a folder")
    args = parser.parse_args()
    page = args.page
    text = page.read_text()
    for name, tables in _TABLES.items():
        path = args.results / f"{name}.json"
        if not path.exists():
            print(f"{path} is missing, so its figures stay as they are", file=sys.stderr)
            continue
        result = json.loads(path.read_text())
        # The ratios of rates are in a table of their own.
        others = [
            t for t in result["targets"] if t["name"].partition(": against ")[2] not in _PEERS
        ]
        rows = [[t["name"], record.number(t["value"]) + t["unit"]] for t in others]
        parts = [
            f"Measured by `{result['command']}` on {result['machine']}.",
            *([tables(result)] if tables else []),
            *([record.table(["figure", "measured"], rows)] if rows else []),
        ]
        try:
            text = record.with_block(text, name, "\n\n".join(parts) + "\n")
        except LookupError as error:
            parser.error(f"{page} has {error}")
        if name in ("real_files", "throughput"):
            chart.draw(result["workloads"], args.charts / f"{name}.png")
        if name == "streaming":
            streaming.draw(result, args.charts / "streaming.png")
    page.write_text(text)
    return 0


if __name__ == "__main__":
    sys.exit(main())
