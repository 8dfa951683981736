"""Workloads on real files: each as a grain pipeline, and as the same work written by hand."""

import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import bucket, corpora, streaming_data, text_records
from benchmarks.corpora import Corpus, of_bytes, of_row

BINS = 64
FOLDER = "BENCHMARK_FILES"  # the environment variable that tells contenders where the files are
Documents = Iterator[dict[str, np.ndarray]]


class Size(NamedTuple):
    """`window` is also the rows of a Parquet row group."""

    rows: int
    length: int
    window: int


SMALL, LARGE = Size(8, 2048, 1000), Size(32, 4096, 10_000)


def _sized(name: str) -> tuple[str, Size]:
    return name.removeprefix("large_"), LARGE if name.startswith("large_") else SMALL


def write(folder: Path) -> None:
    from tokenizers import ByteLevelBPETokenizer

    os.environ.update({FOLDER: str(folder), "TOKENIZERS_PARALLELISM": "false"})
    for size in (SMALL, LARGE):
        corpus(size).write()
        (texts := folder / f"text-{size.window}").mkdir()
        streaming_data.write_corpus(texts, 80_000, group_rows=size.window)
    text_records.write(folder)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(streaming_data.topics.values(), 8000, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))


def corpus(size: Size = SMALL) -> Corpus:
    return Corpus(Path(os.environ[FOLDER]) / f"tokens-{size.window}", group_rows=size.window)


def _paths(pattern: str) -> list[str]:
    return sorted(map(str, Path(os.environ[FOLDER]).glob(pattern)))


def texts(size: Size = SMALL) -> list[str]:
    return _paths(f"text-{size.window}/*")


@functools.cache
def _tokenizer() -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(f"{os.environ[FOLDER]}/tokenizer.json")


def encode(row: dict[str, str]) -> dict[str, np.ndarray]:
    return {"tokens": np.array(_tokenizer().encode(row["text"]).ids, np.int32)}


def encode_page(row: dict[str, str]) -> dict[str, np.ndarray]:
    return encode({"text": row["text"] * 10})


def some_texts() -> Documents:
    return map(encode, itertools.islice(_rows(texts(), np.random.default_rng(0)), 5000))


def _hugging_face(size: Size) -> Any:
    cache = Path(os.environ[FOLDER]) / "cache"
    rows = streaming_data.load(corpus(size).paths("parquet"), cache).with_format("numpy")
    return rows.shuffle(seed=0, buffer_size=size.window).repeat(None)


# As grain pipelines


def pipeline(case: str, workers: int, read: Any) -> Any:
    """With no workers, it has no `mp_prefetch`."""
    import grain

    batches = _batches(*_sized(case), read)
    options = grain.MultiprocessingOptions(workers, per_worker_buffer_size=2)
    return batches.mp_prefetch(options) if workers else batches


