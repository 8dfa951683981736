"""Where the workers' time goes, as a small table and what follows from it."""

from collections.abc import Sequence

from resilient_loader.stats import NO_CORE, OVERHEAD, StageStats

_MOST_ROWS = 6


def conclusion(stages: Sequence[StageStats]) -> str:
    if not stages:
        return "Too few batches were made to time the stages."
    top, lead = stages[0], f"{stages[0].share:.0%} of the workers' time"
    if top.name == NO_CORE:
        return (
            f"{lead} goes on waiting for a core, so more workers or faster storage will not help."
        )
    if top.name == OVERHEAD:
        return f"{lead} is the loader's own, so the stages are light; larger batches would cut it."
    if top.name.startswith("source ("):
        return (
            f"{lead} goes on reading the {top.name}, so look at its storage or its decoding first."
        )
    return (
        f"{lead} goes on {top.name}, so make that faster first, or add workers if cores are free."
    )


def table(stages: Sequence[StageStats]) -> str:
    shown = [stage for stage in stages[:_MOST_ROWS] if stage.share >= 0.005]
    return "\n".join(
        [*(f"{stage.share:5.0%}  {stage.name}" for stage in shown), conclusion(stages)]
    )
