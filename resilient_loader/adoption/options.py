"""The loader's options for a program that builds its own pipelines, and their `--loader.` form."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from resilient_loader.errors import ConfigError
from resilient_loader.options import HostOptions, Recovery

PREFIX = "--loader."

Refusals = Mapping[str, str]
"""The options that do not apply, each with the reason."""

CHANGE_THE_BATCHES: Refusals = dict.fromkeys(
    ("workers", "sharding", "data_shards", "uneven", "mask_key", "device_prefetch"),
    "the program makes its own batches; to use it, wrap the pipeline in ResilientLoader",
)

_OF_LOADER = [f.name for f in dataclasses.fields(HostOptions) if f.name not in CHANGE_THE_BATCHES]
_OF_RECOVERY = [field.name for field in dataclasses.fields(Recovery)]
_ONLY_IN_PYTHON = ("recovery", "on_event", "retry_on")


def _check_name(name: str, known: Sequence[str], refusals: Refusals) -> None:
    if name in refusals:
        raise ConfigError(f"the option {name} does not apply: {refusals[name]}")
    if name not in known:
        raise ConfigError(f"there is no option {name!r}; the options are {', '.join(known)}")


def for_the_loader(options: Mapping[str, Any], refusals: Refusals) -> dict[str, Any]:
    """Check the options, and move those that are fields of `Recovery` into one."""
    for name in options:
        _check_name(name, [*_OF_LOADER, *_OF_RECOVERY], refusals)
    rest = {name: value for name, value in options.items() if name in _OF_LOADER}
    fields = {name: value for name, value in options.items() if name in _OF_RECOVERY}
    return {**rest, "recovery": dataclasses.replace(HostOptions(**rest).recovery, **fields)}


def from_command_line(
    arguments: Sequence[str], refusals: Refusals
) -> tuple[dict[str, Any], list[str]]:
    """Split the arguments into the options of `install` and what is left for the program."""
    known = [name for name in (*_OF_LOADER, *_OF_RECOVERY) if name not in _ONLY_IN_PYTHON]
    options, rest = {}, []
    for argument in arguments:
        if not argument.startswith(PREFIX):
            rest.append(argument)
            continue
        name, equals, text = argument.removeprefix(PREFIX).partition("=")
        if name in _ONLY_IN_PYTHON:
            raise ConfigError(f"{name} is a Python object: give it to install() in a script")
        _check_name(name, known, refusals)
        if not equals:
            raise ConfigError(f"{argument} needs a value: write {argument}=VALUE")
        options[name] = _value(text)
    return for_the_loader(options, refusals), rest


def _value(text: str) -> Any:
    """JSON, or else a bare word. Python's True and False pass too."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text
