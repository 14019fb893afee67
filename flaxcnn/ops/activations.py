"""Activation functions, and their gradients for operations that fuse with them."""

from typing import Literal

import jax
import jax.numpy as jnp

Activation = Literal["relu", "relu6", "hard_gelu", None]


def activate(x: jax.Array, activation: Activation) -> jax.Array:
    if activation == "hard_gelu":
        # Within about 0.1 of GELU, and on a CPU hardly slower than ReLU.
        exact = x.astype(jnp.float32)
        return (exact * jnp.clip(exact * (1 / 3) + 0.5, 0, 1)).astype(x.dtype)
    return getattr(jax.nn, activation)(x) if activation else x


def pull_back(cotangent: jax.Array, x: jax.Array, activation: Activation) -> jax.Array:
    """The gradient of `activate` at `x`."""
    match activation:
        case "relu":
            return jnp.where(x > 0, cotangent, 0)
        case "relu6":
            return jnp.where((x > 0) & (x < 6), cotangent, 0)
        case "hard_gelu":
            return cotangent * jnp.where(x < -1.5, 0, jnp.where(x > 1.5, 1, x * (2 / 3) + 0.5))
    return cotangent
