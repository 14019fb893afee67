"""What this process may use of its machine, within any container's or scheduler's limits."""

import math
import os
from contextlib import AbstractContextManager

import proclimits
import psutil
import threadpoolctl


def core_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, math.ceil(proclimits.get_cpu_limit() or cores or 1))


def one_blas_thread() -> AbstractContextManager:
    """Keep NumPy to one thread, for eigenvectors and small products.

    In such work its threads wait for each other very often, so one busy core stalls them all.
    """
    return threadpoolctl.threadpool_limits(1, "blas")


def memory_limit() -> int:
    """The bytes that this process could grow to."""
    free = psutil.virtual_memory().available
    if budget := proclimits.get_memory_budget():
        free = min(free, budget.available)
    return free + psutil.Process().memory_info().rss
