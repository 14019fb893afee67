"""NVIDIA cards that XLA can compile for without having one. Their programs cannot be run."""

import importlib.util
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import NamedSharding

from flaxcnn.config import RuntimeConfig
from flaxcnn.errors import UserError, suggest
from flaxcnn.runtime import compiler
from flaxcnn.runtime.devices import Devices, check_shared


class Card(NamedTuple):
    capability: tuple[int, int]
    memory_bytes: int
    bytes_per_second: float
    cores: int
    fpus_per_core: int
    threads_per_core: int
    gigahertz: float
    l2_mib: float
    shared_kib_per_core: int


# From XLA's own descriptions, which JAX does not expose.
CARDS = {
    "v100-16gb": Card((7, 0), 16_935_682_048, 898e9, 80, 64, 2048, 1.53, 6, 96),
    "a100-40gb": Card((8, 0), 42_298_834_944, 1555e9, 108, 64, 2048, 1.41, 40, 164),
    "a100-80gb": Card((8, 0), 85_100_068_864, 2039e9, 108, 64, 2048, 1.41, 40, 164),
    "rtx-a6000": Card((8, 6), 51_041_271_808, 768e9, 84, 128, 1536, 1.8, 6, 100),
    "h100": Card((9, 0), 84_942_979_072, 3352e9, 132, 128, 2048, 1.98, 50, 228),
    "h200": Card((9, 0), 151_397_597_184, 4800e9, 132, 128, 2048, 1.98, 50, 228),
    "b200": Card((10, 0), 191_502_876_672, 7672e9, 148, 128, 2048, 1.965, 126.5, 228),
}


@dataclass(frozen=True)
class AbsentCards(Devices):
    """What is placed on these becomes its shape, which is all that compiling needs."""

    @classmethod
    def named(
        cls, name: str, precision: str, runtime: RuntimeConfig, batch_size: int, passes: int
    ) -> "AbsentCards":
        """`runtime.devices` of them in one machine, or one."""
        if name not in CARDS:
            raise UserError(f"There is no card {name!r}. {suggest(name, CARDS)}")
        count = runtime.devices or 1
        check_shared(batch_size, count, passes)
        try:
            machine = topologies.get_topology_desc(
                name, "cuda", target_config=_description(name), topology=f"1x1x{count}"
            )
        except NotImplementedError:
            raise UserError(
                "Compiling for a card needs JAX's CUDA plugin, though no card. "
                "Install flaxcnn with the `cards` extra."
            ) from None
        if CARDS[name].capability < (7, 5) and not importlib.util.find_spec("jax_cuda12_plugin"):
            raise UserError(f"CUDA 13 has no {name}. Install the `cards` or the `cuda12` extra.")
        return cls.of(machine.devices, precision, runtime)

    def replicate(self, tree: Any) -> Any:
        return _shapes(tree, self.replicated)

    def share_out(self, local: Any, axis: int = 0) -> Any:
        return _shapes(local, self.by_example(axis))

    def share_pieces(self, pieces: Sequence[np.ndarray], axis: int = 0) -> Any:
        return self.share_out(np.concatenate(pieces, axis), axis)

    def compiler_options(self, runs_once: bool) -> dict[str, Any]:
        return super().compiler_options(runs_once) | compiler.known(compiler.NEVER_RUN)


@contextmanager
def uncached() -> Iterator[None]:
    """Keep these programs out of JAX's cache on disk, which can store them but not load them."""
    option = "jax_enable_compilation_cache"
    before = jax.config.values[option]
    jax.config.update(option, False)
    compilation_cache.reset_cache()
    try:
        yield
    finally:
        jax.config.update(option, before)
        compilation_cache.reset_cache()


def _shapes(tree: Any, sharding: NamedSharding) -> Any:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(np.shape(x), jax.numpy.result_type(x), sharding=sharding),
        tree,
    )


def _description(name: str) -> str:
    """XLA's GpuTargetConfigProto, as text."""
    card = CARDS[name]
    (major, minor), shared = card.capability, card.shared_kib_per_core * 1024
    return f"""
        platform_name: "CUDA"
        device_description_str: "{name}"
        dnn_version_info {{ major: 9 minor: 10 }}
        runtime_version {{ major: 12 minor: 8 }}
        gpu_device_info {{
            cuda_compute_capability {{
                major: {major}
                minor: {minor}
                feature_extension: {"ACCELERATED_FEATURES" if major >= 9 else "NONE"}
            }}
            device_memory_size: {card.memory_bytes}
            memory_bandwidth: {card.bytes_per_second:.0f}
            core_count: {card.cores}
            fpus_per_core: {card.fpus_per_core}
            threads_per_core_limit: {card.threads_per_core}
            clock_rate_ghz: {card.gigahertz}
            l2_cache_size: {card.l2_mib * 2**20:.0f}
            shared_memory_per_core: {shared}
            shared_memory_per_block_optin: {shared - 1024 * (major >= 8)}
            shared_memory_per_block: 49152
            threads_per_block_limit: 1024
            threads_per_warp: 32
            registers_per_core_limit: 65536
            registers_per_block_limit: 65536
            block_dim_limit_x: 2147483647
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
        }}
    """
