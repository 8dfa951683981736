"""The workloads as grain pipelines, in each of the ways that grain can be written."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grain
import numpy as np

from benchmarks.workloads import Workload
from resilient_loader.cli.demo.text import standard_library


@dataclasses.dataclass
class _Map(grain.transforms.Map):
    function: Callable[..., Any]

    def map(self, record: Any) -> Any:
        return self.function(record)


@dataclasses.dataclass
class _RandomMap(grain.transforms.RandomMap):
    function: Callable[..., Any]

    def random_map(self, record: Any, rng: np.random.Generator) -> Any:
        return self.function(record, rng)


def inline() -> grain.ReadOptions:
    return grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)


def data_loader(work: Workload, workers: int, read: grain.ReadOptions | None = None) -> Any:
    return grain.DataLoader(
        data_source=work.source,
        sampler=grain.samplers.IndexSampler(len(work.source), shuffle=True, seed=0),
        operations=[_transform(work), grain.transforms.Batch(work.batch_size)],
        worker_count=workers,
        read_options=read,
    )


def batch_last(work: Workload, workers: int, read: grain.ReadOptions | None) -> Any:
    return _prefetch(_mapped(work).to_iter_dataset(read).batch(work.batch_size), workers)


def batch_first(work: Workload, workers: int, read: grain.ReadOptions | None) -> Any:
    return _prefetch(_mapped(work).batch(work.batch_size).to_iter_dataset(read), workers)


def packing(folder: Path, workers: int, read: grain.ReadOptions | None) -> Any:
    """Reads what `write_text` left in `folder`, and packs it into 8 x 2048 tokens a batch."""
    source = grain.sources.ArrayRecordDataSource(str(folder / "text.array_record"))
    texts = grain.MapDataset.source(source).seed(0).shuffle().repeat()
    tokenized = texts.map(functools.partial(_tokenize, str(folder / "tokenizer.model")))
    packed = grain.experimental.FirstFitPackIterDataset(
        tokenized.to_iter_dataset(read), length_struct={"tokens": 2048}, num_packing_bins=8
    )
    return _prefetch(packed.batch(8), workers)


def write_text(folder: Path) -> None:
    """Stores the paragraphs of Python's standard library, and a tokenizer trained on them."""
    from array_record.python.array_record_module import ArrayRecordWriter
    from sentencepiece import SentencePieceTrainer

    texts = (path.read_text(errors="replace") for path in standard_library())
    paragraphs = [part for text in texts for part in text.split("\n\n") if part.strip()]
    writer = ArrayRecordWriter(str(folder / "text.array_record"), "group_size:1")
    for paragraph in paragraphs:
        writer.write(paragraph.encode())
    writer.close()
    SentencePieceTrainer.train(
        sentence_iterator=iter(paragraphs[::4]),
        model_prefix=str(folder / "tokenizer"),
        model_type="bpe",
        vocab_size=4096,
        minloglevel=2,
    )


@functools.cache
def _tokenizer(path: str) -> Any:
    from sentencepiece import SentencePieceProcessor

    return SentencePieceProcessor(model_file=path)


def _tokenize(path: str, text: bytes) -> dict[str, np.ndarray]:
    return {"tokens": np.asarray(_tokenizer(path).encode(text.decode())[:2048], np.int32)}


def _transform(work: Workload) -> Any:
    return (_RandomMap if work.random else _Map)(work.transform)


def _mapped(work: Workload) -> Any:
    return grain.MapDataset.source(work.source).seed(0).shuffle().repeat().apply(_transform(work))


def _prefetch(dataset: Any, workers: int) -> Any:
    return dataset.mp_prefetch(grain.multiprocessing.MultiprocessingOptions(num_workers=workers))
