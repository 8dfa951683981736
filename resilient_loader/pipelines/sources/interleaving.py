"""The datasets that an interleave reads, and the paths that they are made from.

grain's state counts the datasets that have passed a filter, and it restores by that count as if it
were an index. So the interleave is given a list of only those that pass.
"""

import array
import copy
import os
import threading
from collections.abc import Sequence
from typing import Any

from resilient_loader.errors import ConfigError
from resilient_loader.pipelines.plan.stages import Plan, Stage, is_endless, replace_inputs

_MOST_DROPPED_IN_A_ROW = 1_000_000
_DROPPING = ("fewer", "more")


class Listing:
    def __init__(self, datasets: Any, name: str) -> None:
        self._datasets, self._name = datasets, name
        self._numbers: Sequence[int] | _Passing = range(len(datasets))
        listing = Plan(datasets)
        entries = without_last_maps(listing.top)
        if any(one.row.gives in _DROPPING for one in listing.stages):
            passing = (n for n in range(len(entries)) if entries[n] is not None)
            self._numbers = _Passing(entries, name) if is_endless(len(entries)) else list(passing)
        if not len(self._numbers):
            raise _none_left(name)
        is_listed = listing.sources and all(one.kind == "indexed" for one in listing.sources)
        self._entries = entries if is_listed else None

    def __len__(self) -> int:
        return len(self._numbers)

    def entry(self, count: int) -> tuple[int, str]:
        """The index of a dataset among all, and its path, or ""."""
        number = self._numbers[count]
        entry = None if self._entries is None else self._entries[number]
        return number, str(os.fspath(entry)) if isinstance(entry, str | os.PathLike) else ""

    def __getitem__(self, count: int) -> Any:
        if (dataset := self._datasets[self._numbers[count]]) is None:
            raise ConfigError(
                f"a map gives None for a dataset of source {self._name}, so no state could say "
                "which are being read; drop it with a filter"
            )
        return dataset


def _none_left(name: str) -> ConfigError:
    return ConfigError(
        f"source {name} has no files left for this worker; give it at least one for each worker "
        "of each shard, or use fewer workers"
    )


def without_last_maps(stage: Stage) -> Any:
    """The same dataset without the maps after its last filter, which may open files."""
    if stage.row.keys == "map":
        return without_last_maps(stage.inputs[0])
    if stage.row.gives != "same" or not stage.inputs:
        return stage.node
    inputs = {id(one.node): without_last_maps(one) for one in stage.inputs}
    replace_inputs(node := copy.copy(stage.node), inputs)
    return node


class _Passing:
    """The indices of an endless dataset that hold an element, found as they are asked for."""

    def __init__(self, dataset: Any, name: str) -> None:
        self._dataset, self._name = dataset, name
        self._found = array.array("q")
        self._lock = threading.Lock()  # an interleave opens its datasets on threads

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, count: int) -> int:
        with self._lock:
            while len(self._found) <= count:
                start = self._found[-1] + 1 if self._found else 0
                tried = range(start, start + _MOST_DROPPED_IN_A_ROW)
                if (n := next((n for n in tried if self._dataset[n] is not None), None)) is None:
                    raise _none_left(self._name)
                self._found.append(n)
            return self._found[count]
