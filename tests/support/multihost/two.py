"""Scenarios for two hosts with two devices each."""

import contextlib
import ctypes
import functools
import itertools
import logging
import logging.handlers
import os
import signal
import threading

import grain
import jax
import numpy as np
import psutil
import pytest
from grain.sharding import NoSharding, ShardOptions
from jax._src import distributed

from resilient_loader import ConfigError, HostError, ResilientLoader, StateError, merge_states
from resilient_loader.devices import agreement, liveness
from resilient_loader.errors import ClosedError
from support import devices as device_support
from support.devices import (
    Inline,
    assert_holds,
    assert_next_raises,
    assert_stream,
    given,
    on_mesh,
    record,
    records,
    reference,
    train_through_faults,
    with_workers,
)
from support.multihost.group import wait_until


def by_rows():
    return on_mesh((4, 1), "data")


def across_hosts(*spec):
    """The model axis spans the hosts, so both hold all rows."""
    return on_mesh((2, 2), *spec, order=(0, 2, 1, 3))


def own(factory, host):
    return factory(ShardOptions(host.index, host.count))


def keys():
    return distributed.global_state.client.key_value_dir_get("resilient_loader")


@contextlib.contextmanager
def logged():
    """Gives a function that returns all that was logged so far."""
    handler = logging.handlers.BufferingHandler(10_000)
    logging.getLogger("resilient_loader").addHandler(handler)
    try:
        yield lambda: "\n".join(entry.getMessage() for entry in list(handler.buffer))
    finally:
        logging.getLogger("resilient_loader").removeHandler(handler)


@contextlib.contextmanager
def impatient(**seconds):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(agreement, "_WAIT_SECONDS", 0.05)
        for name, value in {"BEAT_SECONDS": 0.05, "LOOK_SECONDS": 0.1, **seconds}.items():
            patch.setattr(liveness, name, value)
        yield


def a_reweighted_mixture_loses_and_repeats_no_record_on_any_host(host):
    def factory(weights, size, shard):
        parts = [grain.MapDataset.range(start, start + 1000) for start in (0, 1000)]
        own = [part[shard.shard_index :: shard.shard_count].to_iter_dataset() for part in parts]
        mixed = grain.IterDataset.mix(own, weights)
        return grain.experimental.WindowShuffleIterDataset(mixed, window_size=size, seed=0).batch(4)

    state, seen = None, []
    for weights, size, steps in (([1, 1], 120, 13), ([3, 1], 100, 50)):
        make = functools.partial(factory, weights, size)
        with iter(
            ResilientLoader(make, sharding=by_rows(), allow_changed_pipeline=True)
        ) as iterator:
            if state:
                iterator.set_state(state)
            for batch in itertools.islice(iterator, steps):
                seen += [n for shard in batch.addressable_shards for n in shard.data.tolist()]
            state = iterator.get_state()
    assert sorted(seen) == [*range(host.index, 378, 2), *range(1000 + host.index, 1126, 2)]


def a_fixed_shard_count_gives_one_stream_on_every_mesh(host):
    for shards in (1, 2, 3, 4):
        factory = records(8 * shards, 4)
        for sharding in (
            by_rows(),
            on_mesh((4, 1), "data", order=(3, 0, 2, 1)),
            on_mesh((2, 2), "data", "model"),
            across_hosts("data", "model"),
            {"id": on_mesh((4, 1)), "tokens": by_rows()},
        ):
            with Inline(factory, sharding, data_shards=shards) as batches:
                assert_stream(batches, reference(factory, shards))


def a_host_runs_only_the_shards_of_its_rows(host):
    for sharding, expected in (
        (by_rows(), ShardOptions(host.index, 2)),
        (on_mesh((4, 1), "data", order=(3, 2, 1, 0)), ShardOptions(1 - host.index, 2)),
        (across_hosts("data"), ShardOptions(0, 1)),
    ):
        asked = []

        def factory(shard, asked=asked):
            asked.append(shard)
            return records(16, 4)(shard)

        with Inline(factory, sharding) as batches:
            assert_stream(batches, reference(records(16, 4), expected.shard_count))
        assert asked == [expected]


