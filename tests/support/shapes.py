"""One pipeline of each shape that the loader takes. Workers import this."""

import collections
import dataclasses
import os

import grain
import ml_dtypes
import numpy as np

from support.parts import INLINE, Apply, Jitter, Keep, Rows, Split, data_loader, prefetched

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Holder:
    array: np.ndarray
    name: str


def not_a_third(row):
    return row[0] % 3 != 0


def jitter(row, rng):
    return Jitter().random_map(row, rng)


def ragged(row):
    return {"tokens": row[: 1 + row[0] % 7]}


def remember_worker(index, count):
    os.environ["TEST_WORKER"] = f"{index}/{count}"


def with_worker(row):
    return {"worker": os.environ["TEST_WORKER"], "row": row}


def every_leaf(i):
    grid = np.arange(24, dtype=np.float32).reshape(4, 6) + i
    return {
        "growing": np.full(i * i * 3000, i, np.int16),
        "bfloat16": grid.astype(ml_dtypes.bfloat16),
        "float8": grid.astype(ml_dtypes.float8_e4m3fn),
        "big_endian": grid.astype(">f8"),
        "structured": np.array([(i, 0.5, "ab")], [("a", "i4"), ("b", "f8"), ("c", "U2")]),
        "dates": np.array(["2020-01-01"], "M8[D]") + i,
        "long_long": np.array([i], np.longlong),
        "bools": grid > 9,
        "strings": np.array(["a" * (i + 1), "é"]),
        "bytes": np.array([b"x" * (i + 1)]),
        "objects": np.array([{"i": i}, None, "s"], object),
        "none": None,
        "zero_d": np.array(i),
        "scalar": np.float16(i),
        "empty": np.zeros((0, 3), np.uint8),
        "strided": grid[::-1, ::2],
        "fortran": np.asfortranarray(grid),
        "broadcast": np.broadcast_to(np.int8(i), (2, 3)),
        "named": Pair(grid[0], [grid[1], (i, 2.5, b"raw")]),
        "dataclass": Holder(grid, "held"),
        "long_text": "word " * 2000 * i,
    }


def rows(length=41):
    return grain.MapDataset.source(Rows(length))


def _packed_mix():
    one = rows(30).shuffle(seed=1).to_iter_dataset(INLINE)
    other = rows(50).map(lambda row: row + 100).to_iter_dataset()
    mixed = grain.IterDataset.mix([one, other], [1, 2]).random_map(jitter, seed=3).map(ragged)
    packed = grain.experimental.FirstFitPackIterDataset(
        mixed, length_struct={"tokens": 12}, num_packing_bins=3
    )
    return prefetched(packed.batch(2))


def _in_the_middle():
    lanes = prefetched(rows(22).to_iter_dataset(INLINE).filter(not_a_third))
    repeated = grain.experimental.RepeatIterDataset(lanes, 2)
    return repeated.random_map(jitter, seed=5).batch(4)


def _elastic():
    shard = grain.sharding.ShardOptions(1, 2)
    options = grain.MultiprocessingOptions(num_workers=2)
    dataset = rows().shuffle(seed=2).repeat(2)
    return grain.experimental.ElasticIterator(dataset, 8, shard, multiprocessing_options=options)


SHAPES = {
    "loader": lambda: data_loader(
        Rows(71),
        Keep(not_a_third),
        Jitter(),
        Apply(lambda row: {"z": row, "a": str(row[0])}),
        read=None,
        shard=grain.sharding.ShardOptions(1, 2),
        shuffle=True,
        num_epochs=2,
    ),
    "loader_without_workers": lambda: data_loader(Rows(34), Jitter(), workers=0, shuffle=True),
    "loader_with_flat_map": lambda: data_loader(Rows(30), Split()),
    "loader_with_flat_map_without_workers": lambda: data_loader(Rows(18), Split(), workers=0),
    "packed_mix": _packed_mix,
    "sequential_slices_that_end_early": lambda: prefetched(
        rows().to_iter_dataset().filter(lambda row: row[0] > 16).map(with_worker).batch(2),
        worker_init_fn=remember_worker,
        sequential_slice=True,
    ),
    "prefetch_in_the_middle": _in_the_middle,
    "no_prefetch": lambda: grain.experimental.WindowShuffleIterDataset(
        rows().to_iter_dataset(), window_size=6, seed=4
    ).batch(5),
    "map_dataset": lambda: rows(20).shuffle(seed=9).filter(not_a_third),
    "elastic": _elastic,
    "every_leaf": lambda: prefetched(
        grain.MapDataset.range(9).map(every_leaf).to_iter_dataset(INLINE), workers=1
    ),
}
