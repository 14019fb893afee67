"""Feature maps between kernels, and their gradients.

A convolution stores its raw output, with the sums that BatchNorm needs. Bias, BatchNorm and the
activation stay pending, and the next kernel applies them as it reads. So they take no pass over
memory, and JAX differentiates BatchNorm as arithmetic on per-channel vectors.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import flax
import jax

from flaxcnn.ops.activations import Activation
from flaxcnn.ops.cpu.codegen.control import Index
from flaxcnn.ops.cpu.codegen.vector import Span, spans

# A kernel's output, and its sums if it takes them.
Result = tuple[jax.Array, jax.Array | None]


@flax.struct.dataclass
class Pending:
    """Stands for `activation(raw * gain + offset) * gates`. A part that is None is left out."""

    # NHWC.
    raw: jax.Array
    # Per channel, in float32.
    gain: jax.Array | None = None
    offset: jax.Array | None = None
    activation: Activation = flax.struct.field(pytree_node=False, default=None)
    # Per image and channel. Only `Join` reads a map that has them.
    gates: jax.Array | None = None
    # Of `raw` and of its square, per channel. The first axis has a row per device.
    sums: jax.Array | None = None
    # Copies of `raw` that no kernel has read yet. They share its memory but not its gradient, so
    # a map with two readers gets two gradients, which the kernel that made it adds as it reads.
    unread: list[jax.Array] | None = None
    # Runs the convolution that makes this map, if that is waiting: see deferred.py. Until then,
    # `raw` has only a shape and a dtype.
    write: Callable[..., "Pending"] | None = flax.struct.field(pytree_node=False, default=None)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.raw.shape

    @property
    def is_affine(self) -> bool:
        return self.activation is None and self.gates is None

    @property
    def is_raw(self) -> bool:
        return self.is_affine and self.gain is None and self.offset is None and not self.write


class Cotangent(NamedTuple):
    """The gradients of a kernel's output and, if they were used, of its sums."""

    # To be added up.
    of_raw: tuple[jax.Array, ...]
    of_sums: jax.Array | None
    raw: jax.Array


class Pixels:
    """The sides of a batch of maps, whose pixels are numbered through the whole batch."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.images, self.height, self.width, self.channels = shape

    def pixel(self, image: Index, line: Index, column: Index) -> Index:
        return (image * self.height + line) * self.width + column

    def spans(self) -> Iterator[Span]:
        return spans(self.channels)
