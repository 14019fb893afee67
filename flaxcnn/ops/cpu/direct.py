"""Dense convolutions of any size and stride: gather a chunk of patches, and multiply it."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from flaxcnn.ops.cpu.codegen.control import (
    Condition,
    Index,
    choose,
    divide,
    groups,
    loop,
    when,
    within,
)
from flaxcnn.ops.cpu.codegen.kernel import Kernel, kernel
from flaxcnn.ops.cpu.codegen.target import Target
from flaxcnn.ops.cpu.codegen.vector import Span, Vector, lanes, spans, where, whole_vector
from flaxcnn.ops.cpu.codegen.view import View
from flaxcnn.ops.cpu.geometry import Axes, Phase, output_shape
from flaxcnn.ops.cpu.maps import Cotangent, Pending, Result
from flaxcnn.ops.cpu.product import Product
from flaxcnn.ops.cpu.schedule import MOVE_COST, Chunks, Prefetcher, Stretch, divide_product, share
from flaxcnn.ops.cpu.sinks import InputGradient, MakeOutput, Sink
from flaxcnn.ops.cpu.sources import Activated, OutputGradient, Source

# A chunk's patches and results should have about this many values, but not fewer or more rows.
CHUNK_VALUES, LEAST_ROWS, MOST_ROWS = 2**14, 96, 192
# Up to this many weights stay near the core while every tile of rows meets all of them.
NEAR_WEIGHTS = 2**15


@dataclass(frozen=True)
class Direct:
    target: Target
    dtype: Any
    axes: Axes

    def pack(self, weights: jax.Array) -> jax.Array:
        features = weights.shape[-1]
        return Product.of(self.target, self.dtype, features).pack(weights.reshape(-1, features))

    def forward(self, x: Pending, packed: jax.Array, features: int, output: MakeOutput) -> Result:
        shape = output_shape(self.axes, x.shape[0], features)
        product = Product.of(self.target, self.dtype, features)
        depth = self.axes[0].size * self.axes[1].size * x.shape[-1]
        plan = _Plan.of(self.target, math.prod(shape[:3]), depth, product, passes=1)
        with kernel("direct", self.target, plan.tasks) as k:
            patches = _Patches(Activated(k, x), self.axes[0].forward, self.axes[1].forward)
            sink = output(k, shape)
            convolution = _Convolution(k, plan, patches, packed, sink)
            for chunk in plan.chunks_of(k.task):
                convolution.run(
                    chunk, Stretch(patches.source.arrays + sink.arrays, chunk + 1, plan.chunks)
                )
        return sink.result()

    def backward(
        self, x: Pending, weights: jax.Array, cotangent: Cotangent, of_input: bool
    ) -> tuple[Pending | None, jax.Array]:
        """Each chunk gives both gradients, so that the maps come from memory only once."""
        features = weights.shape[-1]
        pixels, depth = math.prod(cotangent.raw.shape[:3]), weights.size // features
        product = Product.of(self.target, self.dtype, features)
        plan = _Plan.of(self.target, pixels, depth, product, passes=2)
        phases = list(itertools.product(*(axis.backward for axis in self.axes))) * of_input
        with kernel("direct_gradients", self.target, plan.tasks) as k:
            source, gradient = Activated(k, x), OutputGradient(k, cotangent)
            sink = InputGradient(k, x, source) if of_input else None
            patches = _Patches(source, self.axes[0].forward, self.axes[1].forward)
            of_weights = _WeightGradient(k, plan, patches, gradient)
            convolutions = [
                _Convolution(k, plan, _Patches(gradient, *pair), self._turn(weights, *pair), sink)
                for pair in phases
                if sink
            ]
            arrays = source.arrays + gradient.arrays + (sink.arrays if sink else [])
            for chunk in plan.chunks_of(k.task):
                # Each of the two gradients fetches half of the next chunk.
                halves = 2 if sink else 1
                of_weights.run(chunk, Stretch(arrays, (chunk + 1) * halves, plan.chunks * halves))
                for number, convolution in enumerate(convolutions):
                    ahead = Stretch([] if number else arrays, chunk * 2 + 3, plan.chunks * 2)
                    convolution.run(chunk, ahead)
        return sink.result() if sink else None, of_weights.result().reshape(weights.shape)

    def _turn(self, weights: jax.Array, down: Phase, across: Phase) -> jax.Array | None:
        """The weights that one phase of the input's gradient meets, if there are any."""
        taps = [weights[i, j].T for i in down.taps for j in across.taps]
        return self.pack(jnp.stack(taps)) if taps else None


