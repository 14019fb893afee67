"""A small network for the least time to a good model: wide, shallow, and quick to shrink."""

from functools import partial

import flax.linen as nn
import jax

from flaxcnn.models.architecture import Architecture
from flaxcnn.models.initializers import Random
from flaxcnn.models.layers import Layers
from flaxcnn.models.spec import ModelSpec

# For the first convolution. Filters of norm 1 keep the scale of whitened patches.
WHITENING = {"whiten": True, "kernel_init": Random(1.0, "fan_in", "truncated_normal")}


class Swift(nn.Module):
    spec: ModelSpec
    widths: tuple[int, ...]
    # The stages that have residual convolutions.
    residual: tuple[int, ...] = (1, 2, 3)
    whiten: bool = False
    # The width of a last 1x1 convolution, which gives the head more features cheaply.
    expansion: int = 0

    @nn.compact
    def __call__(self, x: jax.Array, layers: Layers) -> jax.Array:
        for stage in range(1, len(self.widths) + 1):
            x = self._stage(stage, layers, x)
        if self.expansion:
            x = layers.conv(x, self.spec.channels(self.expansion), 1, "expand.conv")
            x = layers.norm(x, "expand.bn", "relu")
        return x

    @nn.nowrap
    def _stage(self, stage: int, layers: Layers, x: jax.Array) -> jax.Array:
        width = self.spec.channels(self.widths[stage - 1])
        options = WHITENING if self.whiten and stage == 1 else {}
        # Pooling before BatchNorm leaves it a quarter of the work.
        x = layers.max_pool(layers.conv(x, width, 3, f"stage{stage}.conv0", **options))
        x = layers.norm(x, f"stage{stage}.bn0", "relu")
        repeats = self.spec.repeats(1) if stage in self.residual else 0
        for index in range(1, repeats + 1):
            y = layers.conv(x, width, 3, f"stage{stage}.conv{index}")
            y = layers.norm(y, f"stage{stage}.bn{index}", "relu")
            x = x + y if self.spec.options.skips else y
        return x


BACKBONES = {
    "swift": partial(Swift, widths=(64, 192, 384)),
    "swift_lean": partial(Swift, widths=(32, 128, 384)),
    "swift_v2": partial(Swift, widths=(32, 96, 256), residual=(2, 3), whiten=True, expansion=1024),
}
ARCHITECTURES = {
    name: Architecture(backbone, ignores=("pooled_shortcuts", "stochastic_depth"))
    for name, backbone in BACKBONES.items()
}
