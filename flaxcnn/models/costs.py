"""Parameters and multiply-accumulates, read from a trace of the plain model."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import jax
import jax.extend
from flax import traverse_util

from flaxcnn.errors import UserError
from flaxcnn.models.classifier import Classifier, Variables
from flaxcnn.models.registry import BUILT_IN
from flaxcnn.models.spec import ModelSpec

# Each layer's shape for one image, in the order that the layers run.
Outputs = dict[str, tuple[int, ...] | None]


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
    model, key = Classifier(spec), jax.eval_shape(jax.random.key, 0)
    try:
        traced, shapes = jax.make_jaxpr(model.initialize, return_shape=True)(key)
        # Initialising runs a built-in model once, so one trace gives its shapes and operations.
        is_built_in = spec.options.name in BUILT_IN
        macs, outputs = _count(traced) if is_built_in else _count_another_image(model, shapes)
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
    names = [name for name in outputs | parameters if name in parameters or macs[name]]
    return Costs(shapes, [Layer(n, parameters[n], macs[n], outputs.get(n)) for n in names])


def _count_another_image(model: Classifier, shapes: Variables) -> tuple[Counter[str], Outputs]:
    """What a second image adds, since a user's module may also multiply its weights alone."""
    image = *model.spec.framing.size, model.spec.framing.channels
    (one, outputs), (two, _) = (
        _count(jax.make_jaxpr(model.apply)(shapes, jax.ShapeDtypeStruct((count, *image), "f4")))
        for count in (1, 2)
    )
    return two - one, outputs


def _count(traced: Any) -> tuple[Counter[str], Outputs]:
    macs: Counter[str] = Counter()
    outputs: Outputs = {}
    for equation in traced.jaxpr.eqns:
        # Flax names a scope for each module, and for the Classifier methods that call them.
        scopes = (
            str(equation.source_info.name_stack).replace("backbone.neck", "backbone").split("/")
        )
        name = "/".join(scope for scope in scopes if not scope.startswith("Classifier"))
        outputs.setdefault(name, None)
        if count := _macs(equation):
            macs[name] += count
            outputs[name] = equation.outvars[0].aval.shape[1:]  # type: ignore[attr-defined]
    return macs, outputs


def _macs(equation: Any) -> int:
    if equation.primitive.name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        features = kernel.shape[equation.params["dimension_numbers"].rhs_spec[0]]
        # A transposed convolution spreads its input out, and need not multiply the gaps.
        spread = math.prod(equation.params["lhs_dilation"])
        return equation.outvars[0].aval.size * kernel.size // (features * spread)
    if equation.primitive.name == "dot_general":
        (contracted, _), _ = equation.params["dimension_numbers"]
        depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        return equation.outvars[0].aval.size * depth
    inner = jax.extend.core.jaxprs_in_params(equation.params)
    counts = [sum(map(_macs, jaxpr.eqns)) for jaxpr in inner]
    if equation.primitive.name == "cond":
        return max(counts)
    return sum(counts) * (equation.params["length"] if equation.primitive.name == "scan" else 1)
