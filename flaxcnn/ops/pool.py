"""Max-pooling whose gradient needs no scatter."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from flaxcnn.ops.lowering import Lowering
from flaxcnn.ops.windows import Pair, Windows


@functools.partial(jax.jit, static_argnames=("size", "stride", "padding", "lowering"))
def max_pool(
    images: jax.Array, *, size: int, stride: int, padding: int = 0, lowering: Lowering
) -> jax.Array:
    """Pool NHWC `images`. As in PyTorch, the first of equal maxima gets the gradient."""
    windows = Windows((images.shape[1], images.shape[2]), size, stride, padding)
    if "shifted_pool" in lowering:
        return _pool(windows, images)
    # Padded apart and with keywords, which is the only form that converts rightly to ONNX.
    edges = [(0, 0), (padding, padding), (padding, padding), (0, 0)]
    padded = jnp.pad(images, edges, constant_values=-jnp.inf) if padding else images
    return nn.max_pool(padded, window_shape=(size, size), strides=(stride, stride))


def _taps(windows: Windows, images: jax.Array) -> list[jax.Array]:
    padded = windows.pad(images, -jnp.inf)
    return [windows.tap(padded, offset) for offset in windows.offsets]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _pool(windows: Windows, images: jax.Array) -> jax.Array:
    return functools.reduce(lax.max, _taps(windows, images))


def _forward(windows: Windows, images: jax.Array) -> tuple[jax.Array, jax.Array]:
    taps = _taps(windows, images)
    pooled = functools.reduce(lax.max, taps)
    winner = jnp.full(pooled.shape, len(taps) - 1, jnp.uint8)
    for index in reversed(range(len(taps) - 1)):
        winner = jnp.where(taps[index] == pooled, jnp.uint8(index), winner)
    return lax.optimization_barrier((pooled, winner))


def _backward(windows: Windows, winner: jax.Array, cotangent: jax.Array) -> tuple[jax.Array]:
    def won(offset: Pair, align: Callable[[jax.Array], jax.Array]) -> jax.Array:
        return jnp.where(align(winner) == windows.offsets.index(offset), align(cotangent), 0)

    return (windows.spread(won, cotangent.dtype),)


_pool.defvjp(_forward, _backward)
