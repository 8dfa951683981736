"""The phases of a run's mixtures, as a state has them: JSON text, which keeps their order."""

import json
from typing import Any

from resilient_loader.core.positions import MixturePhase, phases_in_lane
from resilient_loader.errors import StateError
from resilient_loader.state.mixtures import mixtures_in
from resilient_loader.state.parsing import CYCLE_KEY, KEY, expect

UNCHANGED_FIRST = "Restore it into the unchanged pipeline, train a few steps, and save it again"


def write_phases(phases: tuple[MixturePhase, ...]) -> str:
    return json.dumps([phase._asdict() for phase in phases])


def read_phases(text: Any, lanes: int) -> tuple[MixturePhase, ...]:
    try:
        return tuple(
            _read(MixturePhase(**one), lanes) for one in json.loads(expect("it", text, str))
        )
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise StateError(f"'phases' in the state is damaged: {error}") from None


def _read(phase: MixturePhase, lanes: int) -> MixturePhase:
    weights = {path: numbers(own) for path, own in phase.weights.items()}
    if "" not in weights or min(min(own.values()) for own in weights.values()) < 1:
        raise ValueError("a phase lacks a weight")
    if {len(phase.starts), len(phase.passes)} - {0, lanes}:
        raise ValueError("a phase is of another count of workers")
    return MixturePhase(
        expect("a step", phase.step, int),
        weights,
        list(map(numbers, phase.starts)),
        list(map(numbers, phase.passes)),
        numbers(phase.records),
        {name: expect("a fact", fact, str) for name, fact in phase.facts.items()},
    )


def numbers(value: Any) -> dict[str, int]:
    return {name: expect("a count", n, int) for name, n in expect("it", value, dict).items()}


def make_plain(node: dict[str, Any]) -> None:
    """Take the places of removed sources out of a pipeline's node, or refuse it."""
    lanes = node[CYCLE_KEY] if node[KEY].get("layout") == "interleave" else [node]
    phases = read_phases(node[KEY].get("phases", "[]"), len(lanes))
    for number, lane in enumerate(lanes):
        for path, mixture in mixtures_in(lane):
            for start, weights, passes in phases_in_lane(phases, path, number)[-1:]:
                if mixture["index"] < start + any(map(passes.get, weights)):
                    raise StateError(
                        "the mixture has just been changed, and buffers still hold records of the "
                        "old one, so plain grain would repeat and lose some; use a later state"
                    )
                if isinstance(sources := mixture["parents"], dict):
                    mixture["parents"] = {n: sources[n] for n in sources if n in weights}
