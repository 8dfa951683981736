"""Follows the stages of a Hugging Face `IterableDataset`, to give each item an address.

The stages run their own code, on shallow copies whose inputs are watched. A stage that is entered
at an address yields that item first, and then what it yielded after it before. An address names a
moment at which the stage held nothing back, the addresses of its inputs at that moment, and how
many items to drop. The state that `datasets` keeps is not used for this: it leaves out buffers.

A *trail* is a digest of what the filters and batched maps have kept so far, or 0 without any. It
has each answer of a filter, but of a batched map only the count of rows.

An item is a key with a row or with an Arrow table, as the stage above asks.
"""

import collections
import copy
import functools
import inspect
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from resilient_loader.core.adapter import CutShort
from resilient_loader.pipelines.plan.hugging_face import inputs, may_move_rows, walk
from resilient_loader.pipelines.sources.places import Mismatch, Progress, Unsupported

# The kind of stage, the items to drop, its own state, and its inputs' addresses; None is the start.
Address = Any
Items = Iterator[Any]

_MANY_ROWS = 10_000
_VERSIONS = re.compile(r"5\.[1-9]")  # 5.0 shuffles in another way.


class Pass:
    """One pass over a dataset from an address. The dataset's own `__iter__` runs on this."""

    def __init__(self, dataset: Any, entry: Address = None, progress: Progress | None = None):
        self._dataset, self._entry, self._progress = dataset, entry, progress or Progress()
        self._follower: Follower | None = None
        self._ended = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def __iter__(self) -> Items:
        if getattr(self._formatting, "format_type", None) == "numpy" and _has_tables(self._dataset):
            format_row = _numpy_rows(self.features)
            for _, table in self._prepare_ex_iterable_for_iteration()._iter_arrow():
                yield format_row(table)
        else:
            yield from type(self._dataset).__iter__(self)
        self._ended = True

    def address(self) -> Address:
        """The address of the row that was yielded last, as a JSON value."""
        if self._ended:
            raise EOFError("the dataset has ended")
        address = self._follower and self._follower.address()
        return json.loads(json.dumps(address, default=lambda array: array.tolist()))

    def trail(self) -> int:
        return self._follower.trail() if self._follower else 0

    def _prepare_ex_iterable_for_iteration(self) -> "Watched":
        stage = self._dataset._prepare_ex_iterable_for_iteration()

        def read(tables: bool) -> Items:
            self._follower = follow(stage, tables, self._entry, self._progress)
            return self._follower.items()

        return Watched(stage, read)


def _has_tables(dataset: Any) -> bool:
    return bool(dataset._ex_iterable.iter_arrow)


def _numpy_rows(features: Any) -> Callable[[Any], Any]:
    """The formatter of `datasets`, without the progress bar that it makes for every row."""
    formatter = sys.modules["datasets.formatting"].get_formatter("numpy", features=features)

    def tensorize(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: tensorize(inner) for name, inner in value.items()}
        return formatter._recursive_tensorize(value)

    formatter.recursive_tensorize = tensorize
    return formatter.format_row  # type: ignore[no-any-return]


class Watched:
    """Stands in for a stage as the input of another, and calls `read(tables)` to iterate."""

    def __init__(self, stage: Any, read: Callable[[bool], Items]) -> None:
        self._stage, self._read = stage, read

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def __iter__(self) -> Items:
        return self._read(False)

    def _iter_arrow(self) -> Items:
        return self._read(True)

    @property
    def iter_arrow(self) -> Callable[[], Items] | None:
        return self._iter_arrow if self._stage.iter_arrow else None


class Follower:
    """One pass over one stage. `address` is that of the item that `items` yielded last."""

    def __init__(self, stage: Any, tables: bool, entry: Address, progress: Progress) -> None:
        self.stage, self.tables, self.progress = copy.copy(stage), tables, progress
        self.state = stage._state_dict
        self.kind = _STAGES[type(stage).__name__][0]
        parts: Address = entry or (self.kind, 0, None, None)
        kind, self.drop, self.own, self.entry = parts
        if kind != self.kind:
            raise Mismatch(f"The bookmark has the stage {kind!r} where there is {self.kind!r}.")
        self.entered = entry is not None
        self.input: Any = None

    def address(self) -> Address:
        raise NotImplementedError

    def trail(self) -> int:
        return self.input.trail() if self.input else 0

    def run(self) -> Items:
        raise NotImplementedError

    def items(self) -> Items:
        items = self.run()
        for _ in range(self.drop):
            if next(items, None) is None:
                raise CutShort("The dataset ended before the position.")
            self.progress()
        return items

    def own_items(self) -> Items:
        items: Items = self.stage._iter_arrow() if self.tables else iter(self.stage)
        return items

    def watch(self, read: Callable[[Any, bool], Items]) -> None:
        """Have the stage get its items from `read(input, tables)`."""
        watched = [Watched(one, functools.partial(read, one)) for one in inputs(self.stage)]
        if hasattr(self.stage, "ex_iterables"):
            self.stage.ex_iterables = watched
        else:
            (self.stage.ex_iterable,) = watched

    def open(self, stage: Any, tables: bool) -> "Follower":
        """Follow an input. Only the first pass over one starts in the middle."""
        entry, self.entry = self.entry, None
        self.input = found = follow(stage, tables, entry, self.progress)
        return found


