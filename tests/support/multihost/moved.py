"""Scenarios for two hosts that take over the checkpoint of four."""

import json

import jax

from resilient_loader import ResilientLoader, merge_states
from support.devices import Inline, assert_holds, on_mesh, records, reference, with_workers
from support.multihost.four import CHECKPOINTED


def a_checkpoint_of_four_hosts_goes_on_on_two(host):
    sharding = on_mesh((2, 2), "data", "model", order=(2, 3, 0, 1))
    with iter(ResilientLoader(with_workers(CHECKPOINTED), sharding=sharding)) as batches:
        batches.set_state(host.wait_for("checkpoint"))
        for whole in reference(CHECKPOINTED, 4)[50:60]:
            assert_holds(next(batches), whole)
        merged = merge_states(host.gather("moved", batches.get_state()))
    host.announce("moved", json.dumps(merged))


def exit_by_shutting_jax_down_under_a_live_iterator(host):
    batches = Inline(records(4000, 4), on_mesh((4, 1), "data"))
    next(batches)
    jax.distributed.shutdown()
