"""Opens feeds of NumPy batches on one ready pipeline, on this host."""

import collections
import contextlib
from collections.abc import Callable
from typing import Any

from resilient_loader.core import messages as p
from resilient_loader.core.adapter import Adapter
from resilient_loader.core.feed import Feed, Position
from resilient_loader.core.map_workers import AUTO
from resilient_loader.core.positions import LanePosition, PipelinePosition
from resilient_loader.errors import LoaderError
from resilient_loader.state import keys
from resilient_loader.state.delivered import labels_in
from resilient_loader.state.parsing import parse
from resilient_loader.trainer.lane_buffer import History, LaneBuffer, ReceivedBatch
from resilient_loader.trainer.launch import limits_of
from resilient_loader.trainer.round_robin import RoundRobin
from resilient_loader.trainer.run import Run

_EXTRA_BATCHES = 2  # besides its buffer, a worker of grain's has one being made and one in transit


class HostOpener:
    """An `Opener`. `shards` counts the data shards that share this host's map workers."""

    spans_hosts = False

    def __init__(self, adapter: Adapter, run: Run, shards: int = 1) -> None:
        self._shards = shards
        self.state_is_bytes = adapter.state_is_bytes
        self._adapter, self._run = adapter, run
        self._pickled = run.ship(adapter)
        self._limits = limits_of(run.options.recovery, reads_the_hub=adapter.reads_the_hub)
        self._histories: dict[int, History] = collections.defaultdict(History)
        limit = run.options.recovery.max_skipped_records
        self._could_skip = not limit and not adapter.why_not_skippable()

    def open(self) -> Feed:
        return self._adapter.open_feed(None, self._run_lanes, skip=0, options=self._run.options)

    def restore(self, state: object, skip: int = 0) -> Feed:
        return self._adapter.open_feed(
            parse(state), self._run_lanes, skip=skip, options=self._run.options
        )

    def _run_lanes(self, first_position: PipelinePosition, skip: int) -> Feed:
        feed = RoundRobin(
            self._run,
            first_position,
            self._buffer,
            drops_none=self._adapter.drops_none(first_position.spec),
        )
        try:
            feed.skip(skip)
        except BaseException:
            feed.close()
            raise
        return feed

    def _buffer(
        self,
        position: PipelinePosition,
        number: int,
        skip_to: int,
        step_of: Callable[[int], int],
        *,
        names_keys: bool = False,
    ) -> LaneBuffer:
        label = self._adapter.label
        map_workers = 0 if names_keys else self._map_workers(position.spec.lanes, number)
        return LaneBuffer(
            self._pickled.file,
            p.Assignment(
                position.spec, number, self._pickled.span, skip_to, names_keys, map_workers
            ),
            position.lanes[number],
            options=self._limits,
            history=self._histories[number],
            counters=self._run.counters,
            reporter=self._run.reporter,
            window=max(self._adapter.buffer_size, 1) + _EXTRA_BATCHES,
            name=f"worker {number} ({label})" if label else f"worker {number}",
            could_skip=self._could_skip,
            step_of=step_of,
        )

    def _map_workers(self, lanes: int, number: int) -> int:
        """A lane's share. Workers that a state has no lanes for become map workers too."""
        if (count := self._run.options.map_workers) == "auto":
            return AUTO
        total = -(-int(count) // self._shards) + max(self._adapter.spec.lanes - lanes, 0)
        return len(range(number, total, lanes))

    def record_keys(self, position: Position) -> list[Any]:
        if not isinstance(position, PipelinePosition):
            raise LoaderError(
                "record_keys cannot see through the stages after mp_prefetch; make it the last"
            )
        number = (position.turn - 1) % len(position.lanes)
        if not (lane := position.lanes[number]).fingerprint or lane.ended:
            raise LoaderError(
                "record_keys needs a last batch; call it after next or skip, and before the data "
                "ends"
            )
        found = None
        with contextlib.suppress(keys.TooLarge):
            found = _keys_of(lane) if lane.keys else None
        if found is None:
            found = _keys_of(self._from_a_worker(position, number))
        return found if isinstance(found, list) else [found]

    def _from_a_worker(self, position: PipelinePosition, number: int) -> LanePosition:
        """A saved state has no keys, but a worker that restores it makes the last batch again."""
        buffer = self._buffer(position, number, 0, lambda _: position.step - 1, names_keys=True)
        try:
            self._run.open(buffer)
            if not isinstance(first := buffer.first(), ReceivedBatch):
                raise first()
        finally:
            self._run.release(buffer)
        if not first.position.keys:
            raise LoaderError("record_keys could not make the last batch again; seed every filter")
        return first.position


def _keys_of(lane: LanePosition) -> Any:
    return keys.for_users(lane.keys, labels_in(lane.delivered))
