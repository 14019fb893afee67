"""Process-wide settings. They are applied when work starts, never on import."""

import functools
import os
import platform
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax

from flaxcnn import files
from flaxcnn.config import RuntimeConfig
from flaxcnn.host import core_count
from flaxcnn.runtime.memory import keep_freed_memory

# Each CPU device repeats the optimizer's work and holds its own weights. Past this many, the
# remaining cores serve better as XLA's threads within an operation.
MOST_CPU_DEVICES = 8
COMPILATION_CACHE_BYTES = 4 * 2**30


@functools.cache
def start() -> bool:
    """Prepare the process, once. True if the CPU devices are cores that flaxcnn chose to use."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_dir("programs")))
        jax.config.update("jax_compilation_cache_max_size", COMPILATION_CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    # Before JAX starts its threads, each of which would otherwise take an arena of its own. Beside
    # a GPU, the threads that compile and read images would only queue for the one arena.
    if not _has_nvidia_card() or jax.config.values["jax_platforms"] == "cpu":
        keep_freed_memory()
    # LLVM would unroll loops over 32 channels or fewer in place of vectorising them, which is up
    # to 20 times slower. XLA takes this option from the environment alone, and skips unknown keys.
    if "xla_backend_extra_options" not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = (
            f"{flags} --xla_backend_extra_options=xla_cpu_disable_loop_unrolling"
        )
    return _one_device_per_core()


def _one_device_per_core() -> bool:
    chosen_by_user = jax.config.values["jax_num_cpu_devices"] > 0 or (
        "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    )
    if chosen_by_user or jax.distributed.is_initialized():
        return False
    try:
        jax.config.update("jax_num_cpu_devices", min(core_count(), MOST_CPU_DEVICES))
    except RuntimeError:  # The caller has used JAX already, which fixed its devices.
        return False
    _let_devices_keep_their_cores()
    return True


def _let_devices_keep_their_cores() -> None:
    """Each product wakes XLA's helper threads, which would push a device off its core and cache.

    Under Linux's batch policy they keep their share of time, but do not preempt on waking.
    """
    jax.devices()  # Starts the threads.
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # A thread may have ended, and a sandbox may forbid the call.
            if sys.platform == "linux" and name.read_text().strip() == "tf_XLAEigen":
                os.sched_setscheduler(int(name.parent.name), os.SCHED_BATCH, os.sched_param(0))


# For programs that run once, and so take longer to optimise than to run.
QUICK_TO_COMPILE = {
    "cpu": {"xla_backend_optimization_level": 0},
    "gpu": {"xla_gpu_autotune_level": 0},
}
# XLA's own list, and convolutions.
CAPTURED = (
    "FUSION",
    "DYNAMIC_SLICE_FUSION",
    "CONDITIONAL",
    "CUBLAS",
    "CUBLASLT",
    "CUDNN",
    "CUSTOM_CALL",
    "CONVOLUTION",
)


@contextmanager
def prebuilt_random_kernel() -> Iterator[None]:
    """A GPU would otherwise compile a generator for each weight, which triples the wait."""
    option = "jax_threefry_gpu_kernel_lowering"
    before = jax.config.values[option]
    jax.config.update(option, True)
    try:
        yield
    finally:
        jax.config.update(option, before)


def compiler_options(
    runtime: RuntimeConfig, devices: Sequence[Any], runs_once: bool = False
) -> dict[str, Any]:
    backend, wanted = jax.default_backend(), {}
    if backend == "cpu":
        wanted = _cpu_options(sum(each.process_index == jax.process_index() for each in devices))
    if backend == "gpu":
        wanted = _gpu_options(runtime, len(devices))
    if runs_once:
        wanted |= QUICK_TO_COMPILE.get(backend, {})
    return {name: value for name, value in wanted.items() if is_known(name, value)}


def _cpu_options(local_devices: int) -> dict[str, Any]:
    wanted: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    # Keeps each value close to its use, and so in the cache.
    wanted["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    # Before 0.12, the first would remove the barriers that `ops` steers fusion with. The second
    # splits loops among threads, which is a loss where every core is a device.
    passes = {
        "cse_barrier_expander": jax.__version_info__ < (0, 12),
        "cpu-parallel-task-assigner": local_devices >= core_count(),
    }
    if unwanted := [name for name, is_unwanted in passes.items() if is_unwanted]:
        wanted["xla_disable_hlo_passes"] = ",".join(unwanted)
    return wanted


def _gpu_options(runtime: RuntimeConfig, devices: int) -> dict[str, Any]:
    wanted: dict[str, Any] = {"xla_gpu_experimental_enable_fusion_autotuner": False}
    if runtime.deterministic:
        wanted["xla_gpu_deterministic_ops"] = True
    # Graphs have not been tried beside collectives.
    if runtime.cuda_graphs or (runtime.cuda_graphs is None and devices == 1):
        option = "xla_gpu_enable_command_buffer"
        wanted[option] = ",".join(kind for kind in CAPTURED if is_known(option, kind))
        # Weight gradients and updates then run beside the rest of the backward pass.
        wanted["xla_gpu_command_buffer_scheduling_mode"] = "CONCURRENT"
    return wanted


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


def _has_nvidia_card() -> bool:
    nodes = ("/dev/nvidiactl", "/dev/dxg")
    return shutil.which("nvidia-smi") is not None and any(Path(node).exists() for node in nodes)


def has_unused_gpu() -> bool:
    """Whether the machine has an NVIDIA card although JAX runs on the CPU."""
    return jax.default_backend() == "cpu" and _has_nvidia_card()
