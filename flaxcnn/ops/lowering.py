"""Which implementation the operations use."""

from typing import Literal

import jax

# "plain" is the stock XLA operation: the reference for the others, and what ONNX export traces.
Lowering = Literal["plain", "cpu", "accelerator"]


def tuned_lowering() -> Lowering:
    return "cpu" if jax.default_backend() == "cpu" else "accelerator"
