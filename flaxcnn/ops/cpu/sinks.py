"""How kernels write feature maps, taking two sums per channel on the way."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax

from flaxcnn.ops.activations import Activation, activate, pull_back
from flaxcnn.ops.cpu.codegen.control import Index
from flaxcnn.ops.cpu.codegen.kernel import Kernel
from flaxcnn.ops.cpu.codegen.translate import translated
from flaxcnn.ops.cpu.codegen.vector import Accumulator, Span, Vector
from flaxcnn.ops.cpu.codegen.view import Shape
from flaxcnn.ops.cpu.maps import Pending, Pixels, Result
from flaxcnn.ops.cpu.sources import Activated, Affine, Source

Writer = Callable[[Index, Vector], None]
# Stores a pixel's vector, and gives the value to sum and the factor of the second sum.
Store = Callable[[Index, Vector], tuple[Vector, Vector]]


class Sink(Pixels, ABC):
    def __init__(self, kernel: Kernel, shape: Shape, dtype: Any, takes_sums: bool) -> None:
        super().__init__(shape)
        self._kernel = kernel
        self._stored = kernel.output(shape, dtype, (-1, self.channels))
        self.arrays = [self._stored]
        self._sums = None
        if takes_sums:
            # A row per task and not per thread, so that timing cannot change the rounding.
            self._sums = kernel.output((kernel.tasks, 2, self.channels))[kernel.task]
            self._sums.fill(0)

    @contextmanager
    def writer(self, span: Span) -> Iterator[Writer]:
        """A function that writes these channels of a pixel."""
        store, totals = self._store(span), (Accumulator(-0.0), Accumulator(-0.0))

        def write(pixel: Index, value: Vector) -> None:
            term, factor = store(pixel, value)
            totals[0].add(term)
            totals[1].add(term * factor)

        yield write
        if self._sums:
            for row, total in enumerate(totals):
                self._sums[row].add(span, total.get())

    @abstractmethod
    def _store(self, span: Span) -> Store: ...

    def _results(self) -> tuple[jax.Array, Any]:
        sums = self._kernel.result(self._sums).sum(axis=0) if self._sums else None
        return self._kernel.result(self._stored), sums


class Output(Sink):
    """Stores values as they are, and sums them and their squares."""

    def _store(self, span: Span) -> Store:
        def store(pixel: Index, value: Vector) -> tuple[Vector, Vector]:
            self._stored[pixel].store(span, value)
            return value, value

        return store

    def result(self) -> Result:
        raw, sums = self._results()
        return raw, None if sums is None else sums[None]


# Makes the output of a forward kernel, given its shape.
MakeOutput = Callable[[Kernel, Shape], Output]


class Finished(Output):
    """Stores `after(before(affine(value)) + addends)`."""

    def __init__(
        self,
        kernel: Kernel,
        shape: Shape,
        dtype: Any,
        affine: Affine,
        before: Activation,
        addends: Sequence[Source],
        after: Activation,
    ) -> None:
        super().__init__(kernel, shape, dtype, takes_sums=False)
        self._affine, self._before, self._addends, self._after = affine, before, addends, after
        self.arrays += [array for addend in addends for array in addend.arrays]

    def _store(self, span: Span) -> Store:
        affine, readers = self._affine(span), [addend.reader(span) for addend in self._addends]
        store = super()._store(span)

        def finish(pixel: Index, value: Vector) -> tuple[Vector, Vector]:
            own = translated(activate, affine(value), activation=self._before)
            total = sum((read(pixel) for read in readers), own)
            return store(pixel, translated(activate, total, activation=self._after))

        return finish


class InputGradient(Sink):
    """Takes the gradient of an activated map back to its raw values, gain and offset."""

    def __init__(self, kernel: Kernel, x: Pending, source: Activated | None = None) -> None:
        super().__init__(kernel, x.shape, x.raw.dtype, x.gain is not None or x.offset is not None)
        self._x, self._source = x, source or Activated(kernel, x)
        if x.gain is not None or x.activation:
            self.arrays += self._source.arrays

    def _store(self, span: Span) -> Store:
        source, gains = self._source, self._source.affine.gain
        affine, gain = source.affine(span), gains.load(span) if gains else 1

        def store(pixel: Index, value: Vector) -> tuple[Vector, Vector]:
            raw = source.raw[pixel].load(span)
            inner = translated(pull_back, value, affine(raw), activation=source.activation)
            self._stored[pixel].store(span, inner * gain)
            return inner, raw if gains else inner

        return store

    def result(self) -> Pending:
        raw, sums = self._results()
        gain = None if self._x.gain is None else sums[1]
        offset = None if self._x.offset is None else sums[0]
        return dataclasses.replace(self._x, raw=raw, gain=gain, offset=offset)
