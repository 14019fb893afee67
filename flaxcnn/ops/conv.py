"""Convolution, and the rule that picks its form from the shapes."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flaxcnn.ops import depthwise, product
from flaxcnn.ops.chunks import devices_sharing, on_each_device
from flaxcnn.ops.lowering import Lowering
from flaxcnn.ops.pool import max_pool
from flaxcnn.ops.windows import Windows
from flaxcnn.ops.winograd import Winograd


@functools.partial(jax.jit, static_argnames=("stride", "padding", "pooled", "lowering", "training"))
def conv(
    images: jax.Array,
    kernel: jax.Array,
    arranged: jax.Array | None = None,
    *,
    stride: int = 1,
    padding: int = 0,
    pooled: bool = False,
    lowering: Lowering,
    training: bool = False,
) -> jax.Array:
    """Convolve NHWC `images` with a square, float32 HWIO `kernel`, in the images' precision.

    A kernel with fewer inputs than the images have channels is a grouped one. `pooled` adds a 2x2
    max-pool. `training` allows the faster, less exact bfloat16 forms. `arranged` is what `arrange`
    gave for images of this size; it sets the precision, and is for one device's chunk of a batch.
    """
    size, _, inputs, features = kernel.shape
    groups = images.shape[-1] // inputs
    windows = Windows((images.shape[1], images.shape[2]), size, stride, padding)
    if "products" in lowering and groups == 1:
        pooling = Windows(windows.output, 2, 2, 0) if pooled else None
        if arranged is not None:
            scheme = _inference_scheme(windows, kernel, arranged.dtype)
            return product.convolve_arranged(scheme, pooling, images, arranged)[0]
        count = len(images) // devices_sharing(len(images))
        scheme = _cheapest_scheme(windows, count, kernel, training or images.dtype == jnp.float32)
        return on_each_device(functools.partial(product.convolve, scheme, pooling), images, kernel)
    if "shifted_depthwise" in lowering and groups == features and inputs == 1:
        outputs = on_each_device(functools.partial(depthwise.convolve, windows), images, kernel)
    else:
        if "padded_channels" in lowering and groups == 1 and inputs < 8:
            unchanged, extra = (0, 0), (0, 8 - inputs)
            images = jnp.pad(images, (unchanged, unchanged, unchanged, extra))
            kernel = jnp.pad(kernel, (unchanged, unchanged, extra, unchanged))
        outputs = lax.conv_general_dilated(
            images,
            kernel.astype(images.dtype),
            (stride, stride),
            [(padding, padding)] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=groups,
        )
    return max_pool(outputs, size=2, stride=2, lowering=lowering) if pooled else outputs


@functools.partial(jax.jit, static_argnames=("stride", "padding"))
def arrange(images: jax.Array, kernel: jax.Array, *, stride: int, padding: int) -> jax.Array:
    """The work on a dense kernel that inference need not repeat. Reads no pixel of `images`."""
    windows = Windows((images.shape[1], images.shape[2]), len(kernel), stride, padding)
    return product.arrange(_inference_scheme(windows, kernel, images.dtype), kernel, images.dtype)


def dense(features: jax.Array, kernel: jax.Array, *, lowering: Lowering) -> jax.Array:
    """Multiply NC `features` by a `kernel`, in the features' precision."""
    if "products" not in lowering:
        return features @ kernel.astype(features.dtype)
    return conv(features[:, None, None], kernel[None, None], lowering=lowering)[:, 0, 0]


# What moving one value through a transform costs, in multiply-adds of a matrix product.
VALUE_COST = 24
KERNEL_VALUE_COST = 40


def _inference_scheme(windows: Windows, kernel: jax.Array, dtype: Any) -> product.Scheme:
    """One that suits a large batch serves them all, so the batch's size hardly changes a result."""
    return _cheapest_scheme(windows, 64, kernel, dtype == jnp.float32)


def _cheapest_scheme(
    windows: Windows, images: int, kernel: jax.Array, coarse: bool
) -> product.Scheme:
    direct = product.Patches(windows)
    if (windows.size, windows.stride, windows.padding) != (3, 1, 1):
        return direct
    inputs, features = kernel.shape[2:]
    costs: dict[product.Scheme, float] = {
        direct: images * math.prod(windows.image) * 9 * inputs * (features + VALUE_COST)
    }
    for tile in (2, 4) if coarse else (2,):
        scheme = Winograd(windows, tile)
        per_row = inputs * features + VALUE_COST * (inputs + features)
        per_point = images * scheme.rows_per_image * per_row + KERNEL_VALUE_COST * inputs * features
        costs[scheme] = (tile + 2) ** 2 * per_point
    return min(costs, key=costs.__getitem__)
