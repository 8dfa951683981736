"""Stages and sources of a user's own that keep something, with or without saving it."""

import os
import random
import sqlite3
import types

import grain
import numpy as np


class Own(grain.IterDataset):
    """A dataset whose iterator is `kind(*its parents' iterators, **options)`."""

    def __init__(self, kind, *parents, **options):
        super().__init__(parents)
        self.kind, self.options = kind, options

    def __iter__(self):
        return self.kind(*(parent.__iter__() for parent in self._parents), **self.options)


class Counts(grain.DatasetIterator):
    """Counts from `start`. Its state is complete if it `saves`."""

    def __init__(self, *, saves, start=10**6, stop=2 * 10**6, shape=int):
        super().__init__()
        self.saves, self.at, self.stop, self.shape = saves, start, stop, shape

    def __next__(self):
        if self.at == self.stop:
            raise StopIteration
        self.at += 1
        return self.shape(self.at)

    def get_state(self):
        return {"at": self.at} if self.saves else {}

    def set_state(self, state):
        self.at = state.get("at", self.at)


class Buffers(grain.DatasetIterator):
    """A shuffle buffer. Unless it `saves`, its state is only its parent's."""

    def __init__(self, parent, *, saves, size=6):
        super().__init__(parent)
        self.saves, self.size, self.held, self.draws = saves, size, [], 0

    def __next__(self):
        while len(self.held) < self.size and (row := next(self._parent, None)) is not None:
            self.held.append(np.asarray(row).tolist())
        if not self.held:
            raise StopIteration
        self.draws += 1
        return np.asarray(self.held.pop(random.Random(self.draws).randrange(len(self.held))))

    def get_state(self):
        own = {"held": list(self.held), "draws": self.draws} if self.saves else {}
        return {"parent": self._parent.get_state(), **own}

    def set_state(self, state):
        self._parent.set_state(state["parent"])
        self.held, self.draws = list(state.get("held", ())), state.get("draws", 0)


class Remembers(grain.DatasetIterator):
    """Drops what it has seen, and saves only its parent's state."""

    def __init__(self, parent):
        super().__init__(parent)
        self.seen = set()

    def __next__(self):
        row = next(row for row in self._parent if row not in self.seen)
        self.seen.add(row)
        return row

    def get_state(self):
        return self._parent.get_state()

    def set_state(self, state):
        self._parent.set_state(state)


class IsNew:
    def __init__(self):
        self.seen = set()

    def __call__(self, row):
        is_new = row not in self.seen
        self.seen.add(row)
        return is_new


SEEN = set()


def is_new_globally(row):
    return row not in SEEN and not SEEN.add(row)


def is_new_by_closure():
    seen = set()
    return lambda row: row not in seen and not seen.add(row)


class Caches:
    """Its cache is harmless, and it says so."""

    def __init__(self):
        self.cache = {}

    def __call__(self, row):
        return self.cache.setdefault(row, row + 1)

    def __getstate__(self):
        return {"cache": {}}


class LoadsLazily:
    table = None

    def __call__(self, row):
        if self.table is None:
            self.table, self.loads = np.arange(10**4), 1
        return self.table[row]


def repeats_late(key):
    """From record 300 on, every fiftieth is an early one again."""
    return key - 299 if key >= 300 and key % 50 == 0 else key


def noisy(number):
    return number + np.random.random(2) / 10


class Keyless:
    """A stream of `shape(1)`, `shape(2)` and so on."""

    def __init__(self, shape=int, stop=600):
        self.shape, self.stop, self.at = shape, stop, 0

    def __len__(self):
        return 10**4

    def __getitem__(self, _):
        if self.at == self.stop:
            raise StopIteration
        self.at += 1
        return self.shape(self.at)


class Positioned(Keyless):
    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class MentionsKey(Keyless):
    def __getitem__(self, key):
        return super().__getitem__(key)


class Augments:
    reads = 0

    def __len__(self):
        return 600

    def __getitem__(self, key):
        self.reads += 1
        return noisy(key)


class Queue:
    """Reading a record deletes its file."""

    def __init__(self, folder, count):
        self.folder = folder
        for number in range(count):
            (folder / f"{number:04}").touch()

    def __len__(self):
        return 500

    def __getitem__(self, key):
        del key
        for name in sorted(os.listdir(self.folder)):
            os.remove(self.folder / name)
            return int(name)
        raise StopIteration


class Iterates:
    """Rows for an `HFIterDataset` that are no Hugging Face dataset."""

    def __init__(self):
        self.at = 0

    def __iter__(self):
        while self.at < 60:
            self.at += 1
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def hugging_face(start, stop, shards=2):
    import datasets

    rows = datasets.Dataset.from_dict({"id": range(start, stop)})
    return rows.to_iterable_dataset(num_shards=shards)


class InANamespace:
    def __init__(self):
        self.kept = types.SimpleNamespace(seen=set())

    def __call__(self, row):
        return row not in self.kept.seen and not self.kept.seen.add(row)


class InADatabase:
    """Nothing can look into its memory."""

    database = None

    def __call__(self, row):
        if self.database is None:
            self.database = sqlite3.connect(":memory:", check_same_thread=False)
            self.database.execute("create table seen(row primary key)")
        return self.database.execute("insert or ignore into seen values (?)", (int(row),)).rowcount


class DrawsRarely:
    def __init__(self):
        self.rng = np.random.default_rng(1)

    def __len__(self):
        return 600

    def __getitem__(self, key):
        return -key if self.rng.random() < 0.02 else key
