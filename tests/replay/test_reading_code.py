"""What is concluded from the user's code and attributes, without a pipeline."""

import collections
import dataclasses
import functools
import importlib
import itertools
import threading
import types

import numpy as np
import pytest
from support import keepers as k
from support.parts import Rows

from resilient_loader.replay.bytecode import ignores_key, may_return_none
from resilient_loader.replay.hidden_state import Findings, TransformWatch

SEEN = collections.Counter()


class Encloses:
    def __getitem__(self, key):
        return (lambda: key)()


class Forwards:
    def __getitem__(self, *arguments):
        return arguments


def test_only_a_getitem_that_never_reads_its_key_is_keyless(tmp_path):
    assert all(map(ignores_key, (k.Keyless(), k.Positioned(), k.Queue(tmp_path, 0))))
    assert not any(map(ignores_key, (Rows(3), k.MentionsKey(), Encloses(), Forwards(), [1], None)))


def reads_a_file(path):
    with open(path) as file:
        return file.read()


def swallows(text):
    try:
        return int(text)
    except ValueError:
        return None


def falls_through(row):
    if row:
        return row


def test_a_way_to_return_none_is_found():
    dropping = (swallows, falls_through, lambda x: None if x else 1, lambda x: 1 if x else None)
    assert all(map(may_return_none, (*dropping, lambda text: swallows(text))))
    assert not any(
        map(
            may_return_none,
            (reads_a_file, lambda x: (by_default(x), x), lambda x: x[None], abs, k.IsNew(), None),
        )
    )


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0

    def __call__(self, row):
        self.count += 1


class Nested:
    def __init__(self, inner):
        self.inner = inner

    def method(self, row):
        return self.inner(row)


class Shared:
    rows = collections.deque(maxlen=3)  # noqa: RUF012

    def __call__(self, row):
        self.rows.append(row)


class Locked:
    def __init__(self):
        self.lock, self.tables, self.big = threading.Lock(), {}, list(range(10**5))

    def __call__(self, row):
        with self.lock:
            self.tables.setdefault(row % 3, np.zeros(3))


def counts_globally(row):
    SEEN[row % 2] += 1


def by_default(row, seen=[]):  # noqa: B006
    seen.append(row)


def tallies(totals, row):
    totals[row % 5] += 1


def numbered():
    numbers = itertools.count()
    return lambda row: next(numbers)


class Toggles:
    turn = 0

    def __call__(self, row):
        self.turn = 1 - self.turn


class Composes:
    def __init__(self, *steps):
        self.steps = list(steps)

    def __call__(self, row):
        return [step(row) for step in self.steps]


def marks(bitmap):
    return lambda row: bitmap.__setitem__(10_001 + 4 * row, 1)


def loads_by_key(tables):
    return lambda row: tables.setdefault(row % 9, np.zeros(3))


def holds(*constants):
    return lambda row: len(constants)


class Unhashable(str):
    __hash__ = None


class Odd:
    __slots__ = ("unset",)

    def __getattr__(self, name):
        raise KeyError(name)


def unsaved_state_of(transform):
    findings = Findings()
    watch = TransformWatch(transform, "it", findings)
    for row in range(2000):
        watch.count_call()
        transform(row)
    return findings.unsaved


@pytest.mark.parametrize(
    ("transform", "name"),
    [
        (Slotted(), "count"),
        (Nested(k.IsNew()).method, "inner.seen"),
        (Shared(), "rows"),
        (counts_globally, "SEEN"),
        (by_default, "seen"),
        (functools.partial(tallies, np.zeros(5)), "argument 0"),
        (numbered(), "numbers"),
        (Toggles(), "turn"),
        (lambda row: k.is_new_globally(row), "SEEN"),
        (Composes(abs, k.IsNew()), "steps[1].seen"),
        *((marks(b), "bitmap") for b in (bytearray(10**5), np.zeros(10**7, bool), [0] * 20_000)),
    ],
)
def test_hidden_state_is_named_wherever_it_is_kept(transform, name):
    unsaved = unsaved_state_of(transform)
    assert f"keeps changing {name!r}" in unsaved.reason and not unsaved.is_generator


@pytest.mark.parametrize(
    "transform",
    [
        k.LoadsLazily(),
        loads_by_key({}),
        holds(1 << 50_000, np.array(["a" * 99] * 9, "T"), Unhashable(), Odd()),
        Locked(),
        Nested(k.Caches()).method,
        functools.cache(abs),
        k.noisy,
    ],
)
def test_what_settles_or_is_declared_harmless_is_no_unsaved_state(transform):
    assert unsaved_state_of(transform) is None


def test_state_is_found_in_a_package_that_is_installed(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "installed_by_a_team.py").write_text(
        "SEEN = set()\ndef note(row): SEEN.add(row)\ndef is_new(row): return note(row)\n"
    )
    monkeypatch.syspath_prepend(folder)
    assert (
        "'SEEN'" in unsaved_state_of(importlib.import_module("installed_by_a_team").is_new).reason
    )


def test_a_generator_within_a_librarys_object_counts_as_one():
    kept = types.SimpleNamespace(rng=np.random.default_rng(0))
    assert unsaved_state_of(lambda row: kept.rng.random()).is_generator
