"""XLA's options for each platform."""

import functools
from typing import Any

import jax

from flaxcnn.config import RuntimeConfig

CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # Keeps each value close to its use, and so in the cache.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
# For programs that run once, and so take longer to optimise than to run.
QUICK_TO_COMPILE = {
    "cpu": {"xla_backend_optimization_level": 0},
    "gpu": {"xla_gpu_autotune_level": 0},
}
# For an absent card. Autotuning needs one, and better machine code changes no kernel or buffer.
NEVER_RUN = QUICK_TO_COMPILE["gpu"] | {
    "xla_backend_optimization_level": 0,
    "xla_gpu_disable_gpuasm_optimizations": True,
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


def options(platform: str, runtime: RuntimeConfig, runs_once: bool = False) -> dict[str, Any]:
    wanted = dict(CPU_OPTIONS) if platform == "cpu" else {}
    if platform == "gpu":
        wanted = _gpu_options(runtime)
    if runs_once:
        wanted |= QUICK_TO_COMPILE.get(platform, {})
    return known(wanted)


def known(wanted: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in wanted.items() if is_known(name, value)}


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
