"""The one compiled forward pass behind evaluation, prediction and cached features."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import numpy as np

from flaxcnn.data import pipeline
from flaxcnn.data.augment import center_crop
from flaxcnn.data.dataset import Images
from flaxcnn.models import portable
from flaxcnn.models.classifier import PACKED, Classifier, Variables
from flaxcnn.models.spec import ModelSpec
from flaxcnn.runtime.devices import Devices

Reader = Callable[[pipeline.EvaluationBatches], AbstractContextManager[Iterator[np.ndarray]]]


class Outputs(NamedTuple):
    logits: Any
    features: Any
    maps: Any
    # The features, or for a model that flattens its maps, their far shorter mean over positions.
    pooled: Any


def _outputs(model: Classifier, images: jax.Array) -> Outputs:
    maps = model.maps(images)
    features = model.pool(maps)
    pooled = maps.mean(axis=(1, 2), dtype=np.float32) if model.flattens else features
    return Outputs(model.classify(features), features, maps, pooled)


class Forward:
    """Batches are padded to one of a few sizes, so the model is seldom compiled again."""

    def __init__(
        self,
        spec: ModelSpec,
        devices: Devices,
        batch_size: int | None = None,
        stored_program: bytes | None = None,
    ) -> None:
        self.model = Classifier(spec, devices.dtype, devices.lowering)
        self.devices = devices
        self._stored_program = stored_program
        self.batch_size = batch_size or devices.inference_batch(spec.framing.size)
        # Features and maps are seldom read, so they stay where they were computed.
        shardings = Outputs(devices.replicated, *[devices.by_example()] * 3)
        self.program = devices.jit(self.outputs, out_shardings=shardings)
        self._pack = devices.jit(self.model.pack)

    def outputs(self, variables: Variables, images: jax.Array) -> Outputs:
        images = center_crop(images, self.model.spec.framing.size)
        if self._stored_program:
            logits = portable.run(self._stored_program, variables, images)
            return Outputs(logits, logits, logits, logits)
        return self.model.apply(variables, images, method=_outputs)

    def prepared(self, variables: Variables) -> Variables:
        """With the work done that is the same for every batch."""
        if self._stored_program or PACKED in variables or not self.devices.is_cpu:
            return variables
        return variables | self._pack(variables)

    def batch_size_for(self, count: int) -> int:
        """The largest that adds no more than a third in padding."""
        each = self.batch_size // self.devices.count
        while each > 1 and -count % (each * self.devices.count) > count / 3:
            each //= 2
        return each * self.devices.count

    def _batches(
        self, variables: Variables, images: Images, size: int, read: Reader, flip: bool
    ) -> Iterator[Outputs]:
        """The outputs of each padded batch. The device is already at work on the next."""
        rows = self.devices.local_rows(size)
        batches = pipeline.EvaluationBatches(images, size, rows)
        variables, earlier = self.prepared(variables), None
        with read(batches) as reader:
            for batch in reader:
                local = batch[:, :, ::-1] if flip else batch
                outputs = self.program(variables, self.devices.share_out(local))
                if earlier:
                    yield earlier
                earlier = outputs
        if earlier:
            yield earlier

    def collect(
        self, output: str, variables: Variables, images: Images, **options: Any
    ) -> np.ndarray:
        """One of the `Outputs`, with exactly one row per image."""
        return self.collect_several([output], variables, images, **options)[output]

    def collect_several(
        self,
        names: Sequence[str],
        variables: Variables,
        images: Images,
        *,
        batch_size: int | None = None,
        read: Reader = pipeline.read,
        flip: bool = False,
        on_batch: Callable[[int], None] = lambda done: None,
    ) -> dict[str, np.ndarray]:
        count, done, rows = images.shape[0], 0, dict.fromkeys(names, np.empty(0))
        size = batch_size or self.batch_size_for(count)
        for outputs in self._batches(variables, images, size, read, flip):
            for name in rows:
                part = self.devices.fetch(getattr(outputs, name))[: count - done]
                if not done:
                    rows[name] = np.empty((count, *part.shape[1:]), part.dtype)
                rows[name][done : done + len(part)] = part
            done = min(done + size, count)
            on_batch(done)
        return rows
