"""Takes a lane's mixtures through their phases, and says how far each has been read.

A phase begins at the index that the later stages had read up to. So whatever a window or a packer
held is read again under the old weights, and after that the stream is plain grain's.
"""

import bisect
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from resilient_loader.core.positions import LanePhase, MixturePhase, phases_in_lane
from resilient_loader.errors import DivergenceError
from resilient_loader.pipelines.plan import mixtures
from resilient_loader.pipelines.plan.internals import mix, wrap_iterators
from resilient_loader.pipelines.plan.stages import Plan
from resilient_loader.state.mixtures import mixtures_in

Uncounted = Callable[[], AbstractContextManager[None]]


class Mixing:
    """Of one lane. Records that are read within `uncounted` were counted once already."""

    def __init__(
        self, plan: Plan, phases: tuple[MixturePhase, ...], lane: int, uncounted: Uncounted
    ):
        self._stages = mixtures.changeable(plan) if phases else {}
        self._phases, self._lane, self._uncounted = phases, lane, uncounted
        self._iterators: dict[str, Any] = {}

    @property
    def has_other_sources(self) -> bool:
        """Whether a state may lack a source that was added, or keep one that was removed."""
        names = [{path: set(own) for path, own in phase.weights.items()} for phase in self._phases]
        return any(one != names[0] for one in names)

    @property
    def has_lost_a_source(self) -> bool:
        return any(p.weights[""].keys() - self._phases[-1].weights[""].keys() for p in self._phases)

    def install(self) -> None:
        for path, stage in self._stages.items():
            names = list(mixtures.weights(stage))
            wrap_iterators(stage.node, functools.partial(self._follow, path, names))

    def _follow(self, path: str, names: list[str], iterator: Any) -> Any:
        self._iterators[path] = iterator
        if len(phases := phases_in_lane(self._phases, path, self._lane)) > 1:
            iterator.__class__ = type("Mixed", (_PhasedMixture, type(iterator)), {})
            iterator.phases, iterator.names, iterator.uncounted = phases, names, self._uncounted
        return iterator

    def read_to(self) -> dict[str, int]:
        return {path: iterator._index for path, iterator in self._iterators.items()}

    def completing(self, lane: Any) -> Any:
        """Have a fresh lane's `set_state` add each source that a state lacks, at its start."""
        if not self.has_other_sources:
            return lane
        own, fresh = lane.set_state, functools.cache(lambda: dict(mixtures_in(lane.get_state())))

        def set_state(state: Any) -> None:
            starts = fresh()
            for path, node in mixtures_in(state):
                if path in starts and isinstance(node["parents"], dict):
                    node["parents"] = starts[path]["parents"] | node["parents"]
            own(state)

        lane.set_state = set_state
        return lane


class _PhasedMixture(mix._MixedDatasetIterator):  # type: ignore[misc]
    """Its states keep the places of the sources that were removed."""

    phases: list[LanePhase]
    names: list[str]
    uncounted: Uncounted
    _index: int
    _parents: Any
    _until = 0
    _removed: dict[str, Any] = {}  # noqa: RUF012

    def __next__(self) -> Any:
        if self._index >= self._until:
            self._enter_phase()
        return super().__next__()

    def _enter_phase(self) -> None:
        starts = [phase.start for phase in self.phases]
        number = max(bisect.bisect_right(starts, self._index), 1)
        start, weights, passes = self.phases[number - 1]
        if gone := weights.keys() - set(self.names):
            raise DivergenceError(
                f"the lane has to make its batches again from before {sorted(gone)} left the "
                "mixture; restore the state with that source in it"
            )
        with self.uncounted():
            for name, source in zip(self.names, self._parents, strict=True):
                if self._index == start and name in weights:
                    for _ in zip(range(passes.get(name, 0)), source, strict=False):
                        pass
        self._proportions = tuple(weights.get(name, 0) for name in self.names)
        self._until = starts[number] if number < len(starts) else 1 << 63

    def get_state(self) -> Any:
        state = super().get_state()
        if self._removed:
            return {**state, "parents": state["parents"] | self._removed}
        return state

    def set_state(self, state: Any) -> None:
        if isinstance(sources := state["parents"], dict):
            self._removed = {name: sources[name] for name in sources.keys() - set(self.names)}
        super().set_state(state)
        self._until = 0
