"""The batches of an `IterDataset`."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from resilient_loader.pipelines.engine.concat import Concat
from resilient_loader.pipelines.engine.node import Made, Node
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.fast.batching import deferred_batch
from resilient_loader.pipelines.plan import internals as g
from resilient_loader.pipelines.plan.stages import Stage


class Batch(Node):
    """As a lane's last stage it gives `Stack` leaves, which must be written before the next batch.

    `function` and `source` stand in for the stage's own, if given.
    """

    def __init__(
        self,
        stage: Stage,
        scope: Scope,
        looks_back: bool,
        function: Callable[..., Any] | None = None,
        source: Node | None = None,
    ) -> None:
        self.inputs = [source := source or scope.build(stage.inputs[0])]
        self._join, self._observer = function or stage.function, scope.observer
        self._size, self._drops_remainder = stage.batching
        self._records: list[Made] | None = [] if scope.reading.traced else None
        if self._join is g.batch.make_batch and scope.reading.fast:
            if stage is scope.last:
                self._join = deferred_batch
            if isinstance(source, Concat):
                self._join = source.join_rows_for(self._join)

    def elements(self) -> Iterator[Any]:
        source = self._source()
        while True:
            values = list(itertools.islice(source, self._size))
            if len(values) < self._size:
                if self._drops_remainder or not values:
                    return
                source = self._source()  # a stream may go on after an end
            self._observer.blame_none()
            batch = [self._join(values)]
            del values  # neither is held while the next batch is read
            yield batch.pop()

    def _source(self) -> Iterator[Any]:
        return iter(self.inputs[0]) if self._records is None else self._noting(self._records)

    def _noting(self, records: list[Made]) -> Iterator[Any]:
        for number, element in enumerate(self.inputs[0]):
            if number % self._size == 0:
                records.clear()
            records.append(self.inputs[0].record())
            yield element

    def record(self) -> Made:
        return self._records and self._records[:]
