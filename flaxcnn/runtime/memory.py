"""The process's allocator, and how much memory it has used."""

import ctypes
import itertools
import mmap
import platform
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import psutil

from flaxcnn import host

# A process may hold a little more than it is known to need, within these shares of its limit.
SLACK, LEAST_SHARE, MOST_SHARE = 1.25, 0.5, 0.9
LOOKS_PER_SECOND = 20


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's buffers to the kernel and faulting them in again."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    trim_threshold, mmap_max, arena_max = -1, -4, -8  # From malloc.h.
    for parameter, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
        libc.mallopt(parameter, value)
    _ask_for_huge_pages(libc)


def _ask_for_huge_pages(libc: ctypes.CDLL) -> None:
    """Grow the heap by untouched pages, which cost nothing, and mark those."""
    size = ctypes.c_size_t(psutil.virtual_memory().total // 2)
    libc.malloc.restype = ctypes.c_void_p
    if address := libc.malloc(size):
        first_page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
        libc.madvise(first_page, size, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(address))


def release_stranded_memory() -> None:
    """Give back what glibc has kept, whenever the process holds over half of what it could have.

    A step's working memory is one block. When a small allocation lands at its edge, the next step's
    no longer fits there and goes to new memory. A run can so come to hold five or more blocks.
    They are kept while there is room, because a later step may use one without faulting it in.
    """
    if platform.libc_ver()[0] == "glibc":
        threading.Thread(target=_trim_when_short, name="flaxcnn-memory", daemon=True).start()


def _trim_when_short() -> None:
    """A process grows within a step, so the block in use is spared and the old one goes early."""
    libc, process = ctypes.CDLL(None), psutil.Process()
    needed = held = 0
    for look in itertools.count():
        time.sleep(1 / LOOKS_PER_SECOND)
        with suppress(OSError):  # Such as a moment with too many open files.
            before, held = held, process.memory_info().rss
            # The limit is slower to read, and falls only as other processes grow.
            if held <= before and look % LOOKS_PER_SECOND:
                continue
            limit = host.memory_limit()
            if held > min(max(SLACK * needed, LEAST_SHARE * limit), MOST_SHARE * limit):
                libc.malloc_trim(ctypes.c_size_t(0))
                _ask_for_huge_pages(libc)
                needed = max(needed, process.memory_info().rss)


def peak_bytes(device: Any) -> int:
    """An accelerator's most memory in use so far, or for a CPU the whole process's."""
    if statistics := device.memory_stats():
        return statistics["peak_bytes_in_use"]
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
