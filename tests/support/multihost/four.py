"""Scenarios for four hosts with one device each."""

import json
import threading

import jax
import numpy as np
import pytest

from resilient_loader import ResilientLoader, merge_states
from resilient_loader.devices import coordination
from support.devices import (
    Inline,
    assert_stream,
    on_mesh,
    record,
    records,
    reference,
    train,
    train_through_faults,
    with_workers,
)
from support.multihost.group import wait_until
from support.multihost.two import impatient, keys, logged

CHECKPOINTED = records(4 * 2 * 80, 2)


def a_fixed_shard_count_gives_one_stream_on_every_mesh(host):
    for shards in (1, 2, 6):
        factory = records(8 * shards, 4)
        for sharding in (
            on_mesh((4, 1), "data", order=(2, 0, 3, 1)),
            on_mesh((2, 2), "data", "model"),
            on_mesh((1, 4), "data", "model"),
        ):
            with Inline(factory, sharding, data_shards=shards) as batches:
                assert_stream(batches, reference(factory, shards))


def the_default_is_one_shard_for_each_group_of_hosts(host):
    for data in (1, 2, 4):
        with Inline(records(16, 2), on_mesh((data, 4 // data), "data")) as batches:
            assert_stream(batches, reference(records(16, 2), data))


def padding_counts_every_record_once_with_a_model_axis(host):
    with Inline(records(17, 2), on_mesh((2, 2), "data"), data_shards=4, uneven="pad") as batches:
        counts = jax.jit(lambda b: jax.numpy.bincount(b["id"], b["valid"].astype(int), length=18))
        seen = sum(np.asarray(counts(batch).addressable_data(0)) for batch in batches)
    assert list(seen) == [0] + [1] * 17


def a_mesh_of_some_hosts_votes_among_those(host):
    if host.index in (1, 3):
        mesh = jax.sharding.Mesh(np.array(jax.devices()[1::2]), ("data",))
        with Inline(records(16, 2), jax.NamedSharding(mesh, jax.P("data"))) as batches:
            assert_stream(batches, reference(records(16, 2), 2))


def every_waiting_host_logs_the_slow_one(host):
    def slow(number):
        if number == 3:
            for waiting in (0, 1, 3):
                host.wait_for(f"noticed_{waiting}")
        return record(number)

    def notice():
        wait_until(lambda: "Waiting for host 2 to make batch 0" in log())
        host.announce(f"noticed_{host.index}")

    with impatient(), logged() as log:
        if host.index != 2:
            threading.Thread(target=notice).start()
        with Inline(records(16, 2, make=slow), on_mesh((4, 1), "data")) as batches:
            assert_stream(batches, reference(records(16, 2), 4))


def a_step_costs_three_requests_a_host_and_three_more(host):
    wait_until(lambda: not keys())
    host.gather("no_keys")
    request, made = coordination._request, []

    def counted(method, key, *arguments, **options):
        result = request(method, key, *arguments, **options)
        # Beats, and waits that time out, go by the clock and not by the step.
        idle = result is None and method in ("blocking_key_value_get", "key_value_try_get")
        if not idle and "/beats" not in key and "/note" not in key:
            made.append(method)
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(coordination, "_request", counted)
        with Inline(records(4 * 2 * 50, 2), on_mesh((4, 1), "data")) as batches:
            assert len(list(batches)) == 50
        wait_until(lambda: not keys())
    assert 50 * 15 <= sum(host.gather("requests", len(made))) <= 52 * 15


def training_is_unchanged_by_faults_and_leaves_a_checkpoint(host):
    faults = {3: "worker", 25: "supervisor"} if host.index == 2 else {}
    loader = ResilientLoader(with_workers(CHECKPOINTED), sharding=on_mesh((4, 1), "data"))
    with iter(loader) as batches:
        train_through_faults(batches, reference(CHECKPOINTED, 4)[:50], faults)
        merged = merge_states(host.gather("checkpoint", batches.get_state()))
    host.announce("checkpoint", json.dumps(merged))


def exit_after_a_data_error_while_another_host_is_stuck(host):
    def make(number):
        if number == 34:
            raise KeyError("no such label")
        if number == 35:
            threading.Event().wait()
        return record(number)

    weight = 0
    for step, batch in enumerate(
        ResilientLoader(records(400, 2, make=make), sharding=on_mesh((4, 1), "data"))
    ):
        weight = int(train(weight, batch))
        host.announce(f"steps_{host.index}", str(step + 1))
