"""Running a frozen backbone once per image, so that the epochs train only the head."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from flaxcnn.config import Config
from flaxcnn.data import augment
from flaxcnn.data.dataset import Dataset, Images, Split
from flaxcnn.models.classifier import Classifier
from flaxcnn.progress import counting


def can_cache_features(config: Config, model: Classifier) -> bool:
    """Whether the backbone would give the same small vector for an image in every epoch."""
    framing = model.spec.framing
    is_random = augment.is_random(config.augment) or framing.stored_size != framing.size
    varies = is_random or config.train.resize_schedule
    needs_images = varies or config.train.teacher
    return config.model.frozen and not needs_images and not model.flattens


def with_features(dataset: Dataset, compute: Callable[..., np.ndarray]) -> Dataset:
    """The data set with features in place of images. `compute` takes images and `on_batch`."""

    def features(images: Images) -> np.ndarray:
        with counting("Computing features", images.shape[0]) as show:
            return compute(images, on_batch=show)

    splits = {name: part for name, part in vars(dataset).items() if isinstance(part, Split)}
    return replace(
        dataset,
        **{name: replace(part, images=features(part.images)) for name, part in splits.items()},  # type: ignore[arg-type]
    )
