"""A whole model: normalisation, backbone and head."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from flaxcnn.errors import UserError
from flaxcnn.models import own
from flaxcnn.models.layers import Layers
from flaxcnn.models.registry import BUILT_IN
from flaxcnn.models.spec import ModelSpec
from flaxcnn.ops.lowering import FOR_GRADIENTS, PLAIN, Lowering, run_lowered

Variables = dict[str, Any]
# The collection of weights in the form that inference reads. See `Classifier.pack`.
PACKED = "packed"


class Classifier(nn.Module):
    """Takes NHWC pixels in 0..255, and gives float32 logits."""

    spec: ModelSpec
    dtype: Any = jnp.float32
    lowering: Lowering = PLAIN
    norm_groups: int = 1

    def setup(self) -> None:
        # Variables and not constants, so that runs on different data share a compilation.
        self.mean = self.variable("pixels", "mean", jnp.zeros, self.spec.framing.channels)
        self.std = self.variable("pixels", "std", jnp.ones, self.spec.framing.channels)
        name = self.spec.options.name
        self.backbone = (
            BUILT_IN[name].backbone(self.spec)
            if name in BUILT_IN
            else own.build(self.spec, self.dtype)
        )
        if self.has_head:
            self.head = Head(len(self.spec.classes), self.spec.options.head_units or 0)

    def __call__(self, images: jax.Array, train: bool = False, dropout: Any = 0.0) -> jax.Array:
        return self.classify(self.pool(self.maps(images, train, dropout)), train, dropout)

    def maps(self, images: jax.Array, train: bool = False, dropout: Any = 0.0) -> jax.Array:
        x = ((images.astype(jnp.float32) - self.mean.value) / self.std.value).astype(self.dtype)
        train = train and not self.spec.options.frozen
        if self.spec.options.name in BUILT_IN:
            return self.backbone(x, self._layers(train, dropout))
        return own.call(self.backbone, x, train)

    def pool(self, maps: jax.Array) -> jax.Array:
        if self.flattens or maps.ndim == 2:
            return jax.lax.collapse(maps, 1).astype(jnp.float32)
        layers = self._layers(False, 0.0)
        pooled = layers.average_pool(maps)
        return self.backbone.neck(pooled, layers) if self.neck else pooled

    def classify(self, features: jax.Array, train: bool = False, dropout: Any = 0.0) -> jax.Array:
        if self.has_head:
            if self.flattens and self.head.hidden_units:
                # That layer holds most of such a model's weights.
                features = features.astype(self.dtype)
            return self.head(features, self._layers(train, dropout))
        if features.shape[1] != len(self.spec.classes):
            raise UserError(
                f"Model {self.spec.options.name!r} gives {features.shape[1]} values per image, "
                f"and the data has {len(self.spec.classes)} classes. Return `num_classes` logits."
            )
        return features

    @property
    def flattens(self) -> bool:
        return self.spec.options.name in BUILT_IN and BUILT_IN[self.spec.options.name].flatten

    @property
    def neck(self) -> tuple[str, ...]:
        """The layers of the backbone that `pool` runs."""
        name = self.spec.options.name
        return BUILT_IN[name].neck if name in BUILT_IN else ()

    @property
    def has_head(self) -> bool:
        return not own.gives_logits(self.spec.options.name)

    @nn.nowrap
    def apply(self, variables: Any, *args: Any, **options: Any) -> Any:  # type: ignore[override]
        """Linen's `apply`, in this model's lowering. Give `train` by name."""
        plain = {name: tree for name, tree in variables.items() if name != PACKED}
        return run_lowered(
            partial(super().apply, plain, *args, **options),
            self.lowering,
            training=options.get("train", False),
            weights=plain,
            packed=variables.get(PACKED),
        )

    @nn.nowrap
    def pack(self, variables: Variables) -> Variables:
        """The weights as the CPU kernels read them, so that no batch has to rearrange them."""
        framing, packed = self.spec.framing, dict[str, jax.Array]()
        self.apply(variables | {PACKED: packed}, jnp.zeros((1, *framing.size, framing.channels)))
        return {PACKED: packed}

    @nn.nowrap
    def initialize(self, key: jax.Array) -> Variables:
        """Random parameters and fresh statistics. "pixels" is left for `pixel_statistics`."""
        framing = self.spec.framing
        images = jnp.zeros((1, *framing.size, framing.channels))
        return {"batch_stats": {}} | dict(self.clone(lowering=PLAIN).init(key, images))

    @nn.nowrap
    def _layers(self, train: bool, dropout: Any) -> Layers:
        options = self.spec.options
        return Layers(
            self.lowering if train else self.lowering - FOR_GRADIENTS,
            train,
            bool(options.batch_norm),
            self.norm_groups,
            dropout,
            options.frozen_layers,
            options.activation,
            options.identity_init,
        )


class Head(nn.Module):
    classes: int
    hidden_units: int

    @nn.compact
    def __call__(self, x: jax.Array, layers: Layers) -> jax.Array:
        if self.hidden_units:
            x = nn.relu(layers.dense(x, self.hidden_units, "hidden"))
        return layers.dense(layers.dropout(x, "dropout"), self.classes, "output")


def pixel_statistics(spec: ModelSpec) -> dict[str, np.ndarray]:
    """The "pixels" collection that `Classifier` normalises with."""
    return {
        "mean": np.array(spec.mean, np.float32) * 255,
        "std": np.array(spec.std, np.float32) * 255,
    }
