"""Trains an image classifier for some epochs, with evaluation, a progress bar and checkpoints.

    python examples/classify_images.py            # with ResilientLoader
    python examples/classify_images.py --plain    # with plain grain: the same weights

The images are drawn here, so nothing is downloaded. It needs Pillow and Orbax. Run it again with
the same --checkpoints, and it goes on from the last one.
"""

import argparse
import hashlib
import io
import os
import tempfile

import grain
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from PIL import Image, ImageDraw
from tqdm import tqdm

from resilient_loader import ResilientLoader

Weights = dict[str, jax.Array]
Batch = dict[str, np.ndarray]

SIZE, CROP, BATCH_SIZE, EVERY = 40, 32, 64, 50
SHAPES = ("ellipse", "rectangle", "line")


class Drawings:
    """PNG files of a shape each, with the label of the shape."""

    def __init__(self, count: int, seed: int) -> None:
        rng, self.files = np.random.default_rng(seed), []
        for label in rng.integers(len(SHAPES), size=count):
            image, file = Image.new("L", (SIZE, SIZE)), io.BytesIO()
            box = [*rng.integers(4, 14, 2).tolist(), *rng.integers(26, 36, 2).tolist()]
            getattr(ImageDraw.Draw(image), SHAPES[label])(box, width=2, **_ink(SHAPES[label]))
            image.save(file, "PNG")
            self.files.append({"png": file.getvalue(), "label": label})

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, key: int) -> dict[str, object]:
        return self.files[key]


def _ink(shape: str) -> dict[str, int]:
    return {"fill" if shape == "line" else "outline": 255}


def decode(record: dict, rng: np.random.Generator) -> Batch:
    top, left = rng.integers(SIZE - CROP + 1, size=2)
    image = np.asarray(Image.open(io.BytesIO(record["png"])))
    return {"image": image[top : top + CROP, left : left + CROP], "label": record["label"]}


def batches_of(source: Drawings, epochs: int) -> grain.MapDataset:
    records = grain.MapDataset.source(source).seed(0).shuffle().repeat(epochs)
    return records.random_map(decode).batch(BATCH_SIZE, drop_remainder=True)


def logits(weights: Weights, images: jax.Array) -> jax.Array:
    return jax.nn.relu(images.reshape(len(images), -1) / 255 @ weights["hidden"]) @ weights["out"]


@jax.jit
def train_step(weights: Weights, batch: Batch) -> Weights:
    def loss(weights: Weights) -> jax.Array:
        chances = jax.nn.log_softmax(logits(weights, batch["image"]))
        return -jnp.take_along_axis(chances, batch["label"][:, None], axis=1).mean()

    return jax.tree.map(lambda w, g: w - 0.1 * g, weights, jax.grad(loss)(weights))


@jax.jit
def accuracy(weights: Weights, batch: Batch) -> jax.Array:
    return (logits(weights, batch["image"]).argmax(axis=1) == batch["label"]).mean()


def initial_weights() -> Weights:
    one, other = jax.random.split(jax.random.key(0))
    hidden = jax.random.normal(one, (CROP * CROP, 64)) / CROP
    return {"hidden": hidden, "out": jax.random.normal(other, (64, len(SHAPES))) / 8}


def train(directory: str, *, epochs: int, plain: bool) -> None:
    training, evaluation = batches_of(Drawings(6400, 0), epochs), batches_of(Drawings(640, 1), 1)
    if not plain:
        training = ResilientLoader(training, workers="auto")
        evaluation = ResilientLoader(evaluation)
    batches, weights = iter(training), initial_weights()
    with ocp.CheckpointManager(os.path.abspath(directory)) as manager:
        if start := manager.latest_step() or 0:
            data = grain.checkpoint.CheckpointRestore(batches)
            parts = ocp.args.Composite(weights=ocp.args.StandardRestore(weights), data=data)
            weights = manager.restore(start, args=parts)["weights"]
        bar = tqdm(batches, initial=start, total=len(training), unit="step")
        for step, batch in enumerate(bar, start + 1):
            weights = train_step(weights, batch)
            if step % EVERY == 0:
                bar.set_postfix(accuracy=np.mean([accuracy(weights, held) for held in evaluation]))
            if step % (len(training) // epochs) == 0:
                data = grain.checkpoint.CheckpointSave(batches)
                manager.save(
                    step, args=ocp.args.Composite(weights=ocp.args.StandardSave(weights), data=data)
                )
    digest = hashlib.sha256(b"".join(np.asarray(w).tobytes() for w in jax.tree.leaves(weights)))
    right = np.mean([accuracy(weights, held) for held in evaluation])
    print(f"accuracy {right:.2f}, weights {digest.hexdigest()[:16]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--checkpoints", help="a directory (default: a temporary one)")
    parser.add_argument("--plain", action="store_true", help="leave the pipelines unwrapped")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        train(args.checkpoints or scratch, epochs=args.epochs, plain=args.plain)
