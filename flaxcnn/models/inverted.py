"""The inverted residual block of MobileNets and EfficientNet, with layers named as in timm."""

from collections.abc import Callable
from dataclasses import dataclass

import flax.linen as nn
import jax

from flaxcnn.models.initializers import Random
from flaxcnn.models.layers import Layers
from flaxcnn.ops.activations import Activation

# Each output of a depthwise kernel has only its window as inputs, however many channels there are.
DEPTHWISE_INIT = Random(2.0, "fan_in")
# A pointwise or depthwise kernel cannot start as a copy of its input's channels.
IGNORED_OPTIONS = ("pooled_shortcuts", "identity_init")
EARLY_LAYERS = ("conv_stem", "bn1", "blocks.0", "blocks.1", "blocks.2")


@dataclass(frozen=True)
class Squeeze:
    """Squeeze-and-excitation (Hu et al., arXiv:1709.01507)."""

    units: int
    activation: Activation
    gate: Callable[[jax.Array], jax.Array]


class InvertedResidual(nn.Module):
    width: int
    # The channels that the block expands to. None works on the input's own.
    hidden: int | None
    size: int
    stride: int
    activation: Activation
    skip: bool
    drop_rate: float
    squeeze: Squeeze | None = None

    @nn.compact
    def __call__(self, x: jax.Array, layers: Layers) -> jax.Array:
        y, norms = x, iter(("bn1", "bn2", "bn3"))
        if self.hidden:
            y = layers.norm(layers.conv(y, self.hidden, 1, "conv_pw"), next(norms), self.activation)
        options = {"stride": self.stride, "depthwise": True, "kernel_init": DEPTHWISE_INIT}
        y = layers.conv(y, y.shape[-1], self.size, "conv_dw", **options)
        y = layers.norm(y, next(norms), self.activation)
        if self.squeeze:
            units = layers.dense(layers.average_pool(y), self.squeeze.units, "se.conv_reduce")
            units = layers.activate(units, self.squeeze.activation)
            y = layers.gate(
                y, self.squeeze.gate(layers.dense(units, y.shape[-1], "se.conv_expand"))
            )
        y = layers.conv(y, self.width, 1, "conv_pwl" if self.hidden else "conv_pw")
        y = layers.norm(y, next(norms))
        if self.skip and self.stride == 1 and x.shape == y.shape:
            return x + layers.drop_branch(y, self.drop_rate)
        return y


def round_channels(count: float) -> int:
    """The papers' rule: the nearest multiple of 8, or the next if that would lose over a tenth."""
    nearest = max(8, int(count + 4) // 8 * 8)
    return nearest + 8 if nearest < 0.9 * count else nearest
