"""Builds a lane of a `DataLoader` from its operations, with no `Record` around each element."""

import itertools
from collections.abc import Callable
from typing import Any

import grain
import numpy as np

from resilient_loader.pipelines.engine import indexed
from resilient_loader.pipelines.engine.batch import Batch
from resilient_loader.pipelines.engine.node import Node
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.engine.transforms import Transform
from resilient_loader.pipelines.fast.compiled import compile_sampled, sampler_index
from resilient_loader.pipelines.fast.generators import KeyedGenerators
from resilient_loader.pipelines.plan import internals as g
from resilient_loader.pipelines.plan.table import READER

_t = grain.transforms


def build(loader: Any, scope: Scope) -> Node:
    """Build a `DataLoader`'s nodes: a reader, each operation, and a map that takes the data out."""
    reader, *stages, _ = (s for s in scope.plan.own if s.row is READER or not s.is_indexed)
    operations = loader._operations
    kinds = list(map(g.kind_of, operations))
    scope.engine.random_stages = [
        s for s, k in zip(stages, kinds, strict=True) if k is _t.RandomMap
    ]
    sampled = g.data_loader._SamplerMapDataset(
        loader._data_source, loader._sampler, loader._shard_options
    )
    index, count = scope.naming.share
    is_plain = scope.reading.fast and _can_run(kinds) and indexed.suits(reader, scope)
    if not (compiled := is_plain and compile_sampled(sampled, slice(index, None, count))):
        return scope.build(scope.plan.top)
    source = indexed.Indexed(reader, scope, compiled, bare=True)
    generators = _Generators(sampled, (index, count))
    node = scope.chained(source, reader)
    scope.last = stages[-1] if stages else None
    for stage, kind, operation in zip(stages, kinds, operations, strict=True):
        if kind is _t.Batch:
            node = Batch(stage, scope, False, operation.batch_fn or g.batch.make_batch, node)
        elif kind is _t.RandomMap:
            function = generators.calling(operation.random_map)
            node = Transform(stage, scope, False, function, node, lambda place, _: place)
        else:
            function = operation.map if kind is _t.Map else operation.filter
            node = Transform(stage, scope, False, function, node)
        node = scope.chained(node, stage)
    return node


def _can_run(kinds: list[type | None]) -> bool:
    # A batch inherits the generator of its last record, which need not be the last one read.
    from_batch = itertools.dropwhile(lambda kind: kind is not _t.Batch, kinds)
    return {_t.Map, _t.RandomMap, _t.Filter, _t.Batch} >= set(
        kinds
    ) and _t.RandomMap not in from_batch


class _Generators:
    """The generator of the record that was read last, which all its transforms share."""

    def __init__(self, sampled: Any, share: tuple[int, int]) -> None:
        self._seed = sampled._sampler._seed
        self._first = sampler_index(sampled, share[0])
        self._step = sampler_index(sampled, sum(share)) - self._first
        self._pool: KeyedGenerators | None = None
        self._current: np.random.Generator | None = None

    def calling(self, function: Callable[..., Any]) -> Callable[[Any, int], Any]:
        """What calls the next `RandomMap` of the pipeline, given an element and its index."""
        if self._seed is None or self._pool is not None:
            return lambda element, _: function(element, self._current)
        self._pool = pool = KeyedGenerators()
        key, step = self._seed + self._first, self._step

        def call(element: Any, index: int) -> Any:
            self._current = None  # Let go, so that it can be used again.
            self._current = pool.get(key + index * step)
            return function(element, self._current)

        return call
