"""Sums per channel, and the operations whose gradients are such sums."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxcnn.ops.chunks import largest_divisor
from flaxcnn.ops.lowering import Lowering


def add_up(function: Callable[..., jax.Array], terms: list[list[jax.Array]]) -> jax.Array:
    """Add up an elementwise `function` of each term's arrays, in float32.

    XLA's CPU reductions first write their float32 operand to memory. This sum fuses with the
    conversions and the function, and leaves only a fraction to reduce.
    """
    one_term = jax.jit(
        lambda *arrays: function(*(x.astype(jnp.float32) for x in arrays)), inline=True
    )
    return lax.optimization_barrier(functools.reduce(lax.add, [one_term(*term) for term in terms]))


def channel_sum(
    function: Callable[..., jax.Array],
    *arrays: jax.Array,
    lowering: Lowering,
    per_image: bool = False,
) -> jax.Array:
    """Sum an elementwise `function` of NHWC `arrays` over pixels and, by default, images."""
    if "folded_sums" not in lowering:
        values = function(*(array.astype(jnp.float32) for array in arrays))
        return values.sum(axis=(1, 2) if per_image else (0, 1, 2))
    images, height, width, channels = arrays[0].shape
    count = largest_divisor(height * width, most=16)
    grouped = [array.reshape(images, -1, count, channels) for array in arrays]
    terms = [[lax.index_in_dim(x, i, 2, keepdims=False) for x in grouped] for i in range(count)]
    return add_up(function, terms).sum(axis=1 if per_image else (0, 1))


def channel_moments(
    weigh: Callable[..., jax.Array], *arrays: jax.Array, lowering: Lowering
) -> tuple[jax.Array, jax.Array]:
    """The `channel_sum` of `weigh`, and of `weigh` times the last array, in one pass."""
    if "folded_sums" in lowering:
        zero_one = np.array([[0], [1]], "f4")

        def both(*values: jax.Array) -> jax.Array:
            one_and_last = values[-1][..., None, :] * zero_one + (1 - zero_one)
            return weigh(*values)[..., None, :] * one_and_last

        first, second = channel_sum(both, *arrays, lowering=lowering)
        return first, second
    exact = [array.astype(jnp.float32) for array in arrays]
    weights = weigh(*exact)
    return weights.sum((0, 1, 2)), (weights * exact[-1]).sum((0, 1, 2))


def standardize(
    images: jax.Array, mean: jax.Array, std: jax.Array, *, dtype: Any, lowering: Lowering
) -> jax.Array:
    if "products" not in lowering:
        return ((images.astype(jnp.float32) - mean) / std).astype(dtype)
    # Whole lines at a time, as a loop over three channels is not vectorised.
    mean, std = lax.optimization_barrier([jnp.tile(each, images.shape[2]) for each in (mean, std)])
    lines = (lax.collapse(images, 2).astype(jnp.float32) - mean) / std
    return lax.optimization_barrier(lines.astype(dtype)).reshape(images.shape)


def add_bias(images: jax.Array, bias: jax.Array, *, lowering: Lowering) -> jax.Array:
    def forward(images: jax.Array, bias: jax.Array) -> jax.Array:
        return (images + bias).astype(images.dtype)

    def backward(cotangent: jax.Array, *_: jax.Array) -> tuple[jax.Array, ...]:
        return cotangent, channel_sum(jnp.asarray, cotangent, lowering=lowering)

    return _apply(lowering, forward, backward, images, bias)


def gate(images: jax.Array, gates: jax.Array, *, lowering: Lowering) -> jax.Array:
    """Multiply NHWC `images` by float32 NC `gates`."""

    def forward(images: jax.Array, gates: jax.Array) -> jax.Array:
        return (images * gates[:, None, None]).astype(images.dtype)

    def backward(
        cotangent: jax.Array, images: jax.Array, gates: jax.Array
    ) -> tuple[jax.Array, ...]:
        of_gates = channel_sum(lax.mul, cotangent, images, lowering=lowering, per_image=True)
        return forward(cotangent, gates), of_gates

    return _apply(lowering, forward, backward, images, gates)


def image_mean(images: jax.Array, *, lowering: Lowering) -> jax.Array:
    """Global average pooling, in float32."""
    pixels = images.shape[1] * images.shape[2]

    def forward(images: jax.Array) -> jax.Array:
        return channel_sum(jnp.asarray, images, lowering=lowering, per_image=True) / pixels

    def backward(cotangent: jax.Array, images: jax.Array) -> tuple[jax.Array, ...]:
        share = (cotangent / pixels).astype(images.dtype)
        return (jnp.broadcast_to(share[:, None, None], images.shape),)

    return _apply(lowering, forward, backward, images)


def _apply(
    lowering: Lowering,
    forward: Callable[..., jax.Array],
    backward: Callable[..., tuple[jax.Array, ...]],
    *inputs: jax.Array,
) -> jax.Array:
    """Run `forward`. With folded sums, its gradient is `backward(cotangent, *inputs)`."""
    if "folded_sums" not in lowering:
        return forward(*inputs)
    function = jax.custom_vjp(forward)
    function.defvjp(lambda *xs: (forward(*xs), xs), lambda xs, cotangent: backward(cotangent, *xs))
    return function(*inputs)
