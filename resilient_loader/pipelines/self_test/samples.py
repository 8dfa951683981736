"""Small pipelines that hold, between them, each stage of grain's that this library relies on."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import grain
import numpy as np

_x = grain.experimental
INLINE = grain.ReadOptions(0, 0)
TWO = grain.MultiprocessingOptions(num_workers=2, per_worker_buffer_size=3)


class Splitter(_x.FlatMapTransform):  # type: ignore[misc,name-defined]
    max_fan_out = 2

    def __init__(self, function: Callable[[Any], Any] = lambda row: [row, row]) -> None:
        self.function = function

    def flat_map(self, row: Any) -> Any:
        return self.function(row)


class _Jitter(grain.transforms.RandomMap):  # type: ignore[misc]
    def random_map(self, row: Any, rng: np.random.Generator) -> Any:
        return row + rng.integers(100)


class _Odd(grain.transforms.Filter):  # type: ignore[misc]
    def filter(self, row: Any) -> bool:
        return bool(row % 2)


class _Numbers:
    count = 0

    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, _: int) -> int:
        self.count += 1
        return self.count

    def state_dict(self) -> int:
        return self.count

    def load_state_dict(self, count: int) -> None:
        self.count = count


def ragged() -> Any:
    return grain.MapDataset.source([np.full(1 + i % 5, i) for i in range(23)])


def shuffled() -> Any:
    return ragged().shuffle(seed=7).repeat(9).map(np.sum).random_map(_Jitter(), seed=8)


def data_loader() -> Any:
    return grain.DataLoader(
        data_source=np.arange(46),
        sampler=grain.samplers.IndexSampler(46, shuffle=True, seed=7, num_epochs=4),
        operations=[_Jitter(), grain.transforms.Batch(4)],
        shard_options=grain.sharding.ShardOptions(1, 2),
        worker_count=2,
    )


def documents() -> Any:
    rows = ragged().shuffle(seed=3).repeat().to_iter_dataset(INLINE)
    return rows.map(lambda row: {"x": row})


def packed(packer: Any = _x.FirstFitPackIterDataset) -> Any:
    return packer(documents(), length_struct={"x": 9}, num_packing_bins=3).batch(2)


def concatenated() -> Any:
    return _x.ConcatThenSplitIterDataset(
        documents(),
        length_struct={"x": 5},
        split_full_length_features=False,
        bos_handling=_x.BOSHandling.REPLACE_FIRST_TOKEN_WITH_BOS,
        bos_features=("x",),
        bos_token_id=99,
    ).batch(2)


def prefetched() -> Any:
    rows = shuffled()[1::2].to_iter_dataset().filter(bool).random_map(_Jitter(), seed=9)
    return rows.batch(4).mp_prefetch(TWO, worker_init_fn=max)


def _sliced() -> Any:
    can_wrap = "wrap_around" in inspect.signature(grain.MapDataset.slice).parameters
    options = {"wrap_around": True} if can_wrap else {}
    return grain.MapDataset.range(12).shuffle(seed=0).slice(slice(6), **options).repeat().batch(4)


def _joined() -> Any:
    rows = grain.MapDataset.range(3, 17, 2).shuffle(seed=1).repeat(2, reseed_each_epoch=False)
    rows = grain.MapDataset.concatenate([rows, grain.MapDataset.range(5)])
    return rows.map_with_index(lambda index, row: 100 * index + row).repeat(2)


def _sequential_loader(*, drop: bool) -> Any:
    return grain.DataLoader(
        data_source=np.arange(62),
        sampler=grain.samplers.SequentialSampler(62, seed=1),
        operations=[_Odd(), _Jitter(), grain.transforms.Batch(4, drop_remainder=drop)],
    )


def _ending(*, drop: bool) -> dict[str, Callable[[], Any]]:
    """Pipelines that end within the steps that are compared, with a short batch."""
    builders = {
        "a MapDataset": lambda: _joined().batch(5, drop_remainder=drop),
        "an IterDataset": lambda: (
            _joined().filter(_Odd()).to_iter_dataset().batch(3, drop_remainder=drop)
        ),
        "a SequentialSampler": lambda: _sequential_loader(drop=drop),
    }
    return {f"{name} with drop_remainder={drop}": build for name, build in builders.items()}


def _shuffled_mixture() -> Any:
    parts = [grain.MapDataset.range(n, n + 30).to_iter_dataset(INLINE) for n in (0, 30, 60)]
    sources = {"b": parts[0], "a": _x.InterleaveIterDataset(parts[1:], cycle_length=2)}
    mixed = grain.IterDataset.mix(sources, {"b": 1, "a": 2})
    return _x.WindowShuffleIterDataset(mixed, window_size=40, seed=3).batch(4)


PIPELINES: dict[str, Callable[[], Any]] = {
    "a DataLoader": data_loader,
    "mp_prefetch": prefetched,
    "a mix": lambda: grain.MapDataset.mix([shuffled(), grain.MapDataset.range(99)]).batch(4),
    "a shuffled mixture": _shuffled_mixture,
    "a slice": _sliced,
    "a flat map": lambda: _x.FlatMapMapDataset(shuffled(), Splitter()).to_iter_dataset().batch(3),
    "first fit": packed,
    "best fit": lambda: packed(_x.BestFitPackIterDataset),
    "concat-then-split": concatenated,
    "an ElasticIterator": lambda: _x.ElasticIterator(
        shuffled(), 8, grain.sharding.ShardOptions(1, 2)
    ),
    **_ending(drop=False),
    **_ending(drop=True),
}


class _Document(grain.transforms.Map):  # type: ignore[misc]
    def map(self, count: int) -> Any:
        return {"x": np.full(1 + count % 5, count)}


def _stream() -> Any:
    return grain.MapDataset.source(_Numbers()).to_iter_dataset(INLINE)


def _stream_under_stages() -> Any:
    counts = _x.WindowShuffleIterDataset(
        _x.FlatMapIterDataset(_stream(), Splitter()), window_size=7, seed=1
    )
    counts = grain.IterDataset.mix([_x.LimitIterDataset(counts, 10**6), _stream().filter(bool)])
    counts = _x.ZipIterDataset([counts, _stream()]).map(sum).map_with_index(max)
    documents = counts.random_map(_Jitter(), seed=2).map(_Document())
    bins = _x.FirstFitPackIterDataset(documents, length_struct={"x": 9}, num_packing_bins=3)
    return _x.ConcatThenSplitIterDataset(
        bins, length_struct=dict.fromkeys(("x", "x_positions", "x_segment_ids"), 20)
    )


def _stream_in_data_loader() -> Any:
    return grain.DataLoader(
        data_source=_Numbers(),
        sampler=grain.samplers.IndexSampler(10**6),
        operations=[_Document(), _x.PackAndBatchOperation({"x": 9}, 2)],
        read_options=grain.ReadOptions(1, 8),
    )


def _hugging_face() -> Any:
    import datasets

    rows = datasets.Dataset.from_dict({"x": range(40)}).to_iterable_dataset(num_shards=2)
    return _x.RepeatIterDataset(_x.HFIterDataset(rows.shuffle(seed=1, buffer_size=9))).batch(7)


STREAMS: dict[str, Callable[[], Any]] = {
    "a stream": lambda: _x.ThreadPrefetchIterDataset(_stream().batch(3), prefetch_buffer_size=2),
    "a stream under many stages": _stream_under_stages,
    "a stream in a DataLoader": _stream_in_data_loader,
}
# A `datasets` that is missing or broken, or a user's module of that name, says nothing of grain.
with contextlib.suppress(Exception):
    _hugging_face()
    STREAMS["a Hugging Face stream"] = _hugging_face