def ready_pipelines_fill_their_own_hosts_rows(host):
    factory = records(16, 4)
    with Inline(own(factory, host), by_rows()) as batches:
        assert_stream(batches, reference(factory, 2))
    with Inline(factory(NoSharding()), across_hosts("data", "model")) as batches:
        assert_stream(batches, reference(factory, 1))
    rows = [np.array([10, 11]), np.array([20, 21])]
    with Inline(given(rows[host.index]), on_mesh((4, 1), "data", order=(0, 2, 3, 1))) as batches:
        assert_holds(next(batches), np.array([10, 20, 21, 11]))


def a_ready_pipelines_leaves_must_put_a_hosts_rows_in_one_place(host):
    rows, whole = np.arange(4) + 10 * host.index, np.array([0, 1, 2, 3, 10, 11, 12, 13])
    halves, crossed = on_mesh((2, 2), "data"), on_mesh((2, 2), ("model", "data"))
    for other in (crossed, on_mesh((4, 1), "data", order=(2, 3, 0, 1)), on_mesh((4, 1))):
        with Inline(given({"x": rows, "y": rows}), {"x": halves, "y": other}) as batches:
            assert_next_raises(batches, ConfigError, r"batch\['x'\] than of batch\['y'\].*factory")
    with Inline(given({"x": rows}), {"x": halves, "valid": crossed}, uneven="pad") as batches:
        assert_next_raises(batches, ConfigError, r"batch\['valid'\] than of batch\['x'\]")
    sharding = {"x": halves, "y": by_rows(), "scalar": crossed}
    with Inline(given({"x": rows, "y": rows, "scalar": 1}), sharding) as batches:
        assert_holds(next(batches), {"x": whole, "y": whole, "scalar": np.array(1)})


def hosts_that_hold_the_same_rows_must_have_the_same_data(host):
    with Inline(own(records(16, 4), host), across_hosts("data")) as batches:
        assert_next_raises(batches, HostError, "hosts 0 and 1 both hold rows .*a factory")
    same, one_byte_off = np.zeros((4, 1 << 18), np.uint8), np.zeros((4, 1 << 18), np.uint8)
    one_byte_off[3, 123_457] = host.index
    with Inline(lambda _: given(same, one_byte_off), by_rows(), data_shards=1) as batches:
        assert_holds(next(batches), same)
        assert_next_raises(batches, HostError, "both hold data shard 0.*Seed")
    with Inline(given({"x": np.zeros(2), "host": host.index}), by_rows()) as batches:
        assert_next_raises(batches, HostError, r"batch\['host'\], which has no batch axis")


def hosts_whose_shapes_or_options_differ_all_raise(host):
    with Inline(given({"x": np.zeros(2 + 2 * host.index, np.int8)}), by_rows()) as batches:
        assert_next_raises(batches, HostError, r"int8\[4\] on host 0, but int8\[8\] on host 1")
    with Inline(records(32, 4), by_rows(), data_shards=2 + 2 * host.index) as batches:
        assert_next_raises(batches, HostError, "host 0 has 2 data .*host 1 has 4 data")


def an_error_on_one_host_is_raised_by_all_at_the_same_step(host):
    def raising(number):
        if number == 18:
            raise KeyError("no such label")
        return record(number)

    def wrapping(number):
        return {"id": np.int64(2**40 if number == 18 else number)}

    for make, kind, text in ((raising, KeyError, "no such label"), (wrapping, ConfigError, "wrap")):
        with Inline(records(64, 4, make=make), by_rows()) as batches:
            next(batches), next(batches)
            for _ in range(2):
                pattern = text if host.index else f"(?s)host 1 failed at batch 2: .*{text}"
                with pytest.raises(kind if host.index else HostError, match=pattern):
                    next(batches)


