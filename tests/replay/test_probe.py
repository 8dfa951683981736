"""The probe tells an indexed source from one that streams, and from a random one."""

import copy

import numpy as np
import pytest
from support.keepers import Augments, Keyless, noisy
from support.parts import Rows, Streaming

from resilient_loader.replay.probe import UnreadableSource, probe


def kind_of_source(*sources, seed=0):
    """Each probe has a copy of its own, as each has a process of its own."""
    reads = b""
    while True:
        kind, reads, _ = probe(copy.deepcopy(sources), earlier=reads, seed=seed, before_read=int)
        if not reads:
            return kind


class Made:
    def __init__(self, read, length=10**6):
        self.read, self.length, self.turn = read, length, -1

    def __len__(self):
        return self.length

    def __getitem__(self, key):
        self.turn += 1
        return self.read(key, self.turn)


@pytest.mark.parametrize(
    "source, kind",
    [
        (Made(lambda key, turn: key), "indexed"),
        (Made(lambda key, turn: key % 20 == 0), "indexed"),
        (Made(lambda key, turn: 1 // (key % 5) + key), "indexed"),
        (Made(lambda key, turn: list(range(300))[key], length=10**12), "indexed"),
        (Made(lambda key, turn: key, length=1), "indexed"),
        (Made(lambda key, turn: turn), "streams"),
        (Made(lambda key, turn: turn, length=2), "streams"),
        (Made(lambda key, turn: turn % 3), "streams"),
        (Made(lambda key, turn: turn // 30), "streams"),
        (Made(lambda key, turn: {"id": turn, "crop": np.random.random()}), "streams"),
        (Made(lambda key, turn: {"id": key, "crop": np.random.random()}), "random"),
        (Made(lambda key, turn: {"split": "train", "crop": np.random.random()}), "streams"),
        (Augments(), "random"),
        (Keyless(noisy), "unrepeatable"),
        (Made(lambda key, turn: 0), "unknown"),
    ],
)
def test_the_probe_tells_sources_apart(source, kind):
    assert {kind_of_source(source, seed=seed) for seed in range(10)} == {kind}


def test_a_source_that_cannot_be_read_gets_no_result():
    with pytest.raises(UnreadableSource) as caught:
        kind_of_source(Made(lambda key, turn: 1 // 0))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_one_stream_among_many_sources_decides():
    assert kind_of_source(*[Rows(50)] * 1000, Streaming()) == "streams"
