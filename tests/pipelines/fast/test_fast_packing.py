"""The quicker packers against grain's: the same rows, states and errors, for any element."""

import itertools
import json
import re

import grain
import numpy as np
import pytest
from grain._src.python.dataset.transformations import packing_concat_then_split as concatenating
from grain._src.python.dataset.transformations import packing_packed_batch as bins
from hypothesis import strategies as st
from support.quick import accelerate
from support.searches import searched
from test_fast_path import INLINE, frozen, restored, tuning

x = grain.experimental
SIZE = 8
BIN_PACKERS = [x.FirstFitPackIterDataset, x.BestFitPackIterDataset]
ODDITIES = {
    "empty": lambda row: {**row, "a": row["a"][:0], "b": row["b"][:0]},
    "uneven": lambda row: {**row, "b": row["b"][:1]},
    "too long": lambda row: {**row, "a": np.arange(3 * SIZE), "b": np.arange(3 * SIZE)},
    "number": lambda row: {**row, "a": 7, "b": np.float32(2.5)},
    "no dimension": lambda row: {**row, "b": np.array(3)},
    "list": lambda row: {**row, "b": row["b"].tolist()},
    "text": lambda row: {**row, "b": "text"},
    "floats": lambda row: {**row, "a": row["a"] + 0.5},
    "big-endian": lambda row: {**row, "a": row["a"].astype(">i4")},
    "wide": lambda row: {**row, "b": np.stack([row["b"]] * 2, axis=1)},
    "masked": lambda row: {**row, "a": np.ma.masked_array(row["a"])},
    "missing": lambda row: {"b": row["b"]},
    "extra": lambda row: {**row, "c": 1},
    "no dict": lambda row: row["a"],
    "raises": lambda row: row["nothing"],
}
documents = st.lists(
    st.tuples(st.integers(1, SIZE), st.sampled_from([None] * 60 + list(ODDITIES))),
    min_size=12,
    max_size=40,
)


def rows_of(shapes, names=("b", "a")):
    def make(index):
        length, oddity = shapes[index]
        tokens = np.arange(length, dtype=np.int32) + 10 * index + 1
        row = {"a": tokens, "b": -tokens.astype(np.int16), "id": index}
        row = ODDITIES[oddity](row) if oddity else row
        if isinstance(row, dict):
            return {name: value for name, value in row.items() if name in (*names, "c")}
        return row

    return grain.MapDataset.range(len(shapes)).map(make).to_iter_dataset(INLINE)


def outcomes(iterator, count):
    found = []
    for _ in range(count):
        try:
            outcome = frozen(next(iterator))
        except Exception as error:
            if not isinstance(error, StopIteration):  # a worker does not go on after that
                return [*found, (type(error), re.sub("parent .* using", "", str(error)))]
            outcome = None
        found.append((outcome, frozen(iterator.get_state()), iterator.get_state()))
    return found


def assert_packs_as_grain(build, restore_at, through_json):
    fast, plain = iter(accelerate(build(), tuning())), iter(build())
    expected = outcomes(plain, 30)
    assert outcomes(fast, 30) == expected
    if len(expected) < 30:
        return
    state = expected[restore_at][2]
    state = json.loads(json.dumps(state)) if through_json else state
    assert restored(fast, state) == restored(plain, state)
    assert outcomes(fast, 8) == outcomes(plain, 8)


@searched(
    250,
    shapes=documents,
    packer=st.sampled_from(BIN_PACKERS),
    options=st.fixed_dictionaries(
        {
            "num_packing_bins": st.integers(1, 5),
            "length_struct": st.sampled_from(
                [{"a": SIZE}, {"b": SIZE, "a": SIZE + 3}, {"a": 20, "b": 20, "id": 3}, {"a": [9]}]
            ),
        },
        optional={
            "shuffle_bins": st.booleans(),
            "shuffle_bins_group_by_feature": st.just("a"),
            "meta_features": st.sampled_from([("id",), ("b",)]),
            "max_sequences_per_bin": st.integers(1, 3),
        },
    ),
    alignment=st.sampled_from([None, 1, 3]),
    padding=st.sampled_from([None, -1]),
    restore_at=st.integers(0, 12),
)
def test_bins_are_packed_as_by_grain(shapes, packer, options, alignment, padding, restore_at):
    for name, value in ("pack_alignment_struct", alignment), ("padding_struct", padding):
        options[name] = value and dict.fromkeys(options["length_struct"], value)
    assert_packs_as_grain(
        lambda: packer(rows_of(shapes, ("a", "b", "id")), **options), restore_at, False
    )


@searched(
    250,
    shapes=documents,
    lengths=st.sampled_from(
        [{"a": SIZE}, {"a": 3}, {"b": SIZE, "a": SIZE}, {"a": 5, "b": 5}, {"a": SIZE, "b": 5}]
    ),
    options=st.sampled_from(
        [
            {},
            {"meta_features": ("b",)},
            {
                "bos_handling": concatenating.BOSHandling.REPLACE_FIRST_TOKEN_WITH_BOS,
                "bos_features": ("a",),
                "bos_token_id": 999,
            },
        ]
    ),
    split_full=st.booleans(),
    restore_at=st.integers(0, 12),
    through_json=st.booleans(),
)
def test_documents_are_concatenated_and_split_as_by_grain(
    shapes, lengths, options, split_full, restore_at, through_json
):
    def build():
        return x.ConcatThenSplitIterDataset(
            rows_of(shapes, lengths),
            length_struct=lengths,
            split_full_length_features=split_full,
            **options,
        )

    assert_packs_as_grain(build, restore_at, through_json)


def test_a_row_that_grain_takes_over_has_the_state_of_its_start():
    rows = [(1, None)] * 3 + [(1, "empty")] + [(2, None)] * 9
    assert_packs_as_grain(
        lambda: x.ConcatThenSplitIterDataset(rows_of(rows, "a"), length_struct={"a": SIZE}), 0, True
    )


def packers():
    shapes, lengths = [(1 + index % SIZE, None) for index in range(50)], {"a": SIZE, "b": SIZE}
    for packer in BIN_PACKERS:
        yield packer(rows_of(shapes), length_struct=lengths, num_packing_bins=3)
    yield x.ConcatThenSplitIterDataset(rows_of(shapes), length_struct=lengths)


@pytest.mark.parametrize("number", range(3))
def test_plain_documents_never_take_grain_s_slow_way(monkeypatch, number):
    *expected, _ = list(packers())[number]  # the last row is grain's own
    monkeypatch.delattr(bins.PackedBatch, "add_element_to_batch")
    monkeypatch.delattr(concatenating._ConcatThenSplitDatasetIterator, "_pack_elements")
    rows = accelerate(list(packers())[number], tuning())
    assert frozen(list(itertools.islice(rows, len(expected)))) == frozen(expected)


def test_stats_name_the_packers():
    names = [iter(accelerate(packer, tuning())).node.name for packer in packers()]
    assert names == ["Packing", "Packing", "ConcatThenSplit"]
