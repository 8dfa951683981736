"""One small example of each of grain's stages."""

import grain
import numpy as np
from grain._src.python.dataset.transformations import slice as slicing

ex = grain.experimental
INLINE = grain.ReadOptions(0, 0)
RECORDS = 7


class Splits(ex.FlatMapTransform):
    max_fan_out = 2

    def flat_map(self, number):
        return [10 * number + i for i in range(number % 3)]


def total(values):
    """One number for several, which changes with their order and their count."""
    values = values["tokens"] if isinstance(values, dict) else values
    return sum(place * int(value or 0) + 1 for place, value in enumerate(np.ravel(values), 1))


def document(number):
    return {"tokens": np.full(1 + number * 5 % 4, number)}


def numbers(start=1):
    return grain.MapDataset.range(start, start + RECORDS)


def read(start):
    return numbers(start).to_iter_dataset(INLINE)


def packs(kind, **options):
    return lambda d: kind(d.map(document), length_struct={"tokens": 5}, **options).map(total)


def for_both(name, stage):
    return {f"{name}MapDataset": stage, f"{name}IterDataset": stage}


# Each takes numbers and gives numbers, so that any may follow any other.
STAGES = {
    **for_both("_WithSeed", lambda d: d.seed(1)),
    **for_both("Map", lambda d: d.map(lambda n: n + 1)),
    **for_both("MapWithIndex", lambda d: d.map_with_index(lambda i, n: n + i)),
    **for_both("RandomMap", lambda d: d.random_map(lambda n, r: n + int(r.integers(9)), seed=1)),
    **for_both("Filter", lambda d: d.filter(lambda n: n % 3)),
    "RepeatMapDataset": lambda d: d.repeat(2),
    "RepeatIterDataset": lambda d: ex.RepeatIterDataset(d, 2),
    **for_both("Batch", lambda d: d.batch(3, batch_fn=total)),
    "SourceMapDataset": grain.MapDataset.source,
    "SliceMapDataset": lambda d: d[::2],
    "ShuffleMapDataset": lambda d: d.shuffle(seed=1),
    "WindowShuffleMapDataset": lambda d: ex.WindowShuffleMapDataset(d, window_size=3, seed=1),
    "ReindexMapDataset": lambda d: slicing.ReindexMapDataset(d, [1, 0, 2, 1]),
    "MixedMapDataset": lambda d: grain.MapDataset.mix([d, numbers(100)], [2, 1]),
    "ConcatenateMapDataset": lambda d: grain.MapDataset.concatenate([d, numbers(100)]),
    "ZipMapDataset": lambda d: ex.ZipMapDataset([d, d]).map(total),
    "FlatMapMapDataset": lambda d: ex.FlatMapMapDataset(d, Splits()),
    "WithOptionsIterDataset": lambda d: ex.WithOptionsIterDataset(d, ex.DatasetOptions()),
    "ThreadPrefetchIterDataset": lambda d: ex.ThreadPrefetchIterDataset(d, prefetch_buffer_size=2),
    "FlatMapIterDataset": lambda d: ex.FlatMapIterDataset(d, Splits()),
    "RebatchIterDataset": lambda d: ex.RebatchIterDataset(d.batch(4), 2).map(total),
    "FirstFitPackIterDataset": packs(ex.FirstFitPackIterDataset, num_packing_bins=2),
    "BestFitPackIterDataset": packs(ex.BestFitPackIterDataset, num_packing_bins=2),
    "ConcatThenSplitIterDataset": packs(ex.ConcatThenSplitIterDataset),
    "LimitIterDataset": lambda d: ex.LimitIterDataset(d, 5),
    "WindowShuffleIterDataset": lambda d: ex.WindowShuffleIterDataset(d, window_size=3, seed=1),
    "CacheIterDataset": ex.CacheIterDataset,
    "MixedIterDataset": lambda d: grain.IterDataset.mix([d, read(100)], [2, 1]),
    "InterleaveIterDataset": lambda d: ex.InterleaveIterDataset(
        [d, numbers(100)[:2], numbers(200)[:3]], cycle_length=2
    ),
    "ZipIterDataset": lambda d: ex.ZipIterDataset([d, read(100)], strict=False).map(total),
}
