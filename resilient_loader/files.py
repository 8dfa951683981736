"""State files in a checkpoint directory, under grain's names: one for each host."""

import os
import re
import uuid
from pathlib import Path
from typing import Any

from resilient_loader.errors import StateError
from resilient_loader.merge import merge_states
from resilient_loader.state import MAX_BYTES, parse

_NAME = re.compile(r"process_(\d{1,9})-of-(\d{1,9})\.json")


def as_path(directory: Any) -> Any:
    """An absolute path. Path objects of other libraries, as for `gs://`, keep their kind."""
    if "://" in str(directory):
        return directory if hasattr(directory, "iterdir") else _remote(directory)
    return Path(os.path.abspath(os.fspath(directory)))


def _remote(address: str) -> Any:
    from etils import epath  # one of grain's own requirements

    return epath.Path(address)


def file_name(index: int, total: int) -> str:
    return f"process_{index}-of-{total}.json"


def write_state(directory: Any, text: str, index: int, total: int) -> None:
    """The file appears whole or not at all, with no lock taken."""
    directory.mkdir(parents=True, exist_ok=True)
    final = directory / file_name(index, total)
    if not isinstance(final, Path):
        final.write_text(text)  # an object store shows an object only once it is complete
        return
    draft = directory / f".{uuid.uuid4().hex}.tmp"
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(final)
    finally:
        draft.unlink(missing_ok=True)


def read_state(path: Any) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            return parse(file.read(MAX_BYTES + 1))
    except StateError as error:
        raise StateError(f"{path}: {error}") from None


def host_files(directory: Any) -> list[Any]:
    """Every host's file, in order. Raises `StateError` unless they are all there."""
    if not directory.is_dir():
        raise StateError(f"{directory} is not a directory")
    matches = [m for path in directory.iterdir() if (m := _NAME.fullmatch(path.name))]
    totals = sorted({int(match[2]) for match in matches})
    if not totals:
        raise StateError(f"{directory} holds no state file named like {file_name(0, 1)}")
    if len(totals) > 1:
        raise StateError(
            f"{directory} mixes the files of runs on {totals[0]} and {totals[1]} hosts"
        )
    present = {int(match[1]) for match in matches}
    missing = next(index for index in range(len(present) + 1) if index not in present)
    if missing < max(totals[0], 1):
        raise StateError(
            f"{directory} is missing {file_name(missing, totals[0])}: it has the files of "
            f"{len(present)} of {totals[0]} hosts"
        )
    return [directory / file_name(index, totals[0]) for index in range(totals[0])]


def read_checkpoint(directory: Any) -> dict[str, Any]:
    """The state of all hosts, merged if there are several, so that any host can restore it."""
    states = [read_state(path) for path in host_files(directory)]
    return states[0] if len(states) == 1 else merge_states(states)
