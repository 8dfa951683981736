"""The files that a pipeline's sources name."""

import collections
import copy
import itertools
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import grain

from resilient_loader.core.positions import Skip
from resilient_loader.pipelines.plan import hugging_face
from resilient_loader.pipelines.plan.stages import Plan, Stage, replace_inputs
from resilient_loader.pipelines.plan.workers import is_mp_prefetch

_HF_FILE_LISTS = ("base_files", "files", "original_files", "tar_paths", "filepaths")
START_STATES = {
    "ParquetIterDataset": {"row_group": 0, "index_within_row_group": 0},
    "TFRecordIterDataset": {"reader_offset": 0},
}
_ROW_OF = re.compile(r"(piece \d+ of )*\d+ of |")


def hugging_face_rows(stage: Stage) -> Any:
    """The Hugging Face stream that a stage reads, or None."""
    if stage.is_hugging_face:
        return stage.contents
    return stage.reader.dataset if hugging_face.is_maxtexts(stage.reader) else None


def of_streams(stages: list[Stage]) -> list[list[str]]:
    """The paths of each stream that reads files. The datasets of an interleave are one stream."""
    interleaves = (one for one in stages if one.is_interleave and not is_mp_prefetch(one))
    owners = {stage: one for one in interleaves for stage in one.below()}
    found: dict[object, list[str]] = collections.defaultdict(list)
    for stage in stages:
        for number, paths in enumerate(filter(None, _own_files(stage))):
            found[owners.get(stage, (stage, number))] += paths
    return list(found.values())


def _files_of(rows: Any) -> Iterator[list[str]]:
    for inner in hugging_face.walk(rows):
        yield of_shard(vars(inner).get("kwargs", {}))


def of_shard(arguments: Any) -> list[str]:
    """The paths among the arguments with which a Hugging Face stream reads a shard, or several."""
    listed = (arguments.get(name) for name in _HF_FILE_LISTS if isinstance(arguments, dict))
    return next(filter(None, map(paths_in, listed)), [])


def _own_files(stage: Stage) -> Iterator[list[str]]:
    yield from _files_of(hugging_face_rows(stage))
    if not stage.is_indexed:
        yield paths_in(stage.paths)
    if stage.makes_datasets:
        yield from (paths_in(source.reader) for source in Plan(stage.contents).sources)


def reads_the_hub(plan: Plan) -> bool:
    """Whether a stream of grain's, or one that a user's source holds, reads from the Hub."""
    owners = (stage.reader for stage in plan.stages if not stage.inputs)
    held = [value for one in owners for value in getattr(one, "__dict__", {}).values()]
    paths = (path for rows in held for listed in _files_of(rows) for path in listed)
    return any("hf://" in path or "://huggingface.co/" in path for path in paths)


def of_records(stages: list[Stage]) -> list[list[str]]:
    """The paths of each ArrayRecord source."""
    return [paths_in(stage.paths) for stage in stages if stage.is_indexed and stage.paths]


def paths_in(value: Any) -> list[str]:
    values = value if type(value) in (list, tuple) else [value]
    is_paths = all(isinstance(one, str | os.PathLike) for one in values)
    return list(map(os.fspath, values)) if is_paths else []


def follow_moves(plan: Plan) -> Callable[[Skip], Skip]:
    """Gives a skip the path that its file has now: the one of its source that ends most alike."""
    by_name = collections.defaultdict(list)
    for leaf in plan.leaves:
        stages = list(leaf.below())
        for path in {path for listed in of_streams(stages) + of_records(stages) for path in listed}:
            by_name[os.path.basename(path)].append(("/".join(plan.branch_of[leaf]), path))

    def moved(skip: Skip) -> Skip:
        row = "" if skip.is_file else _ROW_OF.match(skip.key)[0]  # type: ignore[index]
        old = skip.key[len(row) :]
        named = by_name.get(os.path.basename(old), ()) if row or skip.is_file else ()
        own = (
            path for source, path in named if re.match(rf"{re.escape(source)}([/ ]|$)", skip.stream)
        )
        paths = set(own) or {path for _, path in named}
        ranks = sorted((_ends_alike(old, p), p) for p in paths)
        if old in paths or not ranks or (ranks[1:] and ranks[-1][0] == ranks[-2][0]):
            return skip
        return skip._replace(key=row + ranks[-1][1])

    return moved


def _ends_alike(one: str, other: str) -> int:
    pairs = zip(one.split("/")[::-1], other.split("/")[::-1], strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def unopened(stage: Stage) -> Any:
    """A dataset with the same state at its start, whose iterator opens none of grain's files."""
    if stage.kind in START_STATES:
        file = _Unopened(START_STATES[stage.kind])
        if (count := len(paths_in(stage.paths))) < 2:
            return file
        cycle = stage.as_interleave()._cycle_length
        return grain.experimental.InterleaveIterDataset([file] * count, cycle_length=cycle)
    if stage.is_indexed or not stage.inputs:
        return stage.node
    replace_inputs(node := copy.copy(stage.node), {id(s.node): unopened(s) for s in stage.inputs})
    return node


class _Unopened(grain.IterDataset):  # type: ignore[misc]
    def __init__(self, state: dict[str, int]) -> None:
        super().__init__()
        self._state = state

    def __iter__(self) -> Any:
        iterator = grain.MapDataset.range(0).to_iter_dataset(grain.ReadOptions(0, 0)).__iter__()
        iterator.get_state = self._state.copy
        return iterator
