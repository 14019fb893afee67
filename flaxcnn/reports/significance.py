"""Whether two models' accuracies on the same examples differ by more than chance."""

import numpy as np
from scipy import special

LEVEL = 0.05


def mcnemar(only_first: int, only_second: int) -> float:
    """The exact two-sided p-value, from the counts of examples that only one model gets right."""
    tail = special.bdtr(min(only_first, only_second), only_first + only_second, 0.5)
    return min(1.0, 2 * float(tail))


def holm(p_values: list[float]) -> list[float]:
    """Adjust so that the chance of any false finding among all the tests stays at the level."""
    order = np.argsort(p_values)
    scaled = np.take(p_values, order) * np.arange(len(order), 0, -1)
    return np.minimum(np.maximum.accumulate(scaled), 1)[np.argsort(order)].tolist()
