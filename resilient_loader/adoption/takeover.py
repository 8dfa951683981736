"""Gives a supervised iterator wherever grain would start workers of its own.

The program's datasets stay as they are, so it can still look into them, copy them or wrap them.
"""

import copy
import functools
import logging
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import grain

if TYPE_CHECKING:  # the rest waits until a pipeline is read, since grain is still being imported
    from resilient_loader.loader import ResilientLoader
    from resilient_loader.trainer.pool import ProcessPool

_logger = logging.getLogger("resilient_loader")


class Takeover:
    """Puts supervised workers in place of grain's. `protected` gains a line for each pipeline."""

    def __init__(self, options: Mapping[str, Any], protected: list[str]) -> None:
        self._options, self._protected = options, protected
        self._loaders: dict[int, ResilientLoader] = {}
        self._lock = threading.RLock()

    def begin(self) -> None:
        _replace_iter(grain.DataLoader, self._of_data_loader)
        _replace_iter(grain.experimental.InterleaveIterDataset, self._of_interleave)

    def _of_data_loader(self, pipeline: Any) -> Any:
        if not pipeline.multiprocessing_options.num_workers:
            return None
        loader = self._loader(pipeline, "a DataLoader", copy.copy)
        from resilient_loader.pipelines.plan import workers

        return workers.data_loader_iterator(pipeline, loader)

    def _of_interleave(self, pipeline: Any) -> Any:
        from resilient_loader.pipelines.versions import fast_path_works

        fast_path_works()  # first, since what follows takes grain apart
        from resilient_loader.pipelines.plan import workers
        from resilient_loader.pipelines.plan.stages import Plan

        if not workers.is_mp_prefetch(Plan(pipeline).top):
            return None
        loader = self._loader(pipeline, "an mp_prefetch", workers.whole_mp_prefetch)
        return loader._iterate(for_a_stage=True)

    @functools.cached_property
    def _pool(self) -> "ProcessPool":
        """The pool that all pipelines share, since some trainers build one for each epoch."""
        from resilient_loader.trainer.pool import ProcessPool

        pool = ProcessPool(self._options.get("on_event"))
        weakref.finalize(self, pool.disown)
        return pool

    def _loader(self, pipeline: Any, kind: str, copied: Callable[[Any], Any]) -> "ResilientLoader":
        """A loader over a copy of the pipeline, so that it is freed when the pipeline is."""
        from resilient_loader.loader import ResilientLoader

        with self._lock:
            if (loader := self._loaders.get(id(pipeline))) is None:
                loader = self._loaders[id(pipeline)] = ResilientLoader(
                    copied(pipeline), **self._options
                )
                loader._pool, adapter = self._pool, loader._adapter
                weakref.finalize(pipeline, self._loaders.pop, id(pipeline))
                assert adapter is not None
                sources = ", ".join(adapter.source_names)
                self._protected.append(f"{kind} of {sources}, on {adapter.spec.lanes} worker(s)")
                _logger.warning(f"resilient_loader protects {self._protected[-1]}.")
            return loader


def _replace_iter(cls: Any, supervised: Callable[[Any], Any]) -> None:
    original = cls.__iter__

    @functools.wraps(original)
    def replacement(pipeline: Any) -> Any:
        return supervised(pipeline) or original(pipeline)

    cls.__iter__ = replacement
