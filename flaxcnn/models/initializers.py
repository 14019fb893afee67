"""Random starting weights, and a way to draw them that compiles almost nothing.

XLA takes a quarter of a second or more to compile each layer's draw. But with JAX's default
generator, a draw of any shape is the start of a longer, flat one from the same key. So a few
lengths serve every layer.
"""

import contextvars
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

Shape = tuple[int, ...]
Draws = dict[tuple[str, ...], Callable[[], np.ndarray]]
_DRAWS = contextvars.ContextVar[Draws | None]("draws", default=None)
_SHORTEST_DRAW = 2**16


@dataclass(frozen=True)
class Random:
    """`jax.nn.initializers.variance_scaling`. With no `fan`, the variance is `scale` itself."""

    scale: float
    fan: str | None
    distribution: str = "normal"

    def __call__(self, key: jax.Array, shape: Shape) -> Any:
        size = math.prod(shape)
        if isinstance(key, jax.core.Tracer):
            flat = _unit_draw(key, self.distribution, size)
        else:
            length = max(_SHORTEST_DRAW, 4 ** math.ceil(math.log2(size) / 2))
            flat = np.asarray(_unit_draw(key, self.distribution, length))[0, :size]
        fans = {None: 1, "fan_in": size // shape[-1], "fan_out": size // shape[-2]}
        return flat.reshape(shape) * np.float32(math.sqrt(self.scale / fans[self.fan]))


class IdentityThenRandom(Random):
    """The first filters copy one input channel each (Jordan, arXiv:2404.00498)."""

    def __call__(self, key: jax.Array, shape: Shape) -> Any:
        xp = jnp if isinstance(key, jax.core.Tracer) else np
        size, _, inputs, features = shape
        is_centre = xp.arange(size * size).reshape(size, size, 1, 1) == size // 2 * (size + 1)
        copies = is_centre * xp.eye(inputs, features, dtype=np.float32)
        return xp.where(xp.arange(features) < inputs, copies, super().__call__(key, shape))


HE_NORMAL = Random(2.0, "fan_out")
# PyTorch's default for a linear layer, which the study's learning rate suits.
DENSE_INIT = Random(1 / 3, "fan_in", "uniform")
IDENTITY_INIT = IdentityThenRandom(**vars(DENSE_INIT))


def start(module: nn.Module, name: str, initializer: Any, shape: Shape) -> Any:
    """`module.param`, unless `drawn_on_host` is only asking what to draw."""
    if (draws := _DRAWS.get()) is None or not isinstance(initializer, Random):
        return module.param(name, initializer, shape)
    with jax.ensure_compile_time_eval():
        key = module.make_rng("params")
    draws["params", *module.path, name] = functools.partial(initializer, key, shape)
    return jnp.zeros(shape)


def drawn_on_host(initialize: Callable[[jax.Array], Any], key: jax.Array) -> dict[str, Any]:
    """Those variables of `initialize(key)` that a `Random` draws. Nothing else is computed."""
    draws: Draws = {}
    context = contextvars.copy_context()
    context.run(_DRAWS.set, draws)
    context.run(jax.eval_shape, lambda: initialize(key))
    return traverse_util.unflatten_dict({path: draw() for path, draw in draws.items()})


@functools.partial(jax.jit, static_argnums=(1, 2))
def _unit_draw(key: jax.Array, distribution: Any, length: int) -> Any:
    return nn.initializers.variance_scaling(1.0, "fan_in", distribution)(key, (1, length))
