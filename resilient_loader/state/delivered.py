"""The records that have been delivered, although a restore reads them again.

grain's state has each source at a place from which the buffers can be filled anew. If they would
now fill otherwise, the lane is *carried over*: it begins at those places with empty buffers, and
leaves these records out. So each record comes once, whatever has changed above the sources.
"""

import base64
import collections
import itertools
import json
import math
import operator
import pickle
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from resilient_loader.core.positions import LanePosition
from resilient_loader.errors import StateError
from resilient_loader.state import marks
from resilient_loader.state.keys import (
    FIRST_TOKEN,
    JOINED,
    PAST_TOKENS,
    TOKENS,
    Key,
    Label,
    Name,
    number_of,
)
from resilient_loader.state.parsing import MAX_BYTES

UNCHANGED_FIRST = "Restore it into the unchanged pipeline, train a few steps, and save it again"
NO_PACKER = (
    "Only some tokens of a document have been delivered, and this pipeline has no packer that "
    "could give the rest. Restore it into one that packs"
)

Spans = list[tuple[Any, Any]]
Chunk = bytes | str
"""A pickled key or `KeySet`, or the text of one."""


class KeySet:
    """A set of delivered records, pieces and ranges of tokens.

    Attributes:
        labels: Those that its keys may have, by their numbers.
        whole: The places of each source's records.
        parts: For an element of which there is only some: its spans, by its count of pieces.
    """

    def __init__(self, chunks: Iterable[Chunk] = ()) -> None:
        self.labels: dict[int, Label] = {}
        self.whole: dict[int, set[int]] = collections.defaultdict(set)
        self.parts: dict[Key, dict[int, Spans]] = {}
        self.update(chunks)

    def __bool__(self) -> bool:
        return bool(self.whole or self.parts)

    def update(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            found = _parsed(chunk) if isinstance(chunk, str) else pickle.loads(chunk)
            if not isinstance(found, KeySet):
                self.add([found])
                continue
            self.labels |= found.labels
            for number, places in found.whole.items():
                self.whole[number] |= places
            for (first, place), own in found.parts.items():
                self.add(((first, n, *span), place) for n in own for span in own[n])

    def add(self, keys: Iterable[Key]) -> None:
        whole, joins = self.whole, [keys]
        head: Any = None  # a document's first tokens, which the rest mostly follow at once
        for own in joins:  # it grows
            for first, place in own:
                if type(first) is not tuple:
                    if first:
                        whole[first].add(place)
                    else:
                        joins.append(place)
                    continue
                inner, pieces, start, stop = first
                if stop == PAST_TOKENS and head == (inner, place, start):
                    head = None
                    if type(inner) is int and inner:
                        whole[inner].add(place)
                    else:
                        self.add([(inner, place)])
                elif start == FIRST_TOKEN and stop != PAST_TOKENS and head is None:
                    head = inner, place, stop
                else:
                    if head:
                        self._add_part(head[:2], TOKENS, FIRST_TOKEN, head[2])
                    head = None
                    self._add_part((inner, place), pieces, start, stop)
        if head:
            self._add_part(head[:2], TOKENS, FIRST_TOKEN, head[2])

    def _add_part(self, key: Key, pieces: int, start: Any, stop: Any) -> None:
        spans = self.parts.setdefault(key, {}).setdefault(pieces, [])
        if len(spans) == 1 and spans[0][1] == start:  # as nearly always
            start = spans.pop()[0]
        for span in spans and [span for span in spans if span[0] <= stop and start <= span[1]]:
            spans.remove(span)
            start, stop = min(start, span[0]), max(stop, span[1])
        if (start, stop) == ((0, pieces) if pieces else (FIRST_TOKEN, PAST_TOKENS)):
            del self.parts[key]
            self.add([key])
        else:
            spans.append((start, stop))
            spans.sort()

    def has(self, key: Key) -> bool:
        """Whether the set holds a record, or a piece of one."""
        first, place = key
        if type(first) is not tuple:
            return place in self.whole.get(first, ())
        inner, pieces, number, _ = first
        spans = self.parts.get((inner, place), {}).get(pieces, ()) if pieces else ()
        return any(start <= number < stop for start, stop in spans) or self.has((inner, place))

    def tokens_of(self, key: Key) -> Spans:
        return self.parts.get(key, {}).get(TOKENS, [])

    @property
    def splits_a_join(self) -> bool:
        """Whether it has only some of a batch or a row. Nothing says of which records that is."""
        return any(_innermost(first) == JOINED for first, _ in self.parts)

    def used_labels(self) -> dict[int, Label]:
        numbers = {*self.whole, *(_record(key)[0] for key in self.parts)}
        return {number: self.labels[number] for number in sorted(numbers)}

    def forget_before(self, state: Any) -> None:
        """Keep only the keys that a restore of this state would read."""
        first_place = marks.first_places(state)
        firsts = {number: first_place(label.name) for number, label in self.labels.items()}
        whole = collections.defaultdict(set)
        for number, own in self.whole.items():
            first = firsts.get(number, math.inf)
            if kept := own if min(own) >= first else {place for place in own if place >= first}:
                whole[number] = kept
        records = zip(self.parts.items(), map(_record, self.parts), strict=True)
        self.whole = whole
        self.parts = dict(item for item, (n, place) in records if place >= firsts.get(n, math.inf))

    def text(self) -> str:
        """Compressed JSON: the labels, the gaps between each one's places, and the parts."""
        if not self:
            return ""
        labels = self.used_labels()
        numbers = {label: number for number, label in enumerate(labels, 1)}
        gaps = [_gaps(sorted(self.whole.get(label, ()))) for label in labels]
        keys = sorted(self.parts, key=lambda key: (_record(key), hash(key)))
        steps = _gaps([_record(key)[1] for key in keys])
        parts = [
            [_numbered(key, numbers, step), sorted(self.parts[key].items())]
            for key, step in zip(keys, steps, strict=True)
        ]
        whole = [
            [one.name, one.contents, own] for one, own in zip(labels.values(), gaps, strict=True)
        ]
        text = json.dumps([whole, parts], separators=(",", ":"))
        return base64.b64encode(zlib.compress(text.encode(), 4)).decode()


def _gaps(places: list[int]) -> list[int]:
    return list(map(operator.sub, places, [0, *places]))


def _innermost(first: Any) -> Any:
    return _innermost(first[0]) if type(first) is tuple else first


def _record(key: Key) -> Key:
    """The first record of an element."""
    return (first, key[1]) if (first := _innermost(key[0])) else _record(key[1][0])


def _numbered(key: Key, numbers: dict[int, int], step: int) -> list[Any]:
    """A key as JSON. Of a join, which is never looked up again, only the first record is kept."""

    def number(first: Any) -> Any:
        if type(first) is tuple:
            return [number(first[0]), *first[1:]]
        return numbers[first] if first else -numbers[_record(key)[0]]

    return [number(key[0]), step]


def _parsed(text: str) -> KeySet:
    found = KeySet()
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(text), MAX_BYTES)
        (whole, parts), labels, place = json.loads(data or "[[], []]"), [], 0
        for name, contents, gaps in whole:
            labels.append(label := number_of(tuple(name)))
            found.labels[label] = Label(tuple(name), contents)
            found.add(zip(itertools.repeat(label), itertools.accumulate(gaps)))
        for (first, step), own in parts:
            place += step
            key = _labelled(_as_tuples(first), labels, place)
            found.parts[key] = {pieces: list(_as_tuples(spans)) for pieces, spans in own}
    except (zlib.error, ValueError, TypeError, LookupError) as error:
        raise StateError(f"the state's list of delivered records is damaged: {error}") from None
    return found


