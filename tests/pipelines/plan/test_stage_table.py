"""Every pair of rows of the table restores at every step, to plain grain's stream."""

import itertools
import json
import pickle
import struct

import cloudpickle
import grain
import pyarrow.parquet
import pytest
from grain._src.python import operations
from grain._src.python.dataset.transformations import interleave, rebatch
from support.stages import INLINE, RECORDS, STAGES, document, numbers, read, total

from resilient_loader.core.reading import ReaderOptions, RecordObserver
from resilient_loader.pipelines.kinds import adapt
from resilient_loader.pipelines.plan import fixes
from resilient_loader.pipelines.plan.table import ROWS

ex = grain.experimental
OPERATIONS = {
    "MapOperation": lambda: [operations.MapOperation(lambda n: n + 1)],
    "RandomMapOperation": lambda: [
        operations.RandomMapOperation(lambda n, r: n + int(r.integers(9)))
    ],
    "FilterOperation": lambda: [operations.FilterOperation(lambda n: n % 3)],
    "PackAndBatchOperation": lambda: [
        operations.MapOperation(document),
        ex.PackAndBatchOperation({"tokens": 5}, 1),
        operations.MapOperation(lambda packed: total(packed[0])),
    ],
}
# These read no stage, or stand in every lane or every `DataLoader`.
FILES = ("ParquetIterDataset", "TFRecordIterDataset", "HFIterDataset")
BENEATH = ("RangeMapDataset", "PrefetchIterDataset", "_SamplerMapDataset", "_ShardMapDataset")
PRESENT = [name for name in ROWS if name != "HFIterDataset" or hasattr(ex, name)]


def of_file(name, folder):
    if name == "HFIterDataset":
        import datasets

        rows = datasets.Dataset.from_dict({"n": range(1, RECORDS)}).to_iterable_dataset(2)
        return ex.HFIterDataset(rows.shuffle(seed=1, buffer_size=2)).map(lambda row: row["n"])
    path = folder / name
    if name == "TFRecordIterDataset":
        path.write_bytes(b"".join(struct.pack("<QIBI", 1, 0, n, 0) for n in range(1, RECORDS)))
        return ex.TFRecordIterDataset(str(path)).map(ord)
    pyarrow.parquet.write_table(pyarrow.table({"n": range(1, RECORDS)}), path, row_group_size=4)
    return ex.ParquetIterDataset(str(path)).map(lambda row: int(row["n"]))


def pipelines(lower, folder):
    """Each pipeline in which another row follows `lower`, and that row's name."""
    if lower in OPERATIONS or lower in BENEATH[2:]:
        for upper in OPERATIONS:
            sampler = grain.samplers.IndexSampler(
                2 * RECORDS, grain.sharding.ShardOptions(1, 2), shuffle=True, num_epochs=1, seed=1
            )
            steps = [*OPERATIONS.get(lower, list)(), *OPERATIONS[upper]()]
            source = list(range(1, 2 * RECORDS + 1))
            yield (
                upper,
                grain.DataLoader(
                    data_source=source, sampler=sampler, operations=steps, read_options=INLINE
                ),
            )
        return
    for upper, stage in STAGES.items():  # grain refuses to batch a `MapDataset` that has gaps
        if lower in FILES:
            dataset = of_file(lower, folder)
        else:
            dataset = read(1) if "Iter" in lower else numbers()
            dataset = STAGES[lower](dataset) if lower in STAGES else dataset
        if isinstance(dataset, grain.MapDataset):
            if "Iter" in upper:
                yield upper, stage(dataset.to_iter_dataset(INLINE))
            elif upper != "BatchMapDataset" or ROWS[lower].gives not in ("fewer", "more"):
                yield upper, stage(dataset).to_iter_dataset(INLINE)
        elif "Iter" in upper:
            yield upper, stage(dataset)


def open_lane(adapter, pickled, fast):
    recipe = pickle.loads(pickled)
    indexed = recipe.traits.source == "indexed"
    reading = ReaderOptions(index=0, count=1, fast=fast, indexed=indexed, observer=RecordObserver())
    return recipe.open(adapter.spec, reading)


def rest(lane):
    return iter(lambda: next(lane, None), None)


def mend(patch):
    for module, name in (
        (rebatch, "_RebatchDatasetIterator"),
        (interleave, "InterleaveDatasetIterator"),
    ):
        patch.setattr(module, name, getattr(module, name))  # so that it is put back
    fixes.fix_process()


def test_every_row_is_tried():
    assert {*STAGES, *OPERATIONS, *FILES, *BENEATH} == set(ROWS)


@pytest.mark.keeps_sockets
@pytest.mark.sample("ShuffleMapDataset", "RebatchIterDataset", "MapOperation")
@pytest.mark.parametrize("lower", PRESENT)
def test_every_pair_of_rows_restores_at_every_step(lower, tmp_path):
    for number, (upper, pipeline) in enumerate(pipelines(lower, tmp_path)):
        adapter = adapt(pipeline)
        pickled, kinds = cloudpickle.dumps(adapter.recipe), {s.kind for s in adapter.plan.stages}
        assert {lower, upper} - {"_ShardMapDataset"} <= kinds
        expected = list(cloudpickle.loads(cloudpickle.dumps(pipeline)))
        with pytest.MonkeyPatch.context() as patch:
            mend(patch)
            lane = open_lane(adapter, pickled, fast := number % 2 == 0)
            made, positions = (
                zip(*((one, lane.take()) for one in rest(lane)), strict=True)
                if expected
                else ((), ())
            )
            assert list(made) == expected, upper
            # Any other lane is never restored: it fast-forwards.
            is_trusted = not (adapter.plan.why_not_restorable or adapter.plan.holds_records_back)
            for step, (state, bookmark) in enumerate(
                positions if is_trusted or lane.has_bookmarks else (), 1
            ):
                lane, state = (
                    open_lane(adapter, pickled, fast == step % 2),
                    json.loads(json.dumps(state)),
                )
                fixes.fix_state(state)
                lane.resume(state, bookmark, int) if bookmark else lane.set_state(state)
                assert list(itertools.islice(rest(lane), 999)) == expected[step:], (upper, step)
