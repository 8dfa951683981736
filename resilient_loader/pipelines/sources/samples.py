"""Digests of the first records that a lane reads from each source.

A later worker reads those keys again, to see that it has the same data. A source that ignores its
key is not divided by slicing, so its digests show whether lanes read the same records.

The sources' classes are wrapped only until each source has given a few records. Meanwhile they
are watched for random generators.
"""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import grain

from resilient_loader.core.adapter import data_changed
from resilient_loader.core.positions import OWN_FILE
from resilient_loader.core.reading import ReaderOptions
from resilient_loader.pipelines.plan import files
from resilient_loader.pipelines.plan.stages import Plan, Stage, length, sources_of
from resilient_loader.pipelines.sources import contents, coverage
from resilient_loader.replay.bytecode import ignores_key
from resilient_loader.replay.hidden_state import Findings, TransformWatch
from resilient_loader.replay.probe import RecordSample, is_like, sample_of
from resilient_loader.transport.fingerprint import fingerprint

_RECORDS, _SAMPLED = 8, 3
_MOST_SHARDS, _MOST_OWN_FILES = 32, 16
_SHARD = "shard "


_Note = Callable[[int, Any], bool]
"""It is called with each key and record, until it says that it has had enough."""


class Samples:
    """A lane's digests of its first records.

    Attributes:
        known: As a position has them. It is replaced, and never changed.
        first_records: An entry for each stream that has given enough to be told by.
    """

    def __init__(self, plan: Plan, reading: ReaderOptions, findings: Findings) -> None:
        self.known: Mapping[str, str] = reading.samples
        self.first_records: dict[str, str] = {}
        self._reading, self._undo = reading, contextlib.ExitStack()
        self._waiting: dict[int, list[_Note]] = {}
        self._findings, self._numbers = findings, dict[int, int]()
        for path in _own_files(plan):
            self._note_file(OWN_FILE + path, path, checks=True)
        for number, leaf in enumerate(plan.leaves):
            if _is_wrappable(leaf):
                notes = [self._noting(leaf, plan, number), _watching(leaf, reading, findings)]
                self._waiting[id(leaf.reader)] = list(filter(None, notes))
                self._numbers[id(leaf.reader)] = findings.enrol()
        findings.numbers = itertools.repeat(0)
        self._waiting = {source: notes for source, notes in self._waiting.items() if notes}
        findings.unwatched -= {n for one, n in self._numbers.items() if one not in self._waiting}
        for cls in {type(s.reader) for s in plan.leaves if id(s.reader) in self._waiting}:
            self._wrap(cls)

    def _noting(self, leaf: Stage, plan: Plan, number: int) -> _Note | None:
        reading, name, seen = self._reading, plan.names[leaf], []

        def of_keys(key: int, record: Any) -> bool:
            seen.append(sample_of(key, record))
            self.known = {**self.known, name: " ".join(seen[:_SAMPLED])}
            return len(seen) >= _SAMPLED

        def of_a_stream(key: int, record: Any) -> bool:
            seen.append(fingerprint(record))
            # Equal records prove nothing, and nor do those whose contents cannot be read.
            if len(seen) >= _RECORDS and len(set(seen)) > 1 and "?" not in "".join(seen):
                digest = fingerprint(sorted(seen[:_RECORDS]))
                self.first_records = self.first_records | {plan.source_names[number]: digest}
            return len(seen) >= _RECORDS

        if not coverage.streams(sources_of(leaf)[0], reading):
            return None if len(self.known.get(name, "").split()) >= _SAMPLED else of_keys
        is_unread = reading.counts is None or reading.counts[number : number + 1] == (0,)
        return of_a_stream if is_unread and reading.count > 1 else None

    def _wrap(self, cls: Any) -> None:
        read, own = cls.__getitem__, vars(cls).get("__getitem__")

        def noting(source: Any, key: Any, *others: Any, **named: Any) -> Any:
            if self._waiting.get(id(source)):
                self._findings.check_turn(self._numbers[id(source)])
            record = read(source, key, *others, **named)
            if type(source) is cls and (notes := self._waiting.get(id(source))):
                with contextlib.suppress(Exception):  # as for a slice, or a lazy record
                    notes[:] = [note for note in notes[:] if not note(int(key), record)]
                if not notes:
                    self._findings.unwatched.discard(self._numbers[id(source)])
            return record

        vars(noting)["guards"], cls.__getitem__ = getattr(read, "guards", read), noting
        self._undo.callback(
            *((setattr, cls, "__getitem__", own) if own else (delattr, cls, "__getitem__"))
        )

    def unwrap_if_done(self) -> None:
        if self._waiting and not any(self._waiting.values()):
            self._waiting = {}
            self._undo.close()

    def note_shard(self, path: str) -> None:
        """Note a shard of a Hugging Face stream, as it gives its first rows."""
        self._note_file(_SHARD + path, path, checks=self._reading.observer.is_replaying)
        old = [name for name in self.known if name.startswith(_SHARD)][:-_MOST_SHARDS]
        self.known = {name: text for name, text in self.known.items() if name not in old}

    def _note_file(self, name: str, path: str, *, checks: bool) -> None:
        if checks and name in self.known:
            contents.check_file(path, self.known[name])
        elif found := contents.of_file(path):
            self.known = {**self.known, name: found}


