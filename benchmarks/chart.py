"""Draw the throughput figures: one panel for each workload, each on a scale of its own."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks import record
from benchmarks.contenders import BARE, OURS, OURS_SLOW

_OUR_COLOUR, _PEER_COLOUR = "#1f6fd0", "#8a929c"


def draw(workloads: dict[str, dict[str, Any]], path: Path) -> None:
    columns = min(3, len(workloads))
    counts = [len(figures.keys() - {BARE, OURS_SLOW}) for figures in workloads.values()]
    heights = [max(counts[i : i + columns]) for i in range(0, len(counts), columns)]
    figure = Figure(figsize=(4.6 * columns, 0.28 * sum(heights) + 0.5 * len(heights) + 0.5))
    grid = figure.add_gridspec(len(heights), columns, height_ratios=heights)
    figure.set_layout_engine("constrained", hspace=0.1)
    figure.suptitle("Batches a second on two workers: median and range", fontweight="bold")
    for number, (case, figures) in enumerate(workloads.items()):
        axes = figure.add_subplot(grid[number])
        rate = {name: figure["batches_per_second"] for name, figure in figures.items()}
        names = sorted(rate.keys() - {BARE, OURS_SLOW}, key=lambda name: -rate[name])
        rates = [rate[name] for name in names]
        colours = [_OUR_COLOUR if name.startswith(OURS) else _PEER_COLOUR for name in names]
        turns = [figures[name]["rates"] for name in names]
        below = [rate - min(own) for rate, own in zip(rates, turns, strict=True)]
        above = [max(own) - rate for rate, own in zip(rates, turns, strict=True)]
        bars = axes.barh(
            names, rates, color=colours, height=0.7, xerr=[below, above], error_kw={"lw": 0.8}
        )
        axes.bar_label(bars, [record.number(rate) for rate in rates], padding=3)
        axes.set_title(case.replace("/", ", ").replace("_", " "), loc="left", fontsize=11)
        # The bare loop is a ceiling and no loader, so it does not set the scale.
        if BARE in figures:
            ceiling = record.number(figures[BARE]["batches_per_second"])
            axes.set_xlabel(f"bare loop: {ceiling}", loc="left", color="#555", fontsize=9)
        axes.set(
            xlim=(0, 1.25 * max(map(max, turns))),
            ylim=(heights[number // columns] - 0.5, -0.5),
            xticks=[],
        )
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=110)
