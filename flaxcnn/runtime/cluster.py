"""Several processes in one run: joining them, and deciding things together."""

import os
import signal
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from flaxcnn.errors import UserError
from flaxcnn.runtime.devices import Devices

PROCESS_COUNTS = ("JAX_NUM_PROCESSES", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def join() -> None:
    """Connect to the other processes, if a launcher started this one as one of several."""
    count = next((int(os.environ[name]) for name in PROCESS_COUNTS if name in os.environ), 1)
    if count == 1 or jax.distributed.is_initialized():
        return
    on_sigterm = signal.getsignal(signal.SIGTERM)
    if "JAX_NUM_PROCESSES" not in os.environ:
        jax.distributed.initialize()
    elif {"JAX_COORDINATOR_ADDRESS", "JAX_PROCESS_ID"} <= os.environ.keys():
        jax.distributed.initialize(
            num_processes=count,
            process_id=int(os.environ["JAX_PROCESS_ID"]),
            cluster_detection_method="deactivate",
        )
    else:
        raise UserError("JAX_NUM_PROCESSES needs JAX_COORDINATOR_ADDRESS and JAX_PROCESS_ID too.")
    # JAX has installed a handler that would swallow the signal until the training loop's is set.
    signal.signal(signal.SIGTERM, on_sigterm)


def is_leader() -> bool:
    """Whether this is the process that writes logs, reports and the model."""
    return jax.process_index() == 0


def anywhere(flag: bool) -> bool:
    """Whether `flag` is set in any process. Waits for all of them."""
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.array(flag)).any())


@contextmanager
def failing_together() -> Iterator[None]:
    """If one process cannot go on, stop the others too, which would wait for it for ever."""
    try:
        yield
    except Exception:
        anywhere(True)
        raise
    if anywhere(False):
        raise UserError("Another process could not start this run; its output says why.")


def require_same(value: object, complaint: str) -> None:
    if jax.process_count() > 1:
        own = np.uint32(zlib.crc32(ascii(value).encode()))
        if (multihost_utils.process_allgather(own) != own).any():
            raise UserError(complaint)


class Ballot:
    """Like `anywhere`, for a loop that must not wait: each call answers the one before it."""

    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._count = devices.jit(lambda votes: jnp.max(votes, axis=0))
        self._pending: jax.Array | None = None

    def vote(self, *flags: bool) -> list[bool]:
        if jax.process_count() == 1:
            return list(flags)
        votes = np.tile(np.array(flags, np.int32), (len(self._devices.mesh.local_devices), 1))
        earlier, self._pending = self._pending, self._count(self._devices.share_out(votes))
        return [False] * len(flags) if earlier is None else np.asarray(earlier, bool).tolist()
