"""The stream of global batches, made from this host's streams of NumPy batches."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import xxhash
from grain.sharding import ShardOptions

from resilient_loader.core.feed import END, Feed, Item, Opener, Position
from resilient_loader.core.hosts import this_process
from resilient_loader.core.prefetch import Prefetcher
from resilient_loader.devices import coordination, padding, positions
from resilient_loader.devices.agreement import Agreement, Alone, Together
from resilient_loader.devices.arrays import Placer
from resilient_loader.devices.options import DeviceOptions
from resilient_loader.devices.positions import GlobalPosition
from resilient_loader.devices.rows import HostRows, Shards
from resilient_loader.devices.steps import StepOptions, Steps, failure_message
from resilient_loader.errors import ClosedError, HostError, LoaderError, StateError
from resilient_loader.state import merge, records
from resilient_loader.state.parsing import KEY, brief, parse

_log = logging.getLogger("resilient_loader")
_Begin = Callable[[list[Feed], Agreement], GlobalPosition]

# Hosts make their iterators in the same order, so these numbers match between them.
_iterators: dict[tuple[int, ...], Iterator[int]] = collections.defaultdict(itertools.count)


class GlobalFeed:
    """Prefetches global batches, and tells the other hosts when it ends."""

    def __init__(
        self,
        steps: Steps,
        first_position: GlobalPosition,
        agreement: Agreement,
        host: int,
        depth: int,
    ) -> None:
        self._agreement = agreement
        self._host = host
        self._step = first_position.step
        self._refusal: str | None = None
        self._items = Prefetcher(
            steps.produce, first_position=first_position, depth=depth, on_close=steps.stop
        )

    @property
    def first_position(self) -> Position:
        return self._items.first_position

    def pass_to(self, step: int) -> None:
        """Move the first position on by making and dropping batches, before the feed is used."""
        try:
            while self._items.first_position.step < step:
                self.advance(item := self.peek())
                self._items.first_position = item.position
                if item.batch is END:
                    break
        except BaseException:
            self.close()
            raise

    @property
    def has_failed(self) -> bool:
        return self._refusal is not None or self._items.has_failed

    def start(self) -> None:
        if self._refusal is None:
            self._items.start()

    def peek(self) -> Item:
        try:
            if self._refusal is None:
                return self._items.peek()
        except ClosedError:
            if self._refusal is None:
                raise
        raise StateError(self._refusal)

    def first_of_each_lane(self) -> list[Any]:
        return []

    def advance(self, item: Item) -> None:
        self._items.advance(item)
        if item.batch is not END:
            self._step = item.position.step

    def close(self) -> None:
        # In this order, so that a blocked `peek` sees the close and not the error for the others.
        try:
            self._items.close()
        finally:
            self._agreement.leave(
                f"host {self._host} closed this iterator, or called set_state on it, after "
                f"{self._step} batches; every host must do so at the same step"
            )

    def poison(self, refusal: str) -> None:
        """Raise from now on: the other hosts have left this feed's votes."""
        self._refusal = refusal
        self.close()


