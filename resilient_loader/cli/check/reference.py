"""The first, undisturbed sample, against which every other run is held."""

import dataclasses
import functools
from typing import Any

from resilient_loader.cli.check.rig import Rig, Sample
from resilient_loader.core.positions import STREAMS, LanePosition
from resilient_loader.pipelines.kinds.adapter import BaseAdapter
from resilient_loader.state import parsing as states
from resilient_loader.state.records import SavedPipeline


def saved_pipeline(state: dict[str, Any]) -> SavedPipeline:
    return SavedPipeline.read(states.our_node(state) or {})


@dataclasses.dataclass(frozen=True)
class Reference:
    """The first sample. `asked` is how many batches were asked for; it may have fewer."""

    rig: Rig
    adapter: BaseAdapter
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
    def _lanes(self) -> list[LanePosition]:
        # At several steps, since a stage after `mp_prefetch` may just have rewound the lanes.
        steps = (1 + self.size * n // 4 for n in range(4))
        return [lane for step in steps for lane in saved_pipeline(self.state_at(step)).lanes]

    @property
    def has_bookmarks(self) -> bool:
        return any(lane.bookmark for lane in self._lanes)

    @property
    def rereads(self) -> str:
        """The sources that a resume reads again from their start."""
        return max(lane.rereads for lane in self._lanes)

    @property
    def streams(self) -> bool:
        """Whether the workers' probe found a source that ignores its key."""
        return any(lane.source in STREAMS for lane in self._lanes)

    @property
    def racing_threads(self) -> int:
        """How many threads of one worker read such a source, if there are several."""
        threads = max(s.threads for s in self.adapter.plan.stages) if self.streams else 0
        return threads if threads > 1 else 0

    def state_at(self, step: int) -> dict[str, Any]:
        return self.sample.positions[step - 1].state()

    def repeat(self, adapter: BaseAdapter | None = None, **options: Any) -> Sample:
        """Run from the start again, as far as the sample goes."""
        return self.rig.run(adapter or self.adapter, self.size + self.sample.ended, **options)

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
