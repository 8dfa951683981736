"""The one line that wraps a pipeline."""

import dataclasses
import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import grain
import jax

from resilient_loader.core.feed import Opener
from resilient_loader.core.outages import patiently
from resilient_loader.devices import DeviceOptions, GlobalOpener
from resilient_loader.errors import ConfigError
from resilient_loader.events import Event
from resilient_loader.iterator import ResilientDatasetIterator, ResilientIterator, StageInput
from resilient_loader.options import HostOptions, Recovery
from resilient_loader.pipelines.versions import fast_path_works
from resilient_loader.shipping.modules import trainer_versions
from resilient_loader.shipping.script import main_script
from resilient_loader.trainer.lane_buffer import RunCounters
from resilient_loader.trainer.opener import HostOpener
from resilient_loader.trainer.pool import ProcessPool
from resilient_loader.trainer.run import Run

if TYPE_CHECKING:  # these import grain's private names, so they wait until it is known to have them
    from resilient_loader.pipelines.kinds.adapter import BaseAdapter

_DEFAULT_RECOVERY = Recovery()


@dataclasses.dataclass(frozen=True)
class _Callbacks:
    """The user's functions, which may refer to whatever holds the loader and its iterators.

    Only those hold this. Threads and finalizers get weak stand-ins, or nothing would be collected.
    """

    on_event: Callable[[Event], object] | None
    factory: Callable[[Any], Any] | None

    def weak(self, name: Literal["on_event", "factory"]) -> Callable[[Any], Any]:
        reference = weakref.ref(self)

        def call(argument: Any) -> Any:
            function = getattr(reference(), name, None)
            return None if function is None else function(argument)

        return call


