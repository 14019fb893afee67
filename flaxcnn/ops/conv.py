"""Convolution, and the rule that picks its form from the shapes."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from flaxcnn.ops import depthwise, product
from flaxcnn.ops.chunks import on_each_device
from flaxcnn.ops.lowering import Lowering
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
        coarse = training or images.dtype == jnp.float32

        def convolve(local: jax.Array, kernel: jax.Array) -> jax.Array:
            scheme = _cheapest_scheme(windows, len(local), inputs, features, coarse)
            return product.convolve(scheme, local, kernel)

        return on_each_device(convolve, images, kernel)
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
