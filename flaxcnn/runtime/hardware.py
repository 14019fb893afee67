"""What this machine's processors are, and what they can do."""

import platform
import shutil
from pathlib import Path
from typing import Any

import jax


def _cpu_info(field: str) -> str:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(field)), "")


def device_name(device: Any) -> str:
    if device.platform == "cpu":
        return _cpu_info("model name") or platform.machine()
    return device.device_kind


def cpu_has_bfloat16() -> bool:
    return "avx512_bf16" in _cpu_info("flags").split()


def has_bfloat16(device: Any) -> bool:
    if device.platform == "cpu":
        return cpu_has_bfloat16()
    # NVIDIA cards have it from compute capability 8.0. Other accelerators give no such number.
    major = getattr(device, "compute_capability", "").partition(".")[0]
    return not major.isdigit() or int(major) >= 8


def has_nvidia_card() -> bool:
    nodes = ("/dev/nvidiactl", "/dev/dxg")
    return shutil.which("nvidia-smi") is not None and any(Path(node).exists() for node in nodes)


def has_unused_gpu() -> bool:
    """Whether the machine has an NVIDIA card although JAX runs on the CPU."""
    return jax.default_backend() == "cpu" and has_nvidia_card()
