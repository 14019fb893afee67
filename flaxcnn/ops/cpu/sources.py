"""How kernels read feature maps."""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable

import jax

from flaxcnn.ops.activations import activate
from flaxcnn.ops.cpu.codegen.control import Index
from flaxcnn.ops.cpu.codegen.kernel import Kernel
from flaxcnn.ops.cpu.codegen.translate import translated
from flaxcnn.ops.cpu.codegen.vector import Span, Vector
from flaxcnn.ops.cpu.codegen.view import View
from flaxcnn.ops.cpu.maps import Cotangent, Pending, Pixels

Reader = Callable[[Index], Vector]


class Source(Pixels, ABC):
    def __init__(self, kernel: Kernel, images: jax.Array) -> None:
        super().__init__(images.shape)
        self.raw = kernel.input(images, (-1, self.channels))
        # The large arrays behind it, which are worth prefetching.
        self.arrays: list[View] = [self.raw]
        # Whether reading is a plain load.
        self.is_raw = True

    @abstractmethod
    def reader(self, span: Span) -> Reader:
        """A function from a pixel to these channels of it."""


class Affine:
    """A gain and an offset per channel. Either may be absent."""

    def __init__(self, kernel: Kernel, gain: jax.Array | None, offset: jax.Array | None) -> None:
        self.gain = None if gain is None else kernel.input(gain)
        self.offset = None if offset is None else kernel.input(offset)

    def __call__(self, span: Span) -> Callable[[Vector], Vector]:
        gain = self.gain.load(span) if self.gain else 1
        offset = self.offset.load(span) if self.offset else None
        return lambda raw: raw * gain + offset if offset else raw * gain


class Activated(Source):
    """Applies what is pending, apart from gates."""

    def __init__(self, kernel: Kernel, x: Pending) -> None:
        super().__init__(kernel, x.raw)
        self.is_raw, self.activation = x.is_raw, x.activation
        self.affine = Affine(kernel, x.gain, x.offset)

    def reader(self, span: Span) -> Reader:
        affine = self.affine(span)
        return lambda pixel: translated(
            activate, affine(self.raw[pixel].load(span)), activation=self.activation
        )


class OutputGradient(Source):
    """The whole gradient of a kernel's output: its own, and what reaches it through the sums."""

    def __init__(self, kernel: Kernel, cotangent: Cotangent) -> None:
        first, *others = cotangent.of_raw
        super().__init__(kernel, first)
        self._parts = [self.raw, *(kernel.input(x, (-1, self.channels)) for x in others)]
        self.arrays, self._of_sums = list(self._parts), None
        if cotangent.of_sums is not None:
            self._of_sums = kernel.input(cotangent.of_sums, (2, self.channels))
            self._output = kernel.input(cotangent.raw, (-1, self.channels))
            self.arrays.append(self._output)
        self.is_raw = len(self.arrays) == 1

    def reader(self, span: Span) -> Reader:
        def own(pixel: Index) -> Vector:
            return functools.reduce(operator.add, (part[pixel].load(span) for part in self._parts))

        if not self._of_sums:
            return own
        constant, slope = self._of_sums[0].load(span), self._of_sums[1].load(span) * 2
        return lambda pixel: own(pixel) + (self._output[pixel].load(span) * slope + constant)
