"""Counts what a lane delivers of each source, from the keys of its batches.

A record counts with its first piece, and a document that a packer has split counts with its last
tokens. So a restart in between counts neither twice.
"""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from resilient_loader.core.positions import UNTRACED, LanePosition, SourceTotal
from resilient_loader.pipelines.engine.ledger import SourcePass
from resilient_loader.pipelines.plan.keys import share_of_source
from resilient_loader.pipelines.plan.stages import Stage, sources_of
from resilient_loader.state.keys import PAST_TOKENS, Key, PackedRow

if TYPE_CHECKING:
    from resilient_loader.pipelines.engine.scope import Engine

_ONE = 1 << 40  # A sum has the records above these bits, and the tokens within them.
_NOTHING, _ZEROS = SourceTotal(), itertools.repeat(0)


class _StreamFiles(NamedTuple):
    """A stream's repeats; and in this lane its files in one pass, those open at once, and all."""

    repeats: int
    files: float = 0
    cycle: int = 0
    listed: int = 1


class Totals:
    """Adds each batch to the totals of a lane's position."""

    def __init__(self, engine: "Engine") -> None:
        self._engine, self._names = engine, engine.plan.source_names
        self._sizes: dict[int, float] = {}
        self._streams: dict[Stage, _StreamFiles] = {}

    def after(self, key: Key, position: LanePosition, counts: Sequence[int]) -> dict[str, Any]:
        """The fields of a position that one more batch changes. `counts` include that."""
        self._records: dict[int, list[int]] = collections.defaultdict(list)
        self._passes: dict[int, float] = {}
        self._positions, self._counts = position.packed_positions, counts
        self._add([key], [0], _ONE)
        totals = dict(position.totals)
        for number, both in self._by_source().items():
            name, (records, tokens) = self._name(number), divmod(both, _ONE)
            old = totals.get(name, _NOTHING)
            epochs = None if number is None else self._epochs(number, old.epochs)
            totals[name] = SourceTotal(old.delivered + records, old.tokens + tokens, epochs)
        return {"totals": totals, "packed_positions": self._positions}

    def passed(self, position: LanePosition, counts: Sequence[int]) -> dict[str, SourceTotal]:
        """The totals after a seek, which has passed these records and dropped none."""
        olds = {name: position.totals.get(name, _NOTHING) for name in self._names}
        pairs = zip(olds.items(), counts, strict=True)
        return {**position.totals} | {
            n: old._replace(delivered=old.delivered + k) for (n, old), k in pairs
        }

    def _name(self, number: int | None) -> str:
        return UNTRACED if number is None else self._names[number]

    def _add(self, keys: Sequence[Key], lengths: Iterable[int], each: int) -> None:
        """Note each record's place and its sum, one after the other, under its label.

        `each` is what a record adds: `_ONE`, or nothing if it counts with another part.
        """
        records = self._records
        for (first, second), length in zip(keys, lengths, strict=False):
            own = each
            while type(first) is tuple:
                first, pieces, start, stop = first
                if start if pieces else stop != PAST_TOKENS:
                    own = 0
            if first:
                records[first] += second, own + length
            elif length:  # it lies in a packed row, whose tokens go to its first record
                self._add(second, itertools.chain([length], _ZEROS), own)
            elif own and type(first) is PackedRow:
                self._positions += first.size
                self._add(second, first.lengths, own)
            elif own:
                self._add(second, _ZEROS, own)

    def _by_source(self) -> dict[int | None, int]:
        sums: dict[int | None, int] = collections.defaultdict(int)
        for label, noted in self._records.items():
            found = self._engine.ledger.pass_of(label)
            if not (found and found.source.is_of_several):
                sums[self._number(found, noted[-2])] += sum(noted[1::2])
                continue
            for both, (number, *others) in zip(
                noted[1::2], found.source.sources_in(noted[::2]), strict=True
            ):
                sums[number] += both
                for other in others:
                    sums[other] += both - both % _ONE
        return sums

    def _number(self, found: SourcePass | None, place: int) -> int | None:
        """The number of a record's source. It also notes how far that source has been read."""
        if found is None or not found.stream.is_stream:
            return None
        number = found.first_source
        if found.stream.is_leaf and (passes := self._passes_at(found, place)) is not None:
            self._passes[number] = max(passes, self._passes.get(number, 0))
        return number

    def _passes_at(self, found: SourcePass, place: int) -> float | None:
        """The passes over a stream up to a record, as if the files that are open had one length."""
        repeats, files, cycle, listed = self._streams.get(found.stream) or self._study(found.stream)
        steps = [step for step in found.name if type(step) is int]
        epoch, rows = sum(steps[:repeats]), found.source.length
        earlier = steps[repeats] - steps[repeats] % cycle if cycle else 0
        open_files = min(cycle, listed - earlier)
        if not rows and (ended := epoch * listed + earlier):  # it is as long as those were
            read = self._counts[found.first_source]
            if found.stream in self._engine.by_rows and not found.stream.is_hugging_face:
                read *= self._engine.reading.count  # places count the other lanes' rows too
            rows = max(read - max(open_files, 1) * (place + 1), 0) / ended
        if repeats > 1 or not (epoch or earlier or rows):
            return None
        done: float = min((place + 1) / rows, 1) if rows else 0
        return epoch + ((earlier + done * open_files) / files if cycle else done)

    def _study(self, stream: Stage) -> _StreamFiles:
        engine = self._engine
        above = (one for one in engine.plan.own if stream in one.below(sliced_only=True))
        found = _StreamFiles(sum(one.kind == "RepeatIterDataset" for one in above))
        is_tables = stream.kind == "ParquetIterDataset" and len(stream.paths) > 1
        if (stream.kind == "InterleaveIterDataset" or is_tables) and engine.files_in_a_pass.get(
            stream
        ):
            own = vars(stream.as_interleave())
            listed = len(own["_datasets"])
            even = engine.files_in_a_pass[stream] / self._lanes_sharing(stream)
            files = min(listed, even)
            if abs(listed - even) < 1:  # it was dealt one more or fewer, and the lanes are averaged
                files = listed if found.repeats else even
            found = _StreamFiles(found.repeats, files, min(own["_cycle_length"], listed), listed)
        return self._streams.setdefault(stream, found)

    def _lanes_sharing(self, stream: Stage) -> int:
        return 1 if stream in self._engine.by_rows else self._engine.reading.count

    def _epochs(self, number: int, old: float | None) -> float | None:
        if number in self._passes:
            return max(self._passes[number], old or 0)
        if number not in self._sizes:
            plan, lanes = self._engine.plan, self._engine.reading.count
            (leaf, _, stream), self._sizes[number] = plan.uses[number], 0
            if leaf.is_indexed and sources_of(leaf)[0].kind != "streams":
                self._sizes[number] = share_of_source(stream, leaf) / lanes
        return self._counts[number] / size if (size := self._sizes[number]) else old
