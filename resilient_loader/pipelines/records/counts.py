"""Counts the records that each source of a lane gives."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import grain

from resilient_loader.core.reading import note_origin
from resilient_loader.pipelines.plan.stages import Plan, Stage

_SAMPLE = 4096
_PLAIN = ("same", "fewer")

KeyAt = Callable[[int], Any]


class Counts:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._new = [0] * len(plan.leaves)
        self._readers: list[_Indices] = []

    def of_stream(self, stage: Stage, iterator: Any) -> Any:
        """The iterator to read in place of this one."""
        number = self._plan.first_source_of[stage]
        return Counted(iterator, self._new, number, self._plan.names[stage])

    def of_reader(self, stage: Stage, iterator: Any, key_at: KeyAt) -> Any:
        """It is counted by its index, so that a record costs no more."""
        beneath = list(stage.inputs[0].below())
        leaves = [one for one in beneath if not one.inputs]
        is_plain = len(leaves) == 1 and all(one.row.gives in _PLAIN for one in beneath[1:])
        number = self._plan.first_source_of[stage]
        self._readers.append(_Indices(iterator, self._new, number, None if is_plain else key_at))
        return iterator

    def take(self) -> list[int]:
        """What each source has given since the last call."""
        for reader in self._readers:
            if reader.mark() != reader.at:
                reader.settle()
        taken = self._new[:]
        self._new[:] = [0] * len(taken)
        return taken

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """What is read meanwhile does not count."""
        counted = self.take()
        yield
        self.take()
        self._new[:] = counted

    def guess(self) -> list[int]:
        """What each has given in all, for a lane that was restored from a state with no counts."""
        for reader in self._readers:
            reader.add(range(reader.began), exactly=False)
        return self.take()

    def note_jump(self, set_state: Callable[[], None]) -> None:
        """Count what a seek passes over."""
        (reader,) = self._readers
        reader.settle()
        start = reader.at
        set_state()
        reader.add(range(start, reader.at), exactly=False)


class Counted(grain.DatasetIterator):  # type: ignore[misc]
    hands_on = True

    def __init__(self, parent: Any, counts: list[int], number: int, name: str) -> None:
        super().__init__(parent)
        self.name, self._counts, self._number = name, counts, number
        self.__dict__["get_state"] = parent.get_state  # a packer calls it for every record

    def __next__(self) -> Any:
        try:
            record = next(self._parents[0])
        except StopIteration:
            raise
        except Exception as error:
            note_origin(error, source=self.name)
            raise
        self._counts[self._number] += 1
        return record

    def get_state(self) -> Any:
        return self._parent.get_state()

    def set_state(self, state: Any) -> None:
        before = self._counts[self._number]
        self._parent.set_state(state)
        if not before and isinstance(state, dict):
            self._counts[self._number] = int(state.get("count_elements_read", 0))


class _Indices:
    """`at` is the index up to which records are counted, and `began` that of the first restore."""

    def __init__(self, iterator: Any, counts: list[int], number: int, key_at: KeyAt | None) -> None:
        self._state, self._counts = iterator.get_state, counts
        self._number, self._key_at = number, key_at
        self.at = self.began = 0
        own = iterator.set_state
        # The index, if it can be had without a call. A mixture may have hundreds of readers.
        self.mark = functools.partial(getattr, iterator, "position", None)

        def set_state(state: Any) -> None:
            self.settle()
            own(state)
            is_first, self.at = not self.at, int(self._state()["next_index"])
            self.began = self.at if is_first else self.began

        iterator.set_state = set_state

    def settle(self) -> None:
        if (index := int(self._state()["next_index"])) != self.at:
            self.add(range(self.at, index), exactly=True)
            self.at = index

    def add(self, indices: range, *, exactly: bool) -> None:
        if self._key_at is None:
            self._counts[self._number] += len(indices)
            return
        sample = indices if exactly else indices[:_SAMPLE]
        found = collections.Counter(self._numbers(list(map(self._key_at, sample))))
        for number, records in found.items():
            self._counts[number] += records * len(indices) // len(sample)

    def _numbers(self, keys: list[Any]) -> Iterator[int]:
        for key in keys:
            if type(key) is list:
                yield from self._numbers(key)
            else:
                yield key[0] if type(key) is tuple else self._number
