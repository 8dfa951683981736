"""Train a small model, save with Orbax on SIGTERM, and resume to the very same weights.

    python examples/train_with_orbax.py /tmp/run --steps 20000 &
    kill -TERM $!                                # after it has printed a few steps
    python examples/train_with_orbax.py /tmp/run --steps 20000

The last line holds a digest of the weights. It is the same however often the run was stopped.
"""

import argparse
import hashlib
import signal
import sys
import threading
from pathlib import Path

import grain
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from resilient_loader import ResilientLoader

FEATURES, HIDDEN = 8, 32


def make_example(number):
    x = np.random.default_rng(number).normal(size=FEATURES).astype(np.float32)
    return {"x": x, "y": np.sin(x[0]) + x[1] * x[2]}


def add_noise(example, rng):
    return {**example, "x": example["x"] + rng.normal(0, 0.05, FEATURES).astype(np.float32)}


def pipeline():
    examples = grain.MapDataset.range(4096).seed(0).shuffle().repeat().map(make_example)
    read_options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    batches = examples.random_map(add_noise).to_iter_dataset(read_options).batch(32)
    return batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=2))


def initial_model():
    rng = np.random.default_rng(0)
    weights = {
        "hidden": rng.normal(0, 0.3, (FEATURES, HIDDEN)).astype(np.float32),
        "output": rng.normal(0, 0.1, HIDDEN).astype(np.float32),
    }
    return {"weights": weights, "momentum": jax.tree.map(np.zeros_like, weights)}


@jax.jit
def train_step(model, batch):
    def loss_of(weights):
        predictions = jax.nn.relu(batch["x"] @ weights["hidden"]) @ weights["output"]
        return jnp.mean((predictions - batch["y"]) ** 2)

    loss, gradients = jax.value_and_grad(loss_of)(model["weights"])
    momentum = jax.tree.map(lambda m, g: 0.9 * m + g, model["momentum"], gradients)
    weights = jax.tree.map(lambda w, m: w - 0.01 * m, model["weights"], momentum)
    return {"weights": weights, "momentum": momentum}, loss


def digest(model):
    data = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(model))
    return hashlib.sha256(data).hexdigest()


def save(manager, step, model, batches):
    # The loader's state is that of the last batch delivered, whatever has been prefetched.
    args = ocp.args.Composite(
        model=ocp.args.StandardSave(model), data=grain.checkpoint.CheckpointSave(batches)
    )
    manager.save(step, args=args)


def restore(manager, step, model, batches):
    args = ocp.args.Composite(
        model=ocp.args.StandardRestore(model), data=grain.checkpoint.CheckpointRestore(batches)
    )
    return manager.restore(step, args=args).model


def train(directory, steps, save_every):
    # A scheduler signals the whole job. The loader's processes sit that out, so the step in
    # progress still gets its batch. Saving waits for the loop, where model and data agree.
    preempted = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: preempted.set())

    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    with (
        iter(ResilientLoader(pipeline())) as batches,
        ocp.CheckpointManager(directory.resolve(), options=options) as manager,
    ):
        model, step = initial_model(), manager.latest_step() or 0
        if step:
            model = restore(manager, step, model, batches)
            print(f"resumed at step {step}", flush=True)
        while step < steps:
            model, loss = train_step(model, next(batches))
            step += 1
            if step % 100 == 0:
                print(f"step {step}: loss {loss:.4f}", flush=True)
            stop = preempted.is_set()
            if stop or step % save_every == 0 or step == steps:
                save(manager, step, model, batches)
            if stop:
                manager.wait_until_finished()
                print(f"saved at step {step} on SIGTERM, {batches.stats().restarts} restarts")
                return 128 + signal.SIGTERM
    print(f"done at step {step}, weights {digest(model)}")
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="where checkpoints are kept")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--save-every", type=int, default=1000)
    arguments = parser.parse_args()
    if arguments.save_every < 1:
        parser.error("--save-every must be at least 1")
    sys.exit(train(arguments.directory, arguments.steps, arguments.save_every))
