"""Runs `MODULE ARGUMENTS...` as `python -m` does, with a test's hand on the training loop.

HOLD_AT lists steps. After each it reports its loaders' workers, and waits for a line of input.
TEST_HOST is "INDEX COUNT PORT", for a job of several hosts on loopback.
"""

import gc
import json
import os
import runpy
import sys


def worker_pids():
    from resilient_loader import ResilientIterator

    iterators = [x for x in gc.get_objects() if issubclass(type(x), ResilientIterator)]
    return [worker.pid for x in iterators for worker in x.stats().workers if worker.pid]


def hold_at(steps):
    from maxtext.common.metric_logger import MetricLogger

    write = MetricLogger.write_metrics

    def write_and_hold(self, metrics, step, metric_type="train"):
        if metric_type != "running_eval":  # each evaluation's step 0 would empty the metrics file
            write(self, metrics, step, metric_type)
        if metric_type == "train" and step in steps:
            print(f"held at {step}: {json.dumps(worker_pids())}", flush=True)
            sys.stdin.readline()

    MetricLogger.write_metrics = write_and_hold


def join(index, count, port):
    import jax

    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        count,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )


if __name__ == "__main__":
    if "TEST_HOST" in os.environ:
        join(*map(int, os.environ["TEST_HOST"].split()))
    hold_at(json.loads(os.environ["HOLD_AT"]))
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
