"""Batch normalisation in training: statistics and gradients in few passes over memory."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from flaxcnn.ops.lowering import Lowering
from flaxcnn.ops.channels import channel_sum

EPSILON = 1e-5
Normalized = tuple[jax.Array, jax.Array, jax.Array]


def normalize(
    images: jax.Array, mean: jax.Array, variance: jax.Array, scale: jax.Array, bias: jax.Array
) -> jax.Array:
    gain = scale * lax.rsqrt(variance + EPSILON)
    return (images.astype(jnp.float32) * gain + (bias - mean * gain)).astype(images.dtype)


@functools.partial(jax.jit, static_argnames=("groups", "lowering"))
def batch_norm(
    images: jax.Array, scale: jax.Array, bias: jax.Array, *, groups: int = 1, lowering: Lowering
) -> Normalized:
    """Normalise each of `groups` equal parts of a batch of NHWC images by its own statistics.

    Also returns the mean and the unbiased variance, averaged over the parts, without gradient.
    """
    one_group = _plain if lowering == "plain" else functools.partial(_batch_norm, lowering)
    grouped = images.reshape(groups, -1, *images.shape[1:])
    if groups == 1:
        normalized, mean, variance = one_group(images, scale, bias)
    else:
        normalized, means, variances = jax.vmap(one_group, (0, None, None))(grouped, scale, bias)
        normalized, mean, variance = (
            lax.collapse(normalized, 0, 2),
            means.mean(0),
            variances.mean(0),
        )
    count = math.prod(grouped.shape[1:-1])
    return normalized, *lax.stop_gradient((mean, variance * (count / max(count - 1, 1))))


def _plain(images: jax.Array, scale: jax.Array, bias: jax.Array) -> Normalized:
    exact = images.astype(jnp.float32)
    mean, variance = exact.mean((0, 1, 2)), exact.var((0, 1, 2))
    return normalize(images, mean, variance, scale, bias), mean, variance


def _means(lowering: Lowering, values: jax.Array, images: jax.Array) -> jax.Array:
    """The means of `values` and of `values * images`, per channel."""
    sums = [channel_sum(*factors, lowering=lowering) for factors in ([values], [values, images])]
    return jnp.stack(sums) / (images.size // images.shape[-1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _batch_norm(
    lowering: Lowering, images: jax.Array, scale: jax.Array, bias: jax.Array
) -> Normalized:
    return _forward(lowering, images, scale, bias)[0]


def _forward(
    lowering: Lowering, images: jax.Array, scale: jax.Array, bias: jax.Array
) -> tuple[Normalized, tuple[jax.Array, ...]]:
    mean, mean_square = _means(lowering, images, images)
    variance = jnp.maximum(mean_square - mean**2, 0)
    normalized = normalize(images, mean, variance, scale, bias)
    return (normalized, mean, variance), (images, mean, variance, scale)


def _backward(
    lowering: Lowering, saved: tuple[jax.Array, ...], cotangents: Normalized
) -> Normalized:
    images, mean, variance, scale = saved
    cotangent = cotangents[0]
    inverse_deviation = lax.rsqrt(variance + EPSILON)
    of_bias, mean_product = _means(lowering, cotangent, images)
    of_scale = (mean_product - mean * of_bias) * inverse_deviation
    gain = scale * inverse_deviation
    slope = gain * of_scale * inverse_deviation
    of_images = cotangent * gain - images * slope + (mean * slope - gain * of_bias)
    count = images.size // images.shape[-1]
    return of_images.astype(images.dtype), of_scale * count, of_bias * count


_batch_norm.defvjp(_forward, _backward)