def a_factory_that_fails_on_one_host_stops_the_other(host):
    def factory(shard):
        if shard.shard_index:
            raise FileNotFoundError("no data here")
        return records(16, 4)(shard)

    if host.index:
        with pytest.raises(FileNotFoundError):
            iter(ResilientLoader(factory, sharding=by_rows()))
    else:
        with Inline(factory, by_rows()) as batches:
            assert_next_raises(batches, HostError, "host 1 failed to start.*no data here")


def a_failure_decided_while_a_host_is_still_starting_interrupts_it(host):
    def factory(shard):
        if shard.shard_index:
            raise FileNotFoundError("no data here")
        wait_until(keys)
        host.announce("starting")
        # The keys go once both have counted themselves out, so this host knows of the failure.
        wait_until(lambda: not keys())
        return records(16, 4)(shard)

    wait_until(lambda: not keys())
    host.gather("no_keys_yet")
    closed = []
    with impatient(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(device_support._GrainFeed, "close", lambda feed: closed.append(feed))
        if host.index:
            host.wait_for("starting")
            with pytest.raises(FileNotFoundError):
                Inline(factory, by_rows())
            return
        with Inline(factory, by_rows()) as batches:
            assert closed
            assert_next_raises(batches, HostError, "host 1 failed to start.*no data here")


def all_hosts_stop_when_the_first_runs_out_and_log_it(host):
    # Host 0 has one more batch, of a single row, which does not even divide over its devices.
    factory = records(17, 4)
    with logged() as log, Inline(own(factory, host), by_rows()) as batches:
        assert_stream(batches, reference(factory, 2))
        assert batches.get_state() == {"next_index": 2}
        assert "ends after 2 batches, because host 1 has run out" in log()
    with logged() as log, Inline(records(16, 4), by_rows()) as batches:
        assert len(list(batches)) == 2
        assert not log()


def padding_counts_every_record_once_even_if_a_host_has_none(host):
    total = jax.jit(lambda batch: (batch["valid"].sum(), batch["id"].sum(where=batch["valid"])))
    for sizes in ((11, 2), (0, 7), (1, 1)):
        pipeline = records(sizes[host.index], 4)(NoSharding()) if sizes[host.index] else given()
        with Inline(pipeline, on_mesh((2, 2), "data", "model"), uneven="pad") as iterator:
            batches = list(iterator)
        assert len({batch["tokens"].shape for batch in batches}) == 1
        sums = np.sum([jax.device_get(total(batch)) for batch in batches], axis=0)
        assert list(sums) == [sum(sizes), sum(size * (size + 1) // 2 for size in sizes)]
    with Inline(given(), by_rows(), uneven="pad") as batches:
        assert list(batches) == []


def a_host_without_data_takes_its_scalars_from_another(host):
    scalars = {"task": 3, "rate": jax.numpy.bfloat16(0.1), "odd": np.array(np.nan, ">f4")}
    batch = {"x": np.ones(2), "name": "test", **scalars}
    for sizes in ((2, 1), (0, 2)):
        with Inline(given(*[batch] * sizes[host.index]), by_rows(), uneven="pad") as iterator:
            batches = list(iterator)
        assert [placed["name"] for placed in batches] == ["test"] * 2
        for placed in batches:
            assert_holds({key: placed[key] for key in scalars}, jax.tree.map(np.asarray, scalars))


def two_loaders_and_repeated_iterators_keep_their_votes_apart(host):
    train, test = records(64, 4), records(8, 2)
    with Inline(train, by_rows()) as training:
        for expected in reference(train, 2):
            assert_holds(next(training), expected)
            with Inline(test, by_rows()) as evaluation:
                assert_stream(evaluation, reference(test, 2))
            with Inline(test, by_rows()) as abandoned:
                next(abandoned)
            Inline(test, by_rows()).close()


def a_loader_on_one_hosts_devices_takes_no_part_in_votes(host):
    if host.index:
        local = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        with Inline(records(8, 4), local) as batches:
            assert_stream(batches, reference(records(8, 4), 1))
    with Inline(records(8, 4), by_rows()) as batches:
        assert_stream(batches, reference(records(8, 4), 2))


def a_merged_state_restores_where_a_hosts_own_cannot(host):
    factory = records(48, 4)
    with Inline(factory, by_rows()) as batches:
        next(batches)
        state = batches.get_state()
        for _ in range(3):
            batches.set_state(state)
            assert_holds(next(batches), reference(factory, 2)[1])
    with Inline(factory, across_hosts("data")) as batches:
        with pytest.raises(StateError, match=r"needs \[0, 1\].*merge_states"):
            batches.set_state(state)
        batches.set_state(merge_states(host.gather("states", state)))
        assert_stream(batches, reference(factory, 2)[1:])


def a_state_refused_on_one_host_stops_all_until_the_next_set_state(host):
    factory = records(48, 4)
    with Inline(factory, by_rows()) as batches:
        next(batches)
        state = batches.get_state()
        if host.index:
            with pytest.raises(StateError):
                batches.set_state("{cut")
            assert_next_raises(batches, StateError, "all hosts have stopped")
        else:
            batches.set_state(state)
            assert_next_raises(batches, HostError, "host 1 failed in set_state.*not valid")
        batches.set_state(batches.get_state())
        assert_stream(batches, reference(factory, 2)[1:])


def hosts_restored_at_different_steps_all_raise(host):
    with Inline(records(48, 4), by_rows()) as batches:
        states = [batches.get_state() for _ in batches]
        batches.set_state(states[host.index])
        assert_next_raises(batches, HostError, "host 0 is at step 1, but host 1 is at step 2")


def a_host_that_closes_early_is_named_and_not_waited_for(host):
    with Inline(records(400, 4), by_rows()) as batches:
        next(batches), next(batches)
        if host.index == 0:
            with pytest.raises(HostError, match=r"host 1 closed .* after 2 batches"):
                list(batches)


def close_wakes_a_next_that_waits_for_another_host(host):
    with impatient(), logged() as log, Inline(records(16, 4), by_rows()) as batches:
        if host.index:
            host.wait_for("woken")
            return
        closer = threading.Thread(target=lambda: (wait_until(log), batches.close()))
        closer.start()
        assert_next_raises(batches, ClosedError, "closed")
        closer.join()
        host.announce("woken")


def a_slow_host_is_waited_for_and_named_in_the_log(host):
    def slow(number):
        if number == 2:
            host.wait_for("noticed")
        return record(number)

    # The second line comes after a wait longer than a silent or an idle host is given.
    with impatient(GONE_SECONDS=2, JOIN_SECONDS=2), logged() as log:
        noticed = lambda: any(f"({seconds} s)" in log() for seconds in range(3, 60))  # noqa: E731
        if host.index == 0:
            threading.Thread(target=lambda: (wait_until(noticed), host.announce("noticed"))).start()
        with Inline(records(24, 4, make=slow), by_rows()) as batches:
            assert_stream(batches, reference(records(24, 4), 2))
        assert host.index or "Waiting for host 1 to make batch 0" in log()


def a_host_that_never_joins_gives_an_error(host):
    if host.index:
        host.wait_for("given_up")
    with impatient(JOIN_SECONDS=0.3), Inline(records(16, 4), by_rows()) as batches:
        assert_next_raises(batches, HostError, "host 1 did not join")
    host.announce("given_up")


def hosts_that_call_iter_in_different_orders_get_an_error(host):
    with (
        impatient(JOIN_SECONDS=0.5),
        Inline(records(16, 4), by_rows()) as first,
        Inline(records(16, 4), by_rows()) as second,
    ):
        host.gather("both_made")
        pattern = f"host {1 - host.index} did not ask this iterator.*in the same order"
        assert_next_raises(second if host.index else first, HostError, pattern)
        host.gather("both_raised")


def a_host_that_holds_the_gil_is_waited_for_as_long_as_a_stall(host):
    loader = ResilientLoader(records(80, 4), sharding=by_rows())
    with impatient(GONE_SECONDS=0.3), iter(loader) as batches:
        seen = [next(batches)]
        if host.index:
            ctypes.PyDLL(None).sleep(2)
        assert_stream([*seen, *batches], reference(records(80, 4), 2))


def a_frozen_host_gives_an_error(host):
    pids = host.gather("pids", os.getpid())
    with impatient(GONE_SECONDS=1), Inline(records(400, 4), by_rows()) as batches:
        next(batches)
        if host.index:
            os.kill(os.getpid(), signal.SIGSTOP)
            with pytest.raises(HostError, match="host 1 is gone"):
                list(batches)
            return
        wait_until(lambda: psutil.Process(pids[1]).status() == psutil.STATUS_STOPPED)
        try:
            with pytest.raises(HostError, match="host 1 is gone"):
                list(batches)
        finally:
            os.kill(pids[1], signal.SIGCONT)


def training_is_unchanged_by_killed_workers_and_a_killed_supervisor(host):
    factory = records(600, 4)
    faults = {3: "worker", 25: "supervisor", 47: "worker"} if host.index else {}
    with iter(ResilientLoader(with_workers(factory), sharding=by_rows())) as batches:
        train_through_faults(batches, reference(factory, 2), faults)
        assert next(batches, None) is None
        assert host.index or batches.stats().restarts == 0


def all_hosts_skip_together_also_past_the_end_of_one_hosts_data(host):
    factory = records(4 * 61, 4, drop_remainder=True)  # both shards have 30 batches
    uneven = records(8 * 30 - 1, 4, drop_remainder=True)  # the second has one fewer
    expected = reference(factory, 2)
    with iter(ResilientLoader(factory, sharding=by_rows())) as batches:
        next(batches)
        batches.skip(20)
        assert batches.get_state()["resilient_loader"]["step"] == 21
        assert_stream(batches, expected[21:])
    with iter(ResilientLoader(own(uneven, host), sharding=by_rows())) as batches:
        batches.skip(30)
        assert batches.get_state()["resilient_loader"]["step"] == 29
        assert list(batches) == []


def ready_pipelines_resume_from_a_merged_state_while_one_is_padding(host):
    # The hosts run each other's shard, so only the state's own record can tell whose is whose.
    pipeline = records(17, 2)(ShardOptions(1 - host.index, 2))
    local = lambda batch: [np.asarray(s.data) for s in batch["id"].addressable_shards]  # noqa: E731
    with iter(ResilientLoader(pipeline, sharding=by_rows(), uneven="pad")) as batches:
        states, expected = [batches.get_state()], []
        for batch in batches:
            expected.append(local(batch))
            states.append(batches.get_state())
        assert [state["resilient_loader"]["step"] for state in states] == [*range(6)]
        for step in (1, 4, 5):
            both = host.gather(f"padding_{step}", states[step])
            batches.set_state(merge_states(both[::-1]))
            np.testing.assert_equal([local(batch) for batch in batches], expected[step:])
            assert batches.get_state()["resilient_loader"]["step"] == 5
    plain = iter(pipeline)
    plain.set_state(states[5])
    assert list(plain) == []


def keys_do_not_pile_up_and_none_outlives_its_iterator(host):
    wait_until(lambda: not keys())
    host.gather("empty")
    with Inline(records(800, 4), by_rows()) as batches:
        most = max(len(keys()) for _ in batches)
    assert 0 < most <= 20
    wait_until(lambda: not keys())


_held = []


def exit_while_iterators_are_busy(host):
    _held.append(iter(ResilientLoader(records(4000, 4), sharding=by_rows())))
    next(_held[0])
    # Only host 0 asks for a batch of this one, so its threads are waiting for a decision.
    _held.append(Inline(records(4000, 4), by_rows()))
    if host.index == 0:
        _held[1].start_prefetch()
    wait_until(lambda: any(key.endswith("/0/votes/0") for key, _ in keys()))
    host.gather("waiting")
    print("The script ends here.", flush=True)
