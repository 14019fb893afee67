"""Building and calling a Linen module that a user has registered."""

import dataclasses
import inspect
from typing import Any

import flax.linen as nn
import jax

from flaxcnn.errors import UserError
from flaxcnn.models.registry import REGISTERED
from flaxcnn.models.spec import ModelSpec


def gives_logits(name: str) -> bool:
    module = REGISTERED.get(name)
    return module is not None and "num_classes" in {f.name for f in dataclasses.fields(module)}


def build(spec: ModelSpec, dtype: Any) -> nn.Module:
    module = REGISTERED[spec.options.name]
    # Not width or depth: ours are multipliers, and a module's own are usually counts.
    offered = {"num_classes": len(spec.classes), "dtype": dtype, "dropout": spec.options.dropout}
    names = [field.name for field in dataclasses.fields(module)]
    return module(**{name: offered[name] for name in names if offered.get(name) is not None})


def call(module: nn.Module, images: jax.Array, train: bool) -> jax.Array:
    """The mode goes by name, since the usual names have opposite meanings."""
    modes = dict.fromkeys(("train", "training", "is_training"), train)
    modes |= dict.fromkeys(("deterministic", "use_running_average"), not train)
    taken = inspect.signature(module.__call__).parameters
    output = module(images, **{name: mode for name, mode in modes.items() if name in taken})
    if not isinstance(output, jax.Array) or output.ndim not in (2, 4):
        raise UserError(f"{type(module).__name__} must return one array: logits or an NHWC map.")
    return output
