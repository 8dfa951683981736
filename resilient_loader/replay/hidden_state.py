"""Notices a transform that remembers its records, which no state of grain's brings back.

What a transform holds is summarised before each of its first calls, and then ever more rarely. A
value that is loaded lazily changes once. One that keeps changing is hidden state. The count of
calls alone decides when to look, so a replay from the start finds what the first run found.

The user's own objects are looked into, so that an attribute can be named. A library's is summarised
by its pickle. Sources are watched only for random generators, since the probe tells the rest.
"""

import collections
import contextlib
import functools
import inspect
import itertools
import pickle
import random
import threading
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from resilient_loader.core.positions import UnsavedState
from resilient_loader.replay import generators
from resilient_loader.replay.bytecode import (
    is_only_counted,
    is_the_users,
    reached,
    scopes,
    take_as_own,
)

CHANGES = 4
"""A value that has been seen to change this often keeps changing."""

_MOST_ITEMS = 64  # of one container; with its length, these stand for all of it
_DEPTH = 4
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_GRAINS_OWN = frozenset({"_parents", "_ctx", "_stats", "_closed"})
CONTAINERS = (dict, list, set, collections.deque, bytearray)
_LEAST_BYTES, _BYTES_A_CALL = 1 << 20, 4096  # that a look may read of one value
# Their objects keep nothing but caches, and are slow to pickle.
_TRUSTED = frozenset(
    {"transformers", "tokenizers", "sentencepiece", "tiktoken", "grain", "jax", "jaxlib"}
)
_CODE = (type, types.FunctionType, types.MethodType, types.ModuleType, functools.partial)
_EARLY_CALLS = 200  # Later draws from `random` may be a client's, as it waits to try again.
_ADVICE = (
    "If that cannot change a batch, keep it in an attribute that the class's __getstate__ leaves "
    "out or resets; if the class is a library's, keep the object in such an attribute, and make "
    "it on first use."
)


_unseeded: dict[str, generators.State] | None = None


def watch_global_generators() -> None:
    """Begin to watch the global generators, before any user code has run that may seed them."""
    global _unseeded
    _unseeded = generators.states()


class NotYetWatched(Exception):
    """Code was reached out of its turn, before it had been watched for long enough."""


class Findings:
    """The gravest `UnsavedState` that a pipeline has shown while it ran.

    While it `asks_twice`, a filter is first shown a copy of each of its first records. One that
    remembers them anywhere then gives another answer, and the replay another batch.

    `unwatched` numbers the pipeline's functions and sources that have had too few calls to show
    their state. A map worker must not call those, and nor must the thread that is `out_of_turn`.
    """

    def __init__(self) -> None:
        self.unsaved: UnsavedState | None = None
        self.asks_twice = False
        self.unwatched: set[int] = set()
        self.barred: frozenset[int] = frozenset()
        self.out_of_turn: set[int] = set()
        self.numbers: Iterator[int] = itertools.count(1)
        self._watches = weakref.WeakValueDictionary[int, TransformWatch]()
        self._first = self._last = {} if _unseeded is None else generators.states()
        self._draws: collections.Counter[str] = collections.Counter()
        self._calls = 0

    def watch(self, transform: Any, name: str) -> "TransformWatch":
        """The watch of a transform. It has one, however many sources of a mixture share it."""
        if (found := self._watches.get(id(transform))) is None:
            found = self._watches[id(transform)] = TransformWatch(transform, name, self)
        return found

    def enrol(self) -> int:
        """The number of something to be watched. It is 0 once the lane has been built."""
        if number := next(self.numbers):
            self.unwatched.add(number)
        return number

    def check_turn(self, number: int) -> None:
        is_early = number in self.unwatched and threading.get_ident() in self.out_of_turn
        if is_early or number in self.barred:
            raise NotYetWatched

    def add(self, unsaved: UnsavedState) -> None:
        if self.unsaved is None or self.unsaved.weight < unsaved.weight:
            self.unsaved = unsaved

    def look_at_global_generators(self, calls: int) -> None:
        """Count draws from the global generators. To seed them for each record is harmless."""
        if _unseeded is None or calls <= self._calls:
            return
        last, self._last, self._calls = self._last, generators.states(), calls
        for name, now in self._last.items():
            if last.get(name, now) == now or (name == "random" and calls > _EARLY_CALLS):
                continue
            self._draws[name] += generators.is_drawn_from(last[name], now)
            if self._draws[name] >= CHANGES:
                reason = f"Your code draws from {name}. Draw from the generator of a random_map."
                self.add(
                    UnsavedState(reason, True, self._first.get(name) == _unseeded.get(name, ()))
                )


