"""A user's own model as StableHLO, so that its folder can predict without the Python class."""

import jax
import jax.export
import numpy as np

from flaxcnn.models.classifier import Classifier, Variables
from flaxcnn.models.spec import ModelSpec


def _without_empty(variables: Variables) -> Variables:
    """Safetensors has no way to hold an empty collection."""
    return {name: tree for name, tree in variables.items() if jax.tree.leaves(tree)}


def serialize(spec: ModelSpec, variables: Variables) -> bytes:
    """A float32 program from the variables and one image to its logits."""
    image = np.zeros((1, *spec.framing.size, spec.framing.channels), np.uint8)
    exporter = jax.export.export(jax.jit(Classifier(spec).apply), platforms=("cpu", "cuda", "tpu"))
    return bytes(exporter(_without_empty(variables), image).serialize())


def run(program: bytes, variables: Variables, images: jax.Array) -> jax.Array:
    exported = jax.export.deserialize(bytearray(program))
    # One image at a time: not every module can be traced with a symbolic batch.
    return jax.lax.map(lambda image: exported.call(variables, image[None])[0], images)
