"""The first, undisturbed sample, against which every other run is held."""

import dataclasses
import functools
from typing import Any

from resilient_loader.cli.check import taps as cuts
from resilient_loader.cli.check.rig import Rig, Sample
from resilient_loader.pipelines.plan import Plan
from resilient_loader.state import parsing as states


@dataclasses.dataclass(frozen=True)
class Reference:
    """`asked` is how many batches were asked for; the sample may have fewer."""

    rig: Rig
    plan: Plan
    sample: Sample
    asked: int

    @property
    def size(self) -> int:
        return len(self.sample.items)

    @property
    def extent(self) -> str:
        """How much was compared, as a sentence names it."""
        if self.sample.ended:
            return f"all {self.size} batches"
        late = f" (all that came in {self.rig.seconds:g} s)" if self.size < self.asked else ""
        return f"the first {self.size} batches{late}"

    @functools.cached_property
    def _lanes(self) -> list[dict[str, Any]]:
        # At several steps, since a stage after `mp_prefetch` may just have rewound the lanes.
        extras = states.extras({"at": [self.state_at(1 + self.size * n // 4) for n in range(4)]})
        return [lane for extra in extras for lane in extra["lanes"]]

    @property
    def streams(self) -> bool:
        """Whether the workers' probe found a source that ignores its key."""
        return any(lane["source"] == "streams" for lane in self._lanes)

    @property
    def racing_threads(self) -> int:
        """How many threads of one worker read such a source, if there are several."""
        threads = cuts.reader_threads(self.plan) if self.streams else 0
        return threads if threads > 1 else 0

    def state_at(self, step: int) -> dict[str, Any]:
        return self.sample.positions[step - 1].state()

    def repeat(self, plan: Plan | None = None, **options: Any) -> Sample:
        """Run from the start again, as far as the sample goes."""
        return self.rig.run(plan or self.plan, self.size + self.sample.ended, **options)

    def difference(self, other: Sample, start: int = 0) -> str | None:
        """Where a run that began at step `start` first differs."""
        expected = self.sample.items[start:]
        for step, (one, two) in enumerate(zip(expected, other.items, strict=False), start):
            if one != two:
                paths = sorted(p for p in one.keys() | two.keys() if p and one.get(p) != two.get(p))
                leaves = ", ".join(f"batch{path}" for path in paths[:3])
                return f"at step {step}" + (f", in {leaves}" if leaves else "")
        shorter = min(len(expected), len(other.items))
        if (other.ended and shorter < len(expected)) or (
            self.sample.ended and shorter < len(other.items)
        ):
            return f"at step {start + shorter}, where only one of them ends"
        return None
