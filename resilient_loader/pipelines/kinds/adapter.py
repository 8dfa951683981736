"""The base of the adapters, which take the user's pipeline apart without changing it."""

import collections
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Literal

from resilient_loader.core.adapter import RunLanes
from resilient_loader.core.feed import Feed
from resilient_loader.core.hosts import this_process
from resilient_loader.core.outages import patiently
from resilient_loader.core.positions import LanePosition, LaneSpec, PipelinePosition
from resilient_loader.errors import ConfigError
from resilient_loader.options import HostOptions, Recovery
from resilient_loader.pipelines.kinds import restoring
from resilient_loader.pipelines.kinds.formats import Bare, Format, Interleave, Lanes
from resilient_loader.pipelines.lane.recipe import Recipe
from resilient_loader.pipelines.plan import files, fixes
from resilient_loader.pipelines.plan.counting import Regular
from resilient_loader.pipelines.plan.identity import Identity
from resilient_loader.pipelines.plan.stages import Plan
from resilient_loader.pipelines.plan.workers import enter_worker
from resilient_loader.pipelines.sources import division, samples
from resilient_loader.state.merge import own_state
from resilient_loader.state.records import LaneWriter, SavedPipeline, Shard, State
from resilient_loader.system import kernel

_logger = logging.getLogger("resilient_loader")
_MOST_AUTO_WORKERS = 16


