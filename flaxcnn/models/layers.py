"""The layers that models are built from. They carry precision, lowering and training mode."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from flaxcnn.errors import UserError
from flaxcnn.models.initializers import DENSE_INIT, HE_NORMAL, IDENTITY_INIT, start
from flaxcnn.ops import conv, norm, pool
from flaxcnn.ops.activations import Activation, activate, lean_relu
from flaxcnn.ops.lowering import Lowering
from flaxcnn.ops.whitening import on_whitened_patches

NORM_MOMENTUM = 0.1
COLOUR_CHANNELS = 3


@dataclass(frozen=True)
class Layers:
    """What a model is handed on each call, so that it only has to describe its architecture."""

    lowering: Lowering
    train: bool
    batch_norm: bool
    # BatchNorm takes its statistics from each of this many equal parts of the batch.
    norm_groups: int = 1
    dropout_rate: Any = 0.0
    frozen_layers: tuple[str, ...] = ()
    # Unless it is "relu", this replaces every activation function in the backbone.
    activation: Activation = "relu"
    identity_init: bool = False

    def conv(self, x: jax.Array, features: int, size: int, name: str, **options: Any) -> jax.Array:
        """A convolution that keeps the size at stride 1. It has a bias unless BatchNorm does."""
        options = {"use_bias": not self.batch_norm} | options
        is_plain = size > 1 and options.get("kernel_init", HE_NORMAL) is HE_NORMAL
        if self.identity_init and is_plain and x.shape[-1] > COLOUR_CHANNELS:
            options["kernel_init"] = IDENTITY_INIT
        return Conv(features, size, self.lowering, name=name, **options)(x)

    def dense(self, x: jax.Array, features: int, name: str) -> jax.Array:
        return Dense(features, name=name)(x)

    def norm(self, x: jax.Array, name: str, activation: Activation = None) -> jax.Array:
        if not self.batch_norm:
            return self.activate(x, activation)
        module = BatchNorm(self.lowering, self.norm_groups, self._chosen(activation), name=name)
        return module(x, self.train and not is_frozen(module.path[1], self.frozen_layers))

    def layer_norm(self, x: jax.Array, name: str) -> jax.Array:
        return LayerNorm(name=name)(x)

    def activate(self, x: jax.Array, activation: Activation = "relu") -> jax.Array:
        activation = self._chosen(activation)
        if activation == "relu" and "lean_relu" in self.lowering:
            return lean_relu(x)
        return activate(x, activation)

    def _chosen(self, activation: Activation) -> Activation:
        return self.activation if activation and self.activation != "relu" else activation

    def max_pool(self, x: jax.Array, size: int = 2, stride: int = 2, padding: int = 0) -> jax.Array:
        """Pooling stops once a small image has shrunk below the window."""
        if min(x.shape[1:3]) + 2 * padding < size:
            return x
        return pool.max_pool(x, size=size, stride=stride, padding=padding, lowering=self.lowering)

    def average_pool(self, x: jax.Array) -> jax.Array:
        """The mean of each image's pixels, in float32."""
        return x.astype(jnp.float32).mean(axis=(1, 2))

    def gate(self, x: jax.Array, gates: jax.Array) -> jax.Array:
        """Scale each channel of each image."""
        return (x * gates[:, None, None]).astype(x.dtype)

    def dropout(self, x: jax.Array, name: str, strength: float = 1.0) -> jax.Array:
        return Dropout(name=name)(x, self.dropout_rate * strength, x.shape) if self.train else x

    def drop_branch(self, x: jax.Array, rate: float) -> jax.Array:
        """Stochastic depth: drop a residual branch for whole images."""
        return Dropout()(x, rate, (len(x), 1, 1, 1)) if self.train and rate else x


class Conv(nn.Module):
    features: int
    size: int
    lowering: Lowering
    stride: int = 1
    padded: bool = True
    depthwise: bool = False
    beside_shortcut: bool = False
    # The stored kernel is for whitened patches of the image.
    whiten: bool = False
    use_bias: bool = False
    kernel_init: Any = HE_NORMAL

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        inputs = 1 if self.depthwise else x.shape[-1]
        kernel = parameter(
            self, "kernel", self.kernel_init, self.size, self.size, inputs, self.features
        )
        padding = self.size // 2 if self.padded else 0
        x = conv.conv(
            x,
            on_whitened_patches(kernel) if self.whiten else kernel,
            stride=self.stride,
            padding=padding,
            lowering=self.lowering,
            beside_shortcut=self.beside_shortcut,
        )
        if not self.use_bias:
            return x
        bias = parameter(self, "bias", nn.initializers.zeros, self.features)
        return (x + bias).astype(x.dtype)


class Dense(nn.Module):
    """Multiplies in its input's precision, and gives float32."""

    features: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = parameter(self, "kernel", DENSE_INIT, x.shape[-1], self.features)
        bias = parameter(self, "bias", nn.initializers.zeros, self.features)
        return x @ kernel.astype(x.dtype) + bias


class BatchNorm(nn.Module):
    """As PyTorch's: the running variance is the unbiased estimate."""

    lowering: Lowering
    groups: int
    activation: Activation

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        channels = x.shape[-1]
        scale = parameter(self, "scale", nn.initializers.ones, channels)
        bias = parameter(self, "bias", nn.initializers.zeros, channels)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, channels)
        running_var = self.variable("batch_stats", "var", jnp.ones, channels)
        if not train:
            return norm.normalize(
                x, running_mean.value, running_var.value, scale, bias, activation=self.activation
            )
        x, mean, var = norm.batch_norm(
            x, scale, bias, activation=self.activation, groups=self.groups, lowering=self.lowering
        )
        running_mean.value += NORM_MOMENTUM * (mean - running_mean.value)
        running_var.value += NORM_MOMENTUM * (var - running_var.value)
        return x


class LayerNorm(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = parameter(self, "scale", nn.initializers.ones, x.shape[-1])
        bias = parameter(self, "bias", nn.initializers.zeros, x.shape[-1])
        return norm.layer_norm(x, scale, bias)


class Dropout(nn.Module):
    """Dropout at a rate that may be traced, rounded to 1/256: one random word serves four units."""

    @nn.compact
    def __call__(self, x: jax.Array, rate: Any, shape: tuple[int, ...]) -> jax.Array:
        words = jax.random.bits(self.make_rng("dropout"), (*shape[:-1], -(-shape[-1] // 4)))
        draws = jax.lax.bitcast_convert_type(words, jnp.uint8).reshape(*shape[:-1], -1)
        dropped = jnp.minimum(jnp.round(rate * 256), 255)
        kept = draws[..., : shape[-1]] >= dropped.astype(jnp.uint8)
        return (x * jnp.where(kept, jnp.float32(256 / (256 - dropped)), 0)).astype(x.dtype)


def is_frozen(layer: str, frozen_layers: tuple[str, ...]) -> bool:
    """Whether a layer of the backbone is among them, or in a stage that is."""
    return any(f"{layer}.".startswith(f"{frozen}.") for frozen in frozen_layers)


def parameter(module: nn.Module, name: str, initializer: Any, *shape: int) -> jax.Array:
    """`module.param`, which would trace the initializer on every call to check the shape."""
    if module.is_initializing():
        return start(module, name, initializer, shape)
    stored: jax.Array | None = module.get_variable("params", name)
    if stored is None or stored.shape != shape:
        raise UserError(
            f"The weights do not fit the model at {'/'.join(module.path)}. Copy both again."
        )
    return stored
