"""Runs the samples as workers would, and compares batches and states with plain grain's."""

import copy
import itertools
import pickle
from collections.abc import Iterator
from typing import Any

import cloudpickle
import numpy as np

from resilient_loader.core.feed import END
from resilient_loader.core.positions import PipelinePosition
from resilient_loader.core.reading import ReaderOptions, RecordObserver
from resilient_loader.pipelines.kinds import adapt
from resilient_loader.pipelines.self_test.samples import PIPELINES, STREAMS
from resilient_loader.state.equality import difference
from resilient_loader.state.parsing import parse
from resilient_loader.transport.classes import dumps_state
from resilient_loader.transport.fingerprint import fingerprint

_STEPS, _RESTORED_AT, _BOOKMARKED_AT = 12, 5, 9
Steps = list[tuple[str, Any]]


def expect(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise AssertionError(f"{what}: expected {expected!r}, and found {found!r}")


def open_lane(adapter: Any, position: PipelinePosition, number: int, *, fast: bool) -> Any:
    recipe, count = pickle.loads(cloudpickle.dumps(adapter.recipe)), position.spec.lanes
    indexed = recipe.traits.source == "indexed"
    reading = ReaderOptions(
        index=number, count=count, fast=fast, indexed=indexed, observer=RecordObserver()
    )
    return recipe.open(position.spec, reading)


def ours(position: PipelinePosition, *, fast: bool) -> Iterator[tuple[str, Any]]:
    """Each batch's fingerprint and the state after it, from lanes that take turns here."""
    lanes = [open_lane(position.writer, position, n, fast=fast) for n in range(position.spec.lanes)]
    for lane, where in zip(lanes, position.lanes, strict=True):
        if where.state:
            lane.set_state(pickle.loads(where.state))
    while (batch := next(lane := lanes[position.turn], END)) is not END:
        old = position.lanes[position.turn]
        moved = old._replace(batches=old.batches + 1, state=dumps_state(lane.take()[0]))
        position = position.after(moved, delivered=1)
        yield fingerprint(batch), position.state()


def plain(pipeline: Any) -> Steps:
    iterator = iter(pipeline)
    return [
        (
            fingerprint(np.array(batch) if isinstance(batch, np.ndarray) else batch),
            parse(copy.deepcopy(iterator.get_state())),
        )
        for batch in itertools.islice(iterator, _STEPS)
    ]


def check_streams(references: dict[str, Steps], *, fast: bool) -> None:
    for name, steps in references.items():
        adapter = adapt(PIPELINES[name]())
        restored = adapter.read(steps[_RESTORED_AT - 1][1])
        for first_position, step in ((adapter.start(), 0), (restored, _RESTORED_AT)):
            expected = steps[step:]
            found = list(itertools.islice(ours(first_position, fast=fast), _STEPS - step))
            expect(
                f"the batches of {name}", [b for b, _ in found] == [b for b, _ in expected], True
            )
            expect(
                f"a difference in the state of {name}",
                difference(found[-1][1], expected[-1][1]),
                None,
            )


def check_bookmarks(references: dict[str, Steps], *, fast: bool) -> None:
    for name, steps in references.items():
        adapter = adapt(STREAMS[name]())
        one, other = (open_lane(adapter, adapter.start(), 0, fast=fast) for _ in range(2))
        if "datasets>=" in one.why_no_bookmark:
            continue
        found = [fingerprint(next(one)) for _ in range(_BOOKMARKED_AT)]
        other.resume(*one.take(), lambda: None)
        found += [fingerprint(next(other)) for _ in range(_STEPS - _BOOKMARKED_AT)]
        expect(f"the batches of {name}", found == [batch for batch, _ in steps], True)
