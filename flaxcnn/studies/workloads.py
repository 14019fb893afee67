"""A job's real programs as repeatable pieces of work. Each returns the images that it handled."""

import dataclasses
import itertools
import time

import jax

from flaxcnn.inference.forward import Forward
from flaxcnn.models.classifier import Variables
from flaxcnn.runtime.devices import Devices
from flaxcnn.studies.timing import Work
from flaxcnn.training.job import Job
from flaxcnn.training.state import initial_state
from flaxcnn.training.trainer import Trainer


class Workloads:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.state = initial_state(job)
        self.trainer = Trainer(job, self.state)
        self.compile_seconds = 0.0
        # On an accelerator, enough to hide the cost of launching work and of waiting for it.
        self._queued = 1 if job.devices.is_cpu else 8
        # The last epoch, which is at full size whatever the resize schedule.
        self._start = job.total_steps - job.order.steps_per_epoch

    def training(self) -> Work:
        """The bare step, augmentation included, on one block that is already on the devices."""
        with self.trainer.blocks(self._start) as blocks:
            steps, block = next(blocks)
        self.compile_seconds += self.trainer.compile(self.state, steps, block)

        def work() -> int:
            for _ in range(self._queued):
                self.state = self.trainer.advance(self.state, steps, block)[0]
            jax.block_until_ready(self.state)
            return self._queued * len(steps) * self.job.order.batch_size

        return work

    def input_wait_share(self, dispatches: int) -> float:
        """The share of time spent waiting for data, were the devices idle during every fetch."""
        waiting = working = 0.0
        with self.trainer.blocks(self._start) as blocks:
            mark = time.perf_counter()
            for number, (steps, block) in enumerate(itertools.islice(blocks, dispatches + 1)):
                jax.block_until_ready(block)
                # The first block also pays for starting the readers.
                waiting += time.perf_counter() - mark if number else 0.0
                self.trainer.compile(self.state, steps, block)
                mark = time.perf_counter()
                self.state = jax.block_until_ready(
                    self.trainer.advance(self.state, steps, block)[0]
                )
                working += time.perf_counter() - mark if number else 0.0
                mark = time.perf_counter()
        return waiting / (waiting + working) if working else 0.0

    def inference(self) -> Work:
        """As many images as a training batch has, on a CPU. Padding is not counted."""
        forward = self.trainer.forward
        count = self.job.order.batch_size
        if not self.job.devices.is_cpu:
            count = self._queued * forward.batch_size
        return self._forward_work(forward, self.state.evaluated, count)

    def latency(self) -> Work:
        """One image on one device."""
        devices = self.job.devices
        one = Devices.choose(devices.dtype.name, dataclasses.replace(devices.runtime, devices=1))
        variables = one.replicate(jax.device_get(self.state.evaluated))
        return self._forward_work(Forward(self.job.spec, one, batch_size=1), variables, 1)

    def _forward_work(self, forward: Forward, variables: Variables, count: int) -> Work:
        size = forward.batch_size_for(count)
        train, rows = self.job.dataset.train, forward.devices.local_rows(size)
        images = forward.devices.share_out(train.images[rows % len(train)])
        variables = jax.tree.map(jax.numpy.copy, variables)  # A training step would reuse them.
        variables = forward.prepared(variables)

        def work() -> int:
            jax.block_until_ready(
                [forward.program(variables, images) for _ in range(0, count, size)]
            )
            return count

        return work
