"""Convolution, and the rule that picks its form from the shapes."""

import functools
import math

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
    gave for the same arguments.
    """
    size, _, inputs, features = kernel.shape
    groups = images.shape[-1] // inputs
    windows = Windows((images.shape[1], images.shape[2]), size, stride, padding)
    if "products" in lowering and groups == 1:
        scheme = _cheapest_scheme(windows, images, kernel, training)
        form = scheme, Windows(windows.output, 2, 2, 0) if pooled else None
        if arranged is None:
            return on_each_device(functools.partial(product.convolve, *form), images, kernel)
        convolve = functools.partial(product.convolve_arranged, *form)
        return on_each_device(convolve, images, arranged)[0]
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
    return product.arrange(_cheapest_scheme(windows, images, kernel, False), kernel, images.dtype)


def dense(features: jax.Array, kernel: jax.Array, *, lowering: Lowering) -> jax.Array:
    """Multiply NC `features` by a `kernel`, in the features' precision."""
    if "products" not in lowering:
        return features @ kernel.astype(features.dtype)
    return conv(features[:, None, None], kernel[None, None], lowering=lowering)[:, 0, 0]


# What moving one value through a transform costs, in multiply-adds of a matrix product.
VALUE_COST = 24
KERNEL_VALUE_COST = 40


def _cheapest_scheme(
    windows: Windows, batch: jax.Array, kernel: jax.Array, training: bool
) -> product.Scheme:
    direct = product.Patches(windows)
    if (windows.size, windows.stride, windows.padding) != (3, 1, 1):
        return direct
    images, (inputs, features) = len(batch) // devices_sharing(len(batch)), kernel.shape[2:]
    coarse = training or batch.dtype == jnp.float32
    costs: dict[product.Scheme, float] = {
        direct: images * math.prod(windows.image) * 9 * inputs * (features + VALUE_COST)
    }
    for tile in (2, 4) if coarse else (2,):
        scheme = Winograd(windows.image, tile)
        per_row = inputs * features + VALUE_COST * (inputs + features)
        per_point = images * scheme.rows_per_image * per_row + KERNEL_VALUE_COST * inputs * features
        costs[scheme] = (tile + 2) ** 2 * per_point
    return min(costs, key=costs.__getitem__)
