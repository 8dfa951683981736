"""A guarded script that imports Optax and Orbax. It prints the seconds of each recovery."""

import os
import signal
import time

import grain
import optax
import orbax.checkpoint

from resilient_loader import ResilientLoader

OPTIMIZER, CHECKPOINTER = optax.adam, orbax.checkpoint.CheckpointManager

if __name__ == "__main__":
    dataset = grain.MapDataset.range(10**6).shuffle(seed=0).to_iter_dataset().batch(8)
    pipeline = dataset.mp_prefetch(grain.MultiprocessingOptions(num_workers=2))
    with iter(ResilientLoader(pipeline)) as batches:
        next(batches)
        for kill in range(20):
            while batches.stats().buffer_fill < 1:
                time.sleep(0.01)
            worker, start = batches.stats().workers[kill % 2], time.perf_counter()
            os.kill(worker.pid, signal.SIGKILL)
            for _ in range(2 * (worker.buffered + 1)):
                next(batches)
            print(time.perf_counter() - start)
