"""The stream of global batches, made from this host's streams of NumPy batches."""

import collections
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import xxhash
from grain.sharding import ShardOptions

from resilient_loader.core.feed import END, Feed, Item, Mark, Stream
from resilient_loader.core.prefetch import Prefetcher
from resilient_loader.devices import coordination, padding, positions
from resilient_loader.devices.agreement import Agreement, Alone, Together
from resilient_loader.devices.arrays import Placer
from resilient_loader.devices.options import DeviceOptions
from resilient_loader.devices.positions import Position
from resilient_loader.devices.rows import Layout, Shards
from resilient_loader.devices.steps import Steps, Terms, failure_message
from resilient_loader.errors import ClosedError, StateError
from resilient_loader.state import merge
from resilient_loader.state.parsing import KEY, brief, parse
from resilient_loader.trainer.opener import this_process

_log = logging.getLogger("resilient_loader")

# Hosts make their iterators in the same order, so these numbers match between them.
_iterators: dict[tuple[int, ...], Iterator[int]] = collections.defaultdict(itertools.count)


class GlobalFeed:
    """Prefetches global batches, and tells the other hosts when it ends."""

    def __init__(
        self, steps: Steps, origin: Position, agreement: Agreement, host: int, depth: int
    ) -> None:
        self._agreement = agreement
        self._host = host
        self._step = origin.step
        self._refusal: str | None = None
        self._items = Prefetcher(steps.produce, origin=origin, depth=depth, on_close=steps.stop)

    @property
    def origin(self) -> Mark:
        return self._items.origin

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

    def advance(self, item: Item) -> None:
        self._items.advance(item)
        if item.batch is not END:
            self._step = item.mark.step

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


