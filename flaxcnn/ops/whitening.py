"""Filters for whitened patches, at no cost per image.

A photo's patches vary far more in brightness than in edges or colour, so a first layer is slow to
learn those. Whitening evens that out (Jordan, arXiv:2404.00498).
"""

from functools import reduce

import jax
import numpy as np

# Changing either value below would change what saved weights mean.

# The correlation of a photo's neighbouring pixels, and of its colours. No data has to be measured.
CORRELATION = 0.9
# Added to every variance, so that the faintest patterns, mostly noise, are not blown up.
NOISE = 0.005


def on_whitened_patches(kernel: jax.Array) -> jax.Array:
    """The kernel that does to raw patches what this one does to whitened ones."""
    size, _, channels, features = kernel.shape
    filters = kernel.reshape(-1, features)
    # As a matrix product it would be rounded to TF32 on a GPU, and counted among each image's MACs.
    whitened = (filters * _whitening(size, channels)[..., None]).sum(axis=1)
    return whitened.reshape(kernel.shape)


def _whitening(size: int, channels: int) -> np.ndarray:
    places = np.arange(size)
    along_a_line = CORRELATION ** np.abs(places[:, None] - places)
    between_colours = np.where(np.eye(channels), 1, CORRELATION)
    covariance = reduce(np.kron, (along_a_line, along_a_line, between_colours))
    variances, patterns = np.linalg.eigh(covariance)
    return (patterns / np.sqrt(variances + NOISE) @ patterns.T).astype(np.float32)
