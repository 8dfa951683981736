"""Runs a lane of a `DataLoader` as sampler, source and transforms, with no `Record` wrappers.

Each stage is an iterator that, like grain's, can go on after an exception; so none is a generator.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from grain._src.core import transforms
from grain._src.python import data_loader
from grain._src.python.dataset.base import DatasetOptions
from grain._src.python.dataset.transformations.batch import make_batch
from grain._src.python.dataset.transformations.filter import FilterThresholdChecker

from resilient_loader.core.reading import BLAMED, ReaderOptions, RecordObserver
from resilient_loader.pipelines.fast.batching import deferred_batch
from resilient_loader.pipelines.fast.compiled import compile_sampled, sampler_index
from resilient_loader.pipelines.fast.generators import KeyedGenerators
from resilient_loader.pipelines.fast.reader import Names, Reader, can_read
from resilient_loader.pipelines.fast.stages import take_batch
from resilient_loader.pipelines.plan.internals import OPERATION_KINDS

_DIRECT = {transforms.Map, transforms.RandomMap, transforms.Filter, transforms.Batch}


class DirectIterator:
    """A lane's elements, with the state of grain's own iterator over that lane."""

    def __init__(self, reader: Reader, elements: Iterator[Any]) -> None:
        self._reader = reader
        self._elements = elements

    def __iter__(self) -> "DirectIterator":
        return self

    def __next__(self) -> Any:
        return next(self._elements)

    def get_state(self) -> dict[str, int]:
        return self._reader.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        self._reader.set_state(state)

    def close(self) -> None:
        self._reader.close()


def direct(
    loader: Any, reading: ReaderOptions, namer: Callable[[Any], Names]
) -> DirectIterator | None:
    """An iterator over lane `reading.index` of `loader`, or None if it cannot be run directly.

    Its elements may have `Stack` leaves, as those of `accelerate` may.
    """
    if not reading.fast or type(loader) is not data_loader.DataLoader:
        return None
    kinds = [_kind_of(operation) for operation in loader._operations]
    if not _can_run(kinds) or not can_read(loader._read_options, reading):
        return None
    sampled = data_loader._SamplerMapDataset(
        loader._data_source, loader._sampler, loader._shard_options
    )
    lane = slice(reading.index, None, reading.count)
    compiled = compile_sampled(sampled, lane)
    if compiled is None:
        return None
    own, options = sampled.slice(lane), loader._read_options
    reader = Reader(
        own, compiled, options=options, allow_nones=True, reading=reading, names=namer(own)
    )
    reader.skips_leave_none = False  # Here None is a record like any other.
    generators = _Generators(reader, sampled, reading)
    elements: Iterator[Any] = reader
    first_batch = [*kinds, transforms.Batch].index(transforms.Batch) + 1
    for number, (kind, operation) in enumerate(zip(kinds, loader._operations, strict=True), 1):
        if kind is transforms.Map:
            elements = map(operation.map, elements)
        elif kind is transforms.RandomMap:
            elements = map(operation.random_map, elements, generators.for_next_transform())
        elif kind is transforms.Filter:
            elements = filter(_checked(operation), elements)
        else:
            take = (
                functools.partial(_blaming, reader, take_batch)
                if number == first_batch
                else take_batch
            )
            elements = _batches(
                take, elements, operation, reading.observer, last=number == len(kinds)
            )
    if first_batch > len(kinds):
        elements = map(
            _blaming, itertools.repeat(reader), itertools.repeat(next), itertools.repeat(elements)
        )
    return DirectIterator(reader, elements)


def _blaming(reader: Reader, take: Callable[..., Any], *arguments: Any) -> Any:
    """Take from stages that work on one record at a time: the one that was read last."""
    try:
        return take(*arguments)
    except StopIteration:
        raise
    except BaseException as error:
        if reader.position and BLAMED not in vars(error):  # or the reader itself has failed
            reader.blame(error, reader.position - 1)
        raise


def _kind_of(operation: Any) -> type | None:
    """Which of grain's transforms a `DataLoader` takes `operation` for; None for a legacy one."""
    return next((kind for kind in OPERATION_KINDS if isinstance(operation, kind)), None)


def _can_run(kinds: list[type | None]) -> bool:
    # A batch inherits the generator of its last record, which need not be the last one read.
    from_batch = itertools.dropwhile(lambda kind: kind is not transforms.Batch, kinds)
    return _DIRECT.issuperset(kinds) and transforms.RandomMap not in from_batch


class _Generators:
    """The generator of the record that was read last, which all its transforms share."""

    def __init__(self, reader: Reader, sampled: Any, reading: ReaderOptions) -> None:
        self._reader = reader
        self._seed = sampled._sampler._seed
        self._first = sampler_index(sampled, reading.index)
        self._step = sampler_index(sampled, reading.index + reading.count) - self._first
        self._pool: KeyedGenerators | None = None
        self._current: np.random.Generator | None = None

    def for_next_transform(self) -> Iterator[np.random.Generator | None]:
        """What to pass to the next `RandomMap` of the pipeline, record by record."""
        if self._seed is None:
            return itertools.repeat(None)
        if self._pool is not None:
            return map(getattr, itertools.repeat(self), itertools.repeat("_current"))
        self._pool = KeyedGenerators()
        return map(self._start, itertools.repeat(self._pool))

    def _start(self, pool: KeyedGenerators) -> np.random.Generator:
        self._current = None  # Let go, so that it can be used again.
        index = self._first + (self._reader.position - 1) * self._step
        self._current = pool.get(self._seed + index)
        return self._current


def _checked(operation: Any) -> Callable[[Any], Any]:
    options = DatasetOptions()
    checker = FilterThresholdChecker(
        type(operation).__name__,
        options.filter_warn_threshold_ratio,
        options.filter_raise_threshold_ratio,
    )

    def keep(element: Any) -> Any:
        passed = operation.filter(element)
        checker.check(passed)
        return passed

    return keep


def _batches(
    take: Callable[..., Any],
    elements: Iterator[Any],
    operation: Any,
    observer: RecordObserver,
    *,
    last: bool,
) -> Iterator[Any]:
    combine = operation.batch_fn or make_batch
    if last and combine is make_batch:
        combine = deferred_batch
    arguments = (elements, operation.batch_size, operation.drop_remainder)
    groups = itertools.starmap(take, itertools.repeat(arguments))
    return map(observer.before_batching(combine), groups)
