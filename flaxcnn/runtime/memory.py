"""The process's allocator, and how much memory it has used."""

import ctypes
import mmap
import platform
import sys
from typing import Any

import psutil


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's buffers to the kernel and faulting them in again."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    trim_threshold, mmap_max, arena_max = -1, -4, -8  # From malloc.h.
    for parameter, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
        libc.mallopt(parameter, value)
    # Grow the heap by untouched pages, which cost nothing, to ask for huge pages behind it.
    size = ctypes.c_size_t(psutil.virtual_memory().total // 2)
    libc.malloc.restype = ctypes.c_void_p
    if address := libc.malloc(size):
        first_page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
        libc.madvise(first_page, size, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(address))


def peak_bytes(device: Any) -> int:
    """An accelerator's most memory in use so far, or for a CPU the whole process's."""
    if statistics := device.memory_stats():
        return statistics["peak_bytes_in_use"]
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
