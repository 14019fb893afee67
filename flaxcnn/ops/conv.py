"""Convolution, and the rule that picks its form from the shapes."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from flaxcnn.ops import depthwise, product
from flaxcnn.ops.chunks import on_each_device
from flaxcnn.ops.lowering import Lowering
from flaxcnn.ops.pool import max_pool
from flaxcnn.ops.windows import Windows
from flaxcnn.ops.winograd import Winograd


@functools.partial(jax.jit, static_argnames=("stride", "padding", "lowering", "training"))
def conv(
    images: jax.Array,
    kernel: jax.Array,
    *,
    stride: int = 1,
    padding: int = 0,
    lowering: Lowering,
    training: bool = False,
) -> jax.Array:
    """Convolve NHWC `images` with a square, float32 HWIO `kernel`, in the images' precision.

    A kernel with fewer inputs than the images have channels is a grouped one. `training` allows
    the faster, less exact bfloat16 forms.
    """
    size, _, inputs, features = kernel.shape
    groups = images.shape[-1] // inputs
    windows = Windows((images.shape[1], images.shape[2]), size, stride, padding)
    if "products" in lowering and groups == 1:
        return _as_product(images, kernel, windows, None, training)
    if "shifted_depthwise" in lowering and groups == features and inputs == 1:
        return on_each_device(functools.partial(depthwise.convolve, windows), images, kernel)
    if "padded_channels" in lowering and groups == 1 and inputs < 8:
        unchanged, extra = (0, 0), (0, 8 - inputs)
        images = jnp.pad(images, (unchanged, unchanged, unchanged, extra))
        kernel = jnp.pad(kernel, (unchanged, unchanged, extra, unchanged))
    return lax.conv_general_dilated(
        images,
        kernel.astype(images.dtype),
        (stride, stride),
        [(padding, padding)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
    )


def conv_pool(
    images: jax.Array, kernel: jax.Array, *, lowering: Lowering, training: bool = False
) -> jax.Array:
    """A dense convolution that keeps the size, then a 2x2 max-pool."""
    size = len(kernel)
    if "products" not in lowering:
        images = conv(images, kernel, padding=size // 2, lowering=lowering, training=training)
        return max_pool(images, size=2, stride=2, lowering=lowering)
    windows = Windows((images.shape[1], images.shape[2]), size, 1, size // 2)
    return _as_product(images, kernel, windows, Windows(windows.output, 2, 2, 0), training)


def dense(features: jax.Array, kernel: jax.Array, *, lowering: Lowering) -> jax.Array:
    """Multiply NC `features` by a float32 `kernel`, in the features' precision."""
    if "products" not in lowering:
        return features @ kernel.astype(features.dtype)
    return conv(features[:, None, None], kernel[None, None], lowering=lowering)[:, 0, 0]


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _as_product(
    images: jax.Array, kernel: jax.Array, windows: Windows, pooling: Windows | None, training: bool
) -> jax.Array:
    coarse = training or images.dtype == jnp.float32

    def convolve(local: jax.Array, kernel: jax.Array) -> jax.Array:
        scheme = _cheapest_scheme(windows, len(local), kernel.shape[2], kernel.shape[3], coarse)
        return product.convolve(scheme, pooling, local, kernel)

    return on_each_device(convolve, images, kernel)


# What moving one value through a transform costs, in multiply-adds of a matrix product.
VALUE_COST = 24
KERNEL_VALUE_COST = 40


def _cheapest_scheme(
    windows: Windows, images: int, inputs: int, features: int, coarse: bool
) -> product.Scheme:
    direct = product.Patches(windows)
    if (windows.size, windows.stride, windows.padding) != (3, 1, 1):
        return direct
    costs: dict[product.Scheme, float] = {
        direct: images * math.prod(windows.image) * 9 * inputs * (features + VALUE_COST)
    }
    for tile in (2, 4) if coarse else (2,):
        scheme = Winograd(windows.image, tile)
        per_row = inputs * features + VALUE_COST * (inputs + features)
        per_point = images * scheme.rows_per_image * per_row + KERNEL_VALUE_COST * inputs * features
        costs[scheme] = (tile + 2) ** 2 * per_point
    return min(costs, key=costs.__getitem__)
