"""Convolution as a matrix product between rearranged images and a rearranged kernel.

On a CPU, XLA runs bfloat16 convolutions in float32 and their gradients far below that rate, while
its matrix products reach the hardware's peak.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from flaxcnn.ops import pool
from flaxcnn.ops.chunks import as_bits, map_chunks, scan_chunks
from flaxcnn.ops.windows import Pair, Windows

# Enough rows to repay reading the kernel, and few enough values to stay near the core.
LEAST_ROWS = 256
CHUNK_VALUES = 2**18


class Scheme(Protocol):
    """Three linear maps, with their transposes, such that conv = output(input @ kernel).

    Matrices come in groups: [groups, rows, depth] @ [groups, depth, features].
    """

    @property
    def rows_per_image(self) -> int: ...
    def input(self, images: jax.Array) -> jax.Array: ...
    def input_transpose(self, matrices: jax.Array) -> jax.Array: ...
    def kernel(self, kernel: jax.Array) -> jax.Array: ...
    def kernel_transpose(self, matrices: jax.Array) -> jax.Array: ...
    def output(self, matrices: jax.Array) -> jax.Array: ...
    def output_transpose(self, images: jax.Array) -> jax.Array: ...


@dataclass(frozen=True)
class Patches:
    """The direct scheme: one row per window."""

    windows: Windows

    @property
    def rows_per_image(self) -> int:
        return self.windows.output[0] * self.windows.output[1]

    def input(self, images: jax.Array) -> jax.Array:
        padded = self.windows.pad(images)
        taps = [self.windows.tap(padded, offset) for offset in self.windows.offsets]
        return jnp.stack(taps, axis=3).reshape(1, len(images) * self.rows_per_image, -1)

    def input_transpose(self, matrices: jax.Array) -> jax.Array:
        size = self.windows.size
        patches = self.output(matrices)
        channels = patches.shape[-1] // size**2

        def term(offset: Pair, align: Callable[[jax.Array], jax.Array]) -> jax.Array:
            start = (offset[0] * size + offset[1]) * channels
            return align(patches)[..., start : start + channels]

        return self.windows.spread(term, matrices.dtype)

    def kernel(self, kernel: jax.Array) -> jax.Array:
        return kernel.reshape(1, -1, kernel.shape[-1])

    def kernel_transpose(self, matrices: jax.Array) -> jax.Array:
        return matrices.reshape(self.windows.size, self.windows.size, -1, matrices.shape[-1])

    def output(self, matrices: jax.Array) -> jax.Array:
        return matrices.reshape(-1, *self.windows.output, matrices.shape[-1])

    def output_transpose(self, images: jax.Array) -> jax.Array:
        return images.reshape(1, -1, images.shape[-1])


def _multiply(equation: str, left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.einsum(equation, left, right, preferred_element_type=jnp.float32)


def multiply_transposed(rows: jax.Array, products: jax.Array) -> jax.Array:
    """Each group's `rows.T @ products`, in float32."""
    if jax.__version_info__ >= (0, 12):
        return _multiply("grd,grf->gdf", rows, products)
    # Earlier versions have no fast product with a transposed left side. A transpose that fuses
    # with nothing is a fast copy.
    store = jax.lax.optimization_barrier
    transposed = store(store(as_bits(rows)).swapaxes(1, 2)).view(rows.dtype)
    return _multiply("gdr,grf->gdf", transposed, products)


def _chunk_size(scheme: Scheme, weights: jax.Array) -> float:
    groups, depth, features = weights.shape
    rows = max(LEAST_ROWS, CHUNK_VALUES / (groups * max(depth, features)))
    return rows / scheme.rows_per_image


def arrange(scheme: Scheme, kernel: jax.Array, dtype: Any) -> jax.Array:
    return scheme.kernel(kernel).astype(dtype)


def convolve_arranged(
    scheme: Scheme, pooling: Windows | None, images: jax.Array, weights: jax.Array
) -> tuple[jax.Array, ...]:
    """With `pooling`, each chunk is max-pooled while in the cache, and winners are returned too."""

    def convolve_chunk(chunk: jax.Array) -> tuple[jax.Array, ...]:
        rows = scheme.input(chunk).astype(chunk.dtype)
        outputs = scheme.output(_multiply("grd,gdf->grf", rows, weights))
        outputs, *winners = pool.maxima_and_winners(pooling, outputs) if pooling else (outputs,)
        return outputs.astype(chunk.dtype), *winners

    return map_chunks(convolve_chunk, _chunk_size(scheme, weights), images)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def convolve(
    scheme: Scheme, pooling: Windows | None, images: jax.Array, kernel: jax.Array
) -> jax.Array:
    return _forward(scheme, pooling, images, kernel)[0]


def _forward(
    scheme: Scheme, pooling: Windows | None, images: jax.Array, kernel: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    weights = arrange(scheme, kernel, images.dtype)
    outputs, *winners = convolve_arranged(scheme, pooling, images, weights)
    return outputs, (images, weights, *winners)


def _backward(
    scheme: Scheme, pooling: Windows | None, saved: tuple[jax.Array, ...], cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    images, weights, *winners = saved

    def both_gradients(
        chunk: jax.Array, of_outputs: jax.Array, *winners: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        if pooling:
            stored = jax.lax.optimization_barrier((*winners, of_outputs))
            of_outputs = pool.to_winners(pooling, *stored)
        rows = scheme.input(chunk).astype(chunk.dtype)
        products = scheme.output_transpose(of_outputs).astype(chunk.dtype)
        of_chunk = scheme.input_transpose(_multiply("grf,gdf->grd", products, weights))
        return of_chunk.astype(chunk.dtype), multiply_transposed(rows, products)

    size = _chunk_size(scheme, weights)
    of_images, of_weights = scan_chunks(both_gradients, size, images, cotangent, *winners)
    return of_images, scheme.kernel_transpose(of_weights)


convolve.defvjp(_forward, _backward)
