"""Train and evaluate on several hosts, which this script starts as processes on this machine.

    python examples/multihost.py [--hosts 2]

The last host kills one of its own workers part of the way through. The others only wait a moment.
"""

import argparse
import os
import signal
import socket
import subprocess
import sys

import grain
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from resilient_loader import ResilientLoader

TRUE_WEIGHTS = np.array([2.0, -3.0, 0.5, 1.0], np.float32)


def make_example(number):
    x = np.random.default_rng(number).normal(size=4).astype(np.float32)
    return {"x": x, "y": x @ TRUE_WEIGHTS}


def training_data(shard):
    """A factory: the loader calls it for each data shard that this host's devices need."""
    numbers = grain.MapDataset.range(4096).shuffle(seed=0)
    own = numbers[shard.shard_index :: shard.shard_count]
    return own.map(make_example).batch(64 // shard.shard_count, drop_remainder=True)


def test_data(shard):
    own = grain.MapDataset.range(5000, 5101)[shard.shard_index :: shard.shard_count]
    return own.map(make_example).batch(16)


def squared_errors(weights, batch):
    return (batch["x"] @ weights - batch["y"]) ** 2


@jax.jit
def train_step(weights, batch):
    return weights - 0.1 * jax.grad(lambda w: squared_errors(w, batch).mean())(weights)


@jax.jit
def test_step(weights, batch):
    return jnp.stack(
        [squared_errors(weights, batch).sum(where=batch["valid"]), batch["valid"].sum()]
    )


def run_host(host, hosts, address):
    # On a real cluster, jax.distributed.initialize() without arguments does all of this.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address,
        hosts,
        host,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), P("data"))

    weights = np.zeros(4, np.float32)
    with iter(ResilientLoader(training_data, sharding=sharding)) as batches:
        for step, batch in enumerate(batches):
            weights = train_step(weights, batch).block_until_ready()
            if step == 10 and host == hosts - 1:
                os.kill(batches.stats().workers[0].pid, signal.SIGKILL)
        restarts = batches.stats().restarts
    print(f"host {host}: {step + 1} steps, {restarts} restart(s), weights {np.round(weights, 3)}")

    # 101 records fill no whole number of batches. Padding, and its mask, count each one once.
    test_loader = ResilientLoader(test_data, sharding=sharding, uneven="pad")
    error, count = sum(np.asarray(test_step(weights, batch)) for batch in test_loader)
    print(f"host {host}: evaluated {count:.0f} records, mean squared error {error / count:.1e}")


def start_hosts(hosts):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, f"--hosts={hosts}", f"--address={address}"]
    processes = [subprocess.Popen([*command, f"--host={host}"]) for host in range(hosts)]
    try:
        return max(abs(process.wait()) for process in processes)
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", type=int, default=2, choices=(1, 2, 4, 8))
    parser.add_argument("--host", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--address", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.host is None:
        sys.exit(start_hosts(arguments.hosts))
    run_host(arguments.host, arguments.hosts, arguments.address)
