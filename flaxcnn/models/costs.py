"""Parameters and multiply-accumulates, read from a trace of the plain model."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import compress, repeat
from typing import Any

import jax
import jax.extend
from flax import traverse_util

from flaxcnn.errors import UserError
from flaxcnn.models.classifier import Classifier, Variables
from flaxcnn.models.spec import ModelSpec


@dataclass(frozen=True)
class Layer:
    name: str
    parameters: int
    macs: int
    # For one image. None for layers without a product, such as BatchNorm.
    output: tuple[int, ...] | None


@dataclass(frozen=True)
class Costs:
    shapes: Variables
    layers: list[Layer]

    @property
    def parameters(self) -> int:
        return sum(layer.parameters for layer in self.layers)

    @property
    def depth(self) -> int:
        """Convolutions and dense layers, not counting those on shortcuts and in gates."""
        aside = ("downsample.0", "squeeze", "excite", "se.conv_reduce", "se.conv_expand")
        return sum(bool(layer.macs) and not layer.name.endswith(aside) for layer in self.layers)

    @property
    def macs(self) -> int:
        """Of convolutions and matrix products, for one image."""
        return sum(layer.macs for layer in self.layers)


def measure(spec: ModelSpec) -> Costs:
    """Initialising runs the model once, so one trace gives both shapes and operations."""
    model = Classifier(spec)
    inputs = jax.eval_shape(lambda: (jax.random.key(0), model.blank_batch()))
    try:
        traced, shapes = jax.make_jaxpr(model.initialize, return_shape=True)(*inputs)
    except UserError:
        raise
    except Exception as error:  # A user's module can fail in any way.
        raise UserError(
            f"Model {spec.options.name!r} fails on {spec.framing.size} images: "
            f"{type(error).__name__}: {error}"
        ) from error
    parameters: Counter[str] = Counter()
    for path, leaf in traverse_util.flatten_dict(shapes["params"]).items():
        parameters["/".join(path[:-1])] += leaf.size
    macs: Counter[str] = Counter()
    outputs: dict[str, tuple[int, ...] | None] = {}
    for equation, from_image in _downstream(traced.jaxpr, (False, True)):
        # Flax names a scope for each module, and for the Classifier methods that call them.
        scopes = (
            str(equation.source_info.name_stack).replace("backbone.neck", "backbone").split("/")
        )
        name = "/".join(scope for scope in scopes if not scope.startswith("Classifier"))
        if name in parameters:
            outputs.setdefault(name, None)
        if count := _macs(equation, from_image):
            macs[name] += count
            outputs[name] = equation.outvars[0].aval.shape[1:]  # type: ignore[attr-defined]
    names = outputs | parameters
    return Costs(shapes, [Layer(n, parameters[n], macs[n], outputs.get(n)) for n in names])


def _downstream(jaxpr: Any, from_image: Iterable[bool]) -> Iterator[tuple[Any, list[bool]]]:
    """The equations that the image reaches, and through which of their inputs.

    The rest work on weights alone, which costs the same for any number of images.
    """
    reached = set(map(id, compress(jaxpr.invars, from_image)))
    for equation in jaxpr.eqns:
        if any(inputs := [id(each) in reached for each in equation.invars]):
            reached.update(map(id, equation.outvars))
            yield equation, inputs


def _macs(equation: Any, from_image: list[bool]) -> int:
    if equation.primitive.name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        features = kernel.shape[equation.params["dimension_numbers"].rhs_spec[0]]
        return equation.outvars[0].aval.size * kernel.size // features
    if equation.primitive.name == "dot_general":
        (contracted, _), _ = equation.params["dimension_numbers"]
        depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        return equation.outvars[0].aval.size * depth
    # A loop or a branch does not hand its inputs straight on, so the image may reach any of them.
    inputs = repeat(True) if equation.primitive.name in ("scan", "while", "cond") else from_image
    inner = jax.extend.core.jaxprs_in_params(equation.params)
    repeats = equation.params["length"] if equation.primitive.name == "scan" else 1
    return repeats * sum(_macs(*each) for jaxpr in inner for each in _downstream(jaxpr, inputs))
