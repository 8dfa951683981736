"""`record_keys` names the records of the last batch. Each record here holds its own key."""

import grain
import numpy as np
import pytest
from grain._src.python.dataset.transformations import slice as slicing
from support.helpers import take
from support.parts import (
    INLINE,
    FailsAt,
    Keep,
    Rows,
    data_loader,
    prefetched,
)
from support.shapes import not_a_third, ragged, rows

from resilient_loader import LoaderError, Recovery

ex = grain.experimental


def shuffled():
    return rows(90).shuffle(seed=4).repeat(2)


class Twice(ex.FlatMapTransform):
    max_fan_out = 2

    def flat_map(self, element):
        return [element] * (1 + int(element[0]) % 2)


def test_keys_are_exact_through_shuffles_filters_slices_and_batching(warm):
    stream = shuffled()[1::2].to_iter_dataset()
    cases = [
        (shuffled().batch(4), {"workers": 3}),
        (shuffled().filter(not_a_third).to_iter_dataset().batch(4), {}),
        (
            prefetched(stream.filter(not_a_third).random_map(lambda row, _: row, seed=1).batch(3)),
            {},
        ),
        (ex.FlatMapIterDataset(stream, Twice()).batch(3), {}),
        (ex.WindowShuffleIterDataset(stream, window_size=7, seed=0).batch(2).batch(2), {}),
        (data_loader(Rows(90), Keep(not_a_third), shuffle=True, read=None), {}),
        (ex.ElasticIterator(shuffled(), 8, grain.sharding.ShardOptions(1, 2)), {"workers": 2}),
        (
            lambda shard: shuffled()[shard.shard_index :: shard.shard_count].batch(2),
            {"data_shards": 2},
        ),
    ]
    for pipeline, options in cases:
        with warm(pipeline, **options) as iterator:
            for count in (1, 1, 9):
                batch = take(iterator, count)[-1]
                assert iterator.record_keys() == batch[..., 0].tolist()
            iterator.set_state(iterator.get_state())
            assert iterator.record_keys() == batch[..., 0].tolist()
            assert iterator.stats().restarts == 0


def test_a_mix_says_which_source(warm):
    one, other = rows(40).shuffle(seed=1), rows(60).map(lambda row: row + 1000)
    for mixed in (
        grain.MapDataset.mix([one, other], [1, 2]).to_iter_dataset(),
        grain.IterDataset.mix([one.to_iter_dataset(), other.to_iter_dataset()], [1, 2]),
    ):
        iterator = warm(mixed.batch(6))
        batch = take(iterator, 3)[-1]
        assert iterator.record_keys() == [divmod(value, 1000) for value in batch[:, 0].tolist()]


def test_each_packed_row_has_the_records_that_went_in(warm):
    documents = shuffled().map(ragged).to_iter_dataset(INLINE)
    packed = ex.FirstFitPackIterDataset(documents, length_struct={"tokens": 12}, num_packing_bins=3)
    iterator = warm(packed.batch(2))
    batch = take(iterator, 5)[-1]
    starts = (batch["tokens_positions"] == 0) & (batch["tokens_segment_ids"] > 0)
    assert iterator.record_keys() == [
        row[s].tolist() for row, s in zip(batch["tokens"], starts, strict=True)
    ]


def test_skipped_records_are_left_out_in_every_epoch(warm):
    pipeline = rows(8).map(FailsAt({2: "value_error"})).repeat(3).to_iter_dataset().batch(7)
    iterator = warm(pipeline, recovery=Recovery(max_skipped_records=1))
    for batch in take(iterator, 3):
        assert batch[:, 0].tolist() == [0, 1, 3, 4, 5, 6, 7]
    assert iterator.record_keys() == [0, 1, 3, 4, 5, 6, 7]


def test_keys_that_cannot_be_known_are_refused_with_the_reason(warm):
    documents = shuffled().map(ragged).to_iter_dataset(INLINE)
    cases = {
        "ZipIterDataset": ex.ZipIterDataset([documents, documents.map(dict)]),
        "after mp_prefetch": prefetched(documents).map(np.size),
    }
    for reason, pipeline in cases.items():
        with warm(pipeline) as iterator:
            next(iterator)
            with pytest.raises(LoaderError, match=reason):
                iterator.record_keys()
            assert len(take(iterator, 2)) == 2
    with pytest.raises(LoaderError, match="needs a last batch"):
        warm(rows()).record_keys()


def test_keys_are_those_of_each_row_after_best_fit_packing(warm):
    lengths = np.random.default_rng(0).integers(1, 12, 200)
    records = [{"x": np.full(length, key + 1)} for key, length in enumerate(lengths)]
    documents = grain.MapDataset.source(records).to_iter_dataset()
    packed = ex.BestFitPackIterDataset(documents, length_struct={"x": 32}, num_packing_bins=8)
    iterator = warm(packed.batch(4))
    for batch in iterator:
        keys = [[int(token) - 1 for token in dict.fromkeys(row) if token] for row in batch["x"]]
        assert iterator.record_keys() == keys
        if keys[0][0] > 150:
            break


@pytest.mark.parametrize("sequential", [False, True])
def test_sources_keep_their_numbers_in_every_worker(warm, sequential):
    parts = [grain.MapDataset.source(list(range(100 * n, 100 * n + 8))) for n in range(4)]
    parts = [part.to_iter_dataset() for part in parts]
    joined = (
        grain.IterDataset.mix(parts)
        if sequential
        else ex.InterleaveIterDataset(parts, cycle_length=2)
    )
    iterator = warm(prefetched(joined.batch(4), sequential_slice=sequential))
    for _ in range(4):
        batch = next(iterator)
        assert iterator.record_keys() == [divmod(row, 100) for row in batch.tolist()]


@pytest.mark.hugging_face
@pytest.mark.keeps_sockets
def test_the_first_batch_of_a_hugging_face_stream_has_keys(warm):
    import datasets

    stream = datasets.Dataset.from_dict({"id": range(9)}).to_iterable_dataset()
    iterator = warm(ex.HFIterDataset(stream).batch(3))
    assert next(iterator)["id"].tolist() == iterator.record_keys()


def test_keys_come_with_the_batch_so_no_record_is_read_again(warm, tmp_path):
    def keep(number):
        (tmp_path / str(number)).touch(exist_ok=False)
        return np.random.default_rng().random() < 0.5

    numbers = grain.MapDataset.range(9000).shuffle(seed=0).to_iter_dataset(INLINE).filter(keep)
    iterator = warm(ex.WindowShuffleIterDataset(numbers, window_size=50, seed=0).batch(8))
    for _ in range(20):
        assert next(iterator).tolist() == iterator.record_keys()


def test_an_order_that_is_too_large_to_go_with_each_batch_still_gives_keys(warm):
    order = np.random.default_rng(0).permutation(5000).tolist()
    iterator = warm(slicing.ReindexMapDataset(grain.MapDataset.range(5000), order).batch(4))
    assert take(iterator, 3)[-1].tolist() == iterator.record_keys() == order[8:12]


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_split_document_is_named_in_each_of_its_rows(warm, fast_path):
    documents = grain.MapDataset.range(1, 99).map(lambda n: {"x": np.full(n * 7 % 23 + 1, n)})
    packed = ex.ConcatThenSplitIterDataset(documents.to_iter_dataset(), length_struct={"x": 8})
    iterator = warm(packed.batch(3), fast_path=fast_path)
    for batch in iterator:
        assert iterator.record_keys() == [sorted(set(row.tolist()) - {0}) for row in batch["x"]]
