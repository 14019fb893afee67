"""Time contenders in turn. Each has a process of its own, so that none disturbs another."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from typing import Any

import psutil

from flaxcnn.studies.timing import Work, rate

MOST_TRIES = 4
_work: Work


def _prepare(make_work: Callable[[], Work]) -> float:
    global _work
    # The contenders share one card.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    started = time.perf_counter()
    _work = make_work()
    _work()
    return time.perf_counter() - started


def _rate(seconds: float) -> float:
    """A lap in which the heap still grew is run again: fresh pages are not the steady state."""
    for _ in range(MOST_TRIES):
        before = psutil.Process().memory_info().rss
        result = rate(_work, seconds)
        if psutil.Process().memory_info().rss < 1.02 * before:
            break
    return result


def race(
    contenders: Mapping[str, Callable[[], Work]], rounds: int, seconds: float, hurry: bool = False
) -> dict[str, dict[str, Any]]:
    """Each one's median images per second, and its seconds from a new process to a first result.

    In a `hurry` they all start at once, and so have no start times. That is only for a CPU: on a
    GPU each would disturb the timings by which the others pick their kernels.
    """
    results: dict[str, dict[str, Any]] = {}
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {n: stack.enter_context(ProcessPoolExecutor(1, spawn)) for n in contenders}
        starts, ready = {}, {}
        for name, process in processes.items():
            starts[name] = process.submit(_prepare, contenders[name])
            if not hurry:
                wait([starts[name]])
        wait(starts.values())
        for name, process in processes.items():
            try:
                start_seconds = starts[name].result()
                process.submit(_rate, seconds).result()  # Warms up.
                results[name] = {} if hurry else {"start_seconds": start_seconds}
                ready[name] = process
            except Exception as error:  # One that cannot run must not cost the others' results.
                results[name] = {"error": f"{type(error).__name__}: {error}"[:300]}
        laps = [
            {n: p.submit(_rate, seconds).result() for n, p in ready.items()} for _ in range(rounds)
        ]
    for name in ready:
        rates = [lap[name] for lap in laps]
        results[name] |= {"images_per_second": statistics.median(rates), "laps": rates}
    return results
