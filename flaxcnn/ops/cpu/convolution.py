"""Convolution, and the rule that picks its algorithm from the shapes."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from flaxcnn.ops.cpu.codegen.target import Target
from flaxcnn.ops.cpu.codegen.view import Shape
from flaxcnn.ops.cpu.depthwise import Depthwise
from flaxcnn.ops.cpu.direct import Direct
from flaxcnn.ops.cpu.geometry import Axes
from flaxcnn.ops.cpu.maps import Cotangent, Pending
from flaxcnn.ops.cpu.schedule import MOVE_COST
from flaxcnn.ops.cpu.sinks import Output
from flaxcnn.ops.cpu.winograd import Winograd

Algorithm = Direct | Winograd | Depthwise


@dataclass(frozen=True)
class Convolution:
    algorithm: Algorithm
    features: int
    takes_sums: bool

    def forward(self, maps: tuple[Pending], weights: jax.Array, _: bool) -> tuple[Any, None]:
        output = functools.partial(Output, dtype=self.algorithm.dtype, takes_sums=self.takes_sums)
        packed = self.algorithm.pack(weights)
        return self.algorithm.forward(maps[0], packed, self.features, output), None

    def backward(
        self, maps: tuple[Pending], weights: jax.Array, _: None, cotangent: Cotangent, wanted: bool
    ) -> tuple[tuple[Pending | None], jax.Array]:
        of_input, of_weights = self.algorithm.backward(maps[0], weights, cotangent, wanted)
        return (of_input,), of_weights


def choose_algorithm(
    target: Target, dtype: Any, axes: Axes, shape: Shape, weights: jax.Array, training: bool
) -> Algorithm:
    images, inputs, features = shape[0], shape[-1], weights.shape[-1]
    if weights.shape[2] != inputs:
        return Depthwise(target, dtype, axes)
    direct = Direct(target, dtype, axes)
    if any((axis.size, axis.stride, axis.before, axis.after) != (3, 1, 1, 1) for axis in axes):
        return direct
    pixels = axes[0].length * axes[1].length
    costs: dict[Algorithm, float] = {direct: pixels * 9 * inputs * (features + MOVE_COST / 2)}
    # Evaluation in bfloat16 rounds too much for the larger tile, and too much to let the batch's
    # size choose the algorithm.
    is_coarse = dtype == jnp.bfloat16
    for tile in (2,) if is_coarse and target.pairs and not training else (2, 4):
        points = math.prod(math.ceil(axis.length / tile) * (tile + 2) for axis in axes)
        moved = max(inputs, target.lanes) + features
        cost: float = points * (inputs * features + MOVE_COST * moved)
        if not (training or is_coarse):
            # Transforming the weights costs the same for one image as for many.
            cost += (tile + 2) ** 2 * inputs * features * MOVE_COST / images
        costs[Winograd(target, dtype, tile)] = cost
    return min(costs, key=costs.__getitem__)
