"""Writes small files into the current folder, to stand for yours in the manual's snippets.

    python examples/sample_files.py

It needs `pyarrow`.
"""

import gzip
import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet
from array_record.python.array_record_module import ArrayRecordWriter


def write_tokens(part: int) -> None:
    documents = [np.full(5 + row % 40, 1 + 500 * part + row, np.int32) for row in range(500)]
    pyarrow.parquet.write_table(pyarrow.table({"tokens": documents}), f"web-{part}.parquet")
    writer = ArrayRecordWriter(f"code-{part}.array_record", "group_size:1")
    for document in documents:
        writer.write(document.tobytes())
    writer.close()


def write_text(part: int) -> None:
    texts = [f"document number {500 * part + row}" for row in range(500)]
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    Path(f"text-{part}.jsonl").write_text(lines)
    Path(f"text-{part}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    with tarfile.open(f"text-{part}.tar", "w") as shard:
        for row, text in enumerate(texts):
            member = tarfile.TarInfo(f"{row}.txt")
            member.size = len(text)
            shard.addfile(member, io.BytesIO(text.encode()))


def write_tokenizer() -> None:
    words = {word: number for number, word in enumerate(["?", "document", "number"])}
    model = {"type": "WordLevel", "vocab": words, "unk_token": "?"}
    whole = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    Path("tokenizer.json").write_text(json.dumps(whole))


if __name__ == "__main__":
    for part in range(4):
        write_tokens(part)
        write_text(part)
    write_tokenizer()
