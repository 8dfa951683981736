"""What the hosts' votes on one batch add up to. No I/O; votes and decisions are JSON objects.

A vote always has "setup", and may have:
  "step": the batches before this one, where the host's state records that
  "ended": who ran out of data, if the host can make no batch for that reason
  "more": whether any of its pipelines has a batch
  "unfit": why its batch cannot be placed, which does not matter if another host has ended
  "shapes", "digests": of its placed batch
  "skipped": before the first batch, whether its data lasted through a skip
  "rows", "form": when padding, what its batch needs
A decision with "error" or "end" is the last.
"""

from collections.abc import Mapping
from typing import Any

from resilient_loader.devices.arrays import FIX_SHORT

Vote = dict[str, Any]
Decision = dict[str, Any]

SAME_ORDER = "Every host must call iter() and set_state() in the same order, on the same loaders"


def is_last(decision: Decision) -> bool:
    return "error" in decision or "end" in decision


def decide(votes: Mapping[int, Vote]) -> Decision:
    if error := _differing(votes, "setup", "{} has {}", SAME_ORDER):
        return {"error": error}
    fix = f"Restore all hosts from one checkpoint. {SAME_ORDER}"
    if error := _differing(votes, "step", "{} is at step {}", fix):
        return {"error": error}
    if any("skipped" in vote for vote in votes.values()):
        return {"skipped": all(vote["skipped"] for vote in votes.values())}
    if any("rows" in vote for vote in votes.values()):
        forms = [vote["form"] for vote in votes.values() if "form" in vote]
        rows = max(vote["rows"] for vote in votes.values())
        return {"rows": rows, "form": forms[0]} if forms else {"end": None}
    if ended := [vote["ended"] for vote in votes.values() if "ended" in vote]:
        return {"end": ended[0] if any(vote["more"] for vote in votes.values()) else None}
    unfit = next((vote["unfit"] for vote in votes.values() if "unfit" in vote), None)
    error = unfit or _differing_shapes(votes) or _differing_rows(votes)
    return {"error": error} if error else {}


def _differing(votes: Mapping[int, Vote], key: str, phrase: str, fix: str) -> str | None:
    said = [(f"host {host}", vote[key]) for host, vote in votes.items() if key in vote]
    other = next((pair for pair in said if pair[1] != said[0][1]), None)
    return other and f"{phrase.format(*said[0])}, but {phrase.format(*other)}. {fix}"


def _differing_shapes(votes: Mapping[int, Vote]) -> str | None:
    (first, expected), *others = ((host, vote["shapes"]) for host, vote in votes.items())
    for host, shapes in others:
        if shapes != expected:
            name = next(
                name for name in expected | shapes if expected.get(name) != shapes.get(name)
            )
            return (
                f"the global {name} is {expected.get(name, 'missing')} on host {first}, but "
                f"{shapes.get(name, 'missing')} on host {host}. {FIX_SHORT}"
            )
    return None


def _differing_rows(votes: Mapping[int, Vote]) -> str | None:
    seen: dict[str, tuple[int, str]] = {}
    for host, vote in votes.items():
        for label, digest in vote["digests"].items():
            first, expected = seen.setdefault(label, (host, digest))
            if digest != expected:
                fix = (
                    "Seed everything random in the pipeline, with the same seed on every host"
                    if label.startswith("data shard")
                    else "Give such hosts the same data, or give ResilientLoader a factory "
                    "(ShardOptions -> pipeline), and it chooses each host's shards. Axis 0 always "
                    "holds the rows: to accumulate gradients, shard that, as P('data') does, and "
                    "cut it into microbatches within your step"
                )
                return f"hosts {first} and {host} both hold {label}, but their data differs. {fix}"
    return None