@dataclass(frozen=True)
class _Plan:
    """A task takes a part of the chunks, and a group of the panels."""

    dtype: str
    parts: int
    groups: int
    chunks_per_part: int

    @classmethod
    def of(cls, target: Target, pixels: int, depth: int, product: Product, passes: int) -> "_Plan":
        weights, row_values = depth * product.columns, depth + product.columns
        parts, groups = divide_product(
            target,
            math.ceil(pixels / product.rows),
            product.panels,
            work=pixels * (passes * weights + MOVE_COST * row_values),
            # In the backward pass, each part also writes a gradient of all the weights.
            per_part=MOVE_COST * weights * (4 if passes > 1 else 1),
            per_group=MOVE_COST * pixels * (2 * row_values if passes > 1 else depth),
        )
        rows = min(max(CHUNK_VALUES // row_values, LEAST_ROWS), MOST_ROWS)
        return cls(product.dtype, parts, groups, math.ceil(pixels / parts / rows))

    @property
    def tasks(self) -> int:
        return self.parts * self.groups

    @property
    def chunks(self) -> int:
        return self.parts * self.chunks_per_part

    def chunks_of(self, task: Index) -> Iterator[Index]:
        first = task // self.groups * self.chunks_per_part
        return (first + number for number in loop(0, self.chunks_per_part))

    def panels_of(self, task: Index, product: Product) -> tuple[Index, Index]:
        return share(task % self.groups, self.groups, product.panels)


class _Patches:
    """A matrix with a row for each result of a phase, holding the source pixels that it meets."""

    def __init__(self, source: Source, down: Phase, across: Phase) -> None:
        self.source, self.down, self.across = source, down, across
        self.rows = source.images * down.count * across.count
        self.depth = len(down.offsets) * len(across.offsets) * source.channels
        # Whether a patch's line can be one run of memory, with nothing pending or padded.
        self._has_runs = source.is_raw and source.width >= len(across.offsets)
        self.is_pointwise = all(
            (phase.offsets, phase.stride, phase.count) == (range(1), 1, length)
            for phase, length in ((down, source.height), (across, source.width))
        )

    def gather(
        self, start: Index, count: Index, put: Callable[[Index, Index, Vector], None]
    ) -> None:
        """Call `put(row, column, vector)`. A later vector covers what an earlier one overhangs."""
        source, down, across = self.source, self.down, self.across
        for row in loop(0, count):
            if self.is_pointwise:
                for span in spans(source.channels):
                    put(row, span.start, source.reader(span)(start + row))
                continue
            image, y, x = divide(start + row, down.count, across.count)
            top, left = y * down.stride + down.offsets[0], x * across.stride + across.offsets[0]
            is_copied = self._copy_thin(image, top, left, functools.partial(put, row))
            for i in loop(0, choose(is_copied, 0, len(down.offsets))):
                self._gather_line(image, top + i, left, row, i, put)

    def _copy_thin(
        self, image: Index, top: Index, left: Index, put: Callable[[Index, Vector], None]
    ) -> Condition:
        """Copy an unpadded patch of few channels, such as colours. Gives whether it did."""
        source, lines, size = self.source, len(self.down.offsets), len(self.across.offsets)
        if not self._has_runs or source.channels >= lanes() or not self.depth:
            return False
        # All but the last line are read in whole vectors, which must end inside the image.
        fits = within(top, source.height - lines + 1) & within(left, source.width - size + 1)
        run, may_overhang = size * source.channels, source.width * source.channels >= lanes()
        with when(fits):
            for i, at in itertools.product(range(lines), range(0, run, lanes())):
                width = lanes() if may_overhang and i < lines - 1 else min(lanes(), run - at)
                line = source.raw.flat_from(source.pixel(image, top + i, left))
                put(i * run + at, line.load(Span(at, width)))
        return fits

    def _gather_line(
        self,
        image: Index,
        line: Index,
        left: Index,
        row: Index,
        i: Index,
        put: Callable[[Index, Index, Vector], None],
    ) -> None:
        source, size = self.source, len(self.across.offsets)
        run, first = size * source.channels, source.pixel(image, line, left)
        has_line = within(line, source.height)
        is_run = self._has_runs and has_line & within(left, source.width - size + 1)
        if self._has_runs:
            with when(is_run):
                for span in spans(run):
                    put(row, i * run + span.start, source.raw.flat_from(first).load(span))
        for j in loop(0, choose(is_run, 0, size)):
            inside = has_line & within(left + j, source.width)
            pixel = choose(inside, first + j, 0)
            for span in spans(source.channels):
                value = where(inside, source.reader(span)(pixel), 0)
                put(row, i * run + j * source.channels + span.start, value)


class _Convolution:
    """Multiplies chunks of patches by packed weights, into a sink."""

    def __init__(
        self, k: Kernel, plan: _Plan, patches: _Patches, packed: jax.Array | None, sink: Sink
    ) -> None:
        self.plan, self.patches, self.sink = plan, patches, sink
        self.product = product = Product.of(k.target, plan.dtype, sink.channels)
        self.panels = plan.panels_of(k.task, product)
        self.chunks = Chunks(patches.rows, plan.chunks, product.rows)
        self.weights = None if packed is None else k.input(packed).as_words()
        source = patches.source
        fills_words = source.raw.dtype == product.dtype and patches.depth % product.pairing == 0
        self.gathered = None
        if patches.depth and not (patches.is_pointwise and source.is_raw and fills_words):
            self.gathered = k.scratch(
                self.chunks.largest, _with_overhang(patches), dtype=product.dtype
            )

    def run(self, chunk: Index, to_prefetch: Stretch) -> None:
        product, patches, gathered = self.product, self.patches, self.gathered
        start, count = self.chunks.rows(chunk)
        if gathered:
            patches.gather(
                start, count, lambda row, at, value: gathered[row].store(whole_vector(at), value)
            )
        left = (gathered or patches.source.raw.starting_at(start)).as_words()
        tiles, panels = math.ceil(self.chunks.largest / product.rows), product.panels
        own_panels = math.ceil(panels / self.plan.groups)
        ahead = Prefetcher(to_prefetch, tiles * own_panels)
        if patches.depth * product.columns <= NEAR_WEIGHTS:
            for row, height in product.each_tile(count, patches.rows):
                for panel, columns in product.each_panel(*self.panels):
                    ahead.step(row // product.rows * own_panels + (panel - self.panels[0]))
                    self._tile(left.starting_at(row), start + row, height, panel, columns)
            return
        for panel, columns in product.each_panel(*self.panels):
            for row, height in product.each_tile(count, patches.rows):
                ahead.step((panel - self.panels[0]) * tiles + row // product.rows)
                self._tile(left.starting_at(row), start + row, height, panel, columns)

    def _tile(
        self, left: View, first: Index, height: int, panel: Index, columns: list[Span]
    ) -> None:
        product = self.product
        right = self.weights[panel] if self.weights else left
        tile = product.tile(left, right, product.steps(self.patches.depth), height, len(columns))
        pixels = [self._pixel(first + row) for row in range(height)]
        for vector, span in enumerate(columns):
            with self.sink.writer(span) as write:
                for pixel, vectors in zip(pixels, tile, strict=True):
                    write(pixel, vectors[vector])

    def _pixel(self, row: Index) -> Index:
        down, across = self.patches.down, self.patches.across
        if down.step == across.step == 1:
            return row
        image, y, x = divide(row, down.count, across.count)
        return self.sink.pixel(image, y * down.step + down.first, x * across.step + across.first)


class _WeightGradient:
    """Adds up the patches, transposed, times the output's gradient."""

    def __init__(self, k: Kernel, plan: _Plan, patches: _Patches, gradient: Source) -> None:
        self.kernel, self.plan, self.patches, self.gradient = k, plan, patches, gradient
        self.product = product = Product.of(k.target, plan.dtype, gradient.channels)
        self.panels = plan.panels_of(k.task, product)
        self.chunks = Chunks(patches.rows, plan.chunks, product.pairing)
        self.left = product.by_step(k, self.chunks.largest, _with_overhang(patches))
        self.right = product.by_step(k, product.panels, self.chunks.largest, product.width)
        self.total = k.output((plan.parts, patches.depth, gradient.channels))[k.task // plan.groups]

    def run(self, chunk: Index, to_prefetch: Stretch) -> None:
        product, depth = self.product, self.patches.depth
        start, count = self.chunks.rows(chunk)
        self.patches.gather(start, count, lambda *place: product.store_by_step(self.left, *place))
        for row in loop(0, count):
            for panel, columns in product.each_panel(*self.panels):
                for vector, span in enumerate(columns):
                    value = self.gradient.reader(span)(start + row)
                    product.store_by_step(self.right[panel], row, vector * lanes(), value)
        is_later = chunk % self.plan.chunks_per_part > 0
        own_panels = math.ceil(product.panels / self.plan.groups)
        tiles = math.ceil(depth / product.rows)
        ahead = Prefetcher(to_prefetch, tiles * own_panels)
        for first, height in groups(depth, product.rows):
            for panel, columns in product.each_panel(*self.panels):
                ahead.step(first // product.rows * own_panels + (panel - self.panels[0]))
                left = self.left.transposed().starting_at(first)
                totals = [self.total[first + row] for row in range(height)]
                for total, span in itertools.product(totals, columns[::2]):
                    total[span.start].prefetch(level=1)
                tile = product.tile(
                    left, self.right[panel], product.steps(count), height, len(columns)
                )
                for total, vectors in zip(totals, tile, strict=True):
                    for span, value in zip(columns, vectors, strict=True):
                        total.store(span, value + where(is_later, total.load(span), 0))

    def result(self) -> jax.Array:
        return self.kernel.total(self.total)


def _with_overhang(patches: _Patches) -> int:
    """The length of a gathered row, whose last vector may not be full."""
    is_whole = patches.source.channels % lanes() == 0
    return patches.depth if is_whole else (patches.depth // lanes() + 2) * lanes()
