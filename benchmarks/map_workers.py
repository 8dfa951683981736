"""What map workers give, on this host and on a Ray cluster on loopback, and what they cost."""

import contextlib
import ctypes
import functools
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grain
import psutil

from benchmarks import corpora, pipelines, real_files, record, workloads
from resilient_loader import ResilientLoader
from resilient_loader.cli import measure
from resilient_loader.cli.arguments import at_least
from tests.support import ray_cluster

_MAP_SECONDS, _SLOW_SECONDS, _SLOW_EVERY = 0.02, 0.4, 200
_TOKENS_A_BATCH, _TOKENS_A_DOCUMENT = 8 * 2048, 319.5


def _sleeping(document: Any, *, has_slow_ones: bool) -> Any:
    """It holds the GIL. Slow records leave the mean as it is."""
    seconds = _MAP_SECONDS
    if has_slow_ones:
        usual = (_MAP_SECONDS * _SLOW_EVERY - _SLOW_SECONDS) / (_SLOW_EVERY - 1)
        seconds = usual if document["tokens"][0] % _SLOW_EVERY else _SLOW_SECONDS
    ctypes.PyDLL(None).usleep(int(1e6 * seconds))
    return document


def _packed_mixture(*, has_slow_ones: bool = False) -> Any:
    x, corpus = grain.experimental, real_files.corpus()
    web = corpora.interleaved(corpus.paths("parquet")).map(corpora.of_row)
    mixed = grain.IterDataset.mix(
        {"web": web, "code": corpus.array_record()}, {"web": 3, "code": 1}
    )
    shuffled = x.WindowShuffleIterDataset(mixed, window_size=1000, seed=1)
    documents = shuffled.map(functools.partial(_sleeping, has_slow_ones=has_slow_ones))
    return x.ConcatThenSplitIterDataset(documents, length_struct={"tokens": 2048}).batch(8)


@contextlib.contextmanager
def _running(pipeline: Any, map_workers: Any = 0, **options: Any) -> Iterator[Any]:
    with iter(ResilientLoader(pipeline, map_workers=map_workers, **options)) as batches:
        while map_workers != "auto" and len(batches.stats().map_workers) < map_workers:
            next(batches)
        measure.discard(batches, 2, 4)
        yield batches


def _percent_of_ideal(count: int, seconds: float, pipeline: Any, **options: Any) -> float:
    with _running(pipeline, map_workers=count, **options) as batches:
        measure.discard(batches, 3, 1)
        rate = _rate(batches, seconds)
    return 100 * rate * _TOKENS_A_BATCH / _TOKENS_A_DOCUMENT * _MAP_SECONDS / count


def _rate(batches: Any, seconds: float) -> float:
    began = time.perf_counter()
    return measure.discard(batches, seconds, 1) / (time.perf_counter() - began)


def _ratio(ours: Any, other: Any, rounds: int, seconds: float) -> float:
    ratios = []
    with ours as one, other as two:
        for _ in range(rounds):
            rates = []
            for batches in (one, two):
                # Past what was made meanwhile, in the lane's buffer and by its map workers.
                measure.discard(batches, seconds, 1)
                rates.append(_rate(batches, seconds))
                _wait_until_idle()
            ratios.append(rates[0] / rates[1])
    return statistics.median(ratios)


def _wait_until_idle() -> None:
    family = measure.family()
    while True:
        before = measure.cpu_seconds(family)
        time.sleep(0.1)
        if measure.cpu_seconds(family) - before < 0.015:
            return


def _lane_microseconds(pipeline: Any, records_a_batch: float) -> float:
    """The CPU time of the lane itself, for each record. With four map workers it makes none."""
    with _running(pipeline, map_workers=4) as batches:
        lane = [psutil.Process(batches.stats().workers[0].pid)]
        before = measure.cpu_seconds(lane)
        records = measure.discard(batches, 3, 1) * records_a_batch
        return 1e6 * (measure.cpu_seconds(lane) - before) / records


def _run(rounds: int, seconds: float) -> list[dict[str, Any]]:
    text = functools.partial(real_files.pipeline, "tokenizer", 0, None)
    jpeg = functools.partial(pipelines.data_loader, workloads.jpeg(), 0)
    light = functools.partial(real_files.pipeline, "mixture", 0, None)
    local = _percent_of_ideal(16, 5 * seconds, _packed_mixture())
    slow = _percent_of_ideal(16, 10 * seconds, _packed_mixture(has_slow_ones=True))
    with ray_cluster.running(nodes=2, cpus=4) as cluster:
        options = {"ray_options": {"address": "auto"}, "worker_env": cluster.env}
        on_ray = _percent_of_ideal(8, 8 * seconds, _packed_mixture(), **options)
    targets = [
        record.target("16 map workers, against the ideal rate", local, "at least", 85, "%"),
        record.target("8 map workers on Ray, against the ideal rate", on_ray, "at least", 75, "%"),
        record.target("cost of rare slow records", 100 - 100 * slow / local, "under", 5, "%"),
    ]
    pages = functools.partial(real_files.pipeline, "tokenizer_on_pages", 0, None)
    for name, build in (("paragraphs", text), ("pages", pages), ("JPEGs", jpeg)):
        pair = _running(build(), map_workers=1), _running(build(), workers=2)
        label = f"{name}: a lane and a map worker, against two lanes"
        targets.append(record.target(label, _ratio(*pair, rounds, seconds), "at least", 0.9, "x"))
    pair = _running(light(), map_workers="auto"), _running(light())
    cost = 100 - 100 * _ratio(*pair, 2 * rounds, seconds / 2)
    targets.append(record.target('cost of "auto" on the mixture of files', cost, "under", 3, "%"))
    documents = 8 * 2048 / statistics.mean(len(d["tokens"]) for d in real_files.some_texts())
    for name, build, records in (("paragraph", text, documents), ("JPEG", jpeg, 32)):
        spent = _lane_microseconds(build(), records)
        fed = _MAP_SECONDS * 1e6 / spent
        targets.append(record.target(f"a lane's CPU for each {name}", spent, "under", 1000, " µs"))
        label = f"so it can feed, at 20 ms for each {name}"
        targets.append(record.target(label, fed, "at least", 16, " map workers"))
    return targets


def main() -> int:
    parser = record.parser(__doc__)
    parser.add_argument("--rounds", type=at_least(1), default=3, help="turns for each contender")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        real_files.write(Path(folder))
        return record.finish("map_workers", args.output, {}, _run(args.rounds, 1.5))


if __name__ == "__main__":
    sys.exit(main())