class TransformWatch:
    """Watches one transform, which is looked at before a call if `calls_left` is used up."""

    def __init__(
        self, transform: Any, name: str, findings: Findings, *, only_generators: bool = False
    ) -> None:
        take_as_own(transform, but={*_TRUSTED, "numpy"})
        self._only_generators, self._too_large = only_generators, set[str]()
        self._transform, self._name, self._findings = transform, name, findings
        self._seen: dict[str, object] | None = None
        self._changes: collections.Counter[str] = collections.Counter()
        self._calls, self.calls_left = 0, 1
        self._number = 0 if only_generators else findings.enrol()
        self._looking = threading.Lock()

    def count_call(self) -> None:
        self.calls_left -= 1
        if self.calls_left <= 0:
            self.look()

    def look(self) -> None:
        self._findings.check_turn(self._number)
        if self._calls >= 2 * CHANGES - 1:
            self._findings.unwatched.discard(self._number)
        with self._looking:
            self.calls_left = 1 + self._calls // 8
            self._calls += self.calls_left
            if (unsaved := self._findings.unsaved) and not unsaved.is_generator:
                return  # nothing graver can be found
            values, budget = held(self._transform), _LEAST_BYTES + _BYTES_A_CALL * self._calls
            self._findings.look_at_global_generators(self._calls)
            if self._only_generators:
                values = {n: v for n, v in values.items() if issubclass(type(v), _GENERATORS)}
            now = {n: _summary(v, budget) for n, v in values.items() if n not in self._too_large}
            self._too_large.update(name for name, summary in now.items() if summary is _OverBudget)
            seen, self._seen = now if self._seen is None else self._seen, now
            changed = [n for n in now if _has_changed(values[n], seen.get(n), now[n])]
            self._changes.update(changed)
        for name in changed:
            if self._changes[name] >= CHANGES and matters(self._transform, name):
                reason = f"{self._name} keeps changing {name!r}, which no state holds. {_ADVICE}"
                self._findings.add(UnsavedState(reason, _is_random(values[name], now[name])))


def _is_random(value: Any, summary: object) -> bool:
    return isinstance(value, _GENERATORS) or (type(summary) is _Pickled and summary.has_generator)


def _has_changed(value: Any, before: Any, now: Any) -> bool:
    """A small dict that has only gained objects is loading them by key: a model for a language."""
    if type(before) is type(now) is list and len(before) < len(now) and isinstance(value, dict):
        gained = now[len(before) :]
        return now[: len(before)] != before or any(type(item) is int for item in gained)
    return bool(before != now)


class OwnPlace:
    """Finds out whether an object that is read keeps a place of its own, as a stream does."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._numbers: dict[str, list[int]] = collections.defaultdict(list)

    def note_read(self) -> None:
        for name, value in held(self._owner).items():
            if isinstance(value, int | np.integer):
                self._numbers[name].append(int(value))

    @property
    def is_kept(self) -> bool:
        """Whether it has a count that rises, or an iterator. A file may be read at any offset."""
        rising = (name for name, row in self._numbers.items() if only_grows(row))
        names = [name for name in rising if not is_only_counted(self._owner, name)]
        for name, value in held(self._owner).items():
            if issubclass(type(value), Iterator) and not hasattr(type(value), "seek"):
                names.append(name)
        return any(matters(self._owner, name) for name in names)


def only_grows(row: list[int]) -> bool:
    return row == sorted(row) and len(set(row)) > CHANGES


def matters(owner: Any, name: str) -> bool:
    """False if the user has said that it does not: `__getstate__` leaves it out, or resets it."""
    try:
        value = held(owner, as_pickled=True).get(name)
    except Exception:  # an object that has begun its work may refuse to be pickled
        return True
    return value is not None and (not isinstance(value, (*CONTAINERS, int, float)) or bool(value))


def held(owner: Any, *, as_pickled: bool = False) -> dict[str, Any]:
    """The values that an object or a function holds, and those of the user's within, by name."""
    found: dict[str, Any] = {}
    level, visited = [("", owner)], set()
    for _ in range(_DEPTH):
        inner = []
        for prefix, one in level:
            if id(one) not in visited:
                visited.add(id(one))
                with contextlib.suppress(
                    *() if as_pickled else (Exception,)
                ):  # an odd `__getattr__`
                    inner += [(prefix + name, value) for name, value in _members(one, as_pickled)]
        found.update(inner)
        inner += [item for name, value in inner for item in _items(name, value)]
        level = [(f"{name}.", value) for name, value in inner if is_the_users(value)]
    return found


def _items(name: str, value: Any) -> list[tuple[str, Any]]:
    """The items of a short container, which may be a list of transforms that are composed."""
    if type(value) not in (list, tuple, dict) or len(value) > _MOST_ITEMS:
        return []
    items = value.copy().items() if type(value) is dict else enumerate(value)
    return [(f"{name}[{key!r}]", item) for key, item in items]


