"""ConvNeXt (Liu et al., arXiv:2201.03545), with layers named as in timm."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp

from flaxcnn.models.architecture import Architecture
from flaxcnn.models.initializers import Random
from flaxcnn.models.layers import Layers, parameter
from flaxcnn.models.spec import ModelSpec

CONV_OPTIONS = {"use_bias": True, "kernel_init": Random(0.02**2, fan=None)}
# Each block starts as nearly the identity.
LAYER_SCALE = 1e-6
# The first stage's channels, the blocks of each stage, and the tag of timm's ImageNet weights.
SIZES = {
    "convnext_atto": (40, (2, 2, 6, 2), "d2_in1k"),
    "convnext_femto": (48, (2, 2, 6, 2), "d1_in1k"),
    "convnext_pico": (64, (2, 2, 6, 2), "d1_in1k"),
    "convnext_nano": (80, (2, 2, 8, 2), "in12k_ft_in1k"),
    "convnext_tiny": (96, (3, 3, 9, 3), "in12k_ft_in1k"),
    "convnext_small": (96, (3, 3, 27, 3), "in12k_ft_in1k"),
    "convnext_base": (128, (3, 3, 27, 3), "fb_in22k_ft_in1k"),
    "convnext_large": (192, (3, 3, 27, 3), "fb_in22k_ft_in1k"),
    "convnext_xlarge": (256, (3, 3, 27, 3), "fb_in22k_ft_in1k"),
}


class ConvNeXt(nn.Module):
    spec: ModelSpec
    width: int
    depths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: jax.Array, layers: Layers) -> jax.Array:
        spec = self.spec
        if spec.small_stem:
            x = layers.conv(x, spec.channels(self.width), 3, "stem.0", **CONV_OPTIONS)
        else:
            x = _patches(x, layers, spec.channels(self.width), 4, "stem.0")
        x = layers.layer_norm(x, "stem.1")
        counts = [spec.repeats(depth) for depth in self.depths]
        for stage, count in enumerate(counts):
            if stage:
                x = layers.layer_norm(x, f"stages.{stage}.downsample.0")
                width = spec.channels(self.width * 2**stage)
                x = _patches(x, layers, width, 2, f"stages.{stage}.downsample.1")
            for index in range(count):
                share = (sum(counts[:stage]) + index + 1) / sum(counts)
                x = Block(
                    skip=spec.options.skips,
                    drop_rate=spec.options.stochastic_depth * share,
                    name=f"stages.{stage}.blocks.{index}",
                )(x, layers)
        return x

    @nn.compact
    def neck(self, pooled: jax.Array, layers: Layers) -> jax.Array:
        return layers.layer_norm(pooled, "head.norm")


class Block(nn.Module):
    skip: bool
    drop_rate: float

    @nn.compact
    def __call__(self, x: jax.Array, layers: Layers) -> jax.Array:
        width = x.shape[-1]
        y = layers.conv(x, width, 7, "conv_dw", depthwise=True, **CONV_OPTIONS)
        y = layers.conv(layers.layer_norm(y, "norm"), 4 * width, 1, "mlp.fc1", **CONV_OPTIONS)
        y = layers.conv(layers.activate(y, "gelu"), width, 1, "mlp.fc2", **CONV_OPTIONS)
        start = nn.initializers.constant(LAYER_SCALE if self.skip else 1.0)
        y = (y * parameter(self, "gamma", start, width)).astype(x.dtype)
        return x + layers.drop_branch(y, self.drop_rate) if self.skip else y


def _patches(x: jax.Array, layers: Layers, width: int, size: int, name: str) -> jax.Array:
    """Make a pixel of each square. An image that has shrunk below one square is padded."""
    if min(x.shape[1:3]) < size:
        x = jnp.pad(x, [(0, 0), *((0, max(size - side, 0)) for side in x.shape[1:3]), (0, 0)])
    return layers.conv(x, width, size, name, stride=size, padded=False, **CONV_OPTIONS)


ARCHITECTURES = {
    name: Architecture(
        partial(ConvNeXt, width=width, depths=depths),
        neck=("head.norm",),
        batch_norm=False,
        early=("stem", "stages.0", "stages.1"),
        imagenet=f"timm/{name}.{tag}",
        timm={name: 1.0},
        ignores=("pooled_shortcuts", "identity_init", "batch_norm", "per_device_batch_norm"),
    )
    for name, (width, depths, tag) in SIZES.items()
}
