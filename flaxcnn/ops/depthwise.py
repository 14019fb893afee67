"""Depthwise convolution as shifted multiply-adds. XLA's own is a dense one on a CPU."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from flaxcnn.ops.channels import add_up
from flaxcnn.ops.chunks import largest_divisor, scan_chunks
from flaxcnn.ops.windows import Windows

CHUNK_VALUES = 2**18


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def convolve(windows: Windows, images: jax.Array, kernel: jax.Array) -> jax.Array:
    return _forward(windows, images, kernel)[0]


def _forward(
    windows: Windows, images: jax.Array, kernel: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    padded = windows.pad(images)
    terms = [windows.tap(padded, at).astype(jnp.float32) * kernel[at] for at in windows.offsets]
    return functools.reduce(lax.add, terms).astype(images.dtype), (padded, kernel)


def _backward(
    windows: Windows, saved: tuple[jax.Array, jax.Array], cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    padded, kernel = saved
    of_images = windows.spread(
        lambda at, align: align(cotangent).astype(jnp.float32) * kernel[at], cotangent.dtype
    )
    count = largest_divisor(windows.output[1], most=8)

    def of_kernel(*chunks: jax.Array) -> tuple[tuple[()], jax.Array]:
        """Each tap reads the whole chunk, which therefore has to stay in the cache."""
        chunk, chunk_cotangent = lax.optimization_barrier(chunks)
        sums = []
        for at in windows.offsets:
            factors = windows.tap(chunk, at), chunk_cotangent
            terms = [[factor[:, :, i::count] for factor in factors] for i in range(count)]
            sums.append(add_up(lax.mul, terms).sum(axis=(0, 1, 2)))
        return (), jnp.stack(sums).reshape(kernel.shape)

    size = CHUNK_VALUES / math.prod(padded.shape[1:])
    return of_images, scan_chunks(of_kernel, size, padded, cotangent)[1]


convolve.defvjp(_forward, _backward)
