"""Process-wide settings. They are applied when work starts, never on import."""

import ctypes
import functools
import mmap
import os
import platform
import shutil
from pathlib import Path
from typing import Any

import jax
import psutil

from flaxcnn import files
from flaxcnn.config import RuntimeConfig

# Each CPU device repeats the optimizer's work and holds its own weights. Past this many, the
# remaining cores serve better as XLA's threads within an operation.
MOST_CPU_DEVICES = 8
COMPILATION_CACHE_BYTES = 4 * 2**30


@functools.cache
def start() -> bool:
    """Prepare the process, once. True if the CPU devices are cores that flaxcnn chose to use."""
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_dir("programs")))
        jax.config.update("jax_compilation_cache_max_size", COMPILATION_CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    # Before JAX starts its threads, each of which would otherwise take an arena of its own.
    keep_freed_memory()
    return _one_device_per_core()


def _one_device_per_core() -> bool:
    chosen_by_user = jax.config.jax_num_cpu_devices > 0 or (
        "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    )
    if chosen_by_user or jax.distributed.is_initialized():
        return False
    try:
        jax.config.update("jax_num_cpu_devices", min(core_count(), MOST_CPU_DEVICES))
    except RuntimeError:  # The caller has used JAX already, which fixed its devices.
        return False
    return True


def core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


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


# For programs that run once, and so take longer to optimise than to run.
QUICK_TO_COMPILE = {"xla_backend_optimization_level": 0}


def compiler_options(runtime: RuntimeConfig, devices: int) -> dict[str, Any]:
    wanted: dict[str, Any] = {}
    if jax.default_backend() == "cpu":
        wanted["xla_cpu_prefer_vector_width"] = 512
        # Keeps each value close to its use, and so in the cache.
        wanted["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
        # Before 0.12, the first would remove the barriers that `ops` steers fusion with. The second
        # splits loops among threads, which is a loss where every core is a device.
        passes = {
            "cse_barrier_expander": jax.__version_info__ < (0, 12),
            "cpu-parallel-task-assigner": devices >= core_count(),
        }
        if unwanted := [name for name, is_unwanted in passes.items() if is_unwanted]:
            wanted["xla_disable_hlo_passes"] = ",".join(unwanted)
    if jax.default_backend() == "gpu" and runtime.deterministic:
        wanted["xla_gpu_deterministic_ops"] = True
    if jax.default_backend() == "gpu" and runtime.cuda_graphs:
        option = "xla_gpu_enable_command_buffer"
        kinds = ("FUSION", "CUBLAS", "CUBLASLT", "CUDNN", "CUSTOM_CALL", "CONVOLUTION", "WHILE")
        wanted[option] = ",".join(kind for kind in kinds if is_known(option, kind))
    return {name: value for name, value in wanted.items() if is_known(name, value)}


@functools.cache
def is_known(option: str, value: Any) -> bool:
    """Whether this XLA accepts the setting. In XLA_FLAGS, an unknown one ends the process."""
    try:
        jax.jit(lambda: None, compiler_options={option: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _cpu_info(field: str) -> str:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(field)), "")


def device_name(device: Any) -> str:
    if device.platform == "cpu":
        return _cpu_info("model name") or platform.machine()
    return device.device_kind


def has_bfloat16(device: Any) -> bool:
    if device.platform == "cpu":
        return "avx512_bf16" in _cpu_info("flags").split()
    # NVIDIA cards have it from compute capability 8.0. Other accelerators give no such number.
    major = getattr(device, "compute_capability", "").partition(".")[0]
    return not major.isdigit() or int(major) >= 8


def has_unused_gpu() -> bool:
    """Whether the machine has an NVIDIA card although JAX runs on the CPU."""
    return (
        jax.default_backend() == "cpu"
        and shutil.which("nvidia-smi") is not None
        and any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg"))
    )
