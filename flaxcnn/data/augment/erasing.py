"""Random erasing (Zhong et al., 2020), with torchvision's ranges."""

import jax
import jax.numpy as jnp

from flaxcnn.data.augment.boxes import Box, Size, sample_box
from flaxcnn.data.augment.draws import Draws
from flaxcnn.data.augment.geometry import size_of

AREAS = (0.02, 0.33)
MOST_ASPECT = 3.3
# Recipes erase to zero after normalising, which is about mid-grey before.
FILL = 127.5


def sample_erasure(draws: Draws, size: Size, probability: float) -> Box:
    box = sample_box(draws, size, AREAS, MOST_ASPECT)
    return box._replace(height=box.height * draws.chance(probability))


def erase(image: jax.Array, box: Box) -> jax.Array:
    return jnp.where(box.mask(size_of(image)), FILL, image)
