"""Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019) of one image with another."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from flaxcnn.config import AugmentConfig
from flaxcnn.data.augment.boxes import Box, Size
from flaxcnn.data.augment.draws import Draws
from flaxcnn.data.augment.geometry import size_of


class Mix(NamedTuple):
    """Mixup has an empty box, and CutMix keeps everything outside its box."""

    # The image's own share of each pixel outside the box.
    keep: jax.Array
    # Where the other image replaces it.
    box: Box


def sample_mix(draws: Draws, config: AugmentConfig, size: Size) -> Mix:
    cut = draws.chance(0.5 if config.mixup and config.cutmix else float(config.cutmix > 0))
    keep = jnp.where(cut, 1.0, draws.beta(config.mixup) if config.mixup else 1.0)
    area = jnp.where(cut, draws.beta(config.cutmix) if config.cutmix else 0.0, 0.0)
    # The box's centre may be anywhere, so part of it can fall outside the image.
    row, column = (draws.below(side) for side in size)
    up, across = ((jnp.sqrt(area) * side / 2).astype(jnp.int32) for side in size)
    return Mix(keep, Box(row - up, column - across, 2 * up, 2 * across))


def mix(image: jax.Array, other: jax.Array, how: Mix) -> tuple[jax.Array, jax.Array]:
    """The mixture, and the share of it that comes from `image`."""
    outside = ~how.box.mask(size_of(image))
    mixed = jnp.where(outside, other + how.keep * (image - other), other)
    return mixed, how.keep * outside.mean(dtype=jnp.float32)
