"""Files of tokenized documents, and the sources that read them as a language model would.

grain is imported only where it is used, so that a peer's memory does not include it.
"""

import dataclasses
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

VOCABULARY = 50_000


def write_parquet(path: Path, column: dict[str, Any], group_rows: int) -> None:
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table(column), path, row_group_size=group_rows)


def write_array_record(path: Path, records: Iterable[bytes]) -> None:
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(path), "group_size:1")
    for record in records:
        writer.write(record)
    writer.close()


def of_bytes(record: bytes) -> dict[str, np.ndarray]:
    return {"tokens": np.frombuffer(record, np.int32)}


def of_row(row: dict[str, Any]) -> dict[str, np.ndarray]:
    return {"tokens": np.asarray(row["tokens"], np.int32)}


@dataclasses.dataclass(frozen=True)
class Corpus:
    """The same documents, of 20 to 620 tokens, as Parquet and as ArrayRecord files."""

    folder: Path
    files: int = 8
    documents_a_file: int = 10_000
    group_rows: int = 1000

    def paths(self, suffix: str) -> list[str]:
        return [str(self.folder / f"{number}.{suffix}") for number in range(self.files)]

    def write(self) -> "Corpus":
        rng = np.random.default_rng(0)
        self.folder.mkdir(exist_ok=True)
        for table, records in zip(self.paths("parquet"), self.paths("array_record"), strict=True):
            sizes = rng.integers(20, 620, self.documents_a_file)
            documents = [rng.integers(1, VOCABULARY, size, np.int32) for size in sizes]
            write_parquet(Path(table), {"tokens": documents}, self.group_rows)
            write_array_record(Path(records), map(np.ndarray.tobytes, documents))
        return self

    def array_record(self, read: Any = None) -> Any:
        import grain

        records = grain.sources.ArrayRecordDataSource(self.paths("array_record"))
        shuffled = grain.MapDataset.source(records).shuffle(seed=1).repeat()
        return shuffled.map(of_bytes).to_iter_dataset(read)


def interleaved(paths: list[str], **options: Any) -> Any:
    """The rows of Parquet files, without end."""
    import grain

    files = grain.MapDataset.source(paths).shuffle(seed=1).repeat()
    tables = files.map(functools.partial(grain.experimental.ParquetIterDataset, **options))
    return grain.experimental.InterleaveIterDataset(tables, cycle_length=4)
