"""Random parameters, all made from one array of uniform numbers.

Each call to `jax.random` adds a copy of the generator to the program, which is slow to compile.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

# Enough for every augmentation at once.
PER_IMAGE = 24
BETA_QUANTILES = 1024


class Draws:
    """Hands out the rows of an array of uniform numbers in [0, 1), each once."""

    def __init__(self, uniforms: jax.Array) -> None:
        self._unused: Iterator[jax.Array] = iter(uniforms)

    def uniform(self, low: ArrayLike = 0.0, high: ArrayLike = 1.0) -> jax.Array:
        return next(self._unused) * jnp.subtract(high, low) + low

    def chance(self, probability: float) -> jax.Array:
        return self.uniform() < probability

    def below(self, count: ArrayLike) -> jax.Array:
        """A whole number from 0 to `count` - 1."""
        return self.uniform(0, count).astype(jnp.int32)

    def beta(self, alpha: float) -> jax.Array:
        """Beta(alpha, alpha), from a table: `jax.random.beta` compiles a rejection loop."""
        from scipy.special import betaincinv

        quantiles = betaincinv(alpha, alpha, (np.arange(BETA_QUANTILES) + 0.5) / BETA_QUANTILES)
        return jnp.asarray(quantiles, jnp.float32)[self.below(BETA_QUANTILES)]