def _batches(name: str, size: Size, read: Any) -> Any:
    import grain

    from benchmarks import text_pipelines

    x = grain.experimental

    def shuffled(rows: Any) -> Any:
        return x.WindowShuffleIterDataset(rows, window_size=size.window, seed=1)

    def web() -> Any:
        return shuffled(corpora.interleaved(corpus(size).paths("parquet")).map(of_row))

    def mixed() -> Any:
        sources = {"web": web(), "code": corpus(size).array_record(read)}
        return grain.IterDataset.mix(sources, {"web": 3, "code": 1})

    def in_bucket() -> Any:
        keys = [os.path.relpath(path, os.environ[FOLDER]) for path in texts(size)]
        return shuffled(corpora.interleaved(keys, filesystem=bucket.filesystem())).map(encode)

    if name == "500_sources":
        own = (grain.MapDataset.range(10**6).shuffle(seed=n).repeat().map(abs) for n in range(500))
        sources = [one.to_iter_dataset(grain.ReadOptions(0, 0)) for one in own]
        return grain.IterDataset.mix(sources).batch(size.rows)
    if name == "fine_tuning":
        chats = text_pipelines.fine_tuning(_paths("*.chats"), size.length // 4, read)
        return chats.batch(4 * size.rows)
    documents = {
        "array_record": lambda: corpus(size).array_record(read),
        "parquet": web,
        "mixture": mixed,
        "first_fit_mixture": mixed,
        "hugging_face": lambda: x.HFIterDataset(_hugging_face(size)).map(of_row),
        "tokenizer": lambda: shuffled(corpora.interleaved(texts(size))).map(encode),
        "tokenizer_on_pages": lambda: shuffled(corpora.interleaved(texts(size))).map(encode_page),
        "bucket": in_bucket,
        "jsonl": lambda: text_pipelines.jsonl(_paths("*.jsonl.gz")),
    }[name]()
    packer = x.ConcatThenSplitIterDataset
    if name == "first_fit_mixture":
        packer = functools.partial(x.FirstFitPackIterDataset, num_packing_bins=BINS)
    return packer(documents, length_struct={"tokens": size.length}).batch(size.rows)


# By hand, with no state


@dataclasses.dataclass(frozen=True)
class ByHand:
    """Called with a seed, it gives one worker's batches."""

    case: str

    def __call__(self, seed: int = 0) -> Iterator[dict[str, Any]]:
        (name, size), rng = _sized(self.case), np.random.default_rng(seed)
        if name == "fine_tuning":
            return _fine_tuning(rng, size)
        if name == "hugging_face":
            return _concatenated(map(of_row, _hugging_face(size)), size)
        code = map(of_bytes, _array_records(corpus(size).paths("array_record"), rng))
        web = map(of_row, _rows(corpus(size).paths("parquet"), rng))
        documents = {
            "array_record": code,
            "parquet": web,
            "tokenizer": map(encode, _rows(texts(size), rng)),
            "jsonl": _jsonl(),
        }.get(name, map(next, itertools.cycle([web, web, web, code])))
        return (_first_fit if name == "first_fit_mixture" else _concatenated)(documents, size)


def _array_records(paths: list[str], rng: np.random.Generator) -> Iterator[bytes]:
    from array_record.python.array_record_data_source import ArrayRecordDataSource

    source = ArrayRecordDataSource(paths)
    while True:
        yield from map(source.__getitem__, rng.permutation(len(source)).tolist())


def _rows(paths: list[str], rng: np.random.Generator) -> Iterator[dict[str, Any]]:
    """Shuffled within each row group."""
    import pyarrow.parquet

    for file in map(pyarrow.parquet.ParquetFile, itertools.cycle(paths)):
        (name,) = file.schema_arrow.names
        for group in range(file.num_row_groups):
            values = file.read_row_group(group, use_threads=False)[name].to_numpy()
            yield from ({name: value} for value in rng.permutation(values))


def _jsonl() -> Documents:
    for path in itertools.cycle(_paths("*.jsonl.gz")):
        for page in filter(text_records.is_good, map(json.loads, text_records.lines(path))):
            yield from text_records.chunks(page)


def _fine_tuning(rng: np.random.Generator, size: Size) -> Iterator[dict[str, Any]]:
    chats = map(text_records.with_template, map(json.loads, _array_records(_paths("*.chats"), rng)))
    rows = (text_records.padded(text_records.tokenized(one), size.length // 4) for one in chats)
    while True:
        yield stacked(list(itertools.islice(rows, 4 * size.rows)))


def stacked(rows: list[Any]) -> Any:
    if isinstance(first := rows[0], dict):
        return {name: stacked([row[name] for row in rows]) for name in first}
    return np.stack(rows) if isinstance(first, np.ndarray) else np.array(rows)


def _leaves(pieces: list[np.ndarray]) -> dict[str, np.ndarray]:
    sizes = list(map(len, pieces))
    return {
        "tokens": np.concatenate(pieces),
        "tokens_segment_ids": np.repeat(np.arange(1, len(sizes) + 1, dtype=np.int32), sizes),
        "tokens_positions": np.concatenate([np.arange(size, dtype=np.int32) for size in sizes]),
    }


def _concatenated(documents: Documents, size: Size) -> Iterator[dict[str, np.ndarray]]:
    pieces, tokens, full = [], 0, size.rows * size.length
    for document in documents:
        pieces.append(document["tokens"])
        if (tokens := tokens + len(pieces[-1])) >= full:
            leaves = _leaves(pieces)
            yield {name: leaf[:full].reshape(size.rows, -1) for name, leaf in leaves.items()}
            pieces, tokens = [leaves["tokens"][full:]], tokens - full


def _first_fit(documents: Documents, size: Size) -> Iterator[dict[str, np.ndarray]]:
    bins: list[list[np.ndarray]] = [[] for _ in range(BINS)]
    room = np.full(BINS, size.length)
    for document in documents:
        length = len(document["tokens"])
        if room[row := int((room >= length).argmax())] < length:
            yield from _padded(bins, size)
            bins, room[:], row = [[] for _ in range(BINS)], size.length, 0
        bins[row].append(document["tokens"])
        room[row] -= length


def _padded(bins: list[list[np.ndarray]], size: Size) -> Iterator[dict[str, np.ndarray]]:
    for first in range(0, BINS, size.rows):
        rows = list(map(_leaves, bins[first : first + size.rows]))
        batch = {name: np.zeros((size.rows, size.length), np.int32) for name in rows[0]}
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
    rows = Pipeline(work).pack_flat(SMALL.length, algorithm="wrap", tokens_field="tokens")
    return (batch.to_training(dtype=np.int32) for batch in rows.batch(microbatch_size=SMALL.rows))
