"""The files that a pipeline's sources name."""

import collections
import os
from collections.abc import Iterator
from typing import Any

from resilient_loader.pipelines.plan import hugging_face
from resilient_loader.pipelines.plan.stages import Plan, Stage
from resilient_loader.pipelines.plan.workers import is_mp_prefetch

_HF_FILE_LISTS = ("base_files", "files", "original_files", "tar_paths", "filepaths")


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
    """By a stream of grain's, or by one that a source of the user's holds."""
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
