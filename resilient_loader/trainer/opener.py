"""One ready pipeline on this host, as a `Opener` of NumPy batches."""

import collections
import functools
from typing import Any

import jax

from resilient_loader.core.feed import Feed
from resilient_loader.pipelines import cursor as cursors
from resilient_loader.pipelines.cursor import PipelinePosition
from resilient_loader.pipelines.later_stages import open_downstream
from resilient_loader.pipelines.plan import Plan
from resilient_loader.state import parsing as states
from resilient_loader.state.merge import own_state
from resilient_loader.trainer.lane_buffer import History
from resilient_loader.trainer.reporter import logger
from resilient_loader.trainer.round_robin import RoundRobin
from resilient_loader.trainer.run import Session
from resilient_loader.worker import startup


def this_process() -> tuple[int, int]:
    return jax.process_index(), jax.process_count()


class HostOpener:
    def __init__(self, plan: Plan, session: Session) -> None:
        options = session.options
        self.state_is_bytes = plan.loader is not None
        self._plan = plan
        self._allow_changes = options.allow_changed_pipeline
        self._announced = plan.spec.lanes
        pickled = startup.pack(
            session.file, plan, startup.WorkerOptions(options.recovery, options.fast_path)
        )
        histories: dict[int, History] = collections.defaultdict(History)
        self._run = functools.partial(RoundRobin, session, pickled, histories)

    def open(self) -> Feed:
        return self._feed(None)

    def restore(self, state: object) -> Feed:
        return self._feed(
            own_state(states.parse(state), this_process, self._plan.identity["shard"])
        )

    def _feed(self, state: dict[str, Any] | None) -> Feed:
        start = PipelinePosition.at_start(self._plan, self._plan.spec)
        if self._plan.downstream is not None:
            return open_downstream(start, state, run=self._run, read=self._read)
        return self._run(start if state is None else self._read(state))

    def _read(self, state: Any) -> PipelinePosition:
        node = states.expect("the state of mp_prefetch", state, dict)
        cursor = cursors.restore(self._plan, node, allow_changes=self._allow_changes)
        saved, configured = cursor.spec.lanes, self._plan.spec.lanes
        if saved not in (configured, self._announced):
            self._announced = saved
            logger.warning(
                "the state was saved with %d workers, and the pipeline has %d; using %d, since "
                "the state holds a position for each.",
                *(saved, configured, saved),
            )
        return cursor
