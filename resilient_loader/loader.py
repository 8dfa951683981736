"""The one line that wraps a pipeline."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from resilient_loader.core.feed import Opener
from resilient_loader.devices import DeviceOptions, GlobalOpener
from resilient_loader.errors import ConfigError
from resilient_loader.events import Event
from resilient_loader.iterator import ResilientDatasetIterator, ResilientIterator
from resilient_loader.options import HostOptions, Recovery
from resilient_loader.pipelines.plan import Plan, is_pipeline, make_plan
from resilient_loader.trainer.opener import HostOpener
from resilient_loader.trainer.reporter import logger
from resilient_loader.trainer.run import Session

_DEFAULT_RECOVERY = Recovery()


class ResilientLoader:
    """A grain pipeline, run by supervised workers. Each `iter()` starts it from the beginning.

    Args:
        pipeline: A `grain.DataLoader`, an `IterDataset`, a `MapDataset` or an `ElasticIterator`
            over one; or a factory, which takes `ShardOptions` and returns one. It is not changed.
        sharding: A `jax.sharding.Sharding`, or a pytree prefix of them, to get global
            `jax.Array`s. With None, batches are NumPy arrays.
        recovery: How faults are met.
        workers: The worker count, for a pipeline that sets none of its own. The default is one.
        data_shards: For a factory, how many shards the data is cut into, on any number of hosts.
        uneven: When one host's data ends first, whether all "stop", or "pad" until the last ends.
        mask_key: With "pad", the key of the boolean mask of real rows that each batch gains.
        device_prefetch: How many batches are put on the devices ahead of time.
        on_event: Called with each `Event`, mostly on one of the loader's threads.
        preload: Modules that are imported once, before workers are forked, not in each.
        worker_env: Environment variables for the workers, which by default see no accelerator.
        fast_path: If False, every record goes through grain's own stages.
        allow_changed_pipeline: Restore a state even if its shard, seed, dataset length or batch
            size is not this pipeline's.

    Raises:
        ConfigError: An argument, the pipeline or the platform is not supported.
    """

    def __init__(
        self,
        pipeline: Any,
        *,
        sharding: Any = None,
        recovery: Recovery = _DEFAULT_RECOVERY,
        workers: int | None = None,
        data_shards: int | None = None,
        uneven: Literal["stop", "pad"] = "stop",
        mask_key: str = "valid",
        device_prefetch: int = 2,
        on_event: Callable[[Event], object] | None = None,
        preload: Iterable[str] = (),
        worker_env: Mapping[str, str] | None = None,
        fast_path: bool = True,
        allow_changed_pipeline: bool = False,
    ) -> None:
        if sys.platform != "linux":
            raise ConfigError(f"resilient_loader runs on Linux only; this is {sys.platform}")
        listed = isinstance(preload, Iterable) and not isinstance(preload, str)
        self._host = HostOptions(
            recovery=recovery,
            workers=workers,
            on_event=on_event,
            preload=tuple(preload) if listed else preload,  # type: ignore[arg-type]
            worker_env={} if worker_env is None else worker_env,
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
        self._pipeline = pipeline
        self._is_factory = callable(pipeline) and not is_pipeline(pipeline)
        self._ready_plan = None if self._is_factory else _checked_plan(pipeline, self._host)
        self._devices.check(self._is_factory)

    def __iter__(self) -> ResilientIterator:
        session, host, ready_plan = Session(self._host), self._host, self._ready_plan

        def host_opener(pipeline: Any) -> Opener:
            return HostOpener(ready_plan or _checked_plan(pipeline, host), session)

        try:
            opener: Opener
            if self._is_factory or self._devices.sharding is not None:
                opener = GlobalOpener(
                    self._pipeline,
                    is_factory=self._is_factory,
                    options=self._devices,
                    host_opener=host_opener,
                )
            else:
                opener = host_opener(self._pipeline)
            kind = ResilientIterator if opener.state_is_bytes else ResilientDatasetIterator
            return kind(session, opener)
        except BaseException:
            session.close()
            raise


def _checked_plan(pipeline: Any, options: HostOptions) -> Plan:
    plan = make_plan(pipeline, options.workers)
    if options.recovery.max_skipped_records and (reason := plan.why_not_skippable()):
        raise ConfigError(
            f"max_skipped_records needs a pipeline in which a record can be singled out: {reason}"
        )
    if loss := plan.known_loss():
        logger.warning(loss)
    return plan
