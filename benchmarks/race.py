"""Time contenders in turn. Each has a process of its own, so that none disturbs another."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

from flaxcnn.studies.timing import Work, rate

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
    return rate(_work, seconds)


def race(
    contenders: Mapping[str, Callable[[], Work]], rounds: int, seconds: float
) -> dict[str, dict[str, Any]]:
    """Each one's median images per second, and its seconds from a new process to a first result."""
    results: dict[str, dict[str, Any]] = {}
    with ExitStack() as stack:
        ready = {}
        for name, make_work in contenders.items():
            process = stack.enter_context(
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            )
            try:
                results[name] = {"start_seconds": process.submit(_prepare, make_work).result()}
                process.submit(_rate, seconds).result()  # Lets the heap and the clocks settle.
                ready[name] = process
            except Exception as error:  # One that cannot run must not cost the others' results.
                results[name] = {"error": f"{type(error).__name__}: {error}"[:300]}
        laps = [
            {n: p.submit(_rate, seconds).result() for n, p in ready.items()} for _ in range(rounds)
        ]
    for name in ready:
        results[name]["images_per_second"] = statistics.median(lap[name] for lap in laps)
    return results
