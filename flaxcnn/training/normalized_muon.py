"""Muon with a step that is a share of each kernel's norm, which is held still.

Before a BatchNorm only a kernel's direction matters, so the rate is the angle that it turns by. The
same rate then suits every layer and width, and does not fade as the weights grow.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike

from flaxcnn.config import OptimizerConfig
from flaxcnn.ops.chunks import on_each_device
from flaxcnn.ops.product import multiply_transposed

# Jordan's quintic. Three iterations leave only weak directions short of full size.
COEFFICIENTS, ITERATIONS = (3.4445, -4.775, 2.0315), 3
# As multiples of the rate. The output layer's norm is free, as it sets the model's confidence.
OUTPUT_RATE, BIAS_RATE, SCALE_RATE = 2.4, 0.3, 0.05
LEAST_SPLIT_COLUMNS = 256


def normalized_muon(
    config: OptimizerConfig, learning_rate: ArrayLike, weight_decay: ArrayLike
) -> optax.GradientTransformation:
    rate = jnp.asarray(learning_rate)
    direction = optax.chain(
        optax.trace(config.momentum, config.nesterov),
        optax.stateless_with_tree_map(lambda update, _: _unit_step(update)),
    )
    turn = optax.stateless_with_tree_map(lambda step, kernel: _turn(kernel, rate * step))
    decay = optax.add_decayed_weights(weight_decay)
    rules = {
        "kernel": optax.chain(direction, turn),
        "output": optax.chain(direction, decay, optax.scale_by_learning_rate(OUTPUT_RATE * rate)),
        "scale": optax.adamw(SCALE_RATE * rate, weight_decay=weight_decay),
        "bias": optax.adamw(BIAS_RATE * rate, weight_decay=weight_decay),
    }
    return optax.partition(rules, lambda params: jax.tree.map_with_path(_label, params))


def _label(path: Any, leaf: jax.Array) -> str:
    names = [key.key for key in path]
    if leaf.ndim < 2:
        return "scale" if names[-1] == "scale" else "bias"
    return "output" if names[:2] == ["head", "output"] else "kernel"


def _gain(kernel: jax.Array) -> jax.Array:
    """The root mean square of the norms of the filters."""
    return jnp.sqrt(jnp.vdot(kernel, kernel) / kernel.shape[-1])


def _turn(kernel: jax.Array, step: jax.Array) -> jax.Array:
    # A kernel that starts small, or at zero, may grow to a gain of 1.
    gain = jnp.maximum(_gain(kernel), 1)
    moved = kernel - gain * step
    return moved * (gain / jnp.maximum(_gain(moved), gain)) - kernel


def _unit_step(update: jax.Array) -> jax.Array:
    """`update` made orthogonal, at a gain of about 1."""
    matrix = update.reshape(-1, update.shape[-1])
    if len(matrix) >= matrix.shape[1]:
        return orthogonalize(matrix).reshape(update.shape)
    widening = math.sqrt(matrix.shape[1] / len(matrix))
    return (widening * orthogonalize(matrix.T).T).reshape(update.shape)


@jax.jit
def orthogonalize(tall: jax.Array) -> jax.Array:
    """Newton-Schulz iterations on the small Gram matrix alone.

    Optax's multiply the whole matrix twice per iteration, in float32. These do so twice in all, in
    bfloat16, which takes under a third of the time.
    """
    # CPU devices split each large product. Between accelerators, that costs more than it saves.
    is_split = jax.default_backend() == "cpu" and tall.shape[1] >= LEAST_SPLIT_COLUMNS

    def by_rows(function: Callable[..., jax.Array], *matrices: jax.Array) -> jax.Array:
        return on_each_device(function, *matrices) if is_split else function(*matrices)

    times = partial(by_rows, partial(jnp.matmul, preferred_element_type=jnp.float32))
    tall = lax.optimization_barrier(tall.astype(jnp.bfloat16))
    gram = by_rows(lambda rows: multiply_transposed(rows[None], rows[None]), tall).sum(axis=0)
    # In two steps, as the squares of a tiny Gram matrix would underflow.
    trace = jnp.trace(gram) + 1e-30
    bound = trace * (jnp.linalg.norm(gram / trace) + 1e-6)
    gram /= bound
    first, third, fifth = COEFFICIENTS
    factors = []
    for _ in range(ITERATIONS):
        factors.append(first * jnp.eye(len(gram)) + third * gram + fifth * times(gram, gram))
        gram = times(times(factors[-1], gram), factors[-1])
    return times(tall, (reduce(times, factors) * lax.rsqrt(bound)).astype(jnp.bfloat16))
