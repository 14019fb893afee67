"""What this process may use of its machine."""

import os
from pathlib import Path

import psutil


def core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def memory_limit() -> int:
    """The bytes that this process could grow to, within its container's limit if it has one."""
    reachable = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else ""
    return min(reachable, int(text)) if text.isdigit() else reachable
