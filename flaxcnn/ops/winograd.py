"""Winograd's scheme for 3x3, stride-1 convolution (Lavin and Gray, arXiv:1509.09308).

A tile of m x m outputs takes (m + 2)² multiplications in place of 9m²: 2.25 times fewer for m = 2
and 4 times fewer for m = 4.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxcnn.ops.windows import Pair, Windows, pad

# In bfloat16, these points for m = 4 have under half the error of the usual 0, ±1, ±2.
POINTS = {2: (0, 1, -1), 4: (0, 0.5**0.5, -(0.5**0.5), 2**0.5, -(2**0.5))}


@functools.cache
def _transforms(tile: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The matrices that take a line of input, kernel and output to the interpolation points."""

    def evaluate(terms: int) -> np.ndarray:
        at_infinity = np.eye(terms)[-1]
        return np.vstack([np.vander(POINTS[tile], terms, increasing=True), at_infinity])

    for_input = np.linalg.inv(evaluate(tile + 2)).T.round(12)
    scale = np.abs(for_input).max(axis=1, keepdims=True)
    return for_input / scale, evaluate(3) * scale, evaluate(tile)


def _mix(matrix: np.ndarray, parts: Sequence[jax.Array], axis: int) -> jax.Array:
    """Multiply `matrix` by a vector of arrays, as one vectorised loop. Its rows go on `axis`."""
    shape = [1] * (parts[0].ndim + 1)
    shape[axis] = len(matrix)
    terms = [
        lax.expand_dims(part.astype(jnp.float32), [axis]) * column.reshape(shape)
        for part, column in zip(parts, matrix.T.astype(np.float32), strict=True)
    ]
    return functools.reduce(lax.add, terms)


# Fused into the second pass of a transform, the first would be recomputed for every term.
_store = lax.optimization_barrier


def _unstack(array: jax.Array, axis: int = 0) -> list[jax.Array]:
    return [lax.index_in_dim(array, i, axis, keepdims=False) for i in range(array.shape[axis])]


@dataclass(frozen=True)
class Winograd:
    windows: Windows
    tile: int

    @property
    def image(self) -> Pair:
        return self.windows.image

    @property
    def tiles(self) -> Pair:
        return math.ceil(self.image[0] / self.tile), math.ceil(self.image[1] / self.tile)

    @property
    def rows_per_image(self) -> int:
        return self.tiles[0] * self.tiles[1]

    def over(self, windows: Windows) -> "Winograd":
        return Winograd(windows, self.tile)

    def pad(self, images: jax.Array, halo: int = 1) -> jax.Array:
        below, right = (-size % self.tile for size in self.image)
        return pad(images, (halo, halo + below), (halo, halo + right))

    def input(self, padded: jax.Array) -> jax.Array:
        return self._to_points(_transforms(self.tile)[0], padded, halo=1)

    def output_transpose(self, images: jax.Array) -> jax.Array:
        return self._to_points(_transforms(self.tile)[2], self.pad(images, halo=0), halo=0)

    def output(self, matrices: jax.Array) -> jax.Array:
        return self._from_points(_transforms(self.tile)[2], matrices, halo=0)

    def input_transpose(self, matrices: jax.Array) -> jax.Array:
        return self._from_points(_transforms(self.tile)[0], matrices, halo=1)

    def kernel(self, kernel: jax.Array) -> jax.Array:
        matrix = _transforms(self.tile)[1]
        rows = _store(_mix(matrix, _unstack(kernel), 0))
        return lax.collapse(_mix(matrix, _unstack(rows, 1), 1), 0, 2)

    def kernel_transpose(self, matrices: jax.Array) -> jax.Array:
        matrix = _transforms(self.tile)[1]
        both = np.kron(matrix, matrix).astype(np.float32)
        return jnp.tensordot(both.T, matrices, 1).reshape(3, 3, *matrices.shape[1:])

    def _to_points(self, matrix: np.ndarray, images: jax.Array, halo: int) -> jax.Array:
        """Transform each tile of padded `images`, with `halo` pixels around it."""
        tiles = Windows((images.shape[1], images.shape[2]), self.tile + 2 * halo, self.tile, 0)
        rows = _store(_mix(matrix, tiles.lines(images, -3), 0))
        points = _mix(matrix, tiles.lines(rows, -2), 1)
        return points.reshape(len(matrix) ** 2, -1, images.shape[-1])

    def _from_points(self, matrix: np.ndarray, matrices: jax.Array, halo: int) -> jax.Array:
        """The transpose of `_to_points`."""

        def to_pixels(points: jax.Array, axis: int) -> jax.Array:
            parts, weights = _unstack(points), matrix.T[halo : halo + self.tile]
            if halo and parts[0].shape[axis] > 1:
                # A tile's halo is its neighbours' edge, and comes from its outer points alone.
                parts += [_shift(parts[0], axis, -1), _shift(parts[-1], axis, 1)]
                edges = np.eye(self.tile)
                weights = np.c_[weights, edges[-1] * matrix[0, 0], edges[0] * matrix[-1, -1]]
            return _mix(weights, parts, axis + 1)

        channels = matrices.shape[-1]
        points = matrices.reshape(len(matrix), len(matrix), -1, *self.tiles, channels)
        pixels = to_pixels(_store(to_pixels(points, 2)), 3)
        images = pixels.reshape(-1, *(count * self.tile for count in self.tiles), channels)
        return images[:, : self.image[0], : self.image[1]]


def _shift(array: jax.Array, axis: int, by: int) -> jax.Array:
    edges = [(by, -by, 0) if dimension == axis else (0, 0, 0) for dimension in range(array.ndim)]
    return _store(lax.pad(array, jnp.zeros((), array.dtype), edges))
