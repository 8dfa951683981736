"""The workloads of `text_records.py` as grain pipelines."""

import functools
import itertools
import json
from typing import Any

import grain

from benchmarks import text_records as own

x = grain.experimental


class Lines(grain.IterDataset):
    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path

    def __iter__(self) -> "_LineIterator":
        return _LineIterator(self.path)


class _LineIterator(grain.DatasetIterator):
    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path
        self.set_state({"line": 0})

    def __next__(self) -> bytes:
        line = next(self.lines)
        self.line += 1
        return line

    def get_state(self) -> dict[str, int]:
        return {"line": self.line}

    def set_state(self, state: dict[str, int]) -> None:
        self.line = state["line"]
        self.lines = itertools.islice(own.lines(self.path), self.line, None)


class _Chunks(x.FlatMapTransform):
    flat_map = staticmethod(own.chunks)


def jsonl(paths: list[str]) -> Any:
    files = grain.MapDataset.source(paths).shuffle(seed=1).repeat().map(Lines)
    pages = x.InterleaveIterDataset(files, cycle_length=4).map(json.loads).filter(own.is_good)
    return x.FlatMapIterDataset(pages, _Chunks())


def fine_tuning(paths: list[str], length: int, read: Any) -> Any:
    records = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(paths))
    chats = records.shuffle(seed=1).repeat().map(json.loads).map(own.with_template)
    examples = chats.map(own.tokenized).map(functools.partial(own.padded, length=length))
    return examples.to_iter_dataset(read)