def _members(owner: Any, as_pickled: bool) -> Iterator[tuple[str, Any]]:
    if type(owner) is functools.partial:
        yield from ((f"argument {i}", value) for i, value in enumerate(owner.args))
        yield from owner.keywords.items()
        yield from _members(owner.func, as_pickled)
        return
    for function in reached(owner):
        yield from _variables(function)
    owner = owner.__self__ if inspect.ismethod(owner) else owner
    if is_the_users(owner) and not inspect.isfunction(owner):
        shared = vars(type(owner)).copy().items()
        yield from ((n, v) for n, v in shared if not n.startswith("__") and not callable(v))
    if isinstance(owner, type):
        return
    state: Any = owner.__getstate__() if as_pickled else object.__getstate__(owner)
    for part in state if isinstance(state, tuple) else (state,):  # a pair, if it has slots
        if isinstance(part, dict):
            yield from ((str(n), v) for n, v in part.copy().items() if n not in _GRAINS_OWN)
        elif part is not None:  # what `__getstate__` gives is not by name, so it rules nothing out
            yield from _members(owner, False)


def _variables(function: Any) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not yet set
            yield name, cell.cell_contents
    arguments = reversed(code.co_varnames[: code.co_argcount])
    yield from zip(arguments, reversed(function.__defaults__ or ()), strict=False)
    for known in scopes(function) if is_the_users(function) else ():
        yield from ((name, known[name]) for name in code.co_names if name in known)


def _summary(value: Any, budget: int, depth: int = 2) -> object:
    """A small value that changes when `value` does: an int for a plain value, a list for a small
    container. Of anything larger than `budget` bytes, only a sample is read."""
    kind = type(value)
    with contextlib.suppress(Exception):  # it is an odd subclass, or another thread is changing it
        if value is None or issubclass(kind, str | bytes | int):
            return hash(value)
        if issubclass(kind, float | np.generic | itertools.count):
            return hash(repr(value))
        if issubclass(kind, random.Random):
            return hash(value.getstate())
        if issubclass(kind, np.random.Generator | np.random.RandomState):
            is_new = kind is np.random.Generator
            state = value.bit_generator.state if is_new else value.get_state(legacy=False)
            return _summary(state, budget)
        if issubclass(kind, np.ndarray | bytearray):
            array = np.asarray(value)
            if array.dtype.hasobject or not array.flags.writeable:
                return array.shape
            sample = array if array.nbytes <= budget else array.flat[:: array.size // 4096 + 1]
            if sample is not array and not sample.any():  # as a Bloom filter is, for a long time
                return array.shape, np.count_nonzero(array)
            return array.shape, xxhash.xxh3_64_intdigest(sample.tobytes())
        if issubclass(kind, (*CONTAINERS, tuple)):
            items = value.values() if isinstance(value, dict) else value
            first = list(itertools.islice(items, _MOST_ITEMS if depth else 0))
            summaries = [_summary(item, budget // len(first), depth - 1) for item in first]
            if len(value) == len(first):
                return summaries
            is_read = first and type(summaries[0]) is int and len(value) * 256 <= budget
            return len(value), summaries, is_read and hash(tuple(items))
        is_trusted = kind.__module__.partition(".")[0] in _TRUSTED
        if not (is_trusted or issubclass(kind, _CODE) or is_the_users(value)):
            return _Digester(budget).of(value)
    return kind


class _Pickled(NamedTuple):
    digest: int
    has_generator: bool


class _OverBudget(Exception):
    """A pickle has grown too large. As a summary, it says not to pickle that value again."""


class _Digester(pickle.Pickler):
    """Digests a pickle without keeping it. Code stands as its name, and an array as its summary."""

    def __init__(self, budget: int) -> None:
        self._hash, self._left, self._has_generator = xxhash.xxh3_64(), budget, False
        super().__init__(types.SimpleNamespace(write=self._write), pickle.HIGHEST_PROTOCOL)

    def of(self, value: Any) -> object:
        try:
            self.dump(value)
        except _OverBudget:
            return _OverBudget
        return _Pickled(self._hash.intdigest(), self._has_generator)

    def _write(self, data: Any) -> None:
        self._left -= memoryview(data).nbytes
        if self._left < 0:
            raise _OverBudget
        self._hash.update(data)

    def persistent_id(self, value: Any) -> str | None:
        kind = type(value)
        self._has_generator |= issubclass(kind, _GENERATORS)
        if issubclass(kind, np.ndarray):
            return str(_summary(value, self._left))
        if issubclass(kind, _CODE) or kind.__module__.partition(".")[0] in _TRUSTED:
            return str(getattr(value, "__name__", ""))
        return None
