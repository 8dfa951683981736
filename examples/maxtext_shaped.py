"""Kill the worker of a pipeline shaped like MaxText's Hugging Face one, and lose no token.

    pip install datasets tokenizers
    python examples/maxtext_shaped.py [--data FILE.jsonl ...] [--tokenizer tokenizer.json]

Its source streams and its packer holds records back, so grain's own state restores neither. The
loader notices that, and fast-forwards. The stream is compared with an undisturbed one of grain's.
By default the text is Python's language reference, and nothing is downloaded.
"""

import argparse
import collections
import itertools
import json
import os
import re
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path
from pydoc_data.topics import topics

import grain
import numpy as np
import tokenizers

from resilient_loader import ResilientLoader

BATCH_SIZE, LENGTH = 4, 128


class StreamingSource:
    """Poses as a source with an index. Each reader thread gets the next row of its own shards."""

    def __init__(self, dataset, threads):
        self._dataset, self._threads, self._streams = dataset, threads, {}

    def __len__(self):
        return 10**10  # a placeholder: the data ends with StopIteration

    def __getitem__(self, _):
        thread = int(threading.current_thread().name.rpartition("_")[2])  # "grain-prefetch_0"
        if thread not in self._streams:
            total = self._dataset.num_shards
            shards = (self._dataset.shard(total, i) for i in range(thread, total, self._threads))
            self._streams[thread] = itertools.chain.from_iterable(shards)
        return next(self._streams[thread])

    def __repr__(self):
        return f"StreamingSource({self._dataset.num_shards} shards)"  # states are checked by this


class Tokenize(grain.transforms.Map):
    def __init__(self, tokenizer):
        # From tokenizers 1.0 on, a tokenizer must be compiled before it encodes.
        self._encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def map(self, row):
        return {"inputs": np.asarray(self._encoder.encode(row["text"]).ids[:LENGTH], np.int32)}


class AddTargets(grain.transforms.Map):
    def map(self, packed):
        inputs, segments, positions = (part["inputs"] for part in packed)
        # A document's last token has no target.
        goes_on = (np.roll(segments, -1, axis=1) == segments) & (np.arange(LENGTH) < LENGTH - 1)
        targets = np.where(goes_on, np.roll(inputs, -1, axis=1), 0)
        return {"inputs": inputs, "targets": targets, "segments": segments, "positions": positions}


def pipeline(dataset, tokenizer, *, workers=1):
    source = StreamingSource(dataset, threads=1)
    return grain.DataLoader(
        data_source=source,
        sampler=grain.samplers.IndexSampler(
            len(source), shard_options=grain.sharding.NoSharding(), num_epochs=1, seed=0
        ),
        operations=[
            Tokenize(tokenizer),
            grain.experimental.PackAndBatchOperation({"inputs": LENGTH}, BATCH_SIZE),
            AddTargets(),
        ],
        worker_count=workers,  # more than one would each read the same rows
        read_options=grain.ReadOptions(num_threads=1, prefetch_buffer_size=128),
    )


def write_corpus(directory, shards=4):
    paragraphs = [" ".join(p.split()) for text in topics.values() for p in text.split("\n\n")]
    lines = [json.dumps({"text": paragraph}) + "\n" for paragraph in paragraphs if paragraph]
    files = [directory / f"part-{shard}.jsonl" for shard in range(shards)]
    for shard, file in enumerate(files):
        file.write_text("".join(lines[shard::shards]))
    return files


def stream(files, cache):
    os.environ.setdefault("HF_DATASETS_OFFLINE", "1")  # or it reports each load to the Hub
    import datasets

    dataset = datasets.load_dataset(
        "json", data_files=list(map(str, files)), split="train", streaming=True, cache_dir=cache
    )
    return dataset.shuffle(seed=0, buffer_size=100)


def train_tokenizer(texts, merge_count=200):
    """A small BPE. The merges are learnt here, since tokenizers 1.0 has no trainers."""
    counts = collections.Counter(word for text in texts for word in re.findall(r"\w+|\S", text))
    tokens = ["<pad>", "<unk>", *sorted(set("".join(counts)))]
    words = {" ".join(word): count for word, count in counts.most_common(1000)}
    merges = []
    for _ in range(merge_count):
        pairs = collections.Counter()
        for word, count in words.items():
            for pair in itertools.pairwise(word.split()):
                pairs[pair] += count
        if not pairs:
            break
        left, right = pairs.most_common(1)[0][0]
        merges.append((left, right))
        tokens.append(left + right)
        apart = re.compile(rf"(?<!\S){left} {right}(?!\S)")
        words = {apart.sub(left + right, word): count for word, count in words.items()}
    vocabulary = {token: number for number, token in enumerate(dict.fromkeys(tokens))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return tokenizer


def load_tokenizer(name, dataset):
    if name is None:
        return train_tokenizer(row["text"] for row in dataset.take(1000))
    if Path(name).is_file():
        return tokenizers.Tokenizer.from_file(name)
    return tokenizers.Tokenizer.from_pretrained(name)


def read_with_a_kill(loader, steps, kill_at):
    received = []
    with iter(loader) as batches:
        for batch in itertools.islice(batches, steps):
            received.append(batch)
            if len(received) == kill_at and (pid := batches.stats().workers[0].pid):
                print(f"killing the worker at step {kill_at}")
                os.kill(pid, signal.SIGKILL)
        return received, batches.stats()


def main(arguments, directory):
    dataset = stream(arguments.data or write_corpus(directory), str(directory))
    tokenizer = load_tokenizer(arguments.tokenizer, dataset)

    began = time.perf_counter()
    loader = ResilientLoader(
        pipeline(dataset, tokenizer),
        preload=["datasets"] if arguments.preload else [],  # so no worker has to import it
        on_event=lambda event: print(f"{time.perf_counter() - began:6.2f} s: {event.message}"),
    )
    received, stats = read_with_a_kill(loader, arguments.steps, arguments.steps // 2)

    expected = list(itertools.islice(pipeline(dataset, tokenizer, workers=0), arguments.steps))
    same = len(received) == len(expected) and all(
        np.array_equal(ours[name], theirs[name])
        for ours, theirs in zip(received, expected, strict=True)
        for name in theirs
    )
    tokens = sum(np.count_nonzero(batch["segments"]) for batch in received)
    print(
        f"{len(received)} batches, {tokens} tokens, {stats.restarts} restart(s): "
        f"{'identical to' if same else 'DIFFERENT from'} plain grain's undisturbed stream"
    )
    return int(not same)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", nargs="+", help='JSON Lines files with a "text" column')
    parser.add_argument("--tokenizer", help="a tokenizer.json, or a name on the Hugging Face Hub")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--preload", action=argparse.BooleanOptionalAction, default=True)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(parser.parse_args(), Path(scratch)))
