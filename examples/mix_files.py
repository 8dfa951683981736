"""Reads a shuffled, packed mixture of ArrayRecord, Parquet and Hugging Face files.

    python examples/mix_files.py FOLDER --steps 200

The first run writes the files, one of which is damaged. Each run goes on from the last one's state.
It needs grain 0.2.19 and the `datasets` extra.
"""

import argparse
import hashlib
import itertools
import json
from pathlib import Path
from typing import Any

import datasets
import grain
import numpy as np
import pyarrow.parquet
from array_record.python.array_record_module import ArrayRecordWriter

from resilient_loader import Recovery, ResilientLoader

x = grain.experimental
WEIGHTS = {"web": 6, "code": 3, "books": 1}


def write_files(folder: Path) -> None:
    rng = np.random.default_rng(0)
    folder.mkdir(parents=True)
    for part in range(4):
        web, code, books = (
            [rng.integers(1, 1000, size, np.int32) for size in rng.integers(5, 80, 500)]
            for _ in WEIGHTS
        )
        pyarrow.parquet.write_table(pyarrow.table({"tokens": web}), folder / f"web-{part}.parquet")
        writer = ArrayRecordWriter(str(folder / f"code-{part}.array_record"), "group_size:1")
        for document in code:
            writer.write(document.tobytes())
        writer.close()
        lines = (json.dumps({"tokens": document.tolist()}) + "\n" for document in books)
        (folder / f"books-{part}.jsonl").write_text("".join(lines))
    (folder / "web-3.parquet").write_text("This upload was cut short.")


def of_bytes(record: bytes) -> dict[str, np.ndarray]:
    return {"tokens": np.frombuffer(record, np.int32)}


def of_row(row: dict[str, Any]) -> dict[str, np.ndarray]:
    return {"tokens": np.asarray(row["tokens"], np.int32)}


def pipeline(folder: Path) -> grain.IterDataset:
    paths = {name: sorted(map(str, folder.glob(f"{name}-*"))) for name in WEIGHTS}
    tables = (
        grain.MapDataset.source(paths["web"]).shuffle(seed=0).repeat().map(x.ParquetIterDataset)
    )
    records = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(paths["code"]))
    rows = datasets.load_dataset("json", data_files=paths["books"], split="train", streaming=True)
    sources = {
        "web": x.InterleaveIterDataset(tables, cycle_length=2).map(of_row),
        "code": records.shuffle(seed=0).repeat().map(of_bytes).to_iter_dataset(),
        "books": x.HFIterDataset(rows.shuffle(seed=0, buffer_size=100).repeat(None)).map(of_row),
    }
    documents = grain.IterDataset.mix(sources, WEIGHTS)
    documents = x.WindowShuffleIterDataset(documents, window_size=200, seed=0)
    return x.ConcatThenSplitIterDataset(documents, length_struct={"tokens": 256}).batch(4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    data, saved = args.folder / "data", args.folder / "state.json"
    if not data.exists():
        write_files(data)

    recovery = Recovery(max_skipped_files=1)
    loader = ResilientLoader(pipeline(data), workers=2, recovery=recovery)
    with iter(loader) as batches:
        if saved.exists():
            batches.set_state(saved.read_bytes())
        for batch in itertools.islice(batches, args.steps):
            digest = hashlib.sha256(batch["tokens"].tobytes()).hexdigest()  # train on it here
        saved.write_text(json.dumps(batches.get_state()))
        stats = batches.stats()

    for source in stats.sources:
        print(f"{source.name}: {source.records} records")
    print(f"skipped files: {stats.skipped_files}, last batch: {digest[:12]}")


if __name__ == "__main__":
    main()
