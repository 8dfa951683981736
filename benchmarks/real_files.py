"""Workloads on real files: each as a grain pipeline, and as the same work written by hand."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import corpora, streaming_data
from benchmarks.corpora import Corpus, of_bytes, of_row

ROWS, LENGTH, BINS, WINDOW = 8, 2048, 64, 1000
FOLDER = "BENCHMARK_FILES"  # the environment variable that tells contenders where the files are

Documents = Iterator[dict[str, np.ndarray]]


def write(folder: Path) -> None:
    from tokenizers import ByteLevelBPETokenizer

    os.environ.update({FOLDER: str(folder), "TOKENIZERS_PARALLELISM": "false"})
    corpus().write()
    corpus(10).write()
    (folder / "text").mkdir()
    streaming_data.write_corpus(folder / "text", 80_000)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(streaming_data.topics.values(), 8000, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))


def corpus(scale: int = 1) -> Corpus:
    return Corpus(Path(os.environ[FOLDER]) / f"tokens-{scale}", group_rows=1000 * scale)


def _texts() -> list[str]:
    return sorted(map(str, Path(os.environ[FOLDER], "text").iterdir()))


@functools.cache
def _tokenizer() -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(f"{os.environ[FOLDER]}/tokenizer.json")


def encode(row: dict[str, str]) -> dict[str, np.ndarray]:
    return {"tokens": np.array(_tokenizer().encode(row["text"]).ids, np.int32)}


def _hugging_face() -> Any:
    cache = Path(os.environ[FOLDER]) / "cache"
    rows = streaming_data.load(corpus().paths("parquet"), cache).with_format("numpy")
    return rows.shuffle(seed=0, buffer_size=WINDOW).repeat(None)


# As grain pipelines


def pipeline(name: str, workers: int, read: Any) -> Any:
    import grain

    x = grain.experimental

    def shuffled(scale: int = 1) -> Any:
        rows = corpora.interleaved(corpus(scale).paths("parquet")).map(of_row)
        return x.WindowShuffleIterDataset(rows, window_size=WINDOW * scale, seed=1)

    def mixed() -> Any:
        sources = {"web": shuffled(), "code": corpus().array_record(read)}
        return grain.IterDataset.mix(sources, {"web": 3, "code": 1})

    options = grain.MultiprocessingOptions(workers, per_worker_buffer_size=2)
    if name == "500_sources":
        own = (grain.MapDataset.range(10**6).shuffle(seed=n).repeat().map(abs) for n in range(500))
        sources = [one.to_iter_dataset(grain.ReadOptions(0, 0)) for one in own]
        return grain.IterDataset.mix(sources).batch(ROWS).mp_prefetch(options)
    documents = {
        "array_record": lambda: corpus().array_record(read),
        "parquet": shuffled,
        "large_parquet": lambda: shuffled(10),
        "mixture": mixed,
        "first_fit_mixture": mixed,
        "hugging_face": lambda: x.HFIterDataset(_hugging_face()).map(of_row),
        "tokenizer": lambda: x.WindowShuffleIterDataset(
            corpora.interleaved(_texts()), window_size=WINDOW, seed=1
        ).map(encode),
    }[name]()
    packer = x.ConcatThenSplitIterDataset
    if name == "first_fit_mixture":
        packer = functools.partial(x.FirstFitPackIterDataset, num_packing_bins=BINS)
    batches = packer(documents, length_struct={"tokens": LENGTH}).batch(ROWS)
    return batches.mp_prefetch(options)


# By hand, with no state


@dataclasses.dataclass(frozen=True)
class ByHand:
    """Called with a seed, it gives one worker's batches."""

    name: str

    def __call__(self, seed: int = 0) -> Iterator[dict[str, np.ndarray]]:
        rng = np.random.default_rng(seed)
        code, web = _array_records(rng), map(of_row, _rows(corpus().paths("parquet"), rng))
        if self.name == "hugging_face":
            return _concatenated(map(of_row, _hugging_face()))
        mixture = map(next, itertools.cycle([web, web, web, code]))
        text = map(encode, _rows(_texts(), rng))
        documents = {"array_record": code, "parquet": web, "tokenizer": text}.get(
            self.name, mixture
        )
        return (_first_fit if self.name == "first_fit_mixture" else _concatenated)(documents)


def _array_records(rng: np.random.Generator) -> Documents:
    from array_record.python.array_record_data_source import ArrayRecordDataSource

    source = ArrayRecordDataSource(corpus().paths("array_record"))
    while True:
        yield from map(of_bytes, map(source.__getitem__, rng.permutation(len(source)).tolist()))


def _rows(paths: list[str], rng: np.random.Generator) -> Iterator[dict[str, Any]]:
    """Shuffled within each row group."""
    import pyarrow.parquet

    for file in map(pyarrow.parquet.ParquetFile, itertools.cycle(paths)):
        (name,) = file.schema_arrow.names
        for group in range(file.num_row_groups):
            values = file.read_row_group(group, use_threads=False)[name].to_numpy()
            yield from ({name: value} for value in rng.permutation(values))


def _leaves(pieces: list[np.ndarray]) -> dict[str, np.ndarray]:
    sizes = list(map(len, pieces))
    return {
        "tokens": np.concatenate(pieces),
        "tokens_segment_ids": np.repeat(np.arange(1, len(sizes) + 1, dtype=np.int32), sizes),
        "tokens_positions": np.concatenate([np.arange(size, dtype=np.int32) for size in sizes]),
    }


def _concatenated(documents: Documents) -> Iterator[dict[str, np.ndarray]]:
    pieces, tokens, full = [], 0, ROWS * LENGTH
    for document in documents:
        pieces.append(document["tokens"])
        if (tokens := tokens + len(pieces[-1])) >= full:
            leaves = _leaves(pieces)
            yield {name: leaf[:full].reshape(ROWS, LENGTH) for name, leaf in leaves.items()}
            pieces, tokens = [leaves["tokens"][full:]], tokens - full


def _first_fit(documents: Documents) -> Iterator[dict[str, np.ndarray]]:
    bins: list[list[np.ndarray]] = [[] for _ in range(BINS)]
    room = np.full(BINS, LENGTH)
    for document in documents:
        size = len(document["tokens"])
        if room[row := int((room >= size).argmax())] < size:
            yield from _padded(bins)
            bins, room[:], row = [[] for _ in range(BINS)], LENGTH, 0
        bins[row].append(document["tokens"])
        room[row] -= size


def _padded(bins: list[list[np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    for first in range(0, BINS, ROWS):
        rows = list(map(_leaves, bins[first : first + ROWS]))
        batch = {name: np.zeros((ROWS, LENGTH), np.int32) for name in rows[0]}
        for number, row in enumerate(rows):
            for name, values in row.items():
                batch[name][number, : len(values)] = values
        yield batch


def zephon() -> Iterator[Any]:
    """The Parquet files, shuffled, concatenated and split, with Zephon's default options."""
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    tables = Path(os.environ[FOLDER]) / "tables"
    tables.mkdir(exist_ok=True)
    for path in map(Path, corpus().paths("parquet")):
        (tables / path.name).hardlink_to(path)
    work = StaticMixtureWorkSource(
        datasets=[Dataset.from_path("web", str(tables))],
        mixture=MixtureSpec({"web": 1.0}),
        seed=0,
        exhausted_policy="repeat",
    )
    rows = Pipeline(work).pack_flat(LENGTH, algorithm="wrap", tokens_field="tokens")
    return (batch.to_training(dtype=np.int32) for batch in rows.batch(microbatch_size=ROWS))
