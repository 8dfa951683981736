"""Which of the loader's options apply under MaxText, and how the command takes them."""

import dataclasses
import inspect
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from resilient_loader import ConfigError, Recovery, ResilientLoader

_PREFIX = "--loader."

_OWN_ARRAYS = "MaxText builds the global arrays itself"
_REFUSED = {
    "workers": "it would change MaxText's batches; set grain_worker_count",
    "uneven": "set generate_padding_batch_train or generate_padding_batch_eval",
    "data_shards": "MaxText cuts the data into shards itself",
    "sharding": _OWN_ARRAYS,
    "mask_key": _OWN_ARRAYS,
    "device_prefetch": _OWN_ARRAYS,
}
_ONLY_IN_PYTHON = ("recovery", "on_event", "retry_on")


# What unpickling a pipeline imports. Each evaluation starts new workers, which would repeat it.
_SLOW_IMPORTS = (
    "maxtext.input_pipeline.input_pipeline_utils",
    "datasets",
    "pyarrow.parquet",
    "transformers.models.auto.tokenization_auto",
)


def _loader_names() -> list[str]:
    parameters = inspect.signature(ResilientLoader).parameters.values()
    return [p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.name not in _REFUSED]


def _check_name(name: str, known: Sequence[str]) -> None:
    if name in _REFUSED:
        raise ConfigError(f"the option {name} does not apply under MaxText: {_REFUSED[name]}")
    if name not in known:
        raise ConfigError(f"there is no option {name!r}; the options are {', '.join(known)}")


def check(options: Mapping[str, Any]) -> None:
    """Check the names, and the values that `for_dataset` reads. The loader checks the rest."""
    for name in options:
        _check_name(name, _loader_names())
    if not isinstance(options.get("recovery", Recovery()), Recovery):
        raise ConfigError(f"recovery must be a Recovery, got {options['recovery']!r}")
    if not isinstance(options.get("preload", ()), list | tuple):
        raise ConfigError(f"preload must be a list of module names, got {options['preload']!r}")


def for_loader(options: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `ResilientLoader`, once MaxText has built a pipeline."""
    in_use = [name for name in _SLOW_IMPORTS if name in sys.modules]
    return {**options, "preload": [*options.get("preload", ()), *in_use]}


def from_command_line(arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Split the arguments into the options of `install` and what is left for MaxText."""
    of_recovery = [field.name for field in dataclasses.fields(Recovery)]
    known = [name for name in (*_loader_names(), *of_recovery) if name not in _ONLY_IN_PYTHON]
    options, rest = {}, []
    for argument in arguments:
        if not argument.startswith(_PREFIX):
            rest.append(argument)
            continue
        name, equals, text = argument.removeprefix(_PREFIX).partition("=")
        if name in _ONLY_IN_PYTHON:
            raise ConfigError(f"{name} is a Python object: give it to install() in a script")
        _check_name(name, known)
        if not equals:
            raise ConfigError(f"{argument} needs a value: write {argument}=VALUE")
        options[name] = _value(text)
    recovery = Recovery(**{name: options.pop(name) for name in of_recovery if name in options})
    return {**options, "recovery": recovery}, rest


def _value(text: str) -> Any:
    """JSON, or else a bare word. MaxText's users also write True and False."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text
