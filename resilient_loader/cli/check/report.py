"""The questions that `check` answers, and its answers as sentences or as JSON."""

import dataclasses
import enum
import json
import textwrap
from collections.abc import Sequence

from resilient_loader.cli import stages
from resilient_loader.stats import StageStats

QUESTIONS = {
    "pickle": "Can it be sent to workers?",
    "determinism": "Is it deterministic?",
    "state": "Is grain's own state exact?",
    "kill": "Do killed workers give the same stream?",
    "rows": "Do the workers share the rows, with none duplicated or lost?",
}


class Status(enum.Enum):
    OK = "ok"
    FINDING = "finding"
    UNKNOWN = "unknown"


@dataclasses.dataclass(frozen=True)
class Answer:
    """The answer to one question. `fix` repairs a finding, or settles what is unknown."""

    status: Status
    message: str
    fix: str = ""
    figures: dict[str, float] = dataclasses.field(default_factory=dict)


Answers = dict[str, Answer]


def ok(message: str, **figures: float) -> Answer:
    return Answer(Status.OK, message, "", figures)


def finding(message: str, fix: str, **figures: float) -> Answer:
    return Answer(Status.FINDING, message, fix, figures)


def unknown(message: str, fix: str = "", **figures: float) -> Answer:
    return Answer(Status.UNKNOWN, message, fix, figures)


def has_findings(answers: Answers) -> bool:
    return any(answer.status is Status.FINDING for answer in answers.values())


def as_json(target: str, answers: Answers, timed: Sequence[StageStats]) -> str:
    checks = {
        name: {**dataclasses.asdict(answer), "status": answer.status.value}
        for name, answer in answers.items()
    }
    whole = {"pipeline": target, "sound": not has_findings(answers), "checks": checks}
    return json.dumps({**whole, "stages": list(map(vars, timed))}, indent=2)


def as_text(target: str, answers: Answers, timed: Sequence[StageStats]) -> str:
    lines = []
    for name, answer in answers.items():
        lines.append(f"{answer.status.value:9}{QUESTIONS[name]}")
        lead = "Fix" if answer.status is Status.FINDING else "To find out"
        for text in (answer.message, answer.fix and f"{lead}: {answer.fix}"):
            lines += (" " * 9 + line for line in textwrap.wrap(text, 88, break_on_hyphens=False))
    statuses = [answer.status for answer in answers.values()]
    found, open_questions = statuses.count(Status.FINDING), statuses.count(Status.UNKNOWN)
    summary = f"{target}: {found or 'no'} finding{'s' * (found != 1)}"
    if open_questions:
        summary += f"; {open_questions} of {len(answers)} questions could not be settled"
    return "\n".join([*lines, *(["", stages.table(timed)] if timed else []), "", f"{summary}."])


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} seconds" if seconds >= 2 else "a second or two"
