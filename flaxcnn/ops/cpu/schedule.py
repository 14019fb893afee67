"""Cutting work into tasks for the cores, and into chunks for the cache."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flaxcnn.ops.cpu.codegen.control import Index, divide, groups, loop, smaller
from flaxcnn.ops.cpu.codegen.target import Target
from flaxcnn.ops.cpu.codegen.vector import Span, spans
from flaxcnn.ops.cpu.codegen.view import CACHE_LINE, View

# Costs are counted in multiply-adds of a product. This one is for a value moved through memory.
MOVE_COST = 16
TASK_COST = 100_000
TASKS_PER_WORKER = 8
# Cores run at unlike speeds, so the others wait for about this much of one task.
WAITING_SHARE = 0.25
# Pixels of a line that are computed together, to share loads and sums.
NEIGHBOURS = 4


def share(part: Index, parts: int, count: int) -> tuple[Index, Index]:
    """The start and stop of one of several nearly equal parts."""
    return part * count // parts, (part + 1) * count // parts


def divide_product(
    target: Target, rows: int, panels: int, work: float, per_part: float, per_group: float
) -> tuple[int, int]:
    """The best counts of parts of the rows and groups of the panels. A task takes one of each.

    Every part repeats some cost, such as reading the weights, and so does every group.
    """

    def duration(counts: tuple[int, int]) -> float:
        parts, groups = counts
        of_rows, of_panels = math.ceil(rows / parts) / rows, math.ceil(panels / groups) / panels
        task = work * of_rows * of_panels + per_part * of_panels + per_group * of_rows + TASK_COST
        return task * (math.ceil(parts * groups / target.workers) + WAITING_SHARE)

    most = TASKS_PER_WORKER * target.workers
    choices = (
        (parts, groups)
        for parts in range(1, min(rows, most) + 1)
        for groups in range(1, min(panels, most // parts) + 1)
    )
    return min(choices, key=duration)


@dataclass(frozen=True)
class Chunks:
    """`total` rows in `count` chunks. All but the last are whole multiples of `unit` rows."""

    total: int
    count: int
    unit: int

    @property
    def largest(self) -> int:
        return min(self.total, math.ceil(self._units / self.count) * self.unit)

    @property
    def _units(self) -> int:
        return math.ceil(self.total / self.unit)

    def rows(self, chunk: Index) -> tuple[Index, Index]:
        """A chunk's first row and its count of rows, which may be zero."""
        start, stop = share(chunk, self.count, self._units)
        return start * self.unit, smaller(stop * self.unit, self.total) - start * self.unit


@dataclass(frozen=True)
class Bands:
    """Tasks that take whole images or, where images are few, bands of their lines."""

    images: int
    lines: int
    per_image: int
    tasks: int

    @classmethod
    def of(cls, target: Target, images: int, lines: int, values: int) -> "Bands":
        rounds = max(1, min(TASKS_PER_WORKER, values * MOVE_COST // (40 * TASK_COST)))
        wanted = target.workers * rounds if values * MOVE_COST > 4 * TASK_COST else 1
        per_image = min(lines, math.ceil(wanted / images))
        return cls(images, lines, per_image, min(wanted, images * per_image))

    def visit(self, task: Index) -> Iterator[tuple[Index, Index, Index, Index]]:
        """The image, the band's number in it, and the band's first and stop lines."""
        for number in loop(*share(task, self.tasks, self.images * self.per_image)):
            image, band = divide(number, self.per_image)
            yield image, band, *share(band, self.per_image, self.lines)

    def blocks(
        self, task: Index, width: int, channels: int
    ) -> Iterator[tuple[Index, list[Index], Span]]:
        """A loop over all of a task's values: the image, a few pixels and a vector's channels."""
        for image, _, first, stop in self.visit(task):
            for pixels, span in self.blocks_in(image, first, stop, width, channels):
                yield image, pixels, span

    def blocks_in(
        self, image: Index, first: Index, stop: Index, width: int, channels: int
    ) -> Iterator[tuple[list[Index], Span]]:
        for line in loop(first, stop):
            for left, count in groups(width, NEIGHBOURS):
                start = (image * self.lines + line) * width + left
                for span in spans(channels):
                    yield [start + number for number in range(count)], span


class Stretch(NamedTuple):
    """Number `piece` of `pieces` equal parts of each of some arrays."""

    arrays: Sequence[View]
    piece: Index
    pieces: int


class Prefetcher:
    """Fetches a stretch in `steps` calls, so that memory and arithmetic overlap."""

    def __init__(self, stretch: Stretch, steps: int) -> None:
        arrays, piece, pieces = stretch
        self._streams = []
        for array in {view.pointer: view for view in arrays}.values():
            size = array.bytes
            lines = math.ceil(size / pieces / steps / CACHE_LINE)
            self._streams.append((array, piece * size // pieces, lines))

    def step(self, number: Index) -> None:
        for array, start, lines in self._streams:
            here = start + number * (lines * CACHE_LINE)
            for first, count in groups(lines, 8):
                for line in range(count):
                    array.prefetch(here + (first + line) * CACHE_LINE)