class GlobalStream:
    """A `Stream` of global batches, from a ready pipeline or from a factory's data shards."""

    def __init__(
        self,
        pipeline: Any,
        *,
        is_factory: bool,
        options: DeviceOptions,
        host_stream: Callable[[Any], Stream],
    ) -> None:
        self._pipeline = pipeline
        self._is_factory = is_factory
        self._options = options
        self._host_stream = host_stream
        self._pads = options.uneven == "pad"
        self._sharding = options.sharding
        if self._pads:
            self._sharding = padding.with_mask(options.sharding, options.mask_key)
        self._layout = layout = Layout(self._sharding)
        self._total = int(options.data_shards or layout.groups())
        self._x64 = jax.dtypes.canonicalize_dtype(np.int64) == np.int64
        self._streams: dict[tuple[int, int], Stream] = {}
        self._feed: GlobalFeed | None = None
        self._name: str | None = None
        self._generations = itertools.count()
        if len(layout.hosts) > 1:
            coordination.check_available()
            group = xxhash.xxh3_64_hexdigest(repr(layout.hosts).encode())
            self._name = f"{KEY}/{group}/{next(_iterators[layout.hosts])}"

    @property
    def state_is_bytes(self) -> bool:
        try:
            return self._stream(self._layout.shards(self._total).own[0], self._total).state_is_bytes
        except BaseException as error:
            # This may be the factory's first call, and then `open` is never reached.
            self._next_agreement().leave(failure_message(self._layout.host, "to start", error))
            raise

    def open(self) -> Feed:
        return self._new_feed("to start", self._open)

    def restore(self, state: object) -> Feed:
        restore = self._restore_shards if self._is_factory else self._restore_ready
        return self._new_feed("in set_state", lambda feeds: restore(parse(state), feeds))

    def _next_agreement(self) -> Agreement:
        layout = self._layout
        if self._name is None:
            return Alone(layout.host)
        return Together(f"{self._name}/{next(self._generations)}", layout.host, layout.hosts)

    def _new_feed(self, doing: str, begin: Callable[[list[Feed]], Position]) -> Feed:
        """A feed of the next generation, on the feeds that `begin` adds to the list it is given."""
        layout, agreement = self._layout, self._next_agreement()
        feeds: list[Feed] = []
        try:
            origin = begin(feeds)
            steps = self._steps(feeds, origin, agreement)
        except BaseException as error:
            agreement.leave(failure_message(layout.host, doing, error))
            for feed in feeds:
                feed.close()
            if self._name is not None and self._feed is not None:
                self._feed.poison(
                    f"set_state failed on this host, so all hosts have stopped: {error}. "
                    "Call set_state on every host; to go on from here, give it get_state()"
                )
            raise
        self._feed = GlobalFeed(
            steps, origin, agreement, layout.host, self._options.device_prefetch
        )
        return self._feed

    def _steps(self, feeds: list[Feed], origin: Position, agreement: Agreement) -> Steps:
        layout = self._layout
        shards = layout.shards(origin.total) if self._is_factory else None
        source = f"{origin.total} data shards" if self._is_factory else "a ready pipeline"
        terms = Terms(
            host=layout.host,
            setup=f"{source} with uneven={self._options.uneven!r}",
            counts_steps=self._name is not None and merge.step_of(origin.state()) is not None,
            mask_key=self._options.mask_key,
            row_multiple=layout.row_multiple(shards),
        )
        placer = Placer(self._sharding, shards, layout.host, x64=self._x64)
        return Steps(feeds, origin, placer, agreement, terms)

    def _stream(self, shard: int = 0, total: int = 1) -> Stream:
        key = (shard, total) if self._is_factory else (0, 1)
        if key not in self._streams:
            pipeline = self._pipeline
            if self._is_factory:
                pipeline = pipeline(ShardOptions(shard_index=shard, shard_count=total))
            self._streams[key] = self._host_stream(pipeline)
        return self._streams[key]

    def _position(self, feeds: list[Feed], step: int, rows: int, shards: Shards | None) -> Position:
        marks = tuple(feed.origin for feed in feeds)
        padded = rows if self._pads else None
        if shards is None:
            return Position(step, marks, padded)
        return Position(step, marks, padded, shards.own, shards.total)

    def _open(self, feeds: list[Feed]) -> Position:
        shards = self._layout.shards(self._total) if self._is_factory else None
        for shard in shards.own if shards else (0,):
            feeds.append(self._stream(shard, self._total).open())
        return self._position(feeds, 0, 0, shards)

    def _restore_ready(self, state: merge.State, feeds: list[Feed]) -> Position:
        if self._feed is not None and merge.kind_of(state):
            label = merge.shard_of(self._feed.origin.state())
            shard = f"{label[0]} of {label[1]}" if label else None
            state = merge.own_state(state, this_process, shard)
        padded = positions.remove_padding(state)
        feeds.append(self._stream().restore(state))
        blank = padded.steps if self._pads else 0
        return self._position(feeds, feeds[0].origin.step + blank, padded.rows, None)

    def _restore_shards(self, state: merge.State, feeds: list[Feed]) -> Position:
        layout = self._layout
        one_each = self._total == len(layout.hosts)
        is_own = one_each and layout.shards(self._total).own == (layout.host,)
        saved = positions.read_shards(state, self._total, layout.host if is_own else None)
        shards = layout.shards(saved.total)
        if not set(shards.own) <= set(saved.shards):
            needed = brief(list(shards.own))
            raise StateError(
                f"the state holds data shards {brief(sorted(saved.shards))} of {saved.total}, and "
                f"this host needs {needed}; join the states of all hosts with merge_states"
            )
        for shard in shards.own:
            try:
                feeds.append(self._stream(shard, saved.total).restore(saved.shards[shard]))
            except StateError as error:
                raise StateError(f"data shard {shard} of {saved.total}: {error}") from None
        if saved.total != self._total:
            _log.warning(
                "The checkpoint has %d data shards, so the loader runs that many instead of %d.",
                saved.total,
                self._total,
            )
        return self._position(feeds, saved.step or 0, saved.rows, shards)
