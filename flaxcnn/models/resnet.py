"""Residual networks (He et al., arXiv:1512.03385), with layers named as in timm."""

from functools import partial

import flax.linen as nn
import jax

from flaxcnn.models.architecture import Architecture
from flaxcnn.models.initializers import HE_NORMAL
from flaxcnn.models.layers import Layers
from flaxcnn.models.spec import ModelSpec
from flaxcnn.ops.pool import halve


class ResNet(nn.Module):
    spec: ModelSpec
    depths: tuple[int, ...]
    widths: tuple[int, ...] = (64, 128, 256, 512)
    bottleneck: bool = False
    # Squeeze-and-excitation's reduction ratio; 0 for none.
    squeeze: int = 0

    @nn.compact
    def __call__(self, x: jax.Array, layers: Layers) -> jax.Array:
        spec = self.spec
        size, stride = (3, 1) if spec.small_stem else (7, 2)
        x = layers.conv(x, spec.channels(self.widths[0]), size, "conv1", stride=stride)
        x = layers.norm(x, "bn1", "relu")
        if not spec.small_stem:
            x = layers.max_pool(x, size=3, stride=2, padding=1)
        counts = [spec.repeats(depth) for depth in self.depths]
        blocks = [(stage, index) for stage, count in enumerate(counts) for index in range(count)]
        for number, (stage, index) in enumerate(blocks, 1):
            x = Block(
                width=spec.channels(self.widths[stage]),
                stride=2 if stage and not index else 1,
                bottleneck=self.bottleneck,
                squeeze=self.squeeze,
                skip=spec.options.skips,
                pooled=spec.options.pooled_shortcuts,
                drop_rate=spec.options.stochastic_depth * number / len(blocks),
                name=f"layer{stage + 1}.{index}",
            )(x, layers)
        return x


class Block(nn.Module):
    width: int
    stride: int
    bottleneck: bool
    squeeze: int
    skip: bool
    # A strided shortcut reads one pixel in four; a pooled one reads all (He et al., 1812.01187).
    pooled: bool
    drop_rate: float

    @nn.compact
    def __call__(self, x: jax.Array, layers: Layers) -> jax.Array:
        if self.bottleneck:
            convs = [(self.width, 1, 1), (self.width, 3, self.stride), (4 * self.width, 1, 1)]
        else:
            convs = [(self.width, 3, self.stride), (self.width, 3, 1)]
        y = x
        for number, (width, size, stride) in enumerate(convs, 1):
            last = number == len(convs)
            # Without BatchNorm, every block would double the variance unless it starts at zero.
            init = (
                nn.initializers.zeros if last and self.skip and not layers.batch_norm else HE_NORMAL
            )
            options = {"kernel_init": init, "beside_shortcut": number == 1 and self.stride > 1}
            y = layers.conv(y, width, size, f"conv{number}", stride=stride, **options)
            y = layers.norm(y, f"bn{number}", None if last else "relu")
        if self.squeeze:
            squeezed = nn.relu(
                layers.dense(layers.average_pool(y), y.shape[-1] // self.squeeze, "squeeze")
            )
            y = layers.gate(y, nn.sigmoid(layers.dense(squeezed, y.shape[-1], "excite")))
        if not self.skip:
            return layers.activate(y)
        if self.stride > 1 or x.shape[-1] != y.shape[-1]:
            x, stride = (halve(x), 1) if self.pooled and self.stride > 1 else (x, self.stride)
            x = layers.conv(x, y.shape[-1], 1, "downsample.0", stride=stride)
            x = layers.norm(x, "downsample.1")
        return layers.activate(x + layers.drop_branch(y, self.drop_rate))


EARLY_LAYERS = ("conv1", "bn1", "layer1", "layer2")
# The blocks of each stage, whether they are bottlenecks, and the tag of timm's ImageNet weights.
SIZES = {
    "resnet18": ((2, 2, 2, 2), False, "a1_in1k"),
    "resnet34": ((3, 4, 6, 3), False, "a1_in1k"),
    "resnet50": ((3, 4, 6, 3), True, "a1_in1k"),
    "resnet101": ((3, 4, 23, 3), True, None),
    "resnet152": ((3, 8, 36, 3), True, None),
}
ARCHITECTURES = {
    name: Architecture(
        partial(ResNet, depths=depths, bottleneck=bottleneck),
        early=EARLY_LAYERS,
        imagenet=tag and f"timm/{name}.{tag}",
        timm={name: 1.0},
    )
    for name, (depths, bottleneck, tag) in SIZES.items()
}
ARCHITECTURES["hybrid"] = Architecture(
    partial(ResNet, depths=(2, 2, 6, 2), widths=(64, 128, 256, 576), squeeze=4), early=EARLY_LAYERS
)
