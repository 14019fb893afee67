"""Process-wide settings, for training and commands. Importing flaxcnn and `load` apply none."""

import functools
from contextlib import suppress

import jax

from flaxcnn.runtime import hardware, program_cache
from flaxcnn.runtime.memory import keep_freed_memory, release_stranded_memory


def start_training(devices: int | None = None) -> None:
    """One CPU device uses all the cores. Asking for more `devices` splits the CPU into so many."""
    prepare_process()
    if devices and devices > 1 and jax.config.values["jax_num_cpu_devices"] < 1:
        with suppress(RuntimeError):  # The caller has used JAX already, which fixed its devices.
            jax.config.update("jax_num_cpu_devices", devices)


@functools.cache
def prepare_process() -> None:
    program_cache.enable()
    # Beside a GPU, the threads that compile and read images would only queue for the one arena.
    if not hardware.has_nvidia_card() or jax.config.values["jax_platforms"] == "cpu":
        keep_freed_memory()
        release_stranded_memory()