@dataclasses.dataclass(frozen=True)
class AutoWorkers:
    """`workers="auto"`, for one of the data shards that share this host's cores."""

    shards: int

    def count(self) -> int:
        return max(min(kernel.cores(), _MOST_AUTO_WORKERS) // self.shards, 1)


Workers = int | Literal["auto"] | AutoWorkers | None


class BaseAdapter:
    """Implements `core.adapter.Adapter`. Each module in `kinds` has a subclass.

    Attributes:
        wraps: The class of pipeline that the subclass is for.
        any_worker_count: Whether the stream is the same with any number of workers.
        recipe: What workers build their lanes from.
        spec: The lanes of a run from the start.
        identity: What a state is compared with.
        plan: That of the `IterDataset` of which each lane is a slice.
        formats: Those in which its state could have been saved, with any worker count.
        cut: What the lanes depend on, and grain's part of a state does not.
        worker_init_fn: As `mp_prefetch` takes it.
    """

    wraps: ClassVar[type]
    any_worker_count = False
    state_is_bytes = False
    recipe: Recipe
    spec: LaneSpec
    identity: Identity
    plan: Plan
    formats: tuple[Format, ...]
    cut = ""
    buffer_size = 1
    has_own_workers = False
    worker_init_fn: Callable[[int, int], None] | None = None
    later_stages: Any = None
    _warnings: frozenset[str] = frozenset()

    def __init__(self, pipeline: Any, workers: Workers) -> None:
        raise NotImplementedError

    def for_pass(self, pipeline: Any, workers: Workers) -> "BaseAdapter":
        """Workers get the pipeline as it is now, as after `set_epoch`, so states must say that."""
        adapter = type(self)(pipeline, workers)
        adapter.identity = adapter.identity._replace(first_facts=self.identity.first_facts)
        return adapter

    def worker_count(self, own: int, workers: Workers) -> int:
        """The count as grain knows it, given the pipeline's own and the user's `workers=`."""
        if workers == "auto":
            workers = AutoWorkers(shards=1)
        if isinstance(workers, AutoWorkers):
            if not self.any_worker_count:
                raise ConfigError(
                    'workers="auto" needs a MapDataset or an ElasticIterator. The stream of this '
                    "pipeline depends on its worker count, so give a number"
                )
            workers = own or workers.count()
        if own and workers not in (None, own):
            raise ConfigError(
                f"workers={workers} was given for a pipeline that sets {own} workers itself, which "
                "fixes its stream; leave workers= out, or change the pipeline"
            )
        self.has_own_workers = own > 0
        return own or (int(workers) if workers and workers > 1 else 0)

    def dataset_formats(self) -> tuple[Format, ...]:
        bare = Bare(self.plan)
        return bare, Interleave(bare, sequential=self.spec.sequential)

    def format(self, name: str) -> Format | None:
        return next((one for one in self.formats if one.name == name), None)

    def recognise(self, state: State) -> str:
        """The format of a state that plain grain saved."""
        own, bare = self.spec.layout, self.formats[0]
        if not isinstance(bare, Bare):
            return own
        if bare.is_of_workers(state, expected=own == Interleave.name):
            return Interleave.name
        return bare.name if own == Interleave.name else own

    @property
    def shard(self) -> Shard | None:
        return Shard.read(self.identity.facts["shard"])

    @property
    def label(self) -> str:
        shard = self.shard
        return f"shard {shard}" if shard and shard.total > 1 else ""

    @property
    def source_names(self) -> list[str]:
        return self.plan.source_names

    @property
    def reads_the_hub(self) -> bool:
        return files.reads_the_hub(self.plan)

    @property
    def reads_parquet(self) -> bool:
        paths = (path for listed in files.of_streams(self.plan.stages) for path in listed[:1])
        return any(path.endswith(".parquet") for path in paths)

    def parts(self) -> list[tuple[str, Any]]:
        return [
            ("grain's set-up", enter_worker),
            ("worker_init_fn", self.worker_init_fn),
            *self.recipe.parts(),
            ("the pipeline", dataclasses.replace(self.recipe, lengths=samples.lengths(self.plan))),
        ]

    def drops_none(self, spec: LaneSpec) -> bool:
        return False

    def why_not_skippable(self) -> str:
        return self.plan.why_not_skippable

    def length(self) -> int | None:
        """The batches in one pass, if that is known and finite."""
        regular = Regular.of(self.plan)
        if (
            regular is None
            or self.later_stages
            or self.spec.sequential
            or self.plan.seems_to_stream
        ):
            return None
        return regular.batches(self.spec.lanes)

    def division(self, spec: LaneSpec) -> tuple[str, ...]:
        """The rules that such lanes get at the start of a pass."""
        ours = not self.has_own_workers
        return division.rules(self.plan, spec.lanes, sequential=spec.sequential, split_by_us=ours)

    def start(self, spec: LaneSpec | None = None) -> PipelinePosition:
        spec = spec or self.spec
        return PipelinePosition(self, spec, 0, (LanePosition(),) * spec.lanes, 0)

    @functools.cached_property
    def _writers(self) -> dict[int, LaneWriter]:
        return collections.defaultdict(LaneWriter)

    def write(self, position: PipelinePosition) -> State:
        form, lanes = self.format(position.spec.layout), position.lanes
        assert form is not None
        written = [self._writers[n].write(lane, form.holds_lanes) for n, lane in enumerate(lanes)]
        states = [state for state, _ in written]
        where = Lanes(position.spec, position.turn, states, [lane.ended for lane in lanes])
        return SavedPipeline(
            grain=form.write(where, sum(lane.batches for lane in lanes)),
            spec=position.spec,
            step=position.step,
            turn=position.turn,
            cut=self.cut,
            facts=self.identity.facts,
            lanes=lanes,
            sources=self.source_names,
        ).write([ours for _, ours in written])

    def read(self, state: State, options: HostOptions | None = None) -> PipelinePosition:
        """The position that a parsed state stands for. Raises `StateError` if it does not fit."""
        allowed = bool(options and options.allow_changed_pipeline)
        recovery = options.recovery if options else Recovery()
        position = restoring.restore(self, state, recovery, allow_changes=allowed)
        saved, configured = position.spec.lanes, self.spec.lanes
        if saved != configured:
            self.warn_once(
                f"the state was saved with {saved} workers, and the pipeline has {configured}; "
                f"using {saved}, since the state holds a position for each."
                + " The others become map workers."
                * (configured > saved)
            )
        lacking = set(self.division(position.spec)) - set(position.spec.divided)
        if "stream" not in position.spec.divided and any(r.startswith("stream") for r in lacking):
            self.warn_once(
                "the state was saved while grain divided the HFIterDataset between workers, which "
                "leaves rows out or repeats them. Its positions hold only for that division, so it "
                "is kept. A pass that starts with no state gets every row once."
            )
        elif lacking := {rule for rule in lacking if not rule.startswith("stream")}:
            self.warn_once(
                f"the state was saved while the workers divided the data as grain's do "
                f"{sorted(lacking)}, which gives some records too often or too seldom. That "
                "division is kept, since its positions hold for no other. A pass that starts with "
                "no state divides it rightly."
            )
        return position

    def warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings |= {text}
            _logger.warning(text)

    def open_feed(
        self, state: State | None, run: RunLanes, *, skip: int, options: HostOptions
    ) -> Feed:
        if state is not None:
            state = own_state(state, this_process, self.shard)
            fixes.fix_state(state)
        return self.own_feed(state, run, skip, options)

    def own_feed(self, state: State | None, run: RunLanes, skip: int, options: HostOptions) -> Feed:
        """Open a feed as `open_feed` does, from this host's own part of the state."""
        if state is None:
            return run(self.start(), skip)
        # To check a state's shape, grain's own iterator is made, and that asks sources for lengths.
        return run(patiently(lambda: self.read(state, options), options.recovery), skip)


def refuse_overrides(pipeline: Any, base: type, methods: Iterable[str], fix: str) -> None:
    """Workers run the parts of the pipeline, so its own versions of `methods` would be ignored."""
    for name in methods:
        if not getattr(getattr(pipeline, name, None), "__module__", "grain.").startswith("grain."):
            raise ConfigError(
                f"{type(pipeline).__name__} overrides {base.__name__}.{name}, which workers would "
                f"not call; {fix}"
            )
