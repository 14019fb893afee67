"""Depthwise convolutions of any size and stride."""

from dataclasses import dataclass
from typing import Any

import jax

from flaxcnn.ops.cpu.codegen.kernel import kernel
from flaxcnn.ops.cpu.codegen.target import Target
from flaxcnn.ops.cpu.codegen.vector import splat
from flaxcnn.ops.cpu.codegen.view import View
from flaxcnn.ops.cpu.geometry import Axes, output_shape
from flaxcnn.ops.cpu.maps import Cotangent, Pending, Result
from flaxcnn.ops.cpu.sinks import InputGradient, MakeOutput, Sink
from flaxcnn.ops.cpu.sources import Activated, OutputGradient
from flaxcnn.ops.cpu.stencil import Block, Stencil


@dataclass(frozen=True)
class Depthwise:
    target: Target
    dtype: Any
    axes: Axes

    def pack(self, weights: jax.Array) -> jax.Array:
        return weights[:, :, 0]

    def forward(self, x: Pending, packed: jax.Array, features: int, output: MakeOutput) -> Result:
        stencil = Stencil.forward(self.axes)
        bands = stencil.bands(self.target, x.shape)
        with kernel("depthwise", self.target, bands.tasks) as k:
            sink = output(k, output_shape(self.axes, x.shape[0], features))
            weights = k.input(packed)
            for block in stencil.slide(k, bands, [Activated(k, x)], sink):
                _convolve(block, weights, sink)
        return sink.result()

    def backward(
        self, x: Pending, weights: jax.Array, cotangent: Cotangent, of_input: bool
    ) -> tuple[Pending | None, jax.Array]:
        """An input pixel meets the same neighbours in both gradients, so one pass gives them."""
        stencil, packed = Stencil.backward(self.axes), self.pack(weights)
        bands = stencil.bands(self.target, x.shape)
        with kernel("depthwise_gradients", self.target, bands.tasks) as k:
            source, factors = Activated(k, x), k.input(packed)
            sink = InputGradient(k, x, source)
            total = k.output((bands.tasks, *packed.shape))[k.task]
            total.fill(0)
            for block in stencil.slide(k, bands, [OutputGradient(k, cotangent)], sink):
                _convolve(block, factors, sink)
                inputs = list(map(source.reader(block.span), block.pixels))
                for tap, reached in block.taps.items():
                    terms = (inputs[number] * read(0) for number, read in reached)
                    total[tap].store(block.span, sum(terms, total[tap].load(block.span)))
        return sink.result(), k.result(total).sum(axis=0).reshape(weights.shape)


def _convolve(block: Block, weights: View, sink: Sink) -> None:
    totals = [splat(-0.0)] * len(block.pixels)
    for tap, reached in block.taps.items():
        weight = weights[tap].load(block.span)
        for number, read in reached:
            totals[number] += read(0) * weight
    with sink.writer(block.span) as write:
        for pixel, total in zip(block.pixels, totals, strict=True):
            write(pixel, total)