class _Files(Follower):
    """Reads files or runs a generator. Its own state is a shard and a row."""

    def run(self) -> Items:
        if not self.entered:
            return self._tables() if self.tables else self.own_items()
        return self._entered()

    def _entered(self) -> Items:
        self.state["shard_idx"], self.state["shard_example_idx"] = self.own
        if (rows := self.own[1]) >= _MANY_ROWS and self.stage.num_shards == 1:
            self.progress.tell(
                f"It fast-forwards a Hugging Face stream alone, by {rows:,} rows, which grows with "
                "the step. The stream has one shard; give it more files, or lists in gen_kwargs."
            )
        for name in vars(self.stage).keys() & {"generate_tables_fn", "generate_examples_fn"}:
            setattr(self.stage, name, functools.partial(self._noisily, getattr(self.stage, name)))
        items = self._tables() if self.tables else self.own_items()
        first = next(items, None)
        if first is None or self.address()[2] != tuple(self.own):
            raise CutShort(f"Shard {self.own[0]} of the dataset no longer has row {self.own[1]}.")
        yield first
        yield from items

    def _noisily(self, generate: Callable[..., Items], **arguments: Any) -> Items:
        """The shard is read from its start, which takes long if it is large."""
        for item in generate(**arguments):
            self.progress()
            yield item

    def _tables(self) -> Items:
        for item in self.own_items():
            if rows := len(item[1]):
                self._start, self._empty = self._before(rows), 0
            else:  # No row names an empty table.
                self._empty += 1
            yield item

    def _before(self, rows: int) -> tuple[int, int]:
        return self.state["shard_idx"], self.state["shard_example_idx"] - rows

    def address(self) -> Address:
        if self.tables:
            return self.kind, self._empty, self._start, None
        return self.kind, 0, self._before(1), None


