"""Which forms of the operations are used. None changes a model's parameters or its meaning."""

import jax

FORMS = (
    "products",  # Dense convolutions as matrix products.
    "folded_sums",  # Per-channel sums that begin elementwise.
    "shifted_depthwise",  # Depthwise convolutions as shifted multiply-adds.
    "shifted_pool",  # Max-pooling whose gradient has no scatter.
    "fused_norm",  # BatchNorm and its activation with one hand-written gradient.
    "padded_channels",  # Colour channels padded to eight, for tensor cores.
)
Lowering = frozenset[str]

# The stock XLA operations: the reference for the others, and what ONNX export traces.
PLAIN: Lowering = frozenset()
CPU: Lowering = frozenset(FORMS) - {"padded_channels"}
ACCELERATOR: Lowering = frozenset({"shifted_pool", "fused_norm"})


def tuned_lowering() -> Lowering:
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR
