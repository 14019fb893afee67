"""A job's compiled programs and its data on the devices."""

import functools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from flaxcnn.data import pipeline
from flaxcnn.data.dataset import Images, Split
from flaxcnn.inference.forward import Forward
from flaxcnn.inference.scoring import Evaluation
from flaxcnn.progress import counting
from flaxcnn.training.job import Job
from flaxcnn.training.state import Settings, TrainState
from flaxcnn.training.step import Batch, Step

# On an accelerator, a step of a small model takes less time than launching it.
USUAL_DISPATCH, DISPATCH_RANGE = 32, range(8, 257)


class Trainer:
    def __init__(self, job: Job, state: TrainState) -> None:
        self.job = job
        self.forward = Forward(job.spec, job.devices)
        self._settings = Settings.of(job)
        self.programs: dict[tuple[tuple[int, int], int], Any] = {}
        self._inputs: Images = job.dataset.train.images
        if job.caches_features:
            self._inputs = self._features(state, job.dataset.train)
            self._test_features = self._features(state, job.dataset.test)
        size = math.prod(self._inputs.shape) * (4 if job.caches_features else 1)
        self._resident = None
        if job.devices.fits(size, job.config.data.device_gb):
            inputs = self._inputs
            whole = inputs if isinstance(inputs, np.ndarray) else inputs[np.arange(inputs.shape[0])]
            self._resident = job.devices.replicate(whole)

    @property
    def steps_per_dispatch(self) -> int:
        if chosen := self.job.config.runtime.steps_per_dispatch:
            return chosen
        if self.job.devices.is_cpu or self._resident is None:
            return 1
        # A divisor of the epoch saves compiling a second program for its remainder.
        steps = self.job.order.steps_per_epoch
        divisors = [count for count in DISPATCH_RANGE if steps % count == 0]
        return min(divisors or [min(steps, USUAL_DISPATCH)], key=lambda n: abs(n - USUAL_DISPATCH))

    @contextmanager
    def blocks(self, start: int) -> Iterator[Iterator[tuple[range, Batch]]]:
        """The steps and the data of each dispatch, from step `start` to the end of the run."""
        job, order = self.job, self.job.order
        blocks = pipeline.Blocks(
            order.steps_per_epoch, start, job.config.train.epochs, self.steps_per_dispatch
        )
        rows = job.devices.local_rows(order.batch_size)
        streamed = self._inputs if self._resident is None else None
        batches = pipeline.TrainingBatches(order, blocks, rows, job.dataset.train.labels, streamed)
        with pipeline.read(batches, job.config.data.workers) as reader:
            yield (
                (blocks[i], job.devices.share_out(batch, axis=1)) for i, batch in enumerate(reader)
            )

    def compile(self, state: TrainState, steps: range, block: Batch) -> float:
        """Make sure that there is a program for such a block. Returns the seconds it took."""
        size = self._size_at(steps.start)
        if (size, len(steps)) in self.programs:
            return 0.0
        started = time.monotonic()
        jitted = self.job.devices.jit(Step(self.job, size).run_block, donate_argnums=0)
        program = jitted.lower(state, self._settings, self._resident, block).compile()
        self.job.devices.check_memory(program)
        self.programs[size, len(steps)] = program
        return time.monotonic() - started

    def advance(
        self, state: TrainState, steps: range, block: Batch
    ) -> tuple[TrainState, jax.Array]:
        """Dispatch a block. Returns at once, with the coming state and each step's loss."""
        program = self.programs[self._size_at(steps.start), len(steps)]
        return program(state, self._settings, self._resident, block)

    def evaluate(
        self, state: TrainState, split: Split, on_batch: Callable[[], None] = lambda: None
    ) -> Evaluation:
        """`on_batch` may raise, to end a long pass."""
        if self.job.caches_features:
            features = self._test_features if split is self.job.dataset.test else self._inputs
            logits = np.asarray(self._classify(state.head_on_host(), features))
        else:
            logits = self._collect("logits", state, split, lambda done: on_batch())
        return Evaluation(logits, split.labels, self.job.spec.classes)

    @functools.cached_property
    def _classify(self) -> Any:
        return jax.jit(functools.partial(self.job.model.apply, method="classify"))

    def _features(self, state: TrainState, split: Split) -> np.ndarray:
        with counting("Computing features", len(split)) as show:
            return self._collect("features", state, split, show)

    def _collect(
        self, output: str, state: TrainState, split: Split, on_batch: Callable[[int], None]
    ) -> np.ndarray:
        workers = self.job.config.data.workers
        return self.forward.collect(
            output, state.evaluated, split.images, workers=workers, on_batch=on_batch
        )

    def _size_at(self, step: int) -> tuple[int, int]:
        scales = self.job.config.train.resize_schedule or (1.0,)
        epoch, epochs = step // self.job.order.steps_per_epoch, self.job.config.train.epochs
        # Counted from the end, so that a run with fewer epochs than stages still has the last.
        scale = scales[-1 - (epochs - 1 - epoch) * len(scales) // epochs]
        height, width = (max(1, round(side * scale)) for side in self.job.spec.framing.size)
        return height, width
