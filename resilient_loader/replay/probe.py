"""Finds out whether sources are indexed, stream, or are random, by reading from them.

A process that has probed is thrown away. The first reads some keys, and then the same backwards: an
indexed source gives the same record for a key. A second process reads them in another order: a
streaming source gives the same record at the same turn, and a random one does not. A record that is
random all through shows neither, so then the source's code and attributes decide.

Sources are probed at the first replay that has no bookmark, or at start-up if reader threads or
skipping need its result. Lists, arrays, ranges and ArrayRecord files need no probe. One that fails
is logged, and tried again at the next replay.
"""

import collections
import concurrent.futures
import pickle
import random
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from resilient_loader.core.positions import SourceKind
from resilient_loader.replay.bytecode import ignores_key
from resilient_loader.replay.hidden_state import OwnPlace
from resilient_loader.transport.fingerprint import fingerprint

_KEY_COUNTS = (4, 16, 256)  # equal records prove nothing, so go on to more keys
_MOST_FAILURES = 8
_PARTS, _PARTS_SAMPLED = 16, 5
_SOURCES_OF_A_CLASS = 4
_ENDLESS = 1 << 20
_LEAST_DEPENDABLE: tuple[SourceKind, ...] = (
    "unrepeatable",
    "streams",
    "unknown",
    "random",
    "indexed",
)

Read = tuple[str, ...] | None
"""The fingerprints of a record and of its parts; None if the read failed."""


class UnreadableSource(Exception):
    """No record of a source could be read. The cause is the last error."""


class RecordSample(NamedTuple):
    """A record that a lane has read: its key, and short digests of it and of its first parts."""

    key: int
    digests: list[str]

    @classmethod
    def read(cls, text: str) -> "RecordSample":
        key, *digests = text.split(":")
        return cls(int(key), digests)


def sample_of(key: int, record: Any) -> str:
    parts = fingerprints(record)[:_PARTS_SAMPLED]
    return ":".join(
        [str(key), *("?" if one.endswith("?") else fingerprint(one)[:6] for one in parts)]
    )


def is_like(source: Any, sample: RecordSample, but: Collection[str] = ()) -> bool | None:
    """Whether the source gives that record again, or a part of it that is not among `but`.

    It is None if that cannot be told.
    """
    try:
        whole, *parts = RecordSample.read(sample_of(sample.key, source[sample.key])).digests
    except StopIteration:
        return False
    except Exception:  # which shows if the record is needed
        return None
    if whole == sample.digests[0] or (set(parts) & set(sample.digests)) - {"?", *but}:
        return None if whole == "?" else True
    return False


def changed_sources(sampled: list[tuple[str, Any, list[RecordSample]]]) -> dict[str, bool]:
    """The names of those that do not give all their samples again, and whether they give none.

    The last is read first, so that a stream cannot pass by beginning as it did.
    """

    def check() -> Iterator[tuple[str, bool]]:
        for name, source, samples in sampled:
            common = set.intersection(*(set(one.digests) for one in samples))
            answers = [is_like(source, sample, but=common) for sample in samples[::-1]]
            if False in answers:
                yield name, set(answers) == {False}

    if not sampled:
        return {}
    with concurrent.futures.ThreadPoolExecutor(1, "grain-prefetch") as thread:
        return thread.submit(lambda: dict(check())).result()


class ProbeResult(NamedTuple):
    """The kind of the worst source, and of each class. With `reads`, a second may tell more."""

    kind: SourceKind
    reads: bytes
    classes: dict[str, SourceKind]


def probe(
    sources: list[Any],
    *,
    earlier: bytes,
    seed: int,
    before_read: Callable[[], object],
    suspects: Collection[Any] = (),
) -> ProbeResult:
    """Find out each source's kind. `earlier` is the first process's `reads`, or empty.

    It reads a few sources of each class, and all the `suspects`.
    """
    chosen, rng = set(map(id, [*representatives(sources), *suspects])), random.Random(seed)
    sources = [source for source in sources if id(source) in chosen]

    def examine() -> ProbeResult:
        kinds: dict[int, SourceKind]
        if earlier:
            unsure = pickle.loads(earlier)
            kinds = {n: _by_turn(_Prober(sources[n], before_read), unsure[n]) for n in unsure}
        else:
            readers = [_Prober(source, before_read) for source in sources]
            unsure = {n: one.reads for n, one in enumerate(readers) if not _by_key(one, rng)}
            kinds = dict.fromkeys(unsure, "unknown")
        found = [(kinds.get(n, "indexed"), type(one).__name__) for n, one in enumerate(sources)]
        found.sort(key=lambda pair: _LEAST_DEPENDABLE.index(pair[0]))
        classes = {name: kind for kind, name in reversed(found)}
        reads = pickle.dumps(unsure) if unsure and not earlier else b""
        return ProbeResult(found[0][0] if found else "indexed", reads, classes)

    # Streaming sources choose their shard by the name of the thread.
    with concurrent.futures.ThreadPoolExecutor(1, "grain-prefetch") as thread:
        return thread.submit(examine).result()


