"""3x3 convolutions at stride 1, in a quarter of the multiplications for tiles of 4x4 pixels.

A chunk of tiles is transformed, multiplied point by point with one panel of transformed weights
after another, and transformed back, all within the cache.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax

from flaxcnn.ops.cpu.codegen.control import divide, groups, loop, when
from flaxcnn.ops.cpu.codegen.kernel import Kernel, kernel
from flaxcnn.ops.cpu.codegen.target import Target
from flaxcnn.ops.cpu.codegen.vector import Span, padded_to_vectors, where, whole_vector
from flaxcnn.ops.cpu.maps import Cotangent, Pending, Result
from flaxcnn.ops.cpu.product import Product, each_vector, store_tile
from flaxcnn.ops.cpu.schedule import MOVE_COST, Chunks, Prefetcher, Stretch, divide_product, share
from flaxcnn.ops.cpu.sinks import InputGradient, MakeOutput, Sink
from flaxcnn.ops.cpu.sources import Activated, OutputGradient, Source
from flaxcnn.ops.cpu.winograd_points import transforms
from flaxcnn.ops.cpu.winograd_tiles import TileReader, Tiles, from_points
from flaxcnn.ops.cpu.winograd_weights import WeightReader

# A task keeps its transformed weights up to this size, and takes few tiles at a time. With more
# weights it transforms them again for each chunk, which is then large enough to repay that.
KEPT_WEIGHT_BYTES, FEW_TILES, MANY_TILES = 3 * 2**20, 24, 132
GRADIENT_TILES = 64
# More transformed tiles than this outgrow a core's own cache, and every panel fetches them again.
NEAR_TILE_BYTES = 2 * 2**20


@dataclass(frozen=True)
class Winograd:
    target: Target
    dtype: Any
    # The side of an output tile: 2 or 4.
    tile: int

    @property
    def points(self) -> int:
        return (self.tile + 2) ** 2

    def pack(self, weights: jax.Array) -> jax.Array:
        return weights

    def forward(self, x: Pending, weights: jax.Array, features: int, output: MakeOutput) -> Result:
        parts, groups = self._divide(x.shape, features)
        with kernel("winograd", self.target, parts * groups) as k:
            sink = output(k, (*x.shape[:3], features))
            self._convolve(k, groups, Activated(k, x), weights, sink, turned=False)
        return sink.result()

    def backward(
        self, x: Pending, weights: jax.Array, cotangent: Cotangent, of_input: bool
    ) -> tuple[Pending | None, jax.Array]:
        of_weights = self._weight_gradient(x, cotangent)
        if not of_input:
            return None, of_weights
        parts, groups = self._divide(cotangent.raw.shape, x.shape[-1])
        with kernel("winograd_input_gradient", self.target, parts * groups) as k:
            sink = InputGradient(k, x)
            self._convolve(k, groups, OutputGradient(k, cotangent), weights, sink, turned=True)
        return sink.result(), of_weights

    def _divide(self, shape: tuple[int, ...], features: int) -> tuple[int, int]:
        product, inputs = Product.of(self.target, self.dtype, features), shape[-1]
        tiles = Tiles(self.tile, *shape[:3]).count
        return divide_product(
            self.target,
            math.ceil(tiles / product.rows),
            product.panels,
            work=self.points * tiles * features * (inputs + MOVE_COST),
            per_part=self.points * inputs * features * MOVE_COST,
            per_group=self.points * tiles * inputs * MOVE_COST * 2,
        )

    def _convolve(
        self,
        k: Kernel,
        group_count: int,
        source: Source,
        weights: jax.Array,
        sink: Sink,
        turned: bool,
    ) -> None:
        product, matrices = (
            Product.of(self.target, self.dtype, sink.channels),
            transforms(self.tile),
        )
        tiles = Tiles(self.tile, sink.images, sink.height, sink.width)
        inputs, parts, points = source.channels, k.tasks // group_count, self.points
        part, group = divide(k.task, group_count)
        first_panel, stop_panel = share(group, group_count, product.panels)
        own_panels, depth = math.ceil(product.panels / group_count), product.steps(inputs)
        keeps_weights = own_panels * points * depth * product.width * 4 <= KEPT_WEIGHT_BYTES
        per_part = math.ceil(tiles.count / parts / (FEW_TILES if keeps_weights else MANY_TILES))
        keeps_weights &= per_part > 1
        chunks = Chunks(tiles.count, parts * per_part, product.rows)
        row_tiles = math.ceil(chunks.largest / product.rows)

        left = k.scratch(points, chunks.largest, padded_to_vectors(inputs), dtype=product.dtype)
        right = k.scratch(own_panels if keeps_weights else 1, points, depth, product.width)
        results = k.scratch(points, chunks.largest, product.width)
        is_far = left.bytes > NEAR_TILE_BYTES
        of_inputs = TileReader(k, tiles, source, matrices.inputs)
        of_weights = WeightReader(k, weights, product, matrices.weights, turned)

        for number in loop(0, per_part):
            chunk = part * per_part + number
            start, count = chunks.rows(chunk)
            for row in loop(0, count):
                for point, span, (value,) in of_inputs.points(
                    start + row, start + count, source.spans
                ):
                    left[point, row].store(whole_vector(span.start), value)
            arrays = source.arrays + sink.arrays if per_part > 1 else []
            steps = own_panels * points * row_tiles
            ahead = Prefetcher(Stretch(arrays, chunk + tiles.lead(chunks), chunks.count), steps)
            for panel, columns in product.each_panel(first_panel, stop_panel):
                factors = right[panel - first_panel if keeps_weights else 0]
                with when(number < 1 if keeps_weights else True):
                    of_weights.transform(columns, factors)
                for point in loop(0, points):
                    for row, height in product.each_tile(count, tiles.count):
                        done = ((panel - first_panel) * points + point) * row_tiles
                        ahead.step(done + row // product.rows)
                        rows = left[point].starting_at(row).as_words()
                        tile = product.tile(
                            rows, factors[point], depth, height, len(columns), is_far
                        )
                        store_tile(results[point].starting_at(row), tile)
                for row in loop(0, count):
                    for at, span in each_vector(columns):
                        square = from_points(matrices.outputs, results, row, at)
                        tiles.write(start + row, square, span, sink)

    def _weight_gradient(self, x: Pending, cotangent: Cotangent) -> jax.Array:
        """Here the depth of each product runs over the tiles."""
        inputs, features = x.shape[-1], cotangent.raw.shape[-1]
        product, points = Product.of(self.target, self.dtype, features), self.points
        tiles, matrices = Tiles(self.tile, *x.shape[:3]), transforms(self.tile)
        parts, group_count = self._divide(x.shape, features)
        is_large = points * inputs * features * 4 > KEPT_WEIGHT_BYTES
        per_part = math.ceil(tiles.count / parts / (MANY_TILES if is_large else GRADIENT_TILES))
        chunks = Chunks(tiles.count, parts * per_part, product.pairing)
        own_panels = math.ceil(product.panels / group_count)
        row_tiles = math.ceil(inputs / product.rows)
        with kernel("winograd_weight_gradient", self.target, parts * group_count) as k:
            source, gradient = Activated(k, x), OutputGradient(k, cotangent)
            part, group = divide(k.task, group_count)
            first_panel, stop_panel = share(group, group_count, product.panels)
            total = k.output((parts, 3, 3, inputs, features))[part]
            left = product.by_step(k, points, chunks.largest, padded_to_vectors(inputs))
            right = product.by_step(k, own_panels, points, chunks.largest, product.width)
            results = k.scratch(points, inputs, product.width)
            is_far = left.bytes > NEAR_TILE_BYTES
            of_inputs = TileReader(k, tiles, source, matrices.inputs, product.pairing)
            of_outputs = TileReader(k, tiles, gradient, matrices.outputs, product.pairing)

            def own_spans() -> Iterator[Span]:
                for _, columns in product.each_panel(first_panel, stop_panel):
                    yield from (span for _, span in each_vector(columns))

            for number in loop(0, per_part):
                chunk = part * per_part + number
                start, count = chunks.rows(chunk)
                depth = product.steps(count)
                for step in loop(0, depth):
                    first, stop = start + step * product.pairing, start + count
                    for point, span, values in of_inputs.points(first, stop, source.spans):
                        left[point, step].store(whole_vector(span.start), product.word(values))
                    for point, span, values in of_outputs.points(first, stop, own_spans):
                        panel, at = divide(span.start, product.width)
                        word = product.word(values)
                        right[panel - first_panel, point, step].store(whole_vector(at), word)
                arrays = source.arrays + gradient.arrays if per_part > 1 else []
                steps = own_panels * points * row_tiles
                ahead = Prefetcher(Stretch(arrays, chunk + tiles.lead(chunks), chunks.count), steps)
                for panel, columns in product.each_panel(first_panel, stop_panel):
                    for point in loop(0, points):
                        for row, height in groups(inputs, product.rows):
                            done = ((panel - first_panel) * points + point) * row_tiles
                            ahead.step(done + row // product.rows)
                            rows = left[point].transposed().starting_at(row)
                            factors = right[panel - first_panel, point]
                            tile = product.tile(rows, factors, depth, height, len(columns), is_far)
                            store_tile(results[point].starting_at(row), tile)
                    for channel in loop(0, inputs):
                        for at, span in each_vector(columns):
                            taps = from_points(matrices.weights, results, channel, at)
                            for i, j in itertools.product(range(3), repeat=2):
                                earlier = where(number > 0, total[i, j, channel].load(span), 0)
                                total[i, j, channel].store(span, taps[i][j] + earlier)
        return k.total(total)
