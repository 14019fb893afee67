"""Which classes are taken for which. Sparse, so that the cost follows the examples."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

MOST_CLASSES = 100


class Cell(NamedTuple):
    label: int
    predicted: int
    images: int
    # Of the true class's images.
    share: float


@dataclass(frozen=True)
class Matrix:
    # The row and column of each class that is shown.
    places: dict[int, int]
    cells: list[Cell]


def cells(labels: np.ndarray, predicted: np.ndarray) -> list[Cell]:
    """The non-zero entries of the confusion matrix, largest first."""
    pairs, images = np.unique(np.stack([labels, predicted]), axis=1, return_counts=True)
    shares = images / np.bincount(labels)[pairs[0]]
    found = map(Cell, *pairs.tolist(), images.tolist(), shares.tolist())
    return sorted(found, key=lambda cell: (-cell.images, -cell.share))


def errors(found: list[Cell]) -> list[Cell]:
    return [cell for cell in found if cell.label != cell.predicted]


def matrix(found: list[Cell], class_count: int) -> Matrix:
    """Every class, or when they would not be legible, those of the most confused pairs."""
    shown = list(range(class_count))
    if class_count > MOST_CLASSES:
        confused = [index for cell in errors(found) for index in (cell.label, cell.predicted)]
        shown = list(dict.fromkeys(confused + shown))[:MOST_CLASSES]
    places = {index: place for place, index in enumerate(shown)}
    return Matrix(places, [c for c in found if c.label in places and c.predicted in places])