def _is_wrappable(leaf: Stage) -> bool:
    is_range = leaf.kind == "RangeMapDataset" or type(leaf.reader) is grain.sources.RangeDataSource
    read = inspect.getattr_static(type(leaf.reader), "__getitem__", None)
    return leaf.is_indexed and inspect.isfunction(read) and not is_range


def _watching(leaf: Stage, reading: ReaderOptions, findings: Findings) -> _Note | None:
    """A source of the user's may draw from a generator. A stream's is part of its place."""
    (source,) = sources_of(leaf)
    if source.kind == "indexed" or coverage.streams(source, reading):
        return None
    watch = TransformWatch(leaf.reader, type(leaf.reader).__name__, findings, only_generators=True)
    reads = itertools.count(1)

    def look(key: int, record: Any) -> bool:
        watch.look()
        return next(reads) >= _RECORDS

    return look


def _own_files(plan: Plan) -> list[str]:
    """A few that sources of the user's name. One may be a log, so no state records them."""
    readers = (leaf.reader for leaf in plan.leaves if not leaf.paths and not leaf.is_interleave)
    held = (value for one in readers for value in getattr(one, "__dict__", {}).values())
    short = (v for v in held if type(v) not in (list, tuple) or len(v) <= _MOST_OWN_FILES)
    return [path for value in short for path in files.paths_in(value)][:_MOST_OWN_FILES]


def of_sources(plan: Plan, known: Mapping[str, str]) -> Iterator[tuple[Stage, list[RecordSample]]]:
    for leaf in (leaf for leaf in plan.leaves if leaf.is_indexed and plan.names[leaf] in known):
        yield leaf, [RecordSample.read(text) for text in known[plan.names[leaf]].split()]


def check_grains_sources(plan: Plan, known: Mapping[str, str]) -> None:
    """Raise if a sampled record of grain's own sources differs, since they are never random."""
    for leaf, samples in of_sources(plan, known):
        for sample in samples if leaf.paths else ():
            if is_like(leaf.reader, sample) is False and (file := leaf.file_of(sample.key)):
                raise data_changed(f"the file {file[0]} has been changed or replaced")


def lengths(plan: Plan) -> list[int | None]:
    return [None if ignores_key(one.reader) else length(one.reader) for one in plan.sources]


def check_lengths(plan: Plan, earlier: list[int | None]) -> None:
    for source, then, now in zip(plan.sources, earlier, lengths(plan), strict=True):
        if now != then:
            raise data_changed(f"the source {source.name} had {then} records, and has {now} now")
