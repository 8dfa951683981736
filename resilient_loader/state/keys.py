"""The keys that say what each element of a lane was made from.

Every element has one, so a key is a pair of plain numbers or tuples. That is cheap to make, hash
and pickle, and the garbage collector leaves it alone:

    (number, place)                           One record of a source, with its label's number.
    ((first, pieces, start, stop), second)    A part of the element whose key is (first, second).
    (JOINED, keys)                            Several elements, as in a packed row or a batch.

A flat map's parts have the count of its `pieces`, and run from one number to the next. A packer's
have `TOKENS` there, and run between two offsets: one for all features, or one for each.
"""

import pickle
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import xxhash

from resilient_loader.errors import LoaderError

Key = tuple[Any, Any]
Name = tuple[str | int, ...]
"""The way down to a source: a mixture's branch is text, and an epoch or a file is its number."""

JOINED = TOKENS = 0
FIRST_TOKEN, PAST_TOKENS = (), (1 << 60,)
NO_KEYS = "record_keys cannot tell which records the stage {} reads"


class PackedRow(int):
    """Is `JOINED`, in the key of a packed row. In its lane, it also has the row's lengths."""

    size: int
    lengths: list[int]

    def __reduce__(self) -> tuple[Any, ...]:
        return int, ()


def packed(keys: Iterable[Key], lengths: list[int], size: int) -> Key:
    row = PackedRow()
    row.size, row.lengths = size, lengths
    return row, tuple(keys)


class Lookup(NamedTuple):
    """How the places of a source become the keys that users see.

    Attributes:
        dataset: A pickled `MapDataset` of them, unless they are the same. None if it is too large.
        prefixes: Each is paired with the key so far.
        problem: Why there are no such keys, or "".
    """

    dataset: bytes | None = b""
    prefixes: tuple[Any, ...] = ()
    problem: str = ""


class TooLarge(LoaderError):
    """A `Lookup` was left out of a batch's keys."""

    def __init__(self) -> None:
        super().__init__("record_keys cannot pickle the sampler, or the order of a MapDataset")


class Label(NamedTuple):
    """One pass over one source or file. For a file, `contents` are as in a `marks.Cursor`."""

    name: Name
    contents: str = ""
    lookup: Lookup = Lookup()


def number_of(name: Name) -> int:
    """What stands for a label in keys. It is never zero."""
    return xxhash.xxh3_64_intdigest(ascii(name).encode()) >> 4 | 1


def part(key: Key, pieces: int, start: Any, stop: Any) -> Key:
    return (key[0], pieces, start, stop), key[1]


def for_users(pickled: bytes, labels: Mapping[int, Label]) -> Any:
    """A batch's key as `record_keys` gives it."""
    datasets: dict[bytes, Any] = {}

    def named(first: Any, place: Any) -> Any:
        if type(first) is tuple:
            return named(first[0], place)
        if first == JOINED:
            return [named(*key) for key in place]
        dataset, prefixes, problem = labels[first].lookup
        if problem:
            raise LoaderError(problem)
        if dataset is None:
            raise TooLarge
        if dataset and dataset not in datasets:
            datasets[dataset] = pickle.loads(dataset)
        key = datasets[dataset][place] if dataset else place
        for prefix in prefixes:
            key = prefix, key
        return key

    return named(*pickle.loads(pickled))