def _labelled(first: Any, labels: list[int], place: int) -> Key:
    if type(first) is tuple:
        inner, second = _labelled(first[0], labels, place)
        return (inner, *first[1:]), second
    record = labels[abs(first) - 1], place
    return record if first > 0 else (JOINED, (record,))


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


class Texts:
    """Turns a lane's chunks into text. Only those are read that the last call did not have."""

    def __init__(self) -> None:
        self._last: list[tuple[Sequence[Chunk], KeySet, str]] = []

    def of(self, chunks: Sequence[Chunk], state: Any) -> str:
        try:
            read, found, text = self._last.pop()  # so that no other thread changes it
        except IndexError:
            read, found, text = (), KeySet(), ""
        if chunks != read:
            if chunks[: len(read)] != read:
                read, found = (), KeySet()
            found.update(chunks[len(read) :])
            found.forget_before(state)
            text = found.text()
        self._last[:] = [(chunks, found, text)]
        return text


def labels_in(chunks: Iterable[Any]) -> dict[int, Label]:
    sets = (found for found in map(pickle.loads, chunks) if isinstance(found, KeySet))
    return {number: label for found in sets for number, label in found.labels.items()}


def _to_leave_out(position: LanePosition) -> KeySet:
    found = KeySet([position.start.left_out, *position.delivered])
    found.forget_before(pickle.loads(position.state))
    return found


def can_carry_over(position: LanePosition) -> bool:
    if not position.state:
        return True
    is_unknown = marks.lacks_keys(pickle.loads(position.state))
    return not (is_unknown or _to_leave_out(position).splits_a_join)


def carried_over(position: LanePosition) -> LanePosition:
    if not position.state:
        return position
    left_out, position = _to_leave_out(position).text(), position.started_anew()
    # A window's skips go by places in it. Such a record is found again if it comes again.
    skips = (s._replace(place=-1) if " window" in s.stream else s for s in position.skipped)
    return position._replace(
        start=position.start._replace(empties_buffers=True, left_out=left_out, phases={}),
        delivered=(),
        skipped=tuple(skips),
    )


def contents_of_files(position: LanePosition) -> dict[Name, str]:
    """The digests of the files that the lane has delivered from, and that a restore opens again."""
    if not position.state:
        return {}
    labels = KeySet([position.start.left_out, *position.delivered]).used_labels().values()
    found: list[Label | marks.Cursor] = [*labels, *marks.cursors(pickle.loads(position.state))]
    return {one.name: one.contents for one in found if one.contents not in ("", marks.SHRINKING)}
