"""Checks what is read from grain's private attributes, so that one that is renamed fails here."""

from typing import Any

import grain

from resilient_loader.pipelines.kinds import adapt
from resilient_loader.pipelines.plan import internals as g
from resilient_loader.pipelines.self_test.samples import (
    INLINE,
    PIPELINES,
    TWO,
    Splitter,
    data_loader,
    packed,
    prefetched,
    ragged,
)
from resilient_loader.pipelines.self_test.streams import expect, ours


def check_shapes() -> None:
    adapter = adapt(prefetched())
    expect("the workers of mp_prefetch", (adapter.spec.lanes, adapter.buffer_size), (2, 3))
    expect("its worker_init_fn", adapter.worker_init_fn and adapter.worker_init_fn(1, 2), 2)
    expect(
        "its reader threads",
        max(s.threads for s in adapter.plan.stages),
        grain.ReadOptions().num_threads,
    )
    facts = {
        "shard": "1 of 2",
        "records": "23",
        "seed": "7, 8, 9",
        "given_seed": "",
        "batch_size": "4",
    }
    expect("the facts of a dataset", adapter.identity.facts | facts, adapter.identity.facts)
    facts = {"shard": "1 of 2", "records": "46", "seed": "7", "batch_size": "4"}
    expect(
        "the facts of a DataLoader", (found := adapt(data_loader()).identity.facts) | facts, found
    )
    expect("a dataset's seed", adapt(ragged().seed(5).shuffle()).identity.facts["given_seed"], "5")
    for window in (
        grain.experimental.WindowShuffleMapDataset(ragged(), window_size=4, seed=6),
        grain.experimental.WindowShuffleIterDataset(packed(), window_size=4, seed=6),
    ):
        expect("a window shuffle's seed", adapt(window).identity.facts["seed"].split(", ")[-1], "6")
        expect("its window size", adapt(window).identity.facts["window_size"], "4")
    expect("a packer's bins", adapt(packed()).identity.facts["packing_bins"], "3")
    expect("its length", bool(adapt(packed()).identity.facts["row_length"]), True)
    mixture = adapt(grain.MapDataset.mix([ragged(), ragged()], [1, 3]))
    expect("a mixture's weights", mixture.identity.facts["weights"], "25%, 75%")
    mixture = adapt(grain.IterDataset.mix({"b": packed(), "a": packed()}, {"b": 3, "a": 1}))
    expect("a named mixture's weights", mixture.identity.weights, {"": {"a": 100, "b": 300}})
    for kind in (grain.experimental.ParquetIterDataset, grain.experimental.TFRecordIterDataset):
        expect("a stream's files", adapt(kind("data/file")).identity.facts["stream_files"], "file")
    sequential = ragged().to_iter_dataset().mp_prefetch(TWO, sequential_slice=True)
    expect("sequential_slice", adapt(sequential).spec.sequential, True)
    next(elastic := PIPELINES["an ElasticIterator"]())
    expect("the index of a running ElasticIterator", adapt(elastic).spec.base, 8)
    placed = grain.experimental.device_put(prefetched(), None)
    expect("the stages after device_put", adapt(placed).later_stages, None)
    for pipeline in _stages_that_stop():
        expect_error("a StopIteration in a stage", RuntimeError, pipeline)


def check_names() -> None:
    """Check the names that are only set, overridden or looked for, and so would never raise."""
    flat_map = grain.experimental.FlatMapIterDataset(ragged().to_iter_dataset(INLINE), Splitter())
    for owner, name in (
        (g.process_prefetch, "_is_in_worker_process"),
        (g.batch._MakeBatchParallel(), "_output_to_shared_memory"),
        (grain.experimental.PackAndBatchOperation, "_cur_batch"),
        (grain.DatasetIterator, "_get_next_index"),
        (flat_map.__iter__(), "_flat_map"),
    ):
        expect(f"whether grain has {name}", hasattr(owner, name), True)


def _stages_that_stop() -> list[Any]:
    def stop(_: object) -> Any:
        raise StopIteration

    rows, stream = ragged(), ragged().to_iter_dataset(INLINE)
    return [
        *(stage(stop) for stage in (rows.map, rows.filter, stream.map, stream.filter)),
        *(dataset.batch(2, batch_fn=stop) for dataset in (rows, stream)),
        grain.experimental.FlatMapMapDataset(rows, Splitter(stop)),
        grain.experimental.FlatMapIterDataset(stream, Splitter(stop)),
    ]


def expect_error(what: str, kind: type[Exception], pipeline: Any) -> None:
    try:
        next(ours(adapt(pipeline).start(), fast=False), None)
    except kind:
        return
    raise AssertionError(f"{what} goes unnoticed")
