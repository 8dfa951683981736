"""Finds out whether sources are indexed, stream, or are random, by reading in throwaway forks.

Two forks read the same keys in opposite orders. An indexed source gives the same record for the
same key, and a streaming one gives the same record at the same turn.
"""

import collections
import contextlib
import dataclasses
import random
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

from resilient_loader.core.messages import SourceKind
from resilient_loader.transport.fingerprint import fingerprint
from resilient_loader.worker.forks import reports_of_fork

_KEY_COUNTS = (4, 16, 256)  # equal records prove nothing, so go on to more keys
_FAILED_ROUNDS = 4
_HUNG_ROUNDS = 2
_PARTS = 16
_SOURCES_OF_A_CLASS = 4

Reads = list[list[str] | None]
"""For each read, the fingerprints of the record and of its parts; None if the read failed."""


@dataclasses.dataclass
class _Round:
    """What one fork is to read of each source that is still in doubt: `counts` keys."""

    counts: dict[int, int] | None
    seed: int
    low_keys: bool


@dataclasses.dataclass
class _Sample:
    reads: Reads
    every_key: bool


def probe(
    load_sources: Callable[[], list[Any]], *, seed: int, load_seconds: float, read_seconds: float
) -> SourceKind:
    """The verdict on the least dependable source; "" if reads failed, as they do in an outage.

    `load_sources` is called in each fork, as objects that were made before one may not work in it.
    """
    kinds: dict[int, SourceKind] = {}
    levels: dict[int, int] = collections.defaultdict(int)
    counts, failed, hung = None, 0, 0
    while counts != {} and failed < _FAILED_ROUNDS:
        # After a failure, low keys now and then: the length may be a mere placeholder.
        round_ = _Round(counts, seed * 64 + failed + hung, low_keys=failed % 2 == 1)
        try:
            one, other = (
                _sample(load_sources, round_, backwards, load_seconds, read_seconds)
                for backwards in (False, True)
            )
        except TimeoutError:
            if (hung := hung + 1) == _HUNG_ROUNDS:
                return "streams" if "streams" in kinds.values() else "unknown"
            continue
        if one is None or other is None:
            failed += 1
            continue
        incomplete = {n for n in one if None in one[n].reads or None in other[n].reads}
        for number in one:
            if kind := _judge(one[number], other[number]):
                kinds[number] = kind
            elif number not in incomplete:
                levels[number] += 1
                if levels[number] == len(_KEY_COUNTS):
                    kinds[number] = "unknown"
        counts = {n: _KEY_COUNTS[levels[n]] for n in one if n not in kinds}
        failed += bool(incomplete & set(counts))
    found = {*kinds.values(), *([] if counts == {} else [""])}
    order: tuple[SourceKind, ...] = ("streams", "", "unknown", "random")
    return next((kind for kind in order if kind in found), "indexed")


def _judge(first: _Sample, second: _Sample) -> SourceKind:
    one, other, every_key = first.reads, second.reads, first.every_key
    by_key = [(a, b) for a, b in zip(one, other[::-1], strict=False) if a and b]
    keyed = all(a[0] == b[0] for a, b in by_key)
    by_turn = [(a, b) for a, b in zip(one, other, strict=False) if a and b]
    if keyed and len({a[0] for a, _ in by_key}) > 1 and any(a[0] != b[0] for a, b in by_turn):
        return "indexed"
    if len(by_key) < len(one):
        return ""
    if keyed:
        return "indexed" if every_key and len(one) < 2 else ""
    # Part by part too, since a streaming source may augment a record and leave its label alone.
    for part in range(min(len(a) for a, _ in by_turn)):
        if all(a[part : part + 1] == b[part : part + 1] for a, b in by_turn):
            values = len({a[part] for a, _ in by_turn})
            # A part with few values may match by chance, unless there were many reads.
            if values == len(one) or (values > 1 and (every_key or len(one) > _KEY_COUNTS[0])):
                return "streams"
            if len(one) == _KEY_COUNTS[0] and not every_key:
                return ""
    return "random"


def _sample(
    load_sources: Callable[[], list[Any]],
    round_: _Round,
    backwards: bool,
    load_seconds: float,
    read_seconds: float,
) -> dict[int, _Sample] | None:
    """One fork's reads of each source, or None if it could not load them."""

    def read_all(report: Callable[[Any], None]) -> None:
        sources = _representatives(load_sources())
        counts = round_.counts or dict.fromkeys(range(len(sources)), _KEY_COUNTS[0])
        chosen = {n: _keys(sources[n], count, round_) for n, count in counts.items()}
        report([(n, len(keys), every_key) for n, (keys, every_key) in chosen.items()])

        def on_reader_thread() -> None:
            for number, (keys, _) in chosen.items():
                for key in keys[::-1] if backwards else keys:
                    report(_read(sources[number], key))

        # Streaming sources choose their shard by this name.
        thread = threading.Thread(target=on_reader_thread, name="grain-prefetch_0")
        thread.start()
        thread.join()

    with contextlib.closing(reports_of_fork(read_all, load_seconds, read_seconds)) as reports:
        if (plan := next(reports, None)) is None:
            return None
        return {
            number: _Sample([next(reports, None) for _ in range(count)], every_key)
            for number, count, every_key in plan
        }


def _representatives(sources: list[Any]) -> list[Any]:
    """A dataset may be thousands of shards of one class, and they all behave alike."""
    by_class = collections.defaultdict(list)
    for source in sources:
        by_class[type(source)].append(source)
    return [
        source
        for alike in by_class.values()
        for source in alike[:: -(-len(alike) // _SOURCES_OF_A_CLASS)]
    ]


def _keys(source: Any, count: int, round_: _Round) -> tuple[list[int], bool]:
    """The keys to read, and whether they are all that the source has."""
    try:
        length = min(len(source), sys.maxsize)
    except Exception:
        length = _KEY_COUNTS[-1]
    reach = min(length, _KEY_COUNTS[-1]) if round_.low_keys else length
    keys = random.Random(round_.seed).sample(range(reach), min(count, reach))
    return keys, len(keys) == length


def _read(source: Any, key: int) -> list[str] | None:
    try:
        record = source[key]
    except StopIteration:
        return ["the end"]
    except BaseException:
        return None
    parts: list[Any] = list(record) if isinstance(record, tuple) else []
    if isinstance(record, Mapping):
        parts = [record[name] for name in sorted(record, key=str)]
    return [fingerprint(part) for part in (record, *parts[:_PARTS])]
