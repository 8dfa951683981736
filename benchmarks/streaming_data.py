"""A shuffled, tokenized and packed stream of Parquet files, alone or in a mixture.

It needs `datasets` and grain 0.2.19.
The text is Python's language reference, so nothing is downloaded. A batch takes about 50 documents.
"""

import os
import re
import zlib
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from benchmarks.corpora import VOCABULARY, Corpus, interleaved, of_row, write_parquet

BATCH_SIZE, LENGTH = 4, 512
_WORD = re.compile(rb"\w+|\S")


def write_corpus(
    directory: Path, documents: int, *, per_file: int = 10_000, group_rows: int = 1000
) -> list[str]:
    """Write the files, and return their paths. Each document begins with its own number."""
    parts = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    paragraphs = list(filter(None, parts))
    rng, paths = np.random.default_rng(0), []
    for first in range(0, documents, per_file):
        drawn = rng.integers(len(paragraphs), size=min(per_file, documents - first))
        texts = [f"{number} {paragraphs[i]}" for number, i in enumerate(drawn, first)]
        paths.append(str(directory / f"part-{len(paths):05}.parquet"))
        write_parquet(Path(paths[-1]), {"text": texts}, group_rows)
    return paths


def tokenize(batch: dict[str, list[str]]) -> dict[str, list[np.ndarray]]:
    """A token is the hash of a word or a sign; 0 is left for padding."""
    words = (_WORD.findall(text.encode())[:LENGTH] for text in batch["text"])
    hashes = (np.fromiter(map(zlib.crc32, one), np.int64) for one in words)
    return {"tokens": [(1 + one % (VOCABULARY - 1)).astype(np.int32) for one in hashes]}


def load(files: list[str], cache: Path) -> Any:
    os.environ["HF_DATASETS_OFFLINE"] = "1"
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it reports each load to the Hub
    return datasets.load_dataset(
        "parquet", data_files=files, split="train", streaming=True, cache_dir=str(cache)
    )


def rows(files: list[str], cache: Path, *, buffer_size: int = 1000) -> Any:
    """The shuffled and tokenized Hugging Face dataset."""
    shuffled = load(files, cache).shuffle(seed=0, buffer_size=buffer_size)
    return shuffled.map(tokenize, batched=True, remove_columns=["text"])


def pipeline(files: list[str], cache: Path, *, buffer_size: int = 1000) -> Any:
    """Batches of packed tokens, with their segments and positions."""
    import grain

    packed = grain.experimental.FirstFitPackIterDataset(
        grain.experimental.HFIterDataset(rows(files, cache, buffer_size=buffer_size)),
        length_struct={"tokens": LENGTH},
        num_packing_bins=4 * BATCH_SIZE,
    )
    return packed.batch(BATCH_SIZE, drop_remainder=True)


def mixture(files: list[str], cache: Path, corpus: Corpus) -> Any:
    """The same stream beside ArrayRecord files and interleaved Parquet files."""
    import grain

    sources = {
        "books": grain.experimental.HFIterDataset(rows(files, cache)).map(of_row),
        "code": corpus.array_record(),
        "web": interleaved(corpus.paths("parquet")).map(of_row),
    }
    mixed = grain.IterDataset.mix(sources, {"books": 2, "code": 1, "web": 2})
    shuffled = grain.experimental.WindowShuffleIterDataset(mixed, window_size=1000, seed=0)
    packed = grain.experimental.ConcatThenSplitIterDataset(
        shuffled, length_struct={"tokens": LENGTH}
    )
    return packed.batch(BATCH_SIZE)
