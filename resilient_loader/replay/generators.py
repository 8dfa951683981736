"""The random generators that Python, NumPy and torch keep for all to use."""

import random
import sys
from typing import Any

import numpy as np

State = tuple[int, ...]
"""A Mersenne Twister's 624 words and how many have been used, or torch's seed and a digest."""

_REFILLS = 16


def states() -> dict[str, State]:
    numpys: Any = np.random.get_state(legacy=False)["state"]
    found = {"random": random.getstate()[1]}
    if "key" in numpys:
        found["np.random"] = *numpys["key"].tolist(), numpys["pos"]
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        found["torch"] = generator.initial_seed(), hash(tuple(generator.get_state().tolist()))
    return found


def is_drawn_from(earlier: State, later: State) -> bool:
    """Whether some draws, or none, explain the later state. Otherwise it has been seeded."""
    if len(earlier) == 2 or earlier[:-1] == later[:-1]:
        return earlier[:-1] == later[:-1]
    twister = random.Random()
    twister.setstate((3, earlier, None))
    for _ in range(_REFILLS):
        twister.getrandbits(32 * 624)
        if twister.getstate()[1][:-1] == later[:-1]:
            return True
    return False
