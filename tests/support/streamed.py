"""Streams for tests: files, a server for them, sources, and counts of the work that they do.

Workers can load all of it. Only the functions that need `datasets` import it.
"""

import contextlib
import functools
import http.server
import json
import os
import random
import re
import threading
from pathlib import Path

import grain
import numpy as np

LENGTH = 24


def row(number):
    return {"id": number, "text": "x" * (1 + number * 7919 % 11)}


def tokenize(record):
    """1 to 11 tokens, each of which names the record."""
    return {"tokens": np.full(len(record["text"]), record["id"] + 1, np.int32)}


class Tokenize(grain.transforms.Map):
    def map(self, record):
        return tokenize(record)


def write_files(directory, sizes, kind="parquet", *, first=0, group_rows=100):
    """Write a "parquet" or "json" file for each size, with ids from `first`. Returns the paths."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = []
    for number, size in enumerate(sizes):
        rows = [row(i) for i in range(first, first + size)]
        first += size
        path = directory / f"part-{number:03}.{'jsonl' if kind == 'json' else kind}"
        if kind == "json":
            path.write_text("".join(json.dumps(one) + "\n" for one in rows))
        else:
            import pyarrow.parquet

            table = pyarrow.Table.from_pylist(rows)
            pyarrow.parquet.write_table(table, path, row_group_size=group_rows)
        paths.append(str(path))
    return paths


def load(files, cache, opened=None):
    """Stream paths or URLs with `datasets`. The name of each file that is read goes to `opened`."""
    os.environ["HF_DATASETS_OFFLINE"] = os.environ["HF_HUB_OFFLINE"] = "1"
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it reports each load to the Hub
    kind = "parquet" if files[0].endswith("parquet") else "json"
    dataset = datasets.load_dataset(
        kind, data_files=list(files), split="train", streaming=True, cache_dir=str(cache)
    )
    reader = dataset._ex_iterable
    reader._sleep_on_threads_shutdown = False  # or each pass over shuffled Parquet ends with 5 s
    if opened is not None:
        reader.generate_tables_fn = functools.partial(_noting, opened, reader.generate_tables_fn)
    return dataset


def _noting(opened, generate, **arguments):
    for name in dict.fromkeys(re.findall(r"part-\d+", repr(_listed(arguments)))):
        opened.add(name)
    return generate(**arguments)


def _listed(arguments):
    files = arguments.get("files") or [f for one in arguments["files_iterables"] for f in one]
    return list(map(str, files))


class Tally:
    """A list of words in a file, to which any thread or process may add."""

    def __init__(self, path):
        self._path = Path(path)
        self._path.write_text("")

    def add(self, word):
        with self._path.open("a") as file:
            file.write(f"{word}\n")

    def rows(self, batch):
        """A function for a batched Hugging Face `map`, which adds the id of each row."""
        self.add("\n".join(map(str, batch["id"])))
        return batch

    def drain(self):
        """What was added since the last call."""
        words = self._path.read_text().split()
        self._path.write_text("")
        return words


@contextlib.contextmanager
def serve(directory):
    """Serve a directory on loopback. Yields its URL, and a list of the files that were fetched."""
    fetched = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = Path(directory, Path(self.path).name)
            if not path.is_file():
                self.send_error(404)
                return b""
            content = path.read_bytes()
            size = len(content)
            span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
            self.send_response(206 if span else 200)
            if span:
                start = int(span[1])
                content = content[start : int(span[2] or size) + 1]
                self.send_header(
                    "Content-Range", f"bytes {start}-{start + len(content) - 1}/{size}"
                )
            self.send_header("Accept-Ranges", "bytes")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            fetched.append(Path(self.path).stem)
            with contextlib.suppress(ConnectionError):
                self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", fetched
        finally:
            server.shutdown()
            thread.join()


class Stream:
    """Poses as a source with an index, and gives `count` rows in turn. It offers no position."""

    def __init__(self, count, *, length=10**9, read=None):
        self.count, self.length, self.read = count, length, read
        self.done, self.random = 0, random.Random(0)

    def __len__(self):
        return self.length

    def __getitem__(self, _):
        if self.done >= self.count:
            raise StopIteration
        if self.read is not None:
            self.read.add(self.done)
        self.done += 1
        return row(self.done * 10 + self.random.randrange(10))

    def __repr__(self):
        return f"Stream({self.count})"


class PositionedStream(Stream):
    """Its position holds tuples, which `random` refuses if they come back as lists."""

    def state_dict(self):
        return {"done": self.done, "random": self.random.getstate()}

    def load_state_dict(self, state):
        self.done = state["done"]
        self.random.setstate(state["random"])


class HFDataSource:
    """Has the attributes and the behaviour of MaxText's source of this name.

    It ignores its index. Each reader thread goes through its own shards, with a new iterator for
    each, and raises `StopIteration` after the last.
    """

    def __init__(self, dataset, host=0, hosts=1, threads=1):
        from datasets.distributed import split_dataset_by_node

        self.dataset, self._split_dataset_by_node = dataset, split_dataset_by_node
        self.dataloading_host_index, self.dataloading_host_count = host, hosts
        self.num_threads, self.n_shards = threads, max(dataset.n_shards, hosts * threads)
        self.max_target_lenth, self.data_column_names = LENGTH, ["text"]
        self.dataset_shards = list(range(host * threads, (host + 1) * threads))
        self.datasets = list(map(self._shard, self.dataset_shards))
        self.data_iters = []

    def _shard(self, rank):
        return self._split_dataset_by_node(self.dataset, world_size=self.n_shards, rank=rank)

    def __len__(self):
        return 10**10

    def __getitem__(self, _):
        self.data_iters = self.data_iters or list(map(iter, self.datasets))
        thread = int(threading.current_thread().name.rpartition("_")[2])
        while (record := next(self.data_iters[thread], None)) is None:
            rank = self.dataset_shards[thread] + self.dataloading_host_count * self.num_threads
            if rank >= self.n_shards:
                raise StopIteration
            self.dataset_shards[thread], self.datasets[thread] = rank, self._shard(rank)
            self.data_iters[thread] = iter(self.datasets[thread])
        return record

    def __repr__(self):
        return f"HFDataSource({self.n_shards} shards)"


def data_loader(source, operations=None, *, workers=0, threads=1, ahead=128):
    """A `DataLoader` as MaxText builds it. By default it tokenizes and packs."""
    if operations is None:
        operations = [Tokenize(), grain.experimental.PackAndBatchOperation({"tokens": LENGTH}, 4)]
    sharding = grain.sharding.NoSharding()
    return grain.DataLoader(
        data_source=source,
        sampler=grain.samplers.IndexSampler(len(source), shard_options=sharding, num_epochs=1),
        operations=operations,
        worker_count=workers,
        read_options=grain.ReadOptions(num_threads=threads, prefetch_buffer_size=ahead),
    )
