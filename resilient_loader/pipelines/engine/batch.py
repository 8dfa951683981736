"""The batches of an `IterDataset`."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from resilient_loader.pipelines.engine.concat import Concat
from resilient_loader.pipelines.engine.node import Last, Node
from resilient_loader.pipelines.engine.scope import Scope
from resilient_loader.pipelines.fast.batching import deferred_batch
from resilient_loader.pipelines.plan import internals as g
from resilient_loader.pipelines.plan.stages import Stage
from resilient_loader.state.keys import JOINED


class Batch(Node):
    """The node of `batch`. Last in a lane, it gives `Stack` leaves: write them before the next.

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
        self.last = Last()
        if not isinstance(source, Concat):
            self.inputs = [scope.leaving_out(source)]
        if self._join is g.batch.make_batch and scope.reading.fast:
            if stage is scope.last:
                self._join = deferred_batch
            if isinstance(source, Concat):
                self._join = source.join_rows_for(self._join)

    def elements(self) -> Iterator[Any]:
        source, theirs = iter(self.inputs[0]), self.inputs[0].last
        while True:
            values, keys = [], []
            for element in itertools.islice(source, self._size):
                values.append(element)
                keys.append(theirs.key)
            if len(values) < self._size:
                if self._drops_remainder or not values:
                    return
                source = iter(self.inputs[0])  # a stream may go on after an end
            self._observer.blame_none()
            batch = [self._join(values)]
            self.last.key = JOINED, tuple(keys)
            del values, element  # neither is held while the next batch is read
            yield batch.pop()
