"""The one walk over a pipeline's stages, and what it shows that the pipeline can do.

A plan runs no user code but `len`. It is made before the pipeline is sliced, so a source has one
number in every lane. Each `why_` is a reason, or "" if there is nothing in the way.
"""

import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

import grain
import numpy as np

from resilient_loader.pipelines.plan import hugging_face, table
from resilient_loader.pipelines.plan import internals as g
from resilient_loader.replay.bytecode import ignores_key
from resilient_loader.replay.probe import spread

_Key = TypeVar("_Key")
_PLACEHOLDER_LENGTH = 10**9  # streaming sources claim a length like this
_DATASETS_SAMPLED, _FILES_SAMPLED = 4, 8
_INDEXED_TYPES = (
    *(list, tuple, range, np.ndarray, np.memmap, g.source.RangeMapDataset),
    grain.sources.RangeDataSource,
    grain.sources.ArrayRecordDataSource,
    grain.sources.SharedMemoryDataSource,
)
_FILE_READERS = (
    grain.sources.ArrayRecordDataSource,
    grain.experimental.ParquetIterDataset,
    grain.experimental.TFRecordIterDataset,
)


@dataclasses.dataclass(eq=False)
class Stage:
    """A dataset, with its row and the stages that it reads, as far as they exist yet.

    Attributes:
        name: That of its class, or of its legacy operation's.
        kind: The same, if the class has a row; otherwise "".
        reader: What is asked for a key: the source that it wrapped before slicing, or else itself.
    """

    node: Any
    inputs: list["Stage"]

    def __post_init__(self) -> None:
        self.row, self.is_operation = table.row_of(self.node), table.is_operation(self.node)
        self.name = type(self.node.operation if self.is_operation else self.node).__name__
        self.kind = "" if self.row is table.UNKNOWN else self.name
        self.is_indexed = isinstance(self.node, grain.MapDataset)
        is_wrapper = type(self.node) is g.source.SourceMapDataset and not self.inputs
        self.reader = self.node._source if is_wrapper else self.node
        self.is_interleave = isinstance(self.node, g.interleave.InterleaveIterDataset)
        self.makes_datasets = self.is_interleave and not self.inputs
        self.is_hugging_face = isinstance(
            self.node, getattr(grain.experimental, "HFIterDataset", ())
        )

    def below(self, *, sliced_only: bool = False) -> Iterator["Stage"]:
        """The stage's inputs and then itself, each as often as it is read.

        `sliced_only` leaves out the datasets of an interleave, each of which goes whole to a lane.
        """
        for one in () if sliced_only and self.is_interleave else self.inputs:
            yield from one.below(sliced_only=sliced_only)
        yield self

    @property
    def is_leaf(self) -> bool:
        """Whether it counts as one source, as an interleave does with all of its datasets."""
        return self.is_interleave or not self.inputs

    @property
    def is_stream(self) -> bool:
        """Whether records enter a lane's `IterDataset`s here."""
        return self.row is table.READER or (self.is_leaf and not self.is_indexed)

    @property
    def is_opaque(self) -> bool:
        """Whether it reads other stages, and has no node that says which elements it takes."""
        return bool(self.inputs) and not self.is_indexed and self.row.node == "opaque.of_stage"

    @property
    def role(self) -> str:
        """What the name of its skips ends in."""
        is_window = self.kind == "WindowShuffleIterDataset"
        return "" if self.is_stream else " window" if is_window else " stage"

    @functools.cached_property
    def branches(self) -> dict[str, "Stage"]:
        """The inputs of an `IterDataset.mix`, by their keys or their numbers."""
        if self.kind != "MixedIterDataset":
            return {}
        given, inputs = self.node._parents_structure, {id(one.node): one for one in self.inputs}
        pairs = given.items() if isinstance(given, Mapping) else enumerate(given)
        found = {str(key): inputs[id(node)] for key, node in pairs if id(node) in inputs}
        return found if len(found) == len(self.inputs) else {}

    @property
    def branch_names(self) -> list[str]:
        """The keys of `branches` in the order of the inputs, in which grain tries them."""
        keys = sorted(self.node._parents_structure) if self.names_its_branches else self.branches
        return list(map(str, keys))

    @property
    def first_sources(self) -> list[int]:
        """For each input, how many sources those before it read."""
        counts = (sum(s.is_leaf for s in one.below(sliced_only=True)) for one in self.inputs[:-1])
        return list(itertools.accumulate(counts, initial=0))

    @property
    def names_its_branches(self) -> bool:
        return bool(self.branches) and isinstance(self.node._parents_structure, Mapping)

    def file_of(self, key: int) -> tuple[str, int] | None:
        """The path and the row of a record of an ArrayRecord source."""
        if not isinstance(self.reader, grain.sources.ArrayRecordDataSource):
            return None
        number, row = self.reader._reader_idx_and_position(key)
        return str(self.reader._read_instructions[number].filename), row

    @property
    def records_of_files(self) -> list[int]:
        """The count of records in each file of an ArrayRecord source."""
        is_records = isinstance(self.reader, grain.sources.ArrayRecordDataSource)
        return [one.num_records for one in self.reader._read_instructions] if is_records else []

    def can_read_beside(self, key: int) -> bool:
        """Whether the first or the last record of that record's file can be read."""
        number, _ = self.reader._reader_idx_and_position(key)
        stop = self.reader._prefix_sums[number]
        first = stop - self.reader._read_instructions[number].num_records
        return self._can_read({first, stop - 1} - {key})

    def can_read_another_file(self, key: int) -> bool:
        """Whether the last record of one of a few other files of that source can be read."""
        (number, _), stops = self.reader._reader_idx_and_position(key), self.reader._prefix_sums
        others = [stop - 1 for other, stop in enumerate(stops) if other != number]
        return self._can_read(others[:: len(others) // _FILES_SAMPLED + 1])

    def _can_read(self, keys: Iterable[int]) -> bool:
        for key in keys:
            with contextlib.suppress(Exception):
                self.reader[key]
                return True
        return False

    @property
    def function(self) -> Any:
        return getattr(self.node, self.row.function)

    @property
    def seed(self) -> Any:
        return self.node._seed

    def as_interleave(self) -> Any:
        """The stage's dataset; or for several Parquet files, grain's interleave of them."""
        if self.is_interleave:
            return self.node
        x, options = grain.experimental, self.node._read_kwargs
        tables = [x.ParquetIterDataset(path, **options) for path in self.paths]
        return x.InterleaveIterDataset(tables, cycle_length=g.parquet_dataset._CYCLE_LENGTH)

    @property
    def read_options(self) -> Any:
        """The read options of a `to_iter_dataset`; otherwise None."""
        return vars(self.node).get("_read_options")

    @property
    def threads(self) -> int:
        return g.thread_count(self.read_options) if self.read_options else 0

    @property
    def batching(self) -> tuple[int, bool]:
        """The size of its batches, and whether it drops a short last one."""
        return int(self.node._batch_size), self.node._drop_remainder

    @property
    def paths(self) -> Any:
        """The path or the paths that one of grain's own sources reads; otherwise None."""
        own = vars(self.reader) if isinstance(self.reader, _FILE_READERS) else {}
        return own.get("_paths", own.get("_path"))

    @property
    def contents(self) -> Any:
        """The datasets of an interleave, or the rows of an `HFIterDataset`."""
        return self.node._datasets if self.is_interleave else self.node._hf_ds

    @contents.setter
    def contents(self, value: Any) -> None:
        setattr(self.node, "_datasets" if self.is_interleave else "_hf_ds", value)


class SourceUse(NamedTuple):
    """A source, the branch of the mixtures that it lies in, and the stream that reads it there."""

    leaf: Stage
    branch: str
    stream: Stage


class Source(NamedTuple):
    """Something that is read by key. `kind` is what is clear of it without reading a record."""

    reader: Any
    kind: Literal["indexed", "streams", "unknown"]

    @property
    def name(self) -> str:
        return type(self.reader).__name__


def offers_position(source: Any) -> bool:
    """Whether a source has `state_dict` and `load_state_dict`, or is MaxText's `HFDataSource`."""
    methods = (getattr(source, name, None) for name in ("state_dict", "load_state_dict"))
    return hugging_face.is_maxtexts(source) or all(map(callable, methods))


def sources_of(stage: Stage) -> list[Source]:
    found = {id(s.reader): s.reader for s in stage.below() if s.is_indexed and not s.inputs}
    return [Source(reader, _kind_of(reader)) for reader in found.values()]


def _kind_of(reader: Any) -> Literal["indexed", "streams", "unknown"]:
    if type(reader) in _INDEXED_TYPES:
        return "indexed"
    records = length(reader)
    is_stream = records is None or records >= _PLACEHOLDER_LENGTH or offers_position(reader)
    return "streams" if is_stream else "unknown"


def is_endless(length: int) -> bool:
    """Slicing and batching shorten the length that stands for "no end"."""
    return length >= sys.maxsize >> 24


def length(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, OverflowError, NotImplementedError):
        return None


class Plan:
    """The stages of one pipeline, and what is known of them before it runs.

    Attributes:
        stages: Each stage once, after its inputs. `top` is the last of them.
        own: The same without the datasets of interleaves, which have plans of their own in a lane.
        leaves: Its sources, in the order of their numbers.
    """

    def __init__(self, root: Any) -> None:
        found: dict[int, Stage] = {}

        def visit(node: Any) -> Stage:
            if id(node) not in found:
                inputs = list(map(visit, _inputs(node)))
                found[id(node)] = Stage(node, inputs)
            return found[id(node)]

        self.top = visit(root)
        self.stages = list(found.values())
        self.makes_datasets = any(stage.makes_datasets for stage in self.stages)
        self.own = list(dict.fromkeys(self.top.below(sliced_only=True)))
        self.leaves = leaves = [one for one in self.top.below(sliced_only=True) if one.is_leaf]
        self._numbers: dict[int, int] = {}
        for number, leaf in enumerate(leaves if len(leaves) > 1 else ()):
            self._numbers.setdefault(id(leaf.node), number)
            # Slicing in sequence puts a new dataset around the source itself.
            self._numbers.setdefault(id(leaf.reader), number)

    def __reduce__(self) -> tuple[Any, ...]:
        # Rows and sources are told apart by identity, which a copy loses.
        return Plan, (self.top.node,)

    def number_of(self, leaf: Stage) -> int | None:
        """A source's number, if the pipeline has several."""
        return self._numbers.get(id(leaf.node), self._numbers.get(id(leaf.reader)))

    @functools.cached_property
    def branch_of(self) -> dict[Stage, tuple[str, ...]]:
        """For each stage, the branch that it lies in of each mixture above it."""
        found: dict[Stage, tuple[str, ...]] = {self.top: ()}
        for stage in reversed(self.stages):
            keys = {one: (key,) for key, one in stage.branches.items()}
            for one in stage.inputs:
                found.setdefault(one, found[stage] + keys.get(one, ()))
        return found

    @functools.cached_property
    def alike(self) -> dict[tuple[tuple[str, ...], str], list[Stage]]:
        """The stages of each branch that have each role."""
        found = collections.defaultdict(list)
        for stage in (stage for stage in self.own if not stage.is_indexed):
            found[self.branch_of[stage], stage.role].append(stage)
        return found

    @functools.cached_property
    def given_names(self) -> dict[Stage, str]:
        """The names of the sources that lie in a named mixture."""
        mixtures = (stage for stage in self.own if stage.names_its_branches)
        named = {one for stage in mixtures for one in stage.below(sliced_only=True) if one.is_leaf}
        return _distinct({s: "/".join(self.branch_of[s]) for s in self.leaves if s in named})

    @functools.cached_property
    def names(self) -> dict[Stage, str]:
        """Each source's name: its key in a named mixture, or else its class."""
        given = self.given_names
        return _distinct({s: given.get(s, type(s.reader).__name__) for s in self.leaves})

    @functools.cached_property
    def uses(self) -> list["SourceUse"]:
        """Where each of `leaves` is read. A dataset that two branches share has two uses."""

        def walk(stage: Stage, branch: tuple[str, ...], stream: Stage) -> Iterator[SourceUse]:
            stream = stage if stage.is_stream else stream
            if stage.is_leaf:
                yield SourceUse(stage, "/".join(branch), stream)
                return
            names = stage.branch_names
            for number, one in enumerate(stage.inputs):
                yield from walk(one, (*branch, *names[number : number + 1]), stream)

        return list(walk(self.top, (), self.top))

    @functools.cached_property
    def source_names(self) -> list[str]:
        """The names in the order of `leaves`. Branches that share a source each name it."""
        counts = collections.Counter(self.leaves)
        names = (
            branch if counts[leaf] > 1 and leaf in self.given_names else self.names[leaf]
            for leaf, branch, _ in self.uses
        )
        return list(_distinct(dict(enumerate(names))).values())

    def copy(self) -> "Plan":
        """A plan whose `IterDataset`s may be changed without changing this one's."""
        copies: dict[int, Any] = {}
        for stage in (stage for stage in self.own if not stage.is_indexed):
            if stage.kind or stage.inputs:
                copied = copy.copy(stage.node)
                replace_inputs(copied, copies)
            else:  # the user's own, which may keep count in its attributes
                copied = object.__new__(type(stage.node))
                copied.__dict__ = vars(stage.node)
            copies[id(stage.node)] = copied
        return Plan(copies[id(self.top.node)])

    @functools.cached_property
    def sources(self) -> list[Source]:
        return sources_of(self.top)

    @property
    def seems_to_stream(self) -> bool:
        return any(source.kind == "streams" for source in self.sources)

    @property
    def keyless(self) -> list[Any]:
        """The sources, and the user's stages above them, that never look at their key."""
        return [s.reader for s in self.stages if s.is_indexed and ignores_key(s.reader)]

    @property
    def holds_records_back(self) -> bool:
        """Whether a legacy operation may buffer records, which grain's state leaves out."""
        return any(stage.is_operation and not stage.row.restores for stage in self.stages)

    @property
    def unknown_stages(self) -> list[Any]:
        """The `IterDataset`s that only a trial can vouch for."""
        return [
            stage.node
            for stage in self.stages
            if not (stage.is_indexed or stage.is_operation)
            and (not stage.row.restores or (stage.is_hugging_face and not _streams_files(stage)))
        ]

    @functools.cached_property
    def with_samples(self) -> list["Plan"]:
        """This plan, and those of a few datasets that its interleaves make. That runs user code."""
        found = [self]
        for stage in (stage for stage in self.stages if stage.makes_datasets):
            made, errors = [], []
            for number in spread(range(len(stage.contents)), _DATASETS_SAMPLED):
                try:
                    made.append(stage.contents[number])
                except Exception as error:  # a broken file may yet be skipped
                    errors.append(error)
            if errors and not made:
                raise errors[0]
            found += [plan for one in made if one is not None for plan in Plan(one).with_samples]
        return found

    @property
    def why_not_restorable(self) -> str:
        for source in self.keyless:
            return f"{type(source).__name__} ignores its key, so grain's state starts it again."
        if any(map(_streams_files, self.stages)):
            return "The state that a Hugging Face stream keeps itself leaves out its buffers."
        return ""

    @property
    def why_not_skippable(self) -> str:
        """Why a failure cannot be pinned on one record."""
        for stage in self.stages:
            if stage.is_operation and not stage.row.keeps_order:
                return (
                    f"the operation {stage.name} may hold records back; catch the error in your "
                    "own code instead"
                )
            if stage.kind == "ZipIterDataset":
                return (
                    "a ZipIterDataset would pair all later records wrongly if one were dropped; "
                    "zip MapDatasets instead"
                )
            if stage.row is table.READER and (reason := _why_not_one_record(stage)):
                return reason
            if stage.is_indexed or stage.is_stream:
                continue
            for one in (one for one in stage.inputs if one.is_indexed):
                return f"{one.name} is iterated without to_iter_dataset(); call that first"
        return ""


def replace_inputs(node: Any, copies: dict[int, Any]) -> None:
    """Swap inputs for copies in every attribute: a user's stage may keep its parent anywhere."""
    for name, value in vars(node).items():
        if type(value) in (list, tuple) and any(id(item) in copies for item in value):
            value = type(value)(copies.get(id(item), item) for item in value)
        elif type(value) is dict and any(id(item) in copies for item in value.values()):
            value = {key: copies.get(id(item), item) for key, item in value.items()}
        vars(node)[name] = copies.get(id(value), value)


def _distinct(names: dict[_Key, str]) -> dict[_Key, str]:
    uses = collections.Counter(names.values())
    numbers = {name: itertools.count() for name in uses}
    return {s: f"{n}/{next(numbers[n])}" if uses[n] > 1 else n for s, n in names.items()}


def _inputs(node: Any) -> list[Any]:
    found = list(getattr(node, "_parents", ()))
    if isinstance(node, g.interleave.InterleaveIterDataset):
        if isinstance(node._datasets, list | tuple):
            found += node._datasets
    elif isinstance(node, g.source.SourceMapDataset) and isinstance(node._source, grain.MapDataset):
        found.append(node._source)
    return found


def _streams_files(stage: Stage) -> bool:
    return stage.is_hugging_face and hugging_face.is_dataset(stage.contents)


def _why_not_one_record(stage: Stage) -> str:
    gives = {table.ROWS.get(cls.__name__, stage.row).gives for cls in type(stage.node).__mro__}
    if "batches" in gives:
        return (
            "batch() comes before to_iter_dataset(), so an index stands for several records; "
            "write .to_iter_dataset().batch(...)"
        )
    if "more" in gives:
        return (
            "a flat map comes before to_iter_dataset(), so a record has several indices; "
            "use FlatMapIterDataset after it"
        )
    # Whatever a sampler is given counts as its records.
    below = () if stage.row.keys == "sample" else stage.inputs
    return next(filter(None, map(_why_not_one_record, below)), "")
