"""Random rectangles, for resized crops, erasing and CutMix."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from flaxcnn.data.augment.draws import Draws

Size = tuple[int, int]


class Box(NamedTuple):
    """In whole pixels. It may overhang the image."""

    top: jax.Array
    left: jax.Array
    height: jax.Array
    width: jax.Array

    def mask(self, size: Size) -> jax.Array:
        """[height, width, 1], true inside the box."""
        rows = jnp.arange(size[0])[:, None, None] - self.top
        columns = jnp.arange(size[1])[:, None] - self.left
        return within(rows, columns, (self.height, self.width))


def within(rows: jax.Array, columns: jax.Array, size: tuple[int | jax.Array, ...]) -> jax.Array:
    return (rows >= 0) & (rows < size[0]) & (columns >= 0) & (columns < size[1])


def sample_box(draws: Draws, size: Size, areas: tuple[float, float], most_aspect: float) -> Box:
    """A box inside the frame. Its area and aspect ratio are relative to the frame's."""
    area = draws.uniform(*areas)
    # Drawing only among the shapes that fit takes the place of torchvision's retries.
    limit = jnp.minimum(math.log(most_aspect), -jnp.log(area))
    aspect = jnp.exp(draws.uniform(-limit, limit))
    height, width = (
        jnp.clip(jnp.round(side * jnp.sqrt(share)), 1, side).astype(jnp.int32)
        for side, share in zip(size, (area / aspect, area * aspect), strict=True)
    )
    return Box(draws.below(size[0] - height + 1), draws.below(size[1] - width + 1), height, width)
