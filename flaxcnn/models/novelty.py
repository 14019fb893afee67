"""Telling when an image is unlike those that a model trained on.

Training images' features vary mostly along a few directions. An image's novelty is the share of
its distance from their mean that those directions leave unexplained.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from flaxcnn import host

# The share of ordinary images that pass the threshold.
FALSE_ALARMS = 0.02
MOST_DIRECTIONS = 64
# What is stored must describe many images, and never one.
FEWEST_IMAGES, IMAGES_PER_DIRECTION, LARGEST_SHARE_OF_ONE = 20, 8, 0.1


@dataclass(frozen=True)
class Novelty:
    mean: np.ndarray
    # Orthonormal rows.
    directions: np.ndarray
    threshold: float = math.inf

    @classmethod
    def fit(cls, training: np.ndarray, ordinary: np.ndarray) -> "Novelty | None":
        """From features. Other `ordinary` images set the threshold. None if images are too few."""
        if len(training) < FEWEST_IMAGES or not len(ordinary):
            return None
        rows = _unit(training)
        mean = rows.mean(axis=0)
        rows -= mean
        count = min(MOST_DIRECTIONS, len(rows) // IMAGES_PER_DIRECTION, rows.shape[1] // 4)
        with host.one_blas_thread():
            variances, weights = (x[..., ::-1][..., :count] for x in np.linalg.eigh(rows @ rows.T))
        # A squared weight is one image's share of the variance along a direction.
        is_shared = (weights**2).max(axis=0) <= LARGEST_SHARE_OF_ONE
        novelty = cls(mean, _unit(weights[:, is_shared & (variances > 1e-5)].T @ rows))
        # A new image is as likely to have any rank among these as they are.
        scores = np.sort(novelty.scores(ordinary))
        rank = min(math.ceil((len(scores) + 1) * (1 - FALSE_ALARMS)), len(scores))
        return replace(novelty, threshold=float(scores[rank - 1]))

    def scores(self, features: np.ndarray) -> np.ndarray:
        offsets = _unit(features) - self.mean
        if not len(self.directions):
            return (offsets**2).sum(axis=1)
        # Not `@`: the threads of BLAS would go on spinning beside the model's.
        along = np.einsum("nf,df->nd", _unit(offsets), self.directions)
        return 1 - (along**2).sum(axis=1)

    def is_unfamiliar(self, features: np.ndarray) -> np.ndarray:
        return self.scores(features) > self.threshold


def _unit(rows: np.ndarray) -> np.ndarray:
    rows = rows.astype(np.float32)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
