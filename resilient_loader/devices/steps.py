"""Making each global batch: take from this host's pipelines, place, and agree with the others."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Sequence
from typing import Any

from resilient_loader.core import exits
from resilient_loader.core.feed import END, Feed, Item
from resilient_loader.devices import padding
from resilient_loader.devices.agreement import Agreement
from resilient_loader.devices.arrays import Placed, Placer
from resilient_loader.devices.ballot import Decision, Vote
from resilient_loader.devices.positions import GlobalPosition
from resilient_loader.errors import ClosedError, ConfigError, HostError

_log = logging.getLogger("resilient_loader")
_MESSAGE_CHARACTERS = 4000


def failure_message(host: int, doing: str, error: BaseException) -> str:
    """This host's error, as the others raise it."""
    text = str(error)[:_MESSAGE_CHARACTERS]
    return f"host {host} failed {doing}: {type(error).__name__}: {text}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepOptions:
    """What stays the same from step to step.

    Attributes:
        setup: A description of the loader, which must be the same on all hosts.
        counts_steps: Whether the step is the trainer's, and so must be the same on all hosts.
        row_multiple: What padded batch sizes are rounded up to.
    """

    host: int
    setup: str
    counts_steps: bool
    mask_key: str
    row_multiple: int


class Steps:
    """Makes the items of one feed. One thread calls `produce`; any may call `stop`."""

    def __init__(
        self,
        feeds: Sequence[Feed],
        first_position: GlobalPosition,
        placer: Placer,
        agreement: Agreement,
        options: StepOptions,
    ) -> None:
        self._feeds = feeds
        self._position = first_position
        self._placer = placer
        self._agreement = agreement
        self._options = options
        self._stopped = False
        self._in_jax = threading.Lock()
        exits.register(self)
        agreement.set_idle(True)
        # Or a host in a long replay would learn of another's failure only at the end of it.
        agreement.on_failure(self.stop)

    def stop(self) -> None:
        self._stopped = True
        for feed in self._feeds:
            feed.close()

    def join(self, seconds: float) -> None:
        if self._in_jax.acquire(timeout=seconds):
            self._in_jax.release()

    def produce(self) -> Item:
        step = self._position.step
        self._agreement.set_idle(False)
        try:
            for feed in self._feeds:
                feed.start()
            items = [feed.peek() for feed in self._feeds]
            batch = self._stopping(items) if self._position.rows is None else self._padding(items)
            return self._advance(items, batch)
        except BaseException as error:
            if not (self._stopped and isinstance(error, ClosedError)):
                self._agreement.leave(
                    failure_message(self._options.host, f"at batch {step}", error)
                )
            elif self._agreement.failure is not None:
                raise HostError(self._agreement.failure) from None
            raise

    def _advance(self, items: list[Item], batch: Any) -> Item:
        position = self._position
        if batch is END:
            # A batch that was made but is not delivered stays ahead of the position.
            pairs = zip(items, position.parts, strict=True)
            parts = tuple(item.position if item.batch is END else part for item, part in pairs)
            return Item(END, dataclasses.replace(position, parts=parts))
        for feed, item in zip(self._feeds, items, strict=True):
            # The batch is agreed, so it is delivered even if a later error has closed the feeds.
            with contextlib.suppress(ClosedError):
                if item.batch is not END:
                    feed.advance(item)
        parts = tuple(item.position for item in items)
        self._position = dataclasses.replace(position, step=position.step + 1, parts=parts)
        return Item(batch, self._position)

    def _stopping(self, items: list[Item]) -> Any:
        ended = [number for number, item in enumerate(items) if item.batch is END]
        if not ended:
            return self._place_and_vote([item.batch for item in items])
        who = f"host {self._options.host}"
        if self._position.shards is not None:
            who = f"data shard {self._position.shards[ended[0]]}, on {who},"
        self._vote({"ended": who, "more": len(ended) < len(items)})
        return END

    def _padding(self, items: list[Item]) -> Any:
        """Two rounds: one settles the shape, and one confirms that every host has placed it."""
        key, multiple = self._options.mask_key, self._options.row_multiple
        real = [item.batch for item in items if item.batch is not END]
        # One lane's share may be less than a batch, and that must not set the shape.
        feeds = () if self._position.rows else self._feeds
        seen = real + [batch for feed in feeds for batch in feed.first_of_each_lane()]
        rows = max([self._position.rows or 1, *(padding.count_rows(b, key) for b in seen)])
        vote: Vote = {"rows": -(-rows // multiple) * multiple}
        if real:
            vote["form"] = padding.form_of(real[0])
        decision = self._vote(vote)
        if "end" in decision:
            return END
        rows = decision["rows"]
        self._position = dataclasses.replace(self._position, rows=rows)
        batches = [
            padding.blank(decision["form"], rows, key, real[0] if real else None)
            if item.batch is END
            else padding.pad(item.batch, rows, key)
            for item in items
        ]
        return self._place_and_vote(batches)

    def _place_and_vote(self, batches: list[Any]) -> Any:
        try:
            placed = self._place(batches)
        except ConfigError as error:
            # No error if another host has run out: this batch would never be delivered.
            unfit = failure_message(self._options.host, f"at batch {self._position.step}", error)
            self._vote({"unfit": unfit, "more": True}, own_error=error)
            return END
        decision = self._vote({"shapes": placed.shapes, "digests": placed.digests, "more": True})
        return END if "end" in decision else placed.batch

    def _place(self, batches: list[Any]) -> Placed:
        with self._in_jax:
            if self._stopped:
                raise ClosedError
            return self._placer.place(batches)

    def _vote(self, vote: Vote, own_error: Exception | None = None) -> Decision:
        step = self._position.step
        vote["setup"] = self._options.setup
        if self._options.counts_steps:
            vote["step"] = step
        decision = self._agreement.vote(step, vote)
        if "error" in decision:
            raise own_error or HostError(decision["error"])
        if decision.get("end"):
            _log.warning(
                "The data ends after %d batches, because %s has run out while others have more. "
                "To read every record, set uneven='pad'.",
                step,
                decision["end"],
            )
        return decision
