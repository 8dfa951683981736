"""A scenario for more hosts than the checkpoint has data shards."""

from resilient_loader import ResilientLoader
from support.devices import assert_holds, on_mesh, reference, with_workers
from support.multihost.four import CHECKPOINTED


def a_checkpoint_of_four_hosts_goes_on_on_eight(host):
    sharding = on_mesh((8, 1), "data")
    with iter(ResilientLoader(with_workers(CHECKPOINTED), sharding=sharding)) as batches:
        batches.set_state(host.wait_for("checkpoint"))
        for whole in reference(CHECKPOINTED, 4)[50:60]:
            assert_holds(next(batches), whole)
        host.gather("checked")