class _Counting(Follower):
    """Keeps one count at most, and holds nothing back but within a group of rows.

    Its own state is that count, paired with its part of the trail if it has one.
    """

    def run(self) -> Items:
        self._count, self._kept = _COUNTS.get(self.kind), 0
        if self.entered and self._count:
            own = self.own if type(self.own) is list else (self.own, 0)
            self.state[self._count], self._kept = own
        self._trails: list[int] = []
        self._moves_rows = may_move_rows(self.stage)
        if self._moves_rows:
            self.stage.function = functools.partial(self._noting, self.stage.function)
        self.watch(self._read)
        for item in self.own_items():
            self._made += 1
            yield item

    def _read(self, stage: Any, tables: bool) -> Items:
        if earlier := super().trail():  # of the input that has ended
            self._kept = hash((self._kept, earlier))
        source = self.open(stage, tables)
        state, count, size = self.state, self._count, self._group_size(tables)
        self._grouped, left = size != 1, 0
        for item in source.items():
            if not left:
                left, self._made, self._given = size, 0, list[int]()
                if count:
                    self.own = [state[count], self._kept] if self._kept else state[count]
                if size != 1:
                    self._first = source.address()
            left -= 1
            if self._moves_rows:
                self._given += [source.trail()] * (len(item[1]) if tables else 1)
            yield item

    def _noting(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        """Work out a trail for each row of a group. None depends on the rows that follow it."""
        result, given = function(*arguments, **named), self._given
        is_dict = isinstance(result, Mapping)
        if name := getattr(self.stage, "mask_column_name", ""):
            mask = result[name] if self.stage.batched or not is_dict else [result[name]]
            answers = mask.to_pylist() if hasattr(mask, "to_pylist") else mask
            self._trails = []
            for trail, passes in zip(given, map(bool, answers), strict=False):
                self._kept = hash((self._kept, passes))
                if passes:
                    self._trails.append(hash((self._kept, trail)))
        elif (rows := len(next(iter(result.values()), ()) if is_dict else result)) == len(given):
            self._trails = [hash((self._kept, trail)) for trail in given]
        else:  # nothing says which rows were made from which
            self._kept = hash((self._kept, len(given), rows))
            self._trails = [hash((self._kept, *given[-1:], row)) for row in range(rows)]
        return result

    def trail(self) -> int:
        if self._trails:
            return self._trails[-1 if self.tables else self._made - 1]
        return hash((self._kept, super().trail())) if self._kept else super().trail()

    def _group_size(self, tables: bool) -> int:
        """How many items of the input it takes at once; -1 for all."""
        stage = self.stage
        if self.kind == "rebatch":
            return -1
        if not tables and self.kind == "step":
            return int(stage.step)
        if not tables and self.kind == "map" and stage.batched:
            return max(stage.batch_size or 0, 0) or -1
        return 1

    def address(self) -> Address:
        first = self._first if self._grouped else self.input.address()
        return self.kind, self._made - 1, self.own, first


class _Rebatch(Follower):
    """Cuts tables anew. Its own state is the row of an input table at which an item starts."""

    _next: tuple[int, Address]

    def run(self) -> Items:
        self._held = 0
        self.watch(self._read)
        for item in self.own_items():
            self._start = self._next
            self._held -= len(item[1])
            self._next = self._last_rows - self._held, self._last
            yield item

    def _read(self, stage: Any, tables: bool) -> Items:
        source, cut = self.open(stage, tables), self.own or 0
        for key, value in source.items():
            self._last, self._last_rows = source.address(), len(value) if tables else 1
            if not self._held:
                self._next = cut, self._last
            self._held += self._last_rows - cut
            yield key, value.slice(cut) if cut else value
            cut = 0

    def address(self) -> Address:
        return self.kind, 0, *self._start


class _Shuffled(Follower):
    """Fills a buffer, permutes it, yields all but half a buffer, and fills it again.

    The permutations do not depend on the rows. So it can start at the round in which the oldest
    row of the buffer was read, with placeholders for what was kept then: by now they have all left.
    Its own state is the number of rows kept and the generator's state, as that round began.
    """

    def run(self) -> Items:
        self._random = copy.deepcopy(self.stage.generator)
        kept = 0
        if self.entered:
            kept, self._random.bit_generator.state = self.own
        self.stage.generator = _Generator(self._permutation)
        self._read_in = np.zeros(kept, np.int64)  # The round of each row that is kept.
        self._rounds: collections.deque[tuple[int, int, Any, Address]] = collections.deque()
        self._round = self._made = 0
        self._fresh = True
        self.watch(self._read)
        for item in self.own_items():
            self._made += 1
            yield item

    def _read(self, stage: Any, tables: bool) -> Items:
        source = self.open(stage, tables)
        for item in source.items():
            if self._fresh:
                self._fresh, kept = False, len(self._read_in)
                own = kept, self._random.bit_generator.state
                self._rounds.append((self._round, self._made, own, source.address()))
                if kept and not self._round:
                    yield from _placeholders(item, kept, tables)
                self.progress()
            yield item

    def _permutation(self, rows: int) -> Any:
        order = self._random.permutation(rows)
        read_in = np.full(rows, self._round)
        read_in[: len(self._read_in)] = self._read_in
        oldest = read_in.min()
        while self._rounds[0][0] < oldest:
            self._rounds.popleft()
        self._read_in = read_in[order[rows - self.stage.buffer_size // 2 :]]
        self._round, self._fresh = self._round + 1, True
        return order

    def address(self) -> Address:
        _, made, own, source = self._rounds[0]
        return self.kind, self._made - made - 1, own, source


class _Generator:
    """All that a shuffle asks of its random generator."""

    def __init__(self, permutation: Callable[[int], Any]) -> None:
        self.permutation = permutation

    def __deepcopy__(self, memo: Any) -> "_Generator":
        return self


def _placeholders(like: Any, rows: int, tables: bool) -> list[Any]:
    if not tables:
        return [like] * rows
    pyarrow = sys.modules["pyarrow"]
    return [(like[0], like[1].take(pyarrow.nulls(rows, pyarrow.int64())))]


class _Turns(Follower):
    """Follows an interleave. That reads its inputs ahead, so items carry their addresses."""

    def run(self) -> Items:
        state, stages = self.state, self.stage.ex_iterables
        names = sorted(state.keys() - {"type", "previous_states"})
        self._entries = list(self.entry or [None] * len(stages))
        if len(self._entries) != len(stages):
            raise Mismatch("The bookmark interleaves another number of datasets or files.")
        state.update(copy.deepcopy(self.own or {}))
        self._trails = state.pop("trails", [0] * len(stages))
        self._passes = [0] * len(stages)
        self.stage.ex_iterables = [
            Watched(stage, functools.partial(self._begin, i, stage))
            for i, stage in enumerate(stages)
        ]
        following = list(self._entries)
        items = self.own_items()
        while True:
            self._own = {name: state[name] for name in names}
            self._own["is_exhausted"] = list(state["is_exhausted"])
            if any(self._trails):
                self._own["trails"] = self._trails[:]
            self._following = tuple(following)
            if (tagged := next(items, None)) is None:
                return
            item, i, number, (kind, drop, own, source), self._trails[i] = tagged
            # An input that has run out is started again before its last item is passed on.
            following[i] = (kind, drop + 1, own, source) if number == self._passes[i] else None
            yield item

    def _begin(self, i: int, stage: Any, tables: bool) -> Items:
        entry, self._entries[i] = self._entries[i], None
        self._passes[i] += 1
        once = self.stage.stopping_strategy == "all_exhausted_without_replacement"
        if once and self.state["is_exhausted"][i]:
            return iter(())
        return self._tagged(i, self._passes[i], follow(stage, tables, entry, self.progress))

    def _tagged(self, i: int, number: int, source: Follower) -> Items:
        for item in source.items():
            yield item, i, number, source.address(), source.trail()

    def trail(self) -> int:
        return hash(tuple(self._trails)) if any(self._trails) else 0

    def address(self) -> Address:
        return self.kind, 0, self._own, self._following


_STAGES: dict[str, tuple[str, type[Follower]]] = {
    "ArrowExamplesIterable": ("tables", _Files),
    "BufferShuffledExamplesIterable": ("shuffle", _Shuffled),
    "CyclingMultiSourcesExamplesIterable": ("cycle", _Turns),
    "ExamplesIterable": ("rows", _Files),
    "FilteredExamplesIterable": ("map", _Counting),
    "FormattedExamplesIterable": ("format", _Counting),
    "MappedExamplesIterable": ("map", _Counting),
    "RandomlyCyclingMultiSourcesExamplesIterable": ("draw", _Turns),
    "RebatchedArrowExamplesIterable": ("rebatch", _Rebatch),
    "RepeatExamplesIterable": ("repeat", _Counting),
    "SelectColumnsIterable": ("select", _Counting),
    "SkipExamplesIterable": ("skip", _Counting),
    "StepExamplesIterable": ("step", _Counting),
    "TakeExamplesIterable": ("take", _Counting),
    "VerticallyConcatenatedMultiSourcesExamplesIterable": ("concatenate", _Counting),
}
_COUNTS = {
    "concatenate": "ex_iterable_idx",
    "map": "previous_state_example_idx",
    "repeat": "repeat_index",
    "skip": "skipped",
    "step": "stepped",
    "take": "taken",
}
_INTERLEAVED_SHARDS = "InterleavedShardsExamplesIterable"


def follow(stage: Any, tables: bool, entry: Address, progress: Progress) -> Follower:
    """Begin a pass over a stage whose state has just been reset, at `entry`."""
    name = type(stage).__name__
    if name == _INTERLEAVED_SHARDS:
        return follow(stage._interleaved, tables, entry, progress)
    follower = _STAGES[name][1]
    if follower is _Rebatch and not tables:
        return follow(stage.ex_iterable, tables, entry, progress)
    if follower is _Rebatch and (stage.batch_size or 0) <= 0:
        follower = _Counting
    return follower(stage, tables, entry, progress)


def stages_of(dataset: Any) -> list[Any]:
    """The stages of a dataset. Raises `Unsupported` unless every one can be followed."""
    if not (stages := walk(dataset)):
        raise Unsupported(f"{type(dataset).__name__} is not a Hugging Face IterableDataset.")
    if not _VERSIONS.match(version := sys.modules["datasets"].__version__):
        raise Unsupported(f"Bookmarks need datasets>=5.1,<6, and this is {version}.")
    if dataset._starting_state_dict:
        raise Unsupported("The Hugging Face dataset was given a state by load_state_dict.")
    for stage in stages:
        name = type(stage).__name__
        known = name in _STAGES or name == _INTERLEAVED_SHARDS
        if not known or type(stage).__module__ != "datasets.iterable_dataset":
            raise Unsupported(f"The Hugging Face stage {name} is not known.")
        if inspect.iscoroutinefunction(getattr(stage, "function", None)):
            raise Unsupported("A Hugging Face map or filter has an async function.")
        if getattr(stage, "is_batch_accumulate_arrow_table_function", False):
            raise Unsupported("A Hugging Face batch by column holds rows back.")
    return stages
