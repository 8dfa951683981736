"""The files that a pipeline reads, and whether a new worker finds its data as the pass did."""

import collections
import contextlib
import dataclasses
import os
import stat
from collections.abc import Iterator
from typing import Any, NamedTuple

import grain
import xxhash

from resilient_loader.errors import WorkerFailedError
from resilient_loader.pipelines import graph
from resilient_loader.pipelines import internals as g
from resilient_loader.pipelines.streams import hf_stages, maxtext
from resilient_loader.replay.bytecode import ignores_key

# A longer list in a source of the user's has a file for each record, which no worker keeps open.
_MOST_OWN_FILES = 1000
_HEAD_BYTES = 4096
_HF_FILE_LISTS = ("base_files", "files", "original_files", "tar_paths", "filepaths")


def hugging_face_streams(nodes: list[Any]) -> list[Any]:
    sources = [n._source if type(n) is g.source.SourceMapDataset else n for n in nodes]
    streams = [node._hf_ds for node in nodes if graph.is_hugging_face(node)]
    return streams + [one.dataset for one in sources if maxtext.is_source(one)]


def stream_files(nodes: list[Any]) -> list[list[str]]:
    """The paths of each stream that reads files. The datasets of an interleave are one stream."""
    interleaves = (n for n in nodes if graph.is_interleave(n) and not graph.is_mp_prefetch(n))
    owners = {id(node): id(one) for one in interleaves for node in graph.walk(one)}
    found: dict[object, list[str]] = collections.defaultdict(list)
    for node in nodes:
        for number, paths in enumerate(filter(None, _own_files(node))):
            found[owners.get(id(node), (id(node), number))] += paths
    return list(found.values())


def _own_files(node: Any) -> Iterator[list[str]]:
    for rows in hugging_face_streams([node]):
        for arguments in (vars(stage).get("kwargs", {}) for stage in hf_stages.walk(rows)):
            yield next(filter(None, (_paths(arguments.get(name)) for name in _HF_FILE_LISTS)), [])
    if graph.is_grains(node) and isinstance(node, grain.IterDataset):
        yield _paths(vars(node).get("_paths", vars(node).get("_path")))
    if graph.makes_datasets(node):
        yield from map(_paths, graph.sources(node._datasets))


def record_files(nodes: list[Any]) -> list[list[str]]:
    """The paths of each ArrayRecord source."""
    sources = (node._source for node in nodes if type(node) is g.source.SourceMapDataset)
    return [_paths(s._paths) for s in sources if isinstance(s, grain.sources.ArrayRecordDataSource)]


def length(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, OverflowError, NotImplementedError):
        return None


def _paths(value: Any) -> list[str]:
    values = value if type(value) in (list, tuple) else [value]
    is_paths = all(isinstance(one, str | os.PathLike) for one in values)
    return list(map(os.fspath, values)) if is_paths else []


class _File(NamedTuple):
    """With its `head`, a file may grow: it may be a log that its owner writes."""

    size: int
    modified_ns: int
    head: tuple[int, int] | None


@dataclasses.dataclass(frozen=True)
class Found:
    """The lengths of a pipeline's sources, and its local files, as a pass finds them."""

    lengths: list[int | None]
    files: dict[str, _File]

    @classmethod
    def now(cls, root: Any) -> "Found":
        nodes, files = graph.walk(root), {}
        readers = [
            *graph.sources(root),
            *(n for n in nodes if not (n.parents or graph.is_grains(n))),
        ]
        held = (v for one in readers for v in getattr(one, "__dict__", {}).values())
        short = (v for v in held if type(v) not in (list, tuple) or len(v) <= _MOST_OWN_FILES)
        paths = {path: True for value in short for path in _paths(value)}
        paths |= {p: False for listed in stream_files(nodes) + record_files(nodes) for p in listed}
        for path, may_grow in paths.items():
            with contextlib.suppress(OSError, ValueError):  # it is no local file
                if stat.S_ISREG((status := os.stat(path)).st_mode) and status.st_size:
                    head = _head(path, status.st_size) if may_grow else None
                    files[path] = _File(status.st_size, status.st_mtime_ns, head)
        return cls(list(map(length, graph.sources(root))), files)

    def check(self, root: Any) -> None:
        for source, then in zip(graph.sources(root), self.lengths, strict=True):
            if (now := length(source)) != then and not ignores_key(source):
                name = type(source).__name__
                raise _changed(f"the source {name} had {then} records, and has {now} now")
        for path, file in self.files.items():
            try:
                status = os.stat(path)
            except OSError:  # an outage, which shows if the file is needed
                continue
            if (status.st_size, status.st_mtime_ns) == file[:2]:
                continue
            if (
                file.head is None
                or status.st_size <= file.size
                or _head(path, file.size) != file.head
            ):
                raise _changed(f"the file {path} has been changed or replaced")


def _head(path: str, size: int) -> tuple[int, int]:
    """Its inode, and a digest of both ends of its first `size` bytes."""
    with open(path, "rb") as file:
        count = min(size, _HEAD_BYTES)
        ends = file.read(count) + os.pread(file.fileno(), count, size - count)
        return os.fstat(file.fileno()).st_ino, xxhash.xxh3_64_intdigest(ends)


def _changed(what: str) -> WorkerFailedError:
    return WorkerFailedError(
        f"the data has changed since this pass began: {what}, so a new worker could repeat or lose "
        "records. Put the data back as it was, build the pipeline again, and restore the state."
    )
