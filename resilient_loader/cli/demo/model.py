"""A small network that predicts each byte from the few before it, trained with Adam."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Weights = dict[str, jax.Array]

_BYTES, _CONTEXT, _WIDTH, _HIDDEN = 256, 6, 16, 128
_LEARNING_RATE = 1e-2


class Model(NamedTuple):
    weights: Weights
    mean: Weights
    variance: Weights
    step: jax.Array


def create() -> Model:
    rng = np.random.default_rng(0)

    def matrix(rows: int, columns: int, scale: float) -> np.ndarray:
        return (scale * rng.standard_normal((rows, columns))).astype(np.float32)

    weights = {
        "embed": matrix(_BYTES, _WIDTH, 1),
        "hidden": matrix(_CONTEXT * _WIDTH, _HIDDEN, (_CONTEXT * _WIDTH) ** -0.5),
        "output": matrix(_HIDDEN, _BYTES, 0.01),
    }
    zeros = {name: np.zeros_like(value) for name, value in weights.items()}
    return Model(*jax.device_put((weights, zeros, zeros, np.int32(0))))


def _loss(weights: Weights, batch: dict[str, jax.Array]) -> jax.Array:
    # One-hot products, not gathers: a gather's gradient is not deterministic on a GPU.
    embedded = jax.nn.one_hot(batch["inputs"], _BYTES) @ weights["embed"]
    length = embedded.shape[1]
    padded = jnp.pad(embedded, ((0, 0), (_CONTEXT - 1, 0), (0, 0)))
    context = jnp.concatenate([padded[:, i : i + length] for i in range(_CONTEXT)], axis=-1)
    logits = jax.nn.relu(context @ weights["hidden"]) @ weights["output"]
    chosen = jax.nn.one_hot(batch["targets"], _BYTES) * jax.nn.log_softmax(logits)
    return -chosen.sum(axis=-1).mean()


@jax.jit
def update(model: Model, batch: dict[str, jax.Array]) -> tuple[Model, jax.Array]:
    """The model after one step, and its loss on the batch in nats a byte."""
    loss, gradient = jax.value_and_grad(_loss)(model.weights, batch)
    step = model.step + 1
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, model.mean, gradient)
    variance = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, model.variance, gradient)
    rate = _LEARNING_RATE * jnp.sqrt(1 - 0.99**step) / (1 - 0.9**step)
    weights = jax.tree.map(
        lambda w, m, v: w - rate * m / (jnp.sqrt(v) + 1e-8), model.weights, mean, variance
    )
    return Model(weights, mean, variance, step), loss


def bits(model: Model) -> bytes:
    return b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(model.weights))
