"""Counts what a lane delivers of each source, from the keys of its batches.

A record counts with its first piece, and a document that a packer has split counts with its last
tokens. So a restart in between counts neither twice.
"""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from resilient_loader.core.positions import UNTRACED, LanePosition, SourceTotal
from resilient_loader.pipelines.engine.ledger import SourcePass
from resilient_loader.pipelines.plan.keys import share_of_source
from resilient_loader.pipelines.plan.stages import Stage, sources_of
from resilient_loader.pipelines.sources.division import count_files
from resilient_loader.state.keys import PAST_TOKENS, Key, PackedRow

if TYPE_CHECKING:
    from resilient_loader.pipelines.engine.scope import Engine

_ONE = 1 << 40  # A sum has the records above these bits, and the tokens within them.
_NOTHING = SourceTotal()


class Totals:
    def __init__(self, engine: "Engine") -> None:
        self._engine, self._names = engine, engine.plan.source_names
        self._sizes: dict[int, float] = {}
        self._streams: dict[Stage, tuple[int, float, int]] = {}

    def after(self, key: Key, position: LanePosition, counts: Sequence[int]) -> dict[str, Any]:
        """The fields of a position that one more batch changes. `counts` include that."""
        self._sums: dict[int | None, int] = collections.defaultdict(int)
        self._passes: dict[int, float] = {}
        self._positions = position.packed_positions
        self._add([key])
        totals = dict(position.totals)
        for number, both in self._sums.items():
            name, (records, tokens) = self._name(number), divmod(both, _ONE)
            old = totals.get(name, _NOTHING)
            epochs = None if number is None else self._epochs(number, counts, old.epochs)
            totals[name] = SourceTotal(old.delivered + records, old.tokens + tokens, epochs)
        return {"totals": totals, "packed_positions": self._positions}

    def passed(self, position: LanePosition, counts: Sequence[int]) -> dict[str, SourceTotal]:
        """After a seek, which has passed these records and dropped none."""
        olds = {name: position.totals.get(name, _NOTHING) for name in self._names}
        pairs = zip(olds.items(), counts, strict=True)
        return {**position.totals} | {
            n: old._replace(delivered=old.delivered + k) for (n, old), k in pairs
        }

    def _name(self, number: int | None) -> str:
        return UNTRACED if number is None else self._names[number]

    def _add(self, joined: Sequence[Key]) -> None:
        keys, lengths = list[Key](), list[int]()
        for key in joined:
            self._flatten(key, keys, lengths)
        sums: dict[Any, int] = collections.defaultdict(int)
        for (first, _), length in zip(keys, lengths, strict=True):
            sums[first] += _ONE + length
        for first, both in sums.items():
            label, one = first, _ONE
            while type(label) is tuple:
                label, pieces, start, stop = label
                one *= start == 0 if pieces else stop == PAST_TOKENS
            found = self._engine.ledger.pass_of(label)
            if label and not (found and found.source.is_of_several):
                self._sums[self._number(found)] += both if one else both % _ONE
                continue
            own = [(key[1], n) for key, n in zip(keys, lengths, strict=True) if key[0] == first]
            if found:
                numbers = found.source.sources_in([place for place, _ in own])
                for (_, length), (number, *others) in zip(own, numbers, strict=True):
                    self._sums[number] += one + length
                    for other in others:
                        self._sums[other] += one
            elif one:
                self._add([(label, members) for members, _ in own])

    def _flatten(self, key: Key, keys: list[Key], lengths: list[int]) -> None:
        first, members = key
        if first:
            keys.append(key)
            lengths.append(0)
        elif type(first) is PackedRow:
            keys += members
            lengths += first.lengths
            self._positions += first.size
        elif members and members[0][0]:
            keys += members
            lengths += itertools.repeat(0, len(members))
        else:
            for member in members:
                self._flatten(member, keys, lengths)

    def _number(self, found: SourcePass | None) -> int | None:
        """That of its source. It also notes how far that pass shows the source to be."""
        if found is None or (number := self._engine.plan.first_source_of.get(found.stream)) is None:
            return None
        if found.stream.is_leaf:
            repeats, files, cycle = self._streams.get(found.stream) or self._study(found.stream)
            steps = [step for step in found.name if type(step) is int]
            if repeats < 2 and (repeats or files):
                finished = max(steps[repeats] + 1 - cycle, 0) / files if files else 0
                passes = sum(steps[:repeats]) + finished
                self._passes[number] = max(passes, self._passes.get(number, 0))
        return number

    def _study(self, stream: Stage) -> tuple[int, float, int]:
        """The repeats above it, this lane's files in one pass, and how many are open at once."""
        engine, files, cycle = self._engine, 0.0, 0
        above = (one for one in engine.plan.own if stream in one.below(sliced_only=True))
        repeats = sum(one.kind == "RepeatIterDataset" for one in above)
        if stream.is_interleave or count_files(stream) > 1:
            files = count_files(stream) / (1 if stream in engine.by_rows else engine.reading.count)
            cycle = min(vars(stream.as_interleave())["_cycle_length"], math.ceil(files))
        return self._streams.setdefault(stream, (repeats, files, cycle))

    def _epochs(self, number: int, counts: Sequence[int], old: float | None) -> float | None:
        if number in self._passes:
            return max(self._passes[number], old or 0)
        if number not in self._sizes:
            plan, lanes = self._engine.plan, self._engine.reading.count
            leaf, self._sizes[number] = plan.leaves[number], 0
            if leaf.is_indexed and sources_of(leaf)[0].kind != "streams":
                self._sizes[number] = share_of_source(plan, leaf) / lanes
        return counts[number] / size if (size := self._sizes[number]) else None
