"""What the records of one pipeline are called, be it a lane or a dataset of an interleave."""

import dataclasses
from typing import Any

from resilient_loader.core.positions import PLACE_BITS
from resilient_loader.pipelines.plan import files, keys
from resilient_loader.pipelines.plan.stages import Plan, Stage
from resilient_loader.state.keys import Name


class Epoch:
    """The epoch that a repeat is in."""

    number = 0


class Route:
    """The way from the top of a lane down to a node: each branch, repeat and dataset on it.

    Attributes:
        is_opaque: Whether it leads through a stage that has no node.
        is_hidden: Whether that is one of the user's, which may look into the states that it gets.
        first_source: The number of the first of the lane's sources that the node reads.
    """

    def __init__(
        self,
        *steps: str | int | Epoch,
        is_opaque: bool = False,
        is_hidden: bool = False,
        first_source: int = 0,
    ) -> None:
        self.first_source = first_source
        self.steps, self.is_opaque, self.is_hidden = steps, is_opaque, is_hidden
        self._epochs = [step for step in steps if isinstance(step, Epoch)]

    def now(self) -> tuple[Name, int]:
        """The name of the pass that such a node is in, and one number for all its epochs."""
        if not self._epochs:
            return self.steps, 0  # type: ignore[return-value]
        name = tuple(step.number if isinstance(step, Epoch) else step for step in self.steps)
        return name, sum(epoch.number << 32 * n for n, epoch in enumerate(self._epochs[::-1]))


@dataclasses.dataclass(frozen=True)
class Naming:
    """Names the streams and the records of one pipeline, for skips, errors and `record_keys`.

    Attributes:
        share: The lane's index and the count of lanes.
        outer: For a dataset of an interleave: the naming around it, that stage, and its number.
        path: The path that such a dataset was made from, if it reads one source.
    """

    plan: Plan
    share: tuple[int, int]
    outer: tuple["Naming", Stage, int] | None = None
    path: str = ""

    def within(
        self, interleave: Stage, number: int, plan: Plan, path: str, *, is_whole: bool
    ) -> "Naming":
        """The interleave `is_whole` if the lane has all of its datasets, and some of their rows."""
        around = dataclasses.replace(self, share=(0, 1)) if is_whole else self
        return Naming(plan, (0, 1), (around, interleave, number), path * (len(plan.leaves) == 1))

    def source(self, stage: Stage) -> str:
        """The name of the lane's source that a stream belongs to."""
        if self.outer:
            return self.outer[0].source(self.outer[1])
        return self.plan.names[next(stage.below(sliced_only=True))]

    def is_repeated(self, stage: Stage) -> bool:
        repeats = (one for one in self.plan.own if one.kind == "RepeatIterDataset")
        if any(stage in one.below(sliced_only=True) for one in repeats):
            return True
        return bool(self.outer and self.outer[0].is_repeated(self.outer[1]))

    def stream(self, stage: Stage) -> tuple[str, int]:
        """What skips call a stream, a window or a transform, and the place of its first record.

        It stays the same if a named mixture gains or loses a source.
        """
        branch = self.plan.branch_of[stage]
        number = self.plan.alike[branch, stage.role].index(stage)
        name = "/".join(branch) + stage.role + (f" {number}" if number else "")
        if not self.outer:
            return name, 0
        around, base = self.outer[0].stream(self.outer[1])
        return f"{around}/{name}", (base + self.outer[2]) << PLACE_BITS

    def prefixes(self, *, names_a_file: bool) -> tuple[Any, ...]:
        """What `record_keys` pairs a key of this pipeline with, from the inside out."""
        if not self.outer:
            return ()
        around, interleave, _ = self.outer
        own = () if names_a_file else (self._dataset,)
        return *own, *around.number(interleave), *around.prefixes(names_a_file=names_a_file)

    def number(self, leaf: Stage) -> tuple[int, ...]:
        """A source's number, if the pipeline has several."""
        number = self.plan.number_of(leaf)
        return () if number is None else (number,)

    def text(self, key: Any, *, is_the_lanes: bool = False) -> str:
        """A key as messages and skips show it. One that `is_the_lanes` holds in one lane alone."""
        text = keys.as_text(key, self.plan)
        if text and self.outer:
            held = (path for one in self.plan.leaves for path in files.paths_in(one.paths))
            around, interleave, _ = self.outer
            otherwise = self.path or f"dataset {self._dataset} of {around.source(interleave)}"
            return f"{text} of {next(held, otherwise)}"
        index, count = self.share
        return f"{text} in lane {index}" if is_the_lanes and count > 1 else text

    @property
    def _dataset(self) -> int:
        """This dataset's number before the lanes divided the interleave."""
        assert self.outer is not None
        index, count = self.outer[0].share
        return index + count * self.outer[2]
