"""Where the states of `IterDataset.mix` lie within a lane's, and how its sources are named."""

import json
from collections.abc import Iterator
from typing import Any

from resilient_loader.core.positions import MixturePhase
from resilient_loader.errors import StateError
from resilient_loader.state.parsing import expect
from resilient_loader.state.shapes import PARENTS

_WITHIN = " > "  # a name may well have a slash
_MIXTURE = {"parents", "index", "stop"}


def path_of(mixture: str, source: str) -> str:
    """The outermost mixture's own path is empty."""
    return f"{mixture}{_WITHIN}{source}" if mixture else source


def is_within(path: str, sources: set[str]) -> bool:
    names = path.split(_WITHIN)
    return any(_WITHIN.join(names[:end]) in sources for end in range(1, len(names) + 1))


def mixtures_in(state: Any, path: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each mixture's path and state, outermost first, but for those within interleaves."""
    if not isinstance(state, dict):
        return
    if not state.keys() >= _MIXTURE:
        for name in PARENTS:
            yield from mixtures_in(state.get(name), path)
        return
    yield path, state
    sources = state["parents"]
    for key, source in sources.items() if isinstance(sources, dict) else enumerate(sources):
        yield from mixtures_in(source, path_of(path, str(key)))


def reopened(state: Any) -> Any:
    """Have each mixture that has stopped ask that source again, which may have more by now."""
    for _, mixture in mixtures_in(state):
        if mixture["stop"]:
            mixture.update(index=mixture["index"] - 1, stop=False)
    return state


def shares(weights: dict[str, int]) -> str:
    total = sum(weights.values())
    return ", ".join(f"{name} {100 * weight / total:.4g}%" for name, weight in weights.items())


def read_phases(text: Any) -> tuple[MixturePhase, ...]:
    """The phases of a state. They are JSON text, which keeps the order of the sources."""
    try:
        return tuple(_phase(MixturePhase(**one)) for one in json.loads(expect("it", text, str)))
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise StateError(f"'phases' in the state is damaged: {error}") from None


def _phase(phase: MixturePhase) -> MixturePhase:
    weights = {path: numbers(own) for path, own in phase.weights.items()}
    if "" not in weights or min(min(own.values()) for own in weights.values()) < 1:
        raise ValueError("a phase lacks a weight")
    facts = {name: expect("a fact", fact, str) for name, fact in phase.facts.items()}
    return MixturePhase(expect("a step", phase.step, int), weights, numbers(phase.records), facts)


def numbers(value: Any) -> dict[str, int]:
    return {name: expect("a count", n, int) for name, n in expect("it", value, dict).items()}
