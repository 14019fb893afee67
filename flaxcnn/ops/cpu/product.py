"""The matrix product inside every dense convolution, one register tile at a time.

A step of the product takes one 32-bit word from each operand's depth: a float32, or a pair of
bfloat16. The right operand comes in panels as wide as a tile.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from flaxcnn.ops.cpu.codegen import bfloat16
from flaxcnn.ops.cpu.codegen.control import Index, groups, loop, smaller, when, within
from flaxcnn.ops.cpu.codegen.kernel import Kernel
from flaxcnn.ops.cpu.codegen.target import Target
from flaxcnn.ops.cpu.codegen.vector import Accumulator, Span, Vector, lanes, where, whole_vector
from flaxcnn.ops.cpu.codegen.view import CACHE_LINE, View


@dataclass(frozen=True)
class Product:
    columns: int
    lanes: int
    # The shape of a tile.
    rows: int
    vectors: int
    # The values of the depth in a word.
    pairing: int

    @classmethod
    def of(cls, target: Target, dtype: Any, columns: int) -> "Product":
        """Uses the tile whose last panel is fullest."""
        needed = math.ceil(columns / target.lanes)
        rows, vectors = min(target.tiles, key=lambda tile: -needed % tile[1])
        pairing = 2 if target.pairs and jnp.dtype(dtype) == jnp.bfloat16 else 1
        return cls(columns, target.lanes, rows, vectors, pairing)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def panels(self) -> int:
        return math.ceil(self.columns / self.width)

    @property
    def dtype(self) -> str:
        return "bfloat16" if self.pairing == 2 else "float32"

    def steps(self, depth: Any) -> Any:
        return (depth + self.pairing - 1) // self.pairing

    def in_panels(self, matrix: jax.Array) -> jax.Array:
        """A [depth, columns] matrix as [panels, depth, width], filled up with zeros."""
        padded = jnp.pad(matrix, ((0, 0), (0, -self.columns % self.width)))
        return padded.reshape(len(matrix), self.panels, self.width).swapaxes(0, 1)

    def pack(self, matrix: jax.Array) -> jax.Array:
        """A right operand. Where there are pairs, the two values of each lie side by side."""
        if self.pairing == 1:
            return self.in_panels(matrix)
        even = self.in_panels(jnp.pad(matrix, ((0, len(matrix) % 2), (0, 0))))
        pairs = even.astype(jnp.bfloat16).reshape(self.panels, -1, 2, self.width).swapaxes(2, 3)
        return pairs.reshape(self.panels, -1, 2 * self.width)

    def by_step(self, kernel: Kernel, *shape: int) -> View:
        """Scratch for an operand whose last two axes are the depth and the columns or rows."""
        return kernel.scratch(*shape[:-2], self.steps(shape[-2]), shape[-1])

    def word(self, values: Sequence[Vector]) -> Vector:
        """One step of the depth, from its one or two vectors."""
        return bfloat16.paired(*values) if self.pairing == 2 else values[0]

    def store_by_step(self, operand: View, depth: Index, start: Index, value: Vector) -> None:
        """Write a whole vector. The depth must be filled in rising order."""
        step, span = operand[depth // self.pairing], Span(start, self.lanes)
        if self.pairing == 2:
            alone = bfloat16.as_first(value)
            value = where(depth % 2 > 0, bfloat16.with_second(step.load(span), alone), alone)
        step.store(span, value)

    def each_panel(self, first: Index, stop: Index) -> Iterator[tuple[Index, list[Span]]]:
        """A loop over some panels, with the columns of each vector in the panel."""
        full, rest = divmod(self.columns, self.width)
        for panel in loop(first, smaller(stop, full) if rest else stop) if full else ():
            yield panel, self._spans(panel, self.width)
        if rest:
            with when(within(full - first, stop - first)):
                yield full, self._spans(full, rest)

    def each_tile(self, count: Index, total: int) -> Iterator[tuple[Index, int]]:
        """The first row and the height of each tile, in a chunk of a matrix with `total` rows."""
        whole = count // self.rows * self.rows
        for row in loop(0, whole, self.rows) if total >= self.rows else ():
            yield row, self.rows
        if total % self.rows:
            with when(count > whole):
                yield whole, total % self.rows

    def tile(
        self, left: View, right: View, steps: Index, rows: int, vectors: int, is_far: bool = False
    ) -> list[list[Vector]]:
        """Multiply words [rows, steps] by words [steps, width]. Gives the vectors of each row.

        `is_far` means that `left` outgrows the core's cache, so later tiles' rows are prefetched.
        """
        totals = [[Accumulator() for _ in range(vectors)] for _ in range(rows)]
        for step in loop(0, steps):
            factors = [right[step].load(Span(n * self.lanes, self.lanes)) for n in range(vectors)]
            if is_far:
                self._prefetch_rows(left, step)
            for row, row_totals in enumerate(totals):
                word = left[row].broadcast(step)
                for total, factor in zip(row_totals, factors, strict=True):
                    if self.pairing == 2:
                        total.set(bfloat16.add_products(total.get(), word, factor))
                    else:
                        total.add(word * factor)
        return [[total.get() for total in row_totals] for row_totals in totals]

    def _prefetch_rows(self, left: View, step: Index) -> None:
        between_rows, between_steps = left.strides
        if between_rows < between_steps:  # Transposed: later rows lie beside this step's.
            left[0, step].prefetch(2 * CACHE_LINE)
        else:
            left.prefetch(self.rows * (between_rows + step * between_steps))

    def _spans(self, panel: Index, width: int) -> list[Span]:
        starts = range(0, width, self.lanes)
        return [Span(panel * self.width + at, min(self.lanes, width - at)) for at in starts]


def each_vector(columns: list[Span]) -> Iterator[tuple[Index, Span]]:
    """A loop over a panel's vectors: the place of each in the panel, and its columns."""
    width = sum(span.width for span in columns)
    return ((at, Span(columns[0].start + at, count)) for at, count in groups(width, lanes()))


def store_tile(into: View, tile: list[list[Vector]]) -> None:
    for row, vectors in enumerate(tile):
        for number, value in enumerate(vectors):
            into[row].store(whole_vector(number * lanes()), value)