class GlobalOpener:
    """A `Opener` of global batches, from a ready pipeline or from a factory's data shards."""

    def __init__(
        self,
        pipeline: Any,
        *,
        is_factory: bool,
        options: DeviceOptions,
        host_opener: Callable[[Any, int], Opener],
        patience_seconds: float = 0.0,
    ) -> None:
        self._patience_seconds = patience_seconds
        self._pipeline = pipeline
        self._is_factory = is_factory
        self._options = options
        self._host_opener = host_opener
        self._pads = options.uneven == "pad"
        self._sharding = options.sharding
        if self._pads:
            self._sharding = padding.with_mask(options.sharding, options.mask_key)
        self._placement = placement = HostRows(self._sharding)
        self._total = int(options.data_shards or placement.groups())
        self._x64 = jax.dtypes.canonicalize_dtype(np.int64) == np.int64
        self._openers: dict[tuple[int, int], Opener] = {}
        self._feed: GlobalFeed | None = None
        self._name: str | None = None
        self._generations = itertools.count()
        self.spans_hosts = len(placement.hosts) > 1
        if self.spans_hosts:
            coordination.check_available()
            group = xxhash.xxh3_64_hexdigest(repr(placement.hosts).encode())
            self._name = f"{KEY}/{group}/{next(_iterators[placement.hosts])}"

    @property
    def state_is_bytes(self) -> bool:
        try:
            return self._opener(
                self._placement.shards(self._total).own[0], self._total
            ).state_is_bytes
        except BaseException as error:
            # This may be the factory's first call, and then `open` is never reached.
            self._next_agreement().leave(failure_message(self._placement.host, "to start", error))
            raise

    def open(self) -> Feed:
        return self._new_feed("to start", lambda feeds, _: self._open(feeds))

    def restore(self, state: object, skip: int = 0) -> Feed:
        restore = self._restore_shards if self._is_factory else self._restore_ready
        if not skip:
            return self._new_feed("in set_state", lambda feeds, _: restore(parse(state), feeds, 0))
        goal = (records.step_of(parse(state)) or 0) + skip

        def begin(feeds: list[Feed], agreement: Agreement) -> GlobalPosition:
            # Where data ends on the way, or rows are padded, only making each step finds the place.
            if not self._pads:
                first_position = restore(parse(state), feeds, skip)
                lasted = all(part.step == goal for part in first_position.parts)
                decision = agreement.vote(
                    goal, {"setup": f"a skip to step {goal}", "skipped": lasted}
                )
                if "error" in decision:
                    raise HostError(decision["error"])
                if decision["skipped"]:
                    return dataclasses.replace(first_position, step=goal)
                while feeds:
                    feeds.pop().close()
            return restore(parse(state), feeds, 0)

        feed = self._new_feed("in skip", begin)
        feed.pass_to(goal)
        return feed

    def record_keys(self, position: Position) -> list[Any]:
        assert isinstance(position, GlobalPosition)
        # A shard whose data has ended gave blank rows, which have no keys.
        pairs = zip(position.shards or (0,), position.parts, strict=True)
        if not (live := [(shard, part) for shard, part in pairs if part.step == position.step]):
            raise LoaderError("record_keys needs a last batch with rows of this host's")
        return [
            key
            for shard, part in live
            for key in self._opener(shard, position.total).record_keys(part)
        ]

    def _next_agreement(self) -> Agreement:
        placement = self._placement
        if self._name is None:
            return Alone(placement.host)
        name = f"{self._name}/{next(self._generations)}"
        return Together(name, placement.host, placement.hosts, self._patience_seconds)

    def _new_feed(self, doing: str, begin: _Begin) -> GlobalFeed:
        """A feed of the next generation, on the feeds that `begin` adds to the list it is given."""
        placement, agreement = self._placement, self._next_agreement()
        feeds: list[Feed] = []
        try:
            first_position = begin(feeds, agreement)
            steps = self._steps(feeds, first_position, agreement)
        except BaseException as error:
            agreement.leave(failure_message(placement.host, doing, error))
            for feed in feeds:
                feed.close()
            if self._name is not None and self._feed is not None:
                self._feed.poison(
                    f"set_state failed on this host, so all hosts have stopped: {error}. "
                    "Call set_state on every host; to go on from here, give it get_state()"
                )
            raise
        self._feed = GlobalFeed(
            steps, first_position, agreement, placement.host, self._options.device_prefetch
        )
        return self._feed

    def _steps(
        self, feeds: list[Feed], first_position: GlobalPosition, agreement: Agreement
    ) -> Steps:
        placement = self._placement
        shards = placement.shards(first_position.total) if self._is_factory else None
        source = f"{first_position.total} data shards" if self._is_factory else "a ready pipeline"
        options = StepOptions(
            host=placement.host,
            setup=f"{source} with uneven={self._options.uneven!r}",
            counts_steps=self._name is not None
            and records.step_of(first_position.state()) is not None,
            mask_key=self._options.mask_key,
            row_multiple=placement.row_multiple(shards),
        )
        placer = Placer(self._sharding, shards, placement.host, x64=self._x64)
        return Steps(feeds, first_position, placer, agreement, options)

    def _opener(self, shard: int = 0, total: int = 1) -> Opener:
        key = (shard, total) if self._is_factory else (0, 1)
        if key not in self._openers:
            pipeline, shards_here = self._pipeline, 1
            if self._is_factory:
                pipeline = pipeline(ShardOptions(shard_index=shard, shard_count=total))
                shards_here = len(self._placement.shards(total).own)
            self._openers[key] = self._host_opener(pipeline, shards_here)
        return self._openers[key]

    def _position(
        self, feeds: list[Feed], step: int, rows: int, shards: Shards | None
    ) -> GlobalPosition:
        parts = tuple(feed.first_position for feed in feeds)
        padded = rows if self._pads else None
        if shards is None:
            return GlobalPosition(step, parts, padded)
        return GlobalPosition(step, parts, padded, shards.own, shards.total)

    def _open(self, feeds: list[Feed]) -> GlobalPosition:
        shards = self._placement.shards(self._total) if self._is_factory else None
        for shard in shards.own if shards else (0,):
            feeds.append(self._opener(shard, self._total).open())
        return self._position(feeds, 0, 0, shards)

    def _restore_ready(self, state: records.State, feeds: list[Feed], skip: int) -> GlobalPosition:
        if self._feed is not None and records.read_joined(state):
            state = merge.own_state(
                state, this_process, records.shard_of(self._feed.first_position.state())
            )
        padded = records.remove_padding(state)
        feeds.append(self._opener().restore(state, skip))
        blank = padded.steps if self._pads else 0
        return self._position(feeds, feeds[0].first_position.step + blank, padded.rows, None)

    def _restore_shards(self, state: records.State, feeds: list[Feed], skip: int) -> GlobalPosition:
        placement = self._placement
        one_each = self._total == len(placement.hosts)
        is_own = one_each and placement.shards(self._total).own == (placement.host,)
        saved = positions.read_shards(state, self._total, placement.host if is_own else None)
        shards = placement.shards(saved.total)
        if not set(shards.own) <= set(saved.shards):
            needed = brief(list(shards.own))
            raise StateError(
                f"the state holds data shards {brief(sorted(saved.shards))} of {saved.total}, and "
                f"this host needs {needed}; join the states of all hosts with merge_states"
            )
        for shard in shards.own:
            try:
                feeds.append(self._opener(shard, saved.total).restore(saved.shards[shard], skip))
            except StateError as error:
                raise StateError(f"data shard {shard} of {saved.total}: {error}") from None
        if saved.total != self._total:
            _log.warning(
                "The checkpoint has %d data shards, so the loader runs that many instead of %d.",
                saved.total,
                self._total,
            )
        return self._position(feeds, saved.step, saved.padded_rows, shards)
