"""Depthwise convolution as shifted multiply-adds. XLA's own is a dense one on a CPU."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from flaxcnn.ops.chunks import map_chunks, scan_chunks
from flaxcnn.ops.channels import add_products, terms_for
from flaxcnn.ops.windows import Windows

CHUNK_VALUES = 2**19


def _chunk_size(images: jax.Array) -> float:
    return CHUNK_VALUES / math.prod(images.shape[1:])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def convolve(windows: Windows, images: jax.Array, kernel: jax.Array) -> jax.Array:
    def convolve_chunk(chunk: jax.Array) -> jax.Array:
        padded = windows.pad(chunk)
        terms = [windows.tap(padded, at).astype(jnp.float32) * kernel[at] for at in windows.offsets]
        return functools.reduce(lax.add, terms).astype(chunk.dtype)

    return map_chunks(convolve_chunk, _chunk_size(images), images)


def _forward(
    windows: Windows, images: jax.Array, kernel: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return convolve(windows, images, kernel), (images, kernel)


def _backward(
    windows: Windows, saved: tuple[jax.Array, jax.Array], cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    images, kernel = saved
    count = terms_for(windows.output[1], most=8)

    def both_gradients(chunk: jax.Array, chunk_cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
        padded = windows.pad(chunk)
        of_chunk = windows.spread(
            lambda at, align: align(chunk_cotangent).astype(jnp.float32) * kernel[at]
        )
        of_taps = [
            add_products(
                [
                    [windows.tap(padded, at)[:, :, i::count], chunk_cotangent[:, :, i::count]]
                    for i in range(count)
                ]
            ).sum(axis=(0, 1, 2))
            for at in windows.offsets
        ]
        return of_chunk.astype(chunk.dtype), jnp.stack(of_taps).reshape(kernel.shape)

    return scan_chunks(both_gradients, _chunk_size(images), images, cotangent)


convolve.defvjp(_forward, _backward)