class ResilientLoader(grain.IterDataset):  # type: ignore[misc]
    """A grain pipeline, run by supervised workers. Each `iter()` starts it from the beginning.

    Stages that follow it run in the trainer.

    Args:
        pipeline: A `grain.DataLoader`, an `IterDataset`, a `MapDataset` or an `ElasticIterator`
            over one; or a factory, which takes `ShardOptions` and returns one. It is not changed.
        sharding: A `jax.sharding.Sharding`, or a pytree prefix of them, to get global
            `jax.Array`s. With None, batches are NumPy arrays.
        recovery: How faults are met.
        workers: The worker count, for a pipeline that sets none of its own. The default is one.
            "auto" chooses by the cores, for a `MapDataset` or an `ElasticIterator`, and divides
            them among this host's data shards.
        map_workers: More processes for this host, which run the pipeline's maps, filters and flat
            maps. They change no batch and no state. "auto" adds them while the trainer waits.
        ray_options: To run those on a Ray cluster: its "address", a "runtime_env", and Ray's
            options for an actor.
        data_shards: For a factory, how many shards the data is cut into, on any number of hosts.
        uneven: When one host's data ends first, whether all "stop", or "pad" until the last ends.
        mask_key: With "pad", the key of the boolean mask of real rows that each batch gains.
        device_prefetch: How many batches are put on the devices ahead of time.
        on_event: Called with each `Event`, mostly on one of the loader's threads.
        preload: Modules to import once, before workers are forked.
        import_main: Whether workers run the main script's top level. With None they do where
            plain grain's would.
        worker_env: Environment variables for the workers, which by default see no accelerator.
        fast_path: If False, every record goes through grain's own stages.
        allow_changed_pipeline: Restore a state even if its shard, seed, dataset length or batch
            size is not this pipeline's.

    Raises:
        ConfigError: An argument, the pipeline or the platform is not supported.
    """

    is_resilient_loader = True

    def __init__(
        self,
        pipeline: Any,
        *,
        sharding: Any = None,
        recovery: Recovery = _DEFAULT_RECOVERY,
        workers: int | Literal["auto"] | None = None,
        map_workers: int | Literal["auto"] = 0,
        ray_options: Mapping[str, Any] | None = None,
        data_shards: int | None = None,
        uneven: Literal["stop", "pad"] = "stop",
        mask_key: str = "valid",
        device_prefetch: int = 2,
        on_event: Callable[[Event], object] | None = None,
        preload: Iterable[str] = (),
        import_main: bool | None = None,
        worker_env: Mapping[str, str] | None = None,
        fast_path: bool = True,
        allow_changed_pipeline: bool = False,
    ) -> None:
        super().__init__()
        self.has_child = True  # or grain would put a wrapper around `next`, which Ctrl-C can strike
        if sys.platform not in ("linux", "darwin"):
            raise ConfigError(f"resilient_loader runs on Linux and macOS; this is {sys.platform}")
        self._host = HostOptions(
            recovery=recovery,
            workers=workers,
            map_workers=map_workers,
            ray_options=ray_options,
            on_event=on_event,
            preload=preload,  # type: ignore[arg-type]
            worker_env=worker_env,  # type: ignore[arg-type]
            import_main=import_main,
            fast_path=fast_path,
            allow_changed_pipeline=allow_changed_pipeline,
        )
        self._devices = DeviceOptions(
            sharding=sharding,
            data_shards=data_shards,
            uneven=uneven,
            mask_key=mask_key,
            device_prefetch=device_prefetch,
        )
        if not fast_path_works():
            if recovery.max_skipped_records or recovery.max_skipped_files:
                raise ConfigError("skipping bad data needs the fast path, which this grain lacks")
            self._host = dataclasses.replace(self._host, fast_path=False)
        from resilient_loader.pipelines.kinds import is_pipeline

        self._pipeline = pipeline
        self._is_factory = callable(pipeline) and not is_pipeline(pipeline)
        self._callbacks = _Callbacks(on_event, pipeline if self._is_factory else None)
        self._host = dataclasses.replace(self._host, on_event=None)
        self._adapter = None if self._is_factory else _checked_adapter(pipeline, self._host)
        self._devices.check(self._is_factory)
        self._pool: ProcessPool | None = None
        self._counters = RunCounters()
        main_script()  # read now, while it is likeliest to be the text that is running
        trainer_versions()  # likewise

    def __iter__(self) -> ResilientIterator:
        return self._iterate(for_a_stage=_is_called_by_a_stage(self))

    def _iterate(self, *, for_a_stage: bool) -> ResilientIterator:
        if self._pool is None or self._pool.is_inherited:
            self._pool = ProcessPool(self._callbacks.weak("on_event"))
            weakref.finalize(self, self._pool.disown)
        run, host, ready = Run(self._pool, self._host), self._host, self._adapter

        is_proven = run.counters.has_delivered = self._counters.has_delivered
        self._counters = run.counters

        def patient(call: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *arguments: patiently(functools.partial(call, *arguments), host.recovery)

        def host_opener(pipeline: Any, shards: int = 1) -> Opener:
            if ready is None:
                return HostOpener(_checked_adapter(pipeline, host, shards), run, shards)
            return HostOpener(ready.for_pass(pipeline, host.workers), run)

        factory = self._callbacks.weak("factory")
        if is_proven:
            factory, host_opener = patient(factory), patient(host_opener)
        try:
            opener: Opener
            if self._is_factory or self._devices.sharding is not None:
                opener = GlobalOpener(
                    factory if self._is_factory else self._pipeline,
                    is_factory=self._is_factory,
                    options=self._devices,
                    host_opener=host_opener,
                    patience_seconds=host.recovery.stall_timeout,
                )
            else:
                opener = host_opener(self._pipeline)
            kind = ResilientIterator if opener.state_is_bytes else ResilientDatasetIterator
            return (StageInput if for_a_stage else kind)(run, opener, self._callbacks)
        except BaseException:
            run.close()
            raise

    def __len__(self) -> int:
        """The batches in one pass. Raises `TypeError` unless that is known and finite."""
        shardings = jax.tree_util.tree_leaves(self._devices.sharding)
        if self._adapter is None or not all(one.is_fully_addressable for one in shardings):
            raise TypeError("the loader has no length: it depends on the data of every shard")
        recovery = self._host.recovery
        if (
            recovery.max_skipped_records
            or recovery.max_skipped_files
            or (length := self._adapter.length()) is None
        ):
            raise TypeError(
                "the loader has no length: its data is endless or streams, or a stage may drop or "
                "pack records"
            )
        return length

    def __bool__(self) -> bool:
        return True

    @property
    def _element_spec(self) -> Any:
        is_dataset = isinstance(self._pipeline, grain.MapDataset | grain.IterDataset)
        if not is_dataset or self._devices.sharding is not None:
            raise NotImplementedError(
                "grain infers an element spec only for a dataset, and a loader has one only "
                "without sharding=; take it from the first batch"
            )
        return grain.experimental.get_element_spec(self._pipeline)

    def set_slice(self, *_: object, **__: object) -> NoReturn:
        """Refused. grain calls it to divide a dataset between workers or hosts."""
        raise ConfigError(
            "a ResilientLoader cannot be sliced, indexed or run in other workers; slice the "
            "pipeline, or call mp_prefetch on it, and then wrap it"
        )

    mp_prefetch = slice = __getitem__ = set_slice

    def __getattr__(self, name: str) -> Any:
        advice = ""
        if not name.startswith("_") and name in vars(ResilientIterator):
            advice = (
                f": each pass has its own position and state, so {name} is the iterator's. Write "
                f"`batches = iter(loader)`, loop over that, and call `batches.{name}`"
            )
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}{advice}")

    def close(self) -> None:
        """End the processes that only it keeps for its next pass. Live iterators go on."""
        if self._pool is not None:
            self._pool.release()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pool": None}


def _is_called_by_a_stage(loader: ResilientLoader) -> bool:
    """grain's stages call `__iter__` just as a loop does, and need another kind of iterator."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        is_grains = frame.f_globals.get("__name__", "").startswith("grain.")
        # No other, since reading a frame's variables keeps their values alive as long as it runs.
        may_be_a_stage = is_grains or frame.f_code.co_name in ("__iter__", "__init__", "__next__")
        caller = frame.f_locals.get("self") if may_be_a_stage else None
        if caller is not loader:
            return is_grains or isinstance(caller, grain.IterDataset | grain.DatasetIterator)
    return False


def _checked_adapter(pipeline: Any, options: HostOptions, shards: int = 1) -> "BaseAdapter":
    from resilient_loader.pipelines.kinds import adapt
    from resilient_loader.pipelines.kinds.adapter import AutoWorkers

    adapter = adapt(pipeline, AutoWorkers(shards) if options.workers == "auto" else options.workers)
    for name in ("max_skipped_records", "max_skipped_files"):
        if getattr(options.recovery, name) and (reason := adapter.why_not_skippable()):
            raise ConfigError(
                f"{name} needs a pipeline in which a record can be singled out: {reason}"
            )
    return adapter
