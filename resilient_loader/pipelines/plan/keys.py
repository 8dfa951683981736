"""Works out which records of the sources an element was made from.

A key is the index that a source was asked for or, with several sources, a pair of the source's
number and that index. A stream's is its number in
the lane, or a path and a row. A stage that joins elements has a list of their keys.
"""

import copy
from collections.abc import Iterator
from typing import Any

import grain

from resilient_loader.pipelines.plan.stages import Plan, Stage


def of_elements(dataset: Any, plan: Plan) -> Any:
    """A `MapDataset` with the key of each element of one in `plan`, or None if it is not known.

    Every name of a record comes from here. It runs no transform.
    """

    def of(stage: Stage) -> Any:
        node, rule = stage.node, stage.row.keys
        if not stage.inputs or not rule:
            return _SourceKeys(stage, plan.number_of(stage))
        parents = list(map(of, stage.inputs))
        if rule in ("map", "filter"):
            return parents[0]
        twin = copy.copy(node)
        if not node.parents:
            twin._source = parents[0]
            return twin
        twin._parents = parents
        if rule == "batch":
            twin._batch_fn = list
        elif rule == "sample":
            return twin.map(lambda record: record.data)
        elif rule == "zip":
            return twin.map(list)
        elif rule == "flat map":
            twin._transform = _Copies(node._transform.max_fan_out)
        return twin

    return of(Plan(dataset).top)


def as_text(key: Any, plan: Plan) -> str:
    """A key as messages and saved states have it; "" unless it is that of one record."""
    if isinstance(key, tuple):
        return f"{key[1]} of source {plan.given_names.get(plan.leaves[key[0]], key[0])}"
    return str(key) if isinstance(key, int) else ""


def source_of(key: Any, plan: Plan) -> tuple[Stage, int] | None:
    """The source of one record, and its key there."""
    if isinstance(key, tuple):
        return plan.leaves[key[0]], key[1]
    return (plan.leaves[0], key) if isinstance(key, int) else None


def flat(key: Any) -> Iterator[Any]:
    """The keys of all the records that an element was made from."""
    if type(key) is list:
        for one in key:
            yield from flat(one)
    else:
        yield key


class _SourceKeys(grain.MapDataset):  # type: ignore[misc]
    def __init__(self, stage: Stage, number: int | None) -> None:
        super().__init__()
        self._stage, self._number = stage, number

    def __len__(self) -> int:
        return len(self._stage.node)

    def __getitem__(self, index: int) -> int | tuple[int, int] | None:
        leaf = self._stage.node
        if self._stage.inputs:  # a stage of the user's, which may read any of them
            return None
        if self._stage.kind == "RangeMapDataset":
            key = leaf[index]
        else:
            key = leaf._index_mod_len(index) if hasattr(leaf, "_source") else index % len(leaf)
        return int(key) if self._number is None else (self._number, int(key))


class _Copies:
    def __init__(self, max_fan_out: int) -> None:
        self.max_fan_out = max_fan_out

    def flat_map(self, element: Any) -> list[Any]:
        return [element] * self.max_fan_out
