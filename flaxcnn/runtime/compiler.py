"""XLA's options for each platform."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from flaxcnn.config import RuntimeConfig
from flaxcnn.host import core_count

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


def options(
    runtime: RuntimeConfig, devices: Sequence[Any], runs_once: bool = False
) -> dict[str, Any]:
    backend, wanted = jax.default_backend(), {}
    if backend == "cpu":
        wanted = _cpu_options(sum(each.process_index == jax.process_index() for each in devices))
    if backend == "gpu":
        wanted = _gpu_options(runtime)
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


def _gpu_options(runtime: RuntimeConfig) -> dict[str, Any]:
    wanted: dict[str, Any] = {}
    if runtime.deterministic:
        wanted["xla_gpu_deterministic_ops"] = True
    if runtime.cuda_graphs:
        option = "xla_gpu_enable_command_buffer"
        wanted[option] = ",".join(kind for kind in CAPTURED if is_known(option, kind))
        # Weight gradients and updates can then run beside the rest of the backward pass.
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
