"""State files in a checkpoint directory, under grain's names: one for each host."""

import os
import re
import uuid
from pathlib import Path
from typing import Any

from resilient_loader.errors import StateError
from resilient_loader.state import merge
from resilient_loader.state.parsing import ELASTIC_KEY, MAX_BYTES, UnreadState, count, parse
from resilient_loader.state.records import SavedShards, State, read_joined, shard_of, step_of

_NAME = re.compile(r"process_(0|[1-9][0-9]{0,8})-of-([1-9][0-9]{0,8})\.json")
# Up to here every host reads every file, so that all of them refuse a bad checkpoint alike.
_FEW_HOSTS = 16


def as_path(directory: Any) -> Any:
    """An absolute path. Path objects of other libraries, as for `gs://`, keep their kind."""
    if "://" not in str(directory):
        return Path(os.path.abspath(os.fspath(directory)))
    if hasattr(directory, "iterdir"):
        return directory
    from etils import epath  # one of grain's own requirements

    return epath.Path(directory)


def file_name(index: int, total: int) -> str:
    return f"process_{index}-of-{total}.json"


def write_state(directory: Any, text: str, index: int, total: int) -> None:
    """The file appears whole or not at all, with no lock taken."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        present = list(directory.iterdir())
    except FileNotFoundError:  # an object store has no empty directories
        present = []
    for path in present:
        if host_count(path) not in (None, total):
            raise StateError(
                f"{directory} holds {path.name}, and no one could tell it from the files of this "
                f"run on {total} hosts; save to a new directory"
            )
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


def host_count(path: Any) -> int | None:
    """The number of hosts that a file's name gives, if it is one of grain's names."""
    return int(match[2]) if (match := _NAME.fullmatch(path.name)) else None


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
    if missing < totals[0]:
        raise StateError(
            f"{directory} is missing {file_name(missing, totals[0])}: it has the files of "
            f"{len(present)} of {totals[0]} hosts"
        )
    return [directory / file_name(index, totals[0]) for index in range(totals[0])]


def read_all(paths: list[Any]) -> State:
    """The state of all hosts, merged if there are several, so that any host can restore it."""
    return read_state(paths[0]) if len(paths) == 1 else _merged(paths)


def _merged(paths: list[Any], note: str = "") -> State:
    states = [read_state(path) for path in paths]
    try:
        return merge.merge_states(states)
    except StateError as error:
        raise StateError(f"{paths[0].parent}{note}: {error}") from None


def read_checkpoint(directory: Any, current: State, index: int, total: int) -> State | UnreadState:
    """What host `index` of `total`, whose iterator has the state `current`, is to restore.

    A failure is returned for `set_state` to raise. The other hosts may not have met it, and a host
    that skipped their `set_state` would never vote with them again.
    """
    try:
        paths = host_files(as_path(directory))
        if len(paths) != total:  # a lone file is merged too, and then says that it is one host's
            return _merged(paths, f" was saved by {len(paths)} hosts, and this run has {total}")
        own = read_state(paths[index])
        if total > 1 and not _suffices(own, current):
            return _merged(paths)
        # In a ring, any two hosts that differ leave a pair of neighbours that differ.
        few = total <= _FEW_HOSTS
        to_read = paths if few else [paths[(index + 1) % total]]
        states = [own if path == paths[index] else read_state(path) for path in to_read]
        for path, state in zip(to_read, states, strict=True):
            _check_same_step(paths[index], own, path, state)
        shards = [saved for saved in map(read_joined, states) if isinstance(saved, SavedShards)]
        if few and 1 < total == len(shards):
            merge.count_shards(shards)
        return own
    except Exception as error:  # a remote file system raises its own kinds
        return UnreadState(error)


def _suffices(own: State, current: State) -> bool:
    """Whether a host's own file holds all that it runs now: it may have been given other shards."""
    saved, now = read_joined(own), read_joined(current)
    if isinstance(saved, SavedShards) and isinstance(now, SavedShards):
        return saved.total == now.total and set(now.shards) <= set(saved.shards)
    if saved or now:
        return False
    shard = shard_of(own)
    return shard is None or shard.total == 1 or shard == shard_of(current)


def _check_same_step(path: Any, state: State, other_path: Any, other: State) -> None:
    for measure in (step_of, _elastic_index):
        one, two = measure(state), measure(other)
        if one is not None and two is not None and one != two:
            raise StateError(
                f"the hosts were saved with different steps: {one} in {path}, and {two} in "
                f"{other_path.name}"
            )


def _elastic_index(state: State) -> int | None:
    return count(state, ELASTIC_KEY) if merge.is_elastic(state) else None
