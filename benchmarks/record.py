"""What every benchmark shares: its targets, its JSON file, and its block in the docs."""

import argparse
import importlib.metadata
import json
import operator
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

import psutil

_RELATIONS = {
    "at least": operator.ge,
    "above": operator.gt,
    "at most": operator.le,
    "under": operator.lt,
}


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    made.add_argument("--output", type=Path, default="build/benchmarks", help="folder for the JSON")
    return made


def target(name: str, value: float, relation: str, bound: float, unit: str = "") -> dict[str, Any]:
    met = bool(_RELATIONS[relation](value, bound))
    return {
        "name": name,
        "value": value,
        "relation": relation,
        "bound": bound,
        "unit": unit,
        "met": met,
    }


def number(value: float) -> str:
    """About three significant digits, with no exponent."""
    if isinstance(value, int) or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"


def table(headings: list[str], rows: list[list[Any]]) -> str:
    """Markdown."""
    cells = [[cell if isinstance(cell, str) else number(cell) for cell in row] for row in rows]
    return "\n".join(
        f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *cells]
    )


def targets_table(targets: list[dict[str, Any]]) -> str:
    rows = [
        [
            t["name"],
            f"{t['relation']} {t['bound']:,g}{t['unit']}",
            number(t["value"]) + t["unit"],
            "met" if t["met"] else "**missed**",
        ]
        for t in targets
    ]
    return table(["target", "bound", "measured", "verdict"], rows)


def finish(
    name: str,
    folder: Path,
    figures: dict[str, Any],
    targets: list[dict[str, Any]],
    *,
    file: str = "",
) -> int:
    """Prints the targets and writes the JSON. Returns the exit status: 1 if a target is missed."""
    options = sys.argv[1:]
    for index, option in enumerate(options):
        if option.startswith("--output"):
            del options[index : index + (1 if "=" in option else 2)]
    command = " ".join([f"python -m benchmarks.{name}", *options])
    result = {"command": command, "machine": machine(), "targets": targets, **figures}
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{file or name}.json"
    path.write_text(json.dumps(result, indent=1) + "\n")
    print(f"\n{targets_table(targets)}\n\nWrote {path}")
    return int(not all(t["met"] for t in targets))


def with_block(text: str, name: str, figures: str) -> str:
    """A page with `figures` in the block of that name. Raises `LookupError` if it has none."""
    block = re.search(f"<!-- {name} -->\n(.*)<!-- /{name} -->", text, re.DOTALL)
    if block is None:
        raise LookupError(f"no block <!-- {name} --> ... <!-- /{name} -->")
    return text[: block.start(1)] + figures + text[block.end(1) :]


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    versions = ", ".join(f"{p} {importlib.metadata.version(p)}" for p in ("grain", "numpy"))
    return (
        f"{len(os.sched_getaffinity(0))} cores ({models[0] if models else platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"Python {platform.python_version()}, {versions}"
    )
