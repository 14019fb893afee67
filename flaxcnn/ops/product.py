"""Convolution as a matrix product between rearranged images and a rearranged kernel.

On a CPU, XLA runs bfloat16 convolutions in float32 and their gradients far below that rate, while
its matrix products reach the hardware's peak.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from flaxcnn.ops import pool
from flaxcnn.ops.chunks import as_bits, map_bands, map_chunks, scan_chunks
from flaxcnn.ops.windows import Pair, Windows

# Enough rows to repay reading the kernel, and few enough values to stay near the core.
LEAST_ROWS = 256
CHUNK_VALUES = 2**18
# An image worth more chunks than this goes through in bands, which cost two more copies.
MOST_CHUNKS_PER_IMAGE = 8


class Scheme(Protocol):
    """Three linear maps, with their transposes, such that conv = output(input @ kernel).

    Matrices come in groups: [groups, rows, depth] @ [groups, depth, features].
    """

    @property
    def windows(self) -> Windows: ...
    @property
    def rows_per_image(self) -> int: ...
    def over(self, windows: Windows) -> "Scheme": ...
    def pad(self, images: jax.Array) -> jax.Array: ...
    def input(self, padded: jax.Array) -> jax.Array: ...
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

    def over(self, windows: Windows) -> "Patches":
        return Patches(windows)

    def pad(self, images: jax.Array) -> jax.Array:
        return self.windows.pad(images)

    def input(self, padded: jax.Array) -> jax.Array:
        windows, channels = self.windows, padded.shape[-1]
        if channels < 8 and windows.size > 1:
            # Runs of so few values are slow to copy, so only whole lines are copied twice.
            lines = jax.lax.optimization_barrier(jnp.concatenate(windows.lines(padded, -2), -1))
            parts = windows.lines(lines, -3)
        else:
            parts = [windows.tap(padded, offset) for offset in windows.offsets]
        if self._filler(channels):
            parts.append(jnp.zeros_like(parts[0][..., :1]))
        return jnp.concatenate(parts, -1).reshape(1, len(padded) * self.rows_per_image, -1)

    def _filler(self, channels: int) -> int:
        """bfloat16 products take values in pairs, and an odd depth can double their time."""
        return self.windows.size**2 * channels % 2 if self.windows.size > 1 else 0

    def input_transpose(self, matrices: jax.Array) -> jax.Array:
        size = self.windows.size
        patches = self.output(matrices)
        channels = patches.shape[-1] // size**2

        def term(offset: Pair, align: Callable[[jax.Array], jax.Array]) -> jax.Array:
            start = (offset[0] * size + offset[1]) * channels
            return align(patches)[..., start : start + channels]

        return self.windows.spread(term, matrices.dtype)

    def kernel(self, kernel: jax.Array) -> jax.Array:
        filler = (0, self._filler(kernel.shape[2]))
        return jnp.pad(kernel.reshape(1, -1, kernel.shape[-1]), ((0, 0), filler, (0, 0)))

    def kernel_transpose(self, matrices: jax.Array) -> jax.Array:
        size, (_, depth, features) = self.windows.size, matrices.shape
        return matrices[:, : depth - depth % size**2].reshape(size, size, -1, features)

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
    """Convolve one chunk. With `pooling`, it is max-pooled at once, and winners are returned too.

    The images are rounded to the precision of the weights, and the result has their own.
    """

    def convolve_padded(part: Scheme, dtype: Any, padded: jax.Array) -> tuple[jax.Array, ...]:
        rows = part.input(padded).astype(weights.dtype)
        outputs = part.output(_multiply("grd,gdf->grf", rows, weights))
        if not pooling:
            return (outputs.astype(dtype),)
        squares = dataclasses.replace(pooling, image=part.windows.output)
        outputs, winners = pool.maxima_and_winners(squares, outputs)
        return outputs.astype(dtype), winners

    windows, share = scheme.windows, _chunk_size(scheme, weights)
    rounded = images.astype(weights.dtype)
    if share * MOST_CHUNKS_PER_IMAGE > 1:
        return convolve_padded(scheme, images.dtype, scheme.pad(rounded))

    # Whole tiles and whole pooling squares fit in four lines.
    height = 4 * max(1, round(share * windows.output[0] / 4))
    band = scheme.over(windows.band(height))
    missing = -windows.output[0] % height * windows.stride
    padded = band.pad(jnp.pad(rounded, ((0, 0), (0, missing), (0, 0), (0, 0))))
    span = band.windows.image[0] + 2 * windows.padding
    convolve_band = functools.partial(convolve_padded, band, weights.dtype)
    joined = map_bands(convolve_band, padded, span, height * windows.stride)
    outputs, *winners = (x[:, : (pooling or windows).output[0]] for x in joined)
    return outputs.astype(images.dtype), *winners


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def convolve(
    scheme: Scheme, pooling: Windows | None, images: jax.Array, kernel: jax.Array
) -> jax.Array:
    return _forward(scheme, pooling, images, kernel)[0]


def _forward(
    scheme: Scheme, pooling: Windows | None, images: jax.Array, kernel: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    weights = arrange(scheme, kernel, images.dtype)

    def convolve_chunk(chunk: jax.Array) -> tuple[jax.Array, ...]:
        return convolve_arranged(scheme, pooling, chunk, weights)

    outputs, *winners = map_chunks(convolve_chunk, _chunk_size(scheme, weights), images)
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
        rows = scheme.input(scheme.pad(chunk)).astype(chunk.dtype)
        products = scheme.output_transpose(of_outputs).astype(chunk.dtype)
        of_chunk = scheme.input_transpose(_multiply("grf,gdf->grd", products, weights))
        return of_chunk.astype(chunk.dtype), multiply_transposed(rows, products)

    size = _chunk_size(scheme, weights)
    of_images, of_weights = scan_chunks(both_gradients, size, images, cotangent, *winners)
    return of_images, scheme.kernel_transpose(of_weights)


convolve.defvjp(_forward, _backward)
