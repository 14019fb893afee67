"""Grad-CAM (Selvaraju et al., arXiv:1610.02391): where in an image a prediction came from."""

import jax
import jax.numpy as jnp

from flaxcnn.models.classifier import Classifier, Variables


def grad_cam(model: Classifier, variables: Variables, maps: jax.Array) -> jax.Array:
    """Heat in 0..1 for each image's predicted class, from the backbone's NHWC `maps`."""

    def top_logits(maps: jax.Array) -> jax.Array:
        bound = model.bind(variables)
        return bound.classify(bound.pool(maps)).max(axis=1).sum()

    maps = maps.astype(jnp.float32)
    weights = jax.grad(top_logits)(maps).mean(axis=(1, 2), keepdims=True)
    heat = jax.nn.relu((weights * maps).sum(axis=-1))
    return heat / jnp.maximum(heat.max(axis=(1, 2), keepdims=True), 1e-12)
