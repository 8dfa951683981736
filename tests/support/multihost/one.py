"""Scenarios for one host with four devices."""

import collections
import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from grain.sharding import NoSharding

from resilient_loader import ConfigError, StateError, merge_states
from resilient_loader.devices.arrays import _enable_x64
from support.devices import (
    Inline,
    assert_holds,
    assert_next_raises,
    assert_stream,
    given,
    on_mesh,
    records,
    reference,
)

Pair = collections.namedtuple("Pair", "left right")


def only(batch, sharding, **options):
    with Inline(given(batch), sharding, **options) as batches:
        return next(batches)


def every_mesh_and_device_order_gets_the_pipelines_rows(host):
    factory = records(24, 8)
    for sharding in (
        on_mesh((4, 1), "data"),
        on_mesh((2, 2), "data"),
        on_mesh((2, 2), "data", "model"),
        on_mesh((2, 2), ("model", "data")),
        on_mesh((4, 1), "data", order=(2, 0, 3, 1)),
        on_mesh((1, 4), None, "model"),
        on_mesh((4, 1)),
        jax.sharding.SingleDeviceSharding(jax.devices()[2]),
    ):
        with Inline(factory(NoSharding()), sharding) as iterator:
            batches = list(iterator)
        assert_stream(batches, reference(factory, 1))
        assert batches[0]["tokens"].sharding == sharding


def any_number_of_data_shards_joins_in_order_on_any_mesh(host):
    for shards in (1, 2, 3, 8):
        factory = records(8 * shards, 4)
        for sharding in (on_mesh((4, 1), "data"), on_mesh((2, 2), "data", "model")):
            with Inline(factory, sharding, data_shards=shards) as batches:
                assert_stream(batches, reference(factory, shards))


def none_and_what_jax_cannot_hold_stay_on_the_host(host):
    rows = np.arange(4)
    staying = {
        "text": np.array(list("abcd")),
        "list": list("abcd"),
        "objects": np.array([None] * 4),
        "dates": rows.astype("datetime64[D]"),
        "spans": rows.astype("timedelta64[s]"),
        "word": "w",
        "nothing": None,
    }
    sharding = on_mesh((4, 1), "data")
    batch = only(
        {"mixed": {**staying, "x": rows}, "kept": Pair(rows << 40, rows)},
        {"mixed": sharding, "kept": Pair(None, sharding)},
    )
    assert_holds((batch["mixed"].pop("x"), batch["kept"].right), (rows, rows))
    np.testing.assert_equal(batch["mixed"], staying)
    assert type(batch["kept"].left) is np.ndarray
    np.testing.assert_array_equal(batch["kept"].left, rows << 40)


def leaves_of_every_numeric_kind_arrive(host):
    grid = np.arange(32).reshape(4, 8)
    batch = {
        "bfloat16": grid.astype(jnp.bfloat16),
        "bool": grid % 2 == 0,
        "complex": grid * 1j,
        "big_endian": grid.astype(">i4"),
        "strided": grid[::-1, ::2],
        "empty": np.zeros((0, 8)),
        "scalar": np.float32(2.5),
        "python": 7,
    }
    placed = only(batch, on_mesh((2, 2), "data", "model"))
    assert_holds(placed, jax.tree.map(np.asarray, batch))
    assert placed["bfloat16"].dtype == jnp.bfloat16


def an_integer_that_would_wrap_is_refused_by_name(host):
    sharding = on_mesh((4, 1), "data")
    for value in (np.int64(2**31), np.int64(-(2**31) - 1), np.uint64(2**32)):
        with pytest.raises(ConfigError, match=rf"batch\['id'\].* {value},.*jax_enable_x64"):
            only({"id": np.full(4, value)}, sharding)
    edges = np.array([2**31 - 1, -(2**31), 0, 1])
    assert_holds(only(edges, sharding), edges)


def x64_set_only_on_the_trainers_thread_is_honoured(host):
    with _enable_x64(True):
        batch = only(np.full(4, 2**40), on_mesh((4, 1), "data"))
        assert_holds(batch, np.full(4, 2**40))


def a_batch_that_does_not_divide_is_refused_at_its_own_step(host):
    for pipeline in (records(7, 4), records(7, 4)(NoSharding())):
        with Inline(pipeline, on_mesh((4, 1), "data")) as batches:
            next(batches)
            for _ in range(2):
                assert_next_raises(batches, ConfigError, r"batch\['id'\].*divide.*drop_remainder")
    with pytest.raises(ConfigError, match=r"batch\['x'\], of global shape \(4, 3\)"):
        only({"x": np.zeros((4, 3))}, on_mesh((2, 2), "data", "model"))


