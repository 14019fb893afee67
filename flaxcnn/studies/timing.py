"""Timing a piece of work."""

import statistics
import time
from collections.abc import Callable

# Does some work, waits for it, and returns how many units that was.
Work = Callable[[], int]


def rate(work: Work, seconds: float) -> float:
    """Units per second, from repeating `work` for at least that long."""
    units, started = 0, time.perf_counter()
    while not units or time.perf_counter() - started < seconds:
        units += work()
    return units / (time.perf_counter() - started)


def median_rate(work: Work, seconds: float) -> float:
    """Like `rate`, after a warm-up, with as many calls in every process of a cluster."""
    from flaxcnn.runtime.cluster import anywhere

    work()
    rates: list[float] = []
    started = time.perf_counter()
    while len(rates) < 3 or anywhere(time.perf_counter() - started < seconds):
        rates.append(rate(work, 0))
    return statistics.median(rates)
