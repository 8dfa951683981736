"""Orbax arguments that restore a checkpoint on any number of hosts.

They stand where `grain.checkpoint.CheckpointSave` and `CheckpointRestore` would, and read and write
the same files, so either pair restores what the other saved.
"""

import dataclasses
from typing import Any

from resilient_loader.core.hosts import this_process
from resilient_loader.errors import ConfigError
from resilient_loader.iterator import ResilientIterator
from resilient_loader.state import files
from resilient_loader.state.parsing import parse, to_json

try:
    import orbax.checkpoint as ocp
except ModuleNotFoundError as error:
    if error.name not in ("orbax", "orbax.checkpoint"):
        raise
    raise ModuleNotFoundError(
        "resilient_loader.checkpoint needs Orbax; run: pip install 'resilient-loader[orbax]'",
        name=error.name,
    ) from error

__all__ = ["CheckpointHandler", "CheckpointRestore", "CheckpointSave"]


class CheckpointHandler(ocp.CheckpointHandler):  # type: ignore[misc]
    """Orbax finds it from the arguments; name it only in a handler registry of your own."""

    def save(self, directory: Any, args: "CheckpointSave") -> None:
        # Orbax waits for a handler like this one, so an asynchronous save has the caller's step.
        state = args.item.get_state()
        text = state.decode() if isinstance(state, bytes) else to_json(state, indent=4)
        files.write_state(files.as_path(directory), text, *this_process())

    def restore(self, directory: Any, args: "CheckpointRestore") -> ResilientIterator:
        iterator = args.item
        current = parse(iterator.get_state()) if this_process()[1] > 1 else {}
        iterator.set_state(files.read_checkpoint(directory, current, *this_process()))
        iterator.start_prefetch()  # the workers start while the model is being restored
        return iterator


@dataclasses.dataclass
class _Arguments(ocp.args.CheckpointArgs):  # type: ignore[misc]
    item: ResilientIterator

    def __post_init__(self) -> None:
        if not isinstance(self.item, ResilientIterator):
            raise ConfigError(
                f"{type(self).__name__} takes the iterator of a ResilientLoader, as iter(loader) "
                f"gives it; got a {type(self.item).__name__}. If stages follow the loader, use "
                f"grain.checkpoint.{type(self).__name__}"
            )


@ocp.args.register_with_handler(CheckpointHandler, for_save=True)
class CheckpointSave(_Arguments):
    """Saves `item`, an iterator. Each host writes one file, which appears whole or not at all."""


@ocp.args.register_with_handler(CheckpointHandler, for_restore=True)
class CheckpointRestore(_Arguments):
    """Restores `item`, an iterator, in place, from the files of any number of hosts."""
