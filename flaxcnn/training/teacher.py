"""Distillation: a trained model's answers on each augmented batch, as a second set of targets."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from flaxcnn.config import Config, DataConfig, TrainConfig
from flaxcnn.data.augment.color import LUMA
from flaxcnn.data.dataset import Dataset, Framing
from flaxcnn.data.listing import some_of
from flaxcnn.errors import UserError
from flaxcnn.inference.forward import Forward
from flaxcnn.models import storage
from flaxcnn.models.classifier import Variables
from flaxcnn.runs import provenance
from flaxcnn.runs.folder import Run, find_model
from flaxcnn.runtime.devices import Devices
from flaxcnn.tasks import Task
from flaxcnn.training.step import Batch, Loss


class Lesson(NamedTuple):
    """The arrays that `Teacher.teaching` reads."""

    variables: Variables
    weight: Any
    temperature: Any
    # For the loss on the labels.
    own: Any


@dataclass(frozen=True)
class Teacher:
    name: str
    folder: Path
    saved: storage.SavedModel

    @classmethod
    def named_in(cls, config: Config) -> "Teacher | None":
        if not (name := config.train.teacher):
            return None
        try:
            folder = find_model(name)
        except UserError as error:
            raise UserError(f"train.teacher: {error}") from None
        return cls(name, folder, storage.load_model(folder))

    @property
    def split_seed(self) -> int | None:
        return self.saved.split_seed

    @property
    def fingerprint(self) -> str:
        calibration = np.array([self.saved.task.temperature])
        return storage.fingerprint_weights(self.saved.variables | {"temperature": calibration})

    def require_suited(self, task: Task, dataset: Dataset) -> None:
        if (theirs := self.saved.task.name) != task.name:
            raise UserError(f"The teacher {self.name} has task={theirs}, and this run {task.name}.")
        if missing := [name for name in task.classes if name not in self.saved.spec.classes]:
            raise UserError(
                f"The teacher {self.name} does not know {some_of(map(repr, missing))}. "
                "Train it on this run's classes first."
            )
        wanted, given = self.saved.spec.framing, dataset.framing
        if wanted.channels != given.channels and {wanted.channels, given.channels} != {1, 3}:
            raise UserError(
                f"The teacher {self.name} takes {wanted.channels} channels, and these images "
                f"have {given.channels}."
            )
        if given.pixel_range and wanted.pixel_range and wanted.pixel_range != given.pixel_range:
            low, high = wanted.pixel_range
            raise UserError(
                f"The teacher {self.name} takes pixel values in another range. "
                f"Set data.pixel_range={low!r},{high!r}."
            )

    def refuse_leak(self, config: DataConfig, dataset: Dataset, split_seed: int) -> None:
        """A teacher passes on what it learned, so it must not have trained on scored images."""
        run, seen, test = Run.around(self.folder), provenance.seen_by(self), dataset.test
        advice = (
            "Give both runs the same images and the same data.split_seed, data.validation_fraction "
            "and data.folds, training the teacher again if need be."
        )
        if run.exists():
            # Copies within the data itself are not the teacher's doing, and get their own warning.
            leaks = np.isin(test.digests, np.setdiff1d(seen.digests, dataset.train.digests)).sum()
            theirs = run.record()["data"]
            # A published set's own few duplicates do not count as repeats.
            is_clean = theirs["test_fingerprint"] == test.fingerprint and theirs.get("repeats") == 0
            if leaks and not is_clean:
                raise UserError(
                    f"The teacher {self.name} trained on {leaks:,} of the {len(test):,} held-out "
                    f"images, so the score would be too high. {advice}"
                )
        elif not dataset.is_test_set and (
            self.split_seed not in (None, split_seed)
            or self.saved.split != storage.split_options(config)
        ):
            raise UserError(
                f"The teacher {self.name} has no record of the images that it trained on, and this "
                f"run splits them in another way, so the score could be too high. {advice}"
            )
        if not seen.is_complete:
            provenance.warn_of_no_record(self)

    def lesson(self, config: TrainConfig, own: Any) -> Lesson:
        weight, temperature = map(np.float32, (config.teacher_weight, config.teacher_temperature))
        return Lesson(self.saved.variables, weight, temperature, own)

    def teaching(self, loss: Loss, task: Task, devices: Devices) -> Loss:
        """`loss` mixed with the KL divergence from the teacher. The result reads a `Lesson`."""
        spec = self.saved.spec
        forward = Forward(spec, devices, stored_program=self.saved.program)
        columns = np.array([spec.classes.index(name) for name in task.classes])

        def distilling_loss(logits: jax.Array, batch: Batch, lesson: Lesson) -> jax.Array:
            answers = forward.outputs(lesson.variables, in_frame(batch.images, spec.framing)).logits
            answers = answers[:, columns] / (self.saved.task.temperature * lesson.temperature)
            targets = task.soft_targets(answers)
            entropy = task.loss(answers, targets)
            divergence = task.loss(logits / lesson.temperature, targets) - entropy
            # The square keeps the gradient about as large at any temperature.
            taught = lesson.temperature**2 * divergence
            return lesson.weight * taught + (1 - lesson.weight) * loss(logits, batch, lesson.own)

        return distilling_loss


def in_frame(images: jax.Array, framing: Framing) -> jax.Array:
    """As bytes of the size and the channels that a model takes."""
    if images.shape[-1] > framing.channels:
        images = (images @ jnp.array(LUMA))[..., None]
    shape = (len(images), *framing.size)
    images = jax.image.resize(images, (*shape, images.shape[-1]), framing.interpolation)
    pixels = jnp.clip(images, 0, 255).round().astype(jnp.uint8)
    return jnp.broadcast_to(pixels, (*shape, framing.channels))