class _Prober:
    def __init__(self, source: Any, before_read: Callable[[], object]) -> None:
        self.source, self._before_read, self.place = source, before_read, OwnPlace(source)
        self.reads: list[tuple[int, Read]] = []
        try:
            self.length = min(len(source), sys.maxsize)
        except Exception:
            self.length = _KEY_COUNTS[-1]

    def read(self, key: int) -> Read:
        self._before_read()
        read: Read = None
        try:
            read = fingerprints(self.source[key])
        except StopIteration:
            read = ("the end",)
        except Exception as error:
            if len(self.reads) >= _MOST_FAILURES - 1 and not any(read for _, read in self.reads):
                raise UnreadableSource(type(self.source).__name__) from error
        self.reads.append((key, read))
        self.place.note_read()
        return read


def fingerprints(record: Any) -> tuple[str, ...]:
    parts: list[Any] = list(record) if isinstance(record, tuple) else []
    if isinstance(record, Mapping):
        parts = [record[name] for name in sorted(record, key=str)]
    return tuple(fingerprint(part) for part in (record, *parts[:_PARTS]))


def _by_key(reader: _Prober, rng: random.Random) -> bool:
    """Whether the source is shown to be indexed."""
    reach = reader.length
    for count in _KEY_COUNTS:
        keys = rng.sample(range(reach), min(count, reach))
        first = {key: read for key in keys if (read := reader.read(key))}
        if not first:  # its length may be a mere placeholder
            reach = min(reach, _KEY_COUNTS[-1])
        again = [(first[key], read) for key in reversed(first) if (read := reader.read(key))]
        if any(one[0] != other[0] for one, other in again):
            return False
        distinct = {one[0] for one, _ in again}
        if any(digest.endswith("?") for digest in distinct):  # its contents cannot be read
            return False
        if len(distinct) > 1 or len(again) == reader.length < 2:
            return not ignores_key(reader.source)
    return False


def _by_turn(reader: _Prober, earlier: list[tuple[int, Read]]) -> SourceKind:
    """The kind of a source that was not shown to be indexed."""
    seen: dict[int, set[str]] = collections.defaultdict(set)
    for key, read in earlier:
        seen[key].update(read[:1] if read else ())
    if all(len(digests) < 2 for digests in seen.values()):
        return "unknown"
    keys = [key for key, digests in seen.items() if digests]
    following = dict(zip(keys, keys[1:] + keys[:1], strict=True))
    pairs = [(one, reader.read(following.get(key, key))) for key, one in earlier]
    both = [(one, other) for one, other in pairs if one and other]
    if len(both) < 2:
        return "unknown"
    # Part by part too, since a streaming source may augment a record and leave its label alone.
    for part in range(min(len(read) for pair in both for read in pair)):
        if all(a[part] == b[part] for a, b in both) and len({a[part] for a, _ in both}) > 1:
            return "streams"
    if ignores_key(reader.source):
        return "unrepeatable"
    # By its attributes alone, so not if some part of a record, such as its label, follows the key.
    return "streams" if reader.place.is_kept and not _follows_key(earlier) else "random"


def _follows_key(reads: list[tuple[int, Read]]) -> bool:
    made = [(key, read) for key, read in reads if read]
    for part in range(min(len(read) for _, read in made)):
        pairs = {(key, read[part]) for key, read in made}
        if len(pairs) == len(dict(pairs)) and len({digest for _, digest in pairs}) > 1:
            return True
    return False


def representatives(sources: list[Any]) -> list[Any]:
    """A dataset may be thousands of shards of one class, which hold the same kinds of things."""
    by_class = collections.defaultdict(list)
    for source in sources:
        by_class[type(source), *map(type, getattr(source, "__dict__", {}).values())].append(source)
    return [one for alike in by_class.values() for one in spread(alike, _SOURCES_OF_A_CLASS)]


def spread(items: Any, most: int) -> list[Any]:
    """The first of a sequence, the last, and some between them."""
    last = min(len(items), _ENDLESS) - 1
    return [items[i] for i in sorted({last * n // (most - 1) for n in range(most)}) if last >= 0]
