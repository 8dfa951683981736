"""Leaves out what had been delivered before the lane was carried over.

It stands beneath each stage that holds or joins elements. So the stages beneath it count, and draw
their random numbers, as they did the first time.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from resilient_loader.errors import StateError
from resilient_loader.pipelines.engine.node import Node
from resilient_loader.state.delivered import NO_PACKER, KeySet, Spans
from resilient_loader.state.keys import FIRST_TOKEN, PAST_TOKENS, TOKENS, part


class LeavingOut(Node):
    """Drops the elements that have been delivered.

    Beneath a packer it cuts tokens from `features`. With None, a later stage sees to that.
    """

    can_look_back = True

    def __init__(self, source: Node, delivered: KeySet, features: Sequence[str] | None) -> None:
        self.inputs, self._delivered, self._features = [source], delivered, features

    def elements(self) -> Iterator[Any]:
        source, delivered, last = iter(self.inputs[0]), self._delivered, self.last
        for element in source:
            if delivered.has(last.key):
                continue
            while self._features is not None and (spans := delivered.tokens_of(last.key)):
                if (element := self._without(element, spans)) is None:
                    break
                # What is left is a document of its own, whose tokens count from zero.
                last.key = part(last.key, TOKENS, FIRST_TOKEN, PAST_TOKENS)
            else:
                yield element
            if not delivered:
                yield from source
                return

    def _without(self, element: Any, spans: Spans) -> Any:
        """An element without these tokens. None if nothing is left, as may be after an edit."""
        if not self._features:
            raise StateError(NO_PACKER)
        rest = {}
        for number, name in enumerate(self._features):
            if np.ndim(tokens := element[name]):
                offsets = [
                    [(at or (0,))[number % len(at or (0,))] for at in span] for span in spans
                ]
                is_left = np.ones(len(tokens), bool)
                for start, stop in offsets:
                    is_left[start:stop] = False
                rest[name] = np.asarray(tokens)[is_left]
        return {**element, **rest} if any(map(len, rest.values())) else None
