"""Small files of numbered rows, and a reader of the user's own. Workers import this."""

import struct

import grain
import numpy as np


def write(folder, sizes, kind="parquet"):
    """File n holds the numbers from 1000 n on."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    paths = [folder / f"{number}.{kind}" for number in range(len(sizes))]
    for number, (path, size) in enumerate(zip(paths, sizes, strict=True)):
        ids = range(1000 * number, 1000 * number + size)
        if kind == "parquet":
            pq.write_table(pa.table({"id": ids}), path, row_group_size=7)
        elif kind == "tfrecord":
            path.write_bytes(b"".join(struct.pack("<QI8sI", 8, 0, b"%8d" % n, 0) for n in ids))
        else:
            path.write_text("".join(f"{n}\n" for n in ids))
    return list(map(str, paths))


class Lines(grain.IterDataset):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def __iter__(self):
        return _LinesIterator(self.path)


class _LinesIterator(grain.DatasetIterator):
    def __init__(self, path):
        super().__init__()
        with open(path) as file:
            self.lines, self.at = file.readlines(), 0

    def __next__(self):
        if self.at == len(self.lines):
            raise StopIteration
        self.at += 1
        return self.lines[self.at - 1]

    def get_state(self):
        return {"at": self.at}

    def set_state(self, state):
        self.at = state["at"]


def as_list(path):
    return grain.MapDataset.source(_LinesIterator(path).lines)


READERS = {
    "parquet": grain.experimental.ParquetIterDataset,
    "tfrecord": grain.experimental.TFRecordIterDataset,
    "lines": Lines,
    "list": as_list,
}


def number(row):
    return int(row["id"] if isinstance(row, dict) else row)


def interleaved(paths, kind="parquet", cycle_length=1):
    """`paths` is a `MapDataset`."""
    files = paths.map(READERS[kind])
    return grain.experimental.InterleaveIterDataset(files, cycle_length=cycle_length).map(number)


def flat(batches):
    return [n for batch in batches for n in np.ravel(batch).tolist()]
