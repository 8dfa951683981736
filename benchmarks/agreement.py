"""What agreement between hosts costs: step time, and requests to the coordinator.

    python -m benchmarks.agreement [--hosts 2 4 8]

Hosts are local `jax.distributed` processes with one CPU device each. A step is a 50 ms sleep, as
for a trainer that waits on its accelerator. Each host has two loaders of the same token batches,
and uses them in turns: one shards over all hosts, and so votes, and one over its own device.
A turn begins and ends with a full prefetch buffer, so it holds as many votes as steps.
Writes its table into benchmarks/README.md, and exits with 1 if a target is missed.
"""

import argparse
import json
import socket
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

from benchmarks import record

STEP_SECONDS = 0.05
PREFETCH = 2
ROOT = Path(__file__).resolve().parent.parent
TURNS, STEPS_PER_TURN, FLAT_OUT_STEPS = 4, 40, 200


def pipeline(shard):
    import grain
    import numpy as np

    def make(number):
        return {name: np.full((8, 2048), number, np.int32) for name in ("inputs", "targets")}

    own = grain.MapDataset.range(10**6)[shard.shard_index :: shard.shard_count]
    return own.map(make).to_iter_dataset(grain.ReadOptions(0, 0))


def count_requests():
    """Returns a list that grows with every request of this process, heartbeats included."""
    from resilient_loader.devices import coordination

    request, made = coordination._request, []

    def counted(method, *arguments, **options):
        made.append(method)
        return request(method, *arguments, **options)

    coordination._request = counted
    return made


def count_batches():
    """Returns a semaphore that is released for every batch that is placed and agreed."""
    from resilient_loader.devices.steps import Steps

    produce, ready = Steps.produce, threading.Semaphore(0)

    def counted(steps):
        item = produce(steps)
        ready.release()
        return item

    Steps.produce = counted
    return ready


def await_batches(ready, count):
    for _ in range(count):
        if not ready.acquire(timeout=120):
            raise TimeoutError("the loader did not refill its buffer")


def take_turn(batches, ready, steps, waits, step_seconds=STEP_SECONDS):
    began = time.perf_counter()
    for _ in range(steps):
        asked = time.perf_counter()
        batch = next(batches)
        waits.append(time.perf_counter() - asked)
        time.sleep(step_seconds)
        del batch
    # Votes that lag would otherwise finish unseen, and slow the other loader's turn instead.
    await_batches(ready, steps)
    return time.perf_counter() - began


def run_host(host, hosts, address):
    import jax
    import numpy as np
    from jax.experimental.multihost_utils import sync_global_devices

    from resilient_loader import ResilientLoader

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address,
        hosts,
        host,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    made, ready, loaders = count_requests(), count_batches(), {}
    for name, devices in (("without", jax.local_devices()), ("with", jax.devices())):
        sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), "data"), jax.P("data"))
        loaders[name] = iter(ResilientLoader(pipeline, sharding=sharding, device_prefetch=PREFETCH))
        loaders[name].start_prefetch()
        await_batches(ready, PREFETCH)
        take_turn(loaders[name], ready, 10, [])

    seconds, waits, requests = dict.fromkeys(loaders, 0.0), {name: [] for name in loaders}, 0
    for _ in range(TURNS):
        for name, batches in loaders.items():
            sync_global_devices(name)
            before = len(made)
            seconds[name] += take_turn(batches, ready, STEPS_PER_TURN, waits[name])
            requests += (len(made) - before) * (name == "with")

    sync_global_devices("flat out")
    before, cpu = len(made), time.process_time()
    flat_out = take_turn(loaders["with"], ready, FLAT_OUT_STEPS, [], step_seconds=0)
    steps = TURNS * STEPS_PER_TURN
    figures = {name: seconds[name] / steps for name in loaders} | {
        "next": statistics.median(waits["with"]),
        "requests": requests / steps,
        "flat_out": flat_out / FLAT_OUT_STEPS,
        "flat_out_cpu": time.process_time() - cpu,
        "flat_out_requests": len(made) - before,
    }
    sync_global_devices("done")
    print(f"\nfigures {json.dumps(figures)}", flush=True)


def run_group(hosts):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", __spec__.name, f"--hosts={hosts}", f"--address={address}"]
    processes = [
        subprocess.Popen([*command, f"--host={host}"], stdout=subprocess.PIPE, text=True, cwd=ROOT)
        for host in range(hosts)
    ]
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    if any(process.returncode for process in processes):
        sys.exit(f"a host failed; the exit statuses are {[p.returncode for p in processes]}")
    return summarise(
        [json.loads(out.partition("\nfigures ")[2].splitlines()[0]) for out in outputs]
    )


def summarise(each):
    def mean(name, hosts=each):
        return statistics.mean(figures[name] for figures in hosts)

    # The coordinator runs inside host 0, which otherwise does what the rest do.
    coordinator_cpu = each[0]["flat_out_cpu"] - mean("flat_out_cpu", each[1:])
    return {
        "Step without agreement (ms)": mean("without") * 1e3,
        "Step with agreement (ms)": mean("with") * 1e3,
        "Cost (% of the step)": (mean("with") - mean("without")) / STEP_SECONDS * 100,
        "Median prepared `next` (µs)": mean("next") * 1e6,
        "Requests a step": mean("requests") * len(each),
        "Requests a step and host": mean("requests"),
        "Step with no work in it (ms)": mean("flat_out") * 1e3,
        "Coordinator CPU a request (µs)": (
            coordinator_cpu / (mean("flat_out_requests") * len(each)) * 1e6
        ),
    }


def misses(table):
    fewest = table[min(table)]["Requests a step and host"]
    for hosts, column in table.items():
        if column["Cost (% of the step)"] >= 1:
            yield f"agreement costs 1% of the step or more on {hosts} hosts"
        if column["Median prepared `next` (µs)"] >= 100:
            yield f"a prepared next takes 100 µs or more on {hosts} hosts"
        if column["Requests a step and host"] > fewest:
            yield f"requests grow faster than the host count, at {hosts} hosts"
        if column["Requests a step"] < 3 * hosts + 3 - 1e-9:
            yield f"fewer requests were counted on {hosts} hosts than the votes need"


def report(table):
    hosts = " ".join(map(str, table))
    rows = [
        [row, *(f"{column[row]:.2f}" for column in table.values())] for row in table[min(table)]
    ]
    parts = [
        f"Measured by `python -m benchmarks.agreement --hosts {hosts}` on {record.machine()}.",
        record.table(["Hosts", *map(str, table)], rows),
    ]
    return "\n\n".join(parts) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--page", type=Path, default=ROOT / "benchmarks" / "README.md")
    parser.add_argument("--host", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--address", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if min(arguments.hosts) < 2:
        parser.error("agreement takes at least 2 hosts")
    if arguments.host is not None:
        return run_host(arguments.host, arguments.hosts[0], arguments.address)
    page = arguments.page
    try:  # before the run, which takes minutes
        record.with_block(page.read_text() if page.is_file() else "", "agreement", "")
    except LookupError as error:
        parser.error(f"{page} has {error}")
    table = {hosts: run_group(hosts) for hosts in arguments.hosts}
    figures = report(table)
    print(figures, *(f"Missed: {miss}." for miss in misses(table)), sep="\n")
    page.write_text(record.with_block(page.read_text(), "agreement", figures))
    return int(any(misses(table)))


if __name__ == "__main__":
    sys.exit(main())
