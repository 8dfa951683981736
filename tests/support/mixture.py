"""A shuffled, packed mixture of real files, each of whose records has an id. Workers load it."""

import dataclasses
import functools
import os
import signal
import struct
from pathlib import Path

import grain
import numpy as np
from array_record.python.array_record_module import ArrayRecordWriter

from support import streamed
from support.parts import INLINE

x = grain.experimental
FIRST = {"code": 0, "web": 100_000, "logs": 200_000, "books": 300_000}
FILES, ROWS, GROUP = 4, 120, 40


def write(folder):
    """The paths of each source. File f has the ids from `FIRST[name] + f * ROWS`."""
    paths = {
        "web": streamed.write_files(
            folder / "web", [ROWS] * FILES, first=FIRST["web"], group_rows=GROUP
        ),
        "books": streamed.write_files(
            folder / "books", [ROWS] * FILES, "json", first=FIRST["books"]
        ),
        "code": [str(folder / f"code-{n}.array_record") for n in range(FILES)],
        "logs": [str(folder / f"logs-{n}.tfrecord") for n in range(FILES)],
    }
    for number in range(FILES):
        ids = range(number * ROWS, (number + 1) * ROWS)
        writer = ArrayRecordWriter(paths["code"][number], "group_size:1")
        for one in ids:
            writer.write(b"%d" % one)
        writer.close()
        framed = (struct.pack("<QI6sI", 6, 0, b"%d" % (FIRST["logs"] + n), 0) for n in ids)
        Path(paths["logs"][number]).write_bytes(b"".join(framed))
    return paths


def id_of(record):
    return int(record["id"] if isinstance(record, dict) else record)


def decode(record, bad=()):
    """A record with a bad id kills the process if that id is even, and otherwise raises."""
    if (number := id_of(record)) in bad:
        if number % 2:
            raise ValueError("it cannot be decoded")
        os.kill(os.getpid(), signal.SIGSEGV)
    return streamed.tokenize(streamed.row(number))


PACKERS = {
    "split": lambda rows: x.ConcatThenSplitIterDataset(rows, length_struct={"tokens": 24}),
    "first fit": lambda rows: x.FirstFitPackIterDataset(
        rows, length_struct={"tokens": 24}, num_packing_bins=3
    ),
    "best fit": lambda rows: x.BestFitPackIterDataset(
        rows, length_struct={"tokens": 24}, num_packing_bins=3
    ),
    "none": lambda rows: rows.map(lambda row: {"tokens": row["tokens"][:1]}),
}


@dataclasses.dataclass(frozen=True)
class Mixture:
    """Attributes:
    bad: The ids that fail to decode, at the place that `decodes` names.
    without: The ids that a filter drops there instead, for a reference.
    """

    paths: dict
    weights: tuple = (("code", 1), ("web", 2), ("logs", 1))
    packer: str = "split"
    window: int = 30
    batch_size: int = 4
    epochs: int | None = None
    decodes: str = "in each file"
    bad: frozenset = frozenset()
    without: frozenset = frozenset()

    def _decoded(self, rows, *places):
        if self.decodes not in places:
            return rows
        if self.without:
            rows = rows.filter(lambda record, ids=self.without: id_of(record) not in ids)
        return rows.map(functools.partial(decode, bad=self.bad))

    def _kept(self, rows):
        """Where a record is dropped that kills a later stage. One that raises is dropped there."""
        is_later = self.decodes in ("in each source", "after the mixture") and self.without
        killers = {number for number in self.without if number % 2 == 0}
        return rows.filter(lambda record: id_of(record) not in killers) if is_later else rows

    def source(self, name):
        paths = self.paths[name]
        if name == "code":
            rows = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(paths))
            rows = self._kept(rows.shuffle(seed=1).repeat(self.epochs))
            return self._decoded(rows, "in each file", "in each source").to_iter_dataset(INLINE)
        if name == "books":
            stream = streamed.load(paths, Path(paths[0]).parent / "cache")
            rows = x.HFIterDataset(stream.shuffle(seed=2, buffer_size=20).repeat(self.epochs))
            return self._decoded(self._kept(rows), "in each file", "in each source")
        kind = x.ParquetIterDataset if name == "web" else x.TFRecordIterDataset
        files = grain.MapDataset.source(paths).repeat(self.epochs)
        files = files.map(lambda path: self._decoded(self._kept(kind(path)), "in each file"))
        return self._decoded(x.InterleaveIterDataset(files, cycle_length=2), "in each source")

    def build(self):
        weights = dict(self.weights)
        rows = grain.IterDataset.mix({name: self.source(name) for name in weights}, weights)
        rows = self._decoded(rows, "after the mixture")
        if self.window:
            rows = x.WindowShuffleIterDataset(rows, window_size=self.window, seed=3)
        return PACKERS[self.packer](self._decoded(rows, "after the window")).batch(self.batch_size)

    def but(self, **changes):
        return dataclasses.replace(self, **changes)


def ids_in(batch):
    """The id of each document or part of one, row by row."""
    tokens = batch["tokens"]
    segments = batch.get("tokens_segment_ids", np.ones_like(tokens))
    return [
        [int(row[marks == segment][0]) - 1 for segment in range(1, marks.max() + 1)]
        for row, marks in zip(tokens, segments, strict=True)
    ]
