"""Whether a new worker finds a pipeline's data as the pass did."""

import contextlib
import dataclasses
import os
import stat
from typing import NamedTuple

import xxhash

from resilient_loader.errors import WorkerFailedError
from resilient_loader.pipelines.plan import files
from resilient_loader.pipelines.plan.stages import Plan, length
from resilient_loader.replay.bytecode import ignores_key

# A longer list in a source of the user's has a file for each record, which no worker keeps open.
_MOST_OWN_FILES = 1000
_HEAD_BYTES = 4096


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
    def now(cls, plan: Plan) -> "Found":
        readers = (s.reader for s in plan.stages if not s.inputs and (s.is_indexed or not s.kind))
        held = (v for one in readers for v in getattr(one, "__dict__", {}).values())
        short = (v for v in held if type(v) not in (list, tuple) or len(v) <= _MOST_OWN_FILES)
        paths, found = {path: True for value in short for path in files.paths_in(value)}, {}
        known = files.of_streams(plan.stages) + files.of_records(plan.stages)
        paths |= {path: False for listed in known for path in listed}
        for path, may_grow in paths.items():
            with contextlib.suppress(OSError, ValueError):  # it is no local file
                if stat.S_ISREG((status := os.stat(path)).st_mode) and status.st_size:
                    head = _head(path, status.st_size) if may_grow else None
                    found[path] = _File(status.st_size, status.st_mtime_ns, head)
        return cls([length(source.reader) for source in plan.sources], found)

    def check(self, plan: Plan) -> None:
        for source, then in zip(plan.sources, self.lengths, strict=True):
            if (now := length(source.reader)) != then and not ignores_key(source.reader):
                raise _changed(f"the source {source.name} had {then} records, and has {now} now")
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
