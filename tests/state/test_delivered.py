"""A set of keys gives the same answers in whatever order parts come, and after it is saved."""

import itertools
import pickle
import random

import pytest

from resilient_loader import StateError
from resilient_loader.state.delivered import KeySet
from resilient_loader.state.keys import (
    FIRST_TOKEN,
    JOINED,
    PAST_TOKENS,
    TOKENS,
    Label,
    number_of,
    part,
)
from resilient_loader.state.marks import MARK, Cursor

NAMES = [("web", 3), ("web", 4), ("code",)]
LABELS = {number_of(name): Label(name) for name in NAMES}


def cut_up(key, rng):
    """A record as it is, or as pieces, each of which may be split between rows."""
    count = rng.choice([1, 1, 3])
    for piece in [key] if count == 1 else [part(key, count, n, n + 1) for n in range(count)]:
        ends = [FIRST_TOKEN, *((n,) for n in (5, 9)[: rng.randrange(3)]), PAST_TOKENS]
        spans = list(itertools.pairwise(ends))
        yield from [piece] if len(spans) == 1 else [part(piece, TOKENS, *span) for span in spans]


def key_set(keys):
    found = KeySet()
    found.labels = dict(LABELS)
    found.add([(JOINED, tuple(keys[start : start + 4])) for start in range(0, len(keys), 4)])
    return found


@pytest.mark.parametrize("seed", range(20))
def test_a_record_is_whole_once_all_its_parts_have_come(seed):
    rng = random.Random(seed)
    parts = {(n, place): list(cut_up((n, place), rng)) for n in LABELS for place in range(30)}
    keys = [one for own in parts.values() for one in own]
    if seed % 2:
        rng.shuffle(keys)
    cut = rng.randrange(len(keys))
    first, rest = key_set(keys[:cut]), key_set(keys[cut:])
    for found in (first, KeySet([first.text()])):
        for record, own in parts.items():
            assert found.has(record) == (set(own) <= set(keys[:cut]))
    joined = KeySet([first.text(), pickle.dumps(rest)])
    assert all(map(joined.has, parts)) and not joined.parts


def test_keys_are_forgotten_once_no_restore_reads_them():
    def at(name, place, **others):
        return {MARK: list(Cursor(name, place)), **others}

    found = key_set([(number, place) for number in LABELS for place in range(4)])
    found.forget_before({"code": at(("code",), 3), "web": at(("web",), 4, open=at(("web", 2), 0))})
    assert found.whole == {number_of(("code",)): {3}, number_of(("web", 4)): {0, 1, 2, 3}}


def test_damaged_text_is_refused():
    with pytest.raises(StateError, match="damaged"):
        KeySet(["bm8gemxpYg=="])
