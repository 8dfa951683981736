"""Compiles a `MapDataset` into two steps: finding records, many at once, and reading one.

Finding is arithmetic and runs no user code. Reading does, one record at a time, so that an
exception arrives at its own record. The function `_x` is the node "x" of the table of stages.
"""

import bisect
import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from grain._src.python import data_sources, record, samplers
from grain._src.python.dataset.transformations import batch, mix

from resilient_loader.core.reading import note_row
from resilient_loader.pipelines.fast.batching import deferred_batch
from resilient_loader.pipelines.fast.generators import KeyedGenerators, Resettable
from resilient_loader.pipelines.fast.shuffle import Shuffle
from resilient_loader.pipelines.plan.table import row_of

Ticket = Any
Indices = Sequence[int]  # A `range` stays one for as long as it can, which costs nothing.
IndexMap = Callable[[Indices], Indices]


@dataclasses.dataclass(frozen=True)
class CompiledDataset:
    """A `MapDataset`, such that `read(locate([i])[0])` is its element `i`.

    Attributes:
        locate: Gives a ticket for each index: all that is needed to read that element.
        read: Gives a ticket's element. It may be called on any thread.
        read_deferred: Like `read`, with `Stack` leaves, if the last thing done is default batching.
        width: About how many records make one element.
    """

    locate: Callable[[Indices], Sequence[Ticket]]
    read: Callable[[Ticket], Any]
    read_deferred: Callable[[Ticket], Any] | None = None
    width: int = 1


def compile_dataset(node: Any) -> CompiledDataset:
    """The chain of a `MapDataset`. A function that returns None leaves the stage to grain."""
    compile_ = globals().get(f"_{row_of(node).node}")
    return (compile_ and compile_(node)) or through_grain(node)


def through_grain(node: Any) -> CompiledDataset:
    return CompiledDataset(_unchanged, functools.partial(operator.getitem, node))


def compile_sampled(node: Any, lane: slice) -> CompiledDataset | None:
    """The chain of a slice of a `_SamplerMapDataset`, giving bare data instead of `Record`s."""
    if not _is_standard(node._sampler):
        return None
    data = _reindexed(compile_dataset(node._parent), _sampler_keys(node))
    return _reindexed(data, _slice_indices(node.slice(lane)))


def sampler_index(node: Any, index: int) -> int:
    """The index that a `_SamplerMapDataset` asks its sampler for."""
    shard = node._shard_options
    return int(index * shard.shard_count + shard.shard_index)


def _source(node: Any) -> CompiledDataset:
    data = node._source

    def wrap(indices: Indices) -> Indices:
        try:
            length = len(data)
        except TypeError:  # A DataLoader's source needs no length.
            return indices
        return [index % length for index in indices]

    is_array_record = type(data) is data_sources.ArrayRecordDataSource
    return _reindexed(_array_records(data) if is_array_record else compile_dataset(data), wrap)


def _array_records(source: Any) -> CompiledDataset:
    """Asks an open file directly. A range of one row is the quickest way to ask."""
    own, files = type(source).__getitem__, getattr(source, "_readers", None)
    if type(files) is not list:
        return through_grain(source)
    own, stops = getattr(own, "guards", own), source._prefix_sums
    shifts = [part.end - stop for part, stop in zip(source._read_instructions, stops, strict=True)]

    def read(key: int) -> Any:
        number = bisect.bisect_right(stops, key)
        if type(source).__getitem__ is own:  # it is not while it is timed or sampled
            try:
                row = key + shifts[number]
                return files[number].read(row, row + 1)[0]
            except Exception:
                pass  # The source opens the file, or raises its own error.
        return source[key]

    return CompiledDataset(_unchanged, read)


def _numbers(node: Any) -> CompiledDataset:
    start, length, step = node.start, len(node), node.step
    plain = type(start) is type(step) is int and (start, step) == (0, 1)

    def values(indices: Indices) -> Indices:
        offsets = [index % length for index in indices]
        return offsets if plain else [start + offset * step for offset in offsets]

    return CompiledDataset(values, _unchanged)


