"""Imports modules in a template, and finds out whether it is still safe to fork."""

import gc
import importlib
import random
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from resilient_loader.core import messages as p
from resilient_loader.replay import generators
from resilient_loader.system import kernel

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)


def first_unsafe(names: Iterable[str], tell: Callable[[p.Unforkable], None]) -> p.Unforkable | None:
    """Import modules, up to the first after which this process may not fork workers."""
    before = _Traces()
    for name in (name for name in names if name not in sys.modules):
        gc.freeze()  # so that only this module's objects are listed below
        tell(p.Unforkable(name, "crashed or hung the template"))  # in case it does
        try:
            importlib.import_module(name)
        except (Exception, SystemExit) as error:  # a worker tries again, with the trainer's flags
            return p.Unforkable(name, f"raised {error!r} in the template")
        if hazard := before.hazard(name):
            return p.Unforkable(name, hazard)
    return None


class _Traces:
    """What an import may leave behind."""

    def __init__(self) -> None:
        self._threads, self._descriptors = kernel.lasting_threads(), kernel.open_descriptors()
        self._seeds = generators.states()

    def hazard(self, name: str) -> str:
        # A fork keeps one thread, and any lock that another held stays held for ever.
        if threading.active_count() > 1 or kernel.lasting_threads() > self._threads:
            return "starts a thread"
        if kernel.open_descriptors() - self._descriptors:
            return "opens a file or a connection, which forks would share"
        torch = sys.modules.get("torch")
        earlier, self._seeds = self._seeds, generators.states()
        drawn = (generators.is_drawn_from(own, self._seeds[name]) for name, own in earlier.items())
        if not all(drawn) or (torch and torch.initial_seed() < 1 << 32):
            return "seeds a global random generator"
        # Libraries draw ids as they are imported. What the user's module draws may be a seed.
        if not earlier.items() <= self._seeds.items() and "-packages" not in str(
            getattr(sys.modules.get(name), "__file__", "")
        ):
            return "draws random numbers, which every fork would share"
        reseeded = {id(generator) for generator in _global_generators()}
        kinds = (*_GENERATORS, torch.Generator) if torch else _GENERATORS
        for value in gc.get_referents(*gc.get_objects()):
            # By type, since `isinstance` would wake lazy proxies.
            if (
                issubclass(type(value), kinds)
                and id(value) not in reseeded
                and type(value) is not random.SystemRandom
            ):
                return "makes a random generator, from which every fork would draw the same numbers"
        return ""


def _global_generators() -> list[Any]:
    """The generators that libraries keep for all to use, each of which has `seed()`."""
    places = (
        ("random", "_inst"),
        ("numpy.random.mtrand", "_rand"),
        ("torch", "default_generator"),
        ("datasets.fingerprint", "fingerprint_rng"),
    )
    found = (getattr(sys.modules.get(module), name, None) for module, name in places)
    return [generator for generator in found if generator is not None]


def reseed() -> None:
    """Seed libraries in a fork, as importing them afresh would."""
    for generator in _global_generators():
        generator.seed()