def a_sharding_that_does_not_fit_the_batch_is_refused(host):
    sharding = on_mesh((4, 1), "data")
    with pytest.raises(ConfigError, match=r"pytree prefix.*'image'.*'x'"):
        only({"x": np.zeros(4)}, {"image": sharding})
    unregistered = dataclasses.make_dataclass("Example", ["x"])
    with pytest.raises(ConfigError, match=r"Example, which JAX cannot look into"):
        only(unregistered(np.zeros(4)), sharding)


def shards_whose_batches_cannot_be_joined_are_refused(host):
    sharding = on_mesh((2, 2), "data")
    for make, message in (
        (lambda i: {"x": np.zeros(2 + i)}, r"float32\[2\] in one data shard and float32\[3\]"),
        (lambda i: {f"x{i}": np.zeros(2)}, "different structures"),
        (lambda i: {"x": np.zeros(2), "shard": i}, r"batch\['shard'\] has no batch axis"),
    ):
        factory = lambda shard, make=make: given(make(shard.shard_index))  # noqa: E731
        with Inline(factory, sharding, data_shards=2) as batches:
            assert_next_raises(batches, ConfigError, message)


def without_a_sharding_a_factory_gives_numpy_batches(host):
    def make(number):
        return {"id": np.int64(number << 40), "name": "n" * number}

    factory = records(9, 2, make=make)
    with Inline(factory, None, data_shards=2) as iterator:
        batches = list(iterator)
    assert type(batches[0]["id"]) is np.ndarray
    np.testing.assert_equal(batches, reference(factory, 2))


def padding_gives_each_record_once_in_batches_of_one_shape(host):
    def make(number):
        return {"id": np.int64(number), "more": (str(number), np.ones(2, jnp.bfloat16))}

    sharding = on_mesh((4, 1), "data")
    for total, shards in ((13, 1), (13, 3), (2, 3)):
        options = {"data_shards": shards, "uneven": "pad", "mask_key": "real"}
        with Inline(
            records(total, 4, make=make), {"id": sharding, "more": sharding}, **options
        ) as i:
            batches = list(i)
        assert {batch["real"].shape for batch in batches} == {(4 * shards,)}
        whole = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
        real, (names, ones) = whole["real"], whole["more"]
        assert sorted(whole["id"][real]) == list(range(1, total + 1))
        assert list(names) == [str(number or "") for number in whole["id"]]
        np.testing.assert_array_equal(ones.astype(int).sum(axis=1), 2 * real)


def what_cannot_be_padded_is_refused(host):
    rows = np.zeros(4)
    for batch, message in (
        (rows, "needs batches that are dicts"),
        ({"valid": rows}, "choose another mask_key"),
        ({"a": rows, "b": rows[:2]}, r"batch\['a'\] has 4, batch\['b'\] has 2"),
        ({"a": Pair(rows, rows)}, "cannot pad a Pair"),
    ):
        with pytest.raises(ConfigError, match=message):
            only(batch, on_mesh((4, 1), "data"), uneven="pad")


def a_factorys_state_resumes_at_every_step_and_sets_the_shard_count(host):
    factory, sharding = records(25, 4), on_mesh((4, 1), "data")
    for uneven, steps in (("pad", 3), ("stop", 2)):
        with Inline(factory, sharding, data_shards=3, uneven=uneven) as batches:
            states, expected = [batches.get_state()], []
            for batch in batches:
                expected.append(jax.tree.map(np.asarray, batch))
                states.append(batches.get_state())
            states.append(batches.get_state())
        assert [state["resilient_loader"]["step"] for state in states] == [*range(steps + 1), steps]
        assert len({jax.tree.structure(state) for state in states}) == 1
        with Inline(factory, on_mesh((2, 2), "data"), uneven=uneven) as batches:
            for step, state in enumerate(states):
                batches.set_state(json.dumps(merge_states([state]), sort_keys=True))
                np.testing.assert_equal(jax.tree.map(np.asarray, list(batches)), expected[step:])


def a_refused_state_leaves_a_lone_host_where_it_was(host):
    factory = records(24, 4)
    with Inline(factory, on_mesh((4, 1), "data"), data_shards=2) as batches:
        next(batches)
        edited = batches.get_state()
        edited["resilient_loader"]["step"] = 2
        for state, message in ((edited, "checksum"), ({"next_index": 1}, "merge_states")):
            with pytest.raises(StateError, match=message):
                batches.set_state(state)
        assert_stream(batches, reference(factory, 2)[1:])