def _mixed(node: Any) -> CompiledDataset | None:
    if type(selection := node._selection_map) not in _SELECTIONS:
        return None
    parents = list(map(compile_dataset, node.parents))

    def locate(indices: Indices) -> list[Ticket]:
        choices = [selection[index] for index in indices]
        wanted: dict[int, list[int]] = {}
        for number, index in choices:
            wanted.setdefault(number, []).append(index)
        found = {number: iter(parents[number].locate(own)) for number, own in wanted.items()}
        return [(number, next(found[number])) for number, _ in choices]

    def read(ticket: Ticket) -> Any:
        try:
            return parents[ticket[0]].read(ticket[1])
        except Exception as error:
            error.add_note(f"It was raised in dataset {ticket[0]} of a mix.")
            raise

    return CompiledDataset(locate, read, width=max(parent.width for parent in parents))


# Stages that only choose which element is read.


def _reindexed(parent: CompiledDataset, index_map: IndexMap) -> CompiledDataset:
    return dataclasses.replace(parent, locate=lambda indices: parent.locate(index_map(indices)))


def _slice_indices(node: Any) -> IndexMap:
    start, step, length = node._start, node._step, len(node)
    epoch = 0 if getattr(node, "_wrap_around", False) else node._parent_length

    def sliced(indices: Indices) -> Indices:
        if type(indices) is range and max(indices[0], indices[-1]) < length:
            return _scaled(indices, step, start)
        return [start + i % length * step + i // length * epoch for i in indices]

    return sliced


def _scaled(indices: Indices, factor: int, offset: int) -> Indices:
    if type(indices) is range:
        start, stop = indices.start * factor + offset, indices.stop * factor + offset
        return range(start, stop, indices.step * factor)
    return [index * factor + offset for index in indices]


def _unchanged(value: Any) -> Any:
    return value


def _passed(node: Any) -> CompiledDataset:
    return compile_dataset(node._parent)


def _sliced(node: Any) -> CompiledDataset:
    return _reindexed(_passed(node), _slice_indices(node))


def _shuffled(node: Any) -> CompiledDataset:
    return _reindexed(_passed(node), Shuffle(len(node), node._seed))


def _sharded(node: Any) -> CompiledDataset:
    start, length, epoch = node._start, len(node), len(node._parent)
    return _reindexed(
        _passed(node), lambda ids: [start + i % length + i // length * epoch for i in ids]
    )


def _repeated(node: Any) -> CompiledDataset:
    if node._reseed_each_epoch:
        return _passed(node)
    length = node._parent_length
    return _reindexed(_passed(node), lambda indices: [i % length for i in indices])


_SELECTIONS = (mix.SelectionWithProportionsMap, mix._ConcatSelectionMap)


# Stages that change elements. None stands for an element that was filtered out.


def _with_read(parent: CompiledDataset, read: Callable[[Ticket], Any]) -> CompiledDataset:
    return dataclasses.replace(parent, read=read, read_deferred=None)


def _with_index(parent: CompiledDataset, read: Callable[[Ticket], Any]) -> CompiledDataset:
    """A chain whose tickets are pairs of an index and the parent's ticket."""
    return CompiledDataset(
        lambda indices: list(zip(indices, parent.locate(indices), strict=True)),
        read,
        width=parent.width,
    )


def _mapped(node: Any) -> CompiledDataset:
    parent = _passed(node)
    fetch, function = parent.read, node._map_fn

    def read(ticket: Ticket) -> Any:
        element = fetch(ticket)
        return None if element is None else function(element)

    return _with_read(parent, read)


def _filtered(node: Any) -> CompiledDataset:
    parent = _passed(node)
    fetch, keep = parent.read, node._filter_fn

    def read(ticket: Ticket) -> Any:
        element = fetch(ticket)
        return element if element is not None and keep(element) else None

    return _with_read(parent, read)


def _mapped_with_index(node: Any) -> CompiledDataset:
    parent = _passed(node)
    fetch, function = parent.read, node._map_fn

    def read(ticket: Ticket) -> Any:
        element = fetch(ticket[1])
        return None if element is None else function(ticket[0], element)

    return _with_index(parent, read)


def _mapped_at_random(node: Any) -> CompiledDataset:
    parent = _passed(node)
    fetch, function, seed = parent.read, node._map_fn, node._rng_pool._seed
    idle: list[Resettable] = []  # grain, too, hands these generators out again.

    def read(ticket: Ticket) -> Any:
        element = fetch(ticket[1])
        if element is None:
            return None
        try:
            random = idle.pop()
        except IndexError:
            random = Resettable(np.random.Philox(seed))
        random.counter[3] = ticket[0]
        element = function(element, random.reset())
        idle.append(random)
        return element

    return _with_index(parent, read)


def _batched(node: Any) -> CompiledDataset:
    parent = _passed(node)
    fetch, function = parent.read, node._batch_fn
    size, length, records = node._batch_size, len(node), len(node._parent)

    def locate(indices: Indices) -> list[Ticket]:
        members: list[int] = []
        bounds = []
        for index in indices:
            epoch, offset = divmod(index, length)
            start, count = epoch * records + offset * size, min(size, records - offset * size)
            bounds.append(slice(len(members), len(members) + count))
            members.extend(range(start, start + count))
        tickets = parent.locate(members)
        return [tickets[bound] for bound in bounds]

    def read_with(combine: Callable[[list[Any]], Any]) -> Callable[[Ticket], Any]:
        def read(tickets: Ticket) -> Any:
            rows = []
            try:
                for ticket in tickets:
                    rows.append(fetch(ticket))
            except BaseException as error:
                note_row(error, len(rows))
                raise
            return combine(rows)

        return read

    deferred = read_with(deferred_batch) if function is batch.make_batch else None
    return CompiledDataset(
        locate, read_with(function), read_deferred=deferred, width=size * parent.width
    )


# A DataLoader's sampler.


def _is_standard(sampler: Any) -> bool:
    if type(sampler) not in (samplers.IndexSampler, samplers.SequentialSampler):
        return False
    seed = sampler._seed
    return seed is None or (type(seed) is int and 0 <= seed < 1 << 64)


def _sampled(node: Any) -> CompiledDataset | None:
    if not _is_standard(node._sampler):
        return None
    data = _passed(node)
    fetch, seed, generators = data.read, node._sampler._seed, KeyedGenerators()
    record_keys = _sampler_keys(node)

    def locate(indices: Indices) -> list[Ticket]:
        keys = record_keys(indices)
        asked = [sampler_index(node, index) for index in indices]
        return list(zip(asked, keys, data.locate(keys), strict=True))

    def read(ticket: Ticket) -> Any:
        index, key, inner = ticket
        rng = None if seed is None else generators.get(seed + index)
        return record.Record(record.RecordMetadata(index, key, rng), fetch(inner))

    return CompiledDataset(locate, read, width=data.width)


def _sampler_keys(node: Any) -> IndexMap:
    sampler = node._sampler
    count, offset = int(node._shard_options.shard_count), int(node._shard_options.shard_index)
    if type(sampler) is samplers.SequentialSampler:
        return lambda indices: _scaled(indices, count, offset)
    # The keys are a shuffled shard of a range, whose tickets are its elements.
    locate = compile_dataset(sampler._record_keys).locate
    shards = sampler._shard_options.shard_count
    if count % shards == 0:
        return lambda indices: locate(_scaled(indices, count // shards, offset // shards))
    return lambda indices: locate([(index * count + offset) // shards for index in indices])
