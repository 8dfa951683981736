"""Draw the throughput figures: one panel for each workload, each on a scale of its own."""

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks import record
from benchmarks.contenders import BARE, GRAIN, GRAIN_INLINE, OURS, TORCH

_COLOURS = {OURS: "#1f6fd0", GRAIN: "#8a929c", GRAIN_INLINE: "#8a929c", TORCH: "#8a929c"}
_FORMS = {"": "DataLoader", "batch_last": "Dataset", "batch_first": "Dataset, batched first"}


def draw(workloads: dict[str, dict[str, Any]], path: Path) -> None:
    columns = min(3, len(workloads))
    rows = math.ceil(len(workloads) / columns)
    figure = Figure(figsize=(4.2 * columns, 2 * rows + 0.5))
    figure.set_layout_engine("constrained", hspace=0.1)
    figure.suptitle("Batches a second on two workers", fontweight="bold")
    for number, (case, figures) in enumerate(workloads.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        names = [name for name in _COLOURS if name in figures]
        rates = [figures[name]["batches_per_second"] for name in names]
        bars = axes.barh(names, rates, color=[_COLOURS[name] for name in names], height=0.7)
        axes.bar_label(bars, [record.number(rate) for rate in rates], padding=3)
        workload, _, form = case.partition("/")
        title = "text packing, Dataset" if case == "packing" else f"{workload}, {_FORMS[form]}"
        axes.set_title(title, loc="left", fontsize=11)
        # The bare loop is a ceiling and no loader, so it does not set the scale.
        if BARE in figures:
            ceiling = record.number(figures[BARE]["batches_per_second"])
            axes.set_xlabel(f"bare loop: {ceiling}", loc="left", color="#555", fontsize=9)
        axes.set(xlim=(0, 1.25 * max(rates)), ylim=(len(_COLOURS) - 0.5, -0.5), xticks=[])
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=110)
