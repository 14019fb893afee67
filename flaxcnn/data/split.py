"""Seeded, stratified choices of images.

An image's turn comes from a hash of the seed and its content. So a choice is the same on every
machine and NumPy version, and adding a few photos moves only a few others across a split.
"""

from collections import defaultdict

import numpy as np

from flaxcnn.data.dataset import NO_DIGESTS
from flaxcnn.data.listing import digest


def hold_out(
    labels: np.ndarray,
    digests: np.ndarray,
    fraction: float,
    seed: int,
    seen: np.ndarray = NO_DIGESTS,
) -> np.ndarray:
    """Mark about `fraction` of each class. Copies stay together, and every class still trains.

    No image whose digest is in `seen` is marked. Adding unmarked ones to it changes nothing, so a
    run's split can be made again from all that its weights have trained on.
    """
    copies = defaultdict(list)
    for row in _shuffle(digests, seed).tolist():
        copies[digests[row]].append(row)
    groups = list(copies.values())
    classes = labels.tolist()
    last_group = {classes[row]: number for number, rows in enumerate(groups) for row in rows}
    must_train = set(last_group.values())
    wanted = [max(1, round(fraction * count)) for count in np.bincount(labels).tolist()]
    is_seen, marked = np.isin(digests, seen), np.zeros(len(labels), bool)
    for number, rows in enumerate(groups):
        if number not in must_train and not is_seen[rows[0]] and wanted[classes[rows[0]]] > 0:
            marked[rows] = True
            for row in rows:
                wanted[classes[row]] -= 1
    return marked


def sample(labels: np.ndarray, digests: np.ndarray, count: int, seed: int) -> np.ndarray:
    """The rows of `count` images in the classes' proportions, starting with one of each class."""
    order = _shuffle(digests, seed)
    order = order[np.argsort(labels[order], kind="stable")]
    sorted_labels = labels[order]
    rank = np.arange(len(order)) - np.searchsorted(sorted_labels, sorted_labels)
    turn = np.where(rank == 0, 0, (rank + 0.5) / np.bincount(labels)[sorted_labels])
    return np.sort(order[np.argsort(turn, kind="stable")[:count]])


def _shuffle(digests: np.ndarray, seed: int) -> np.ndarray:
    keys = [digest(b"%d %d" % (seed, content)) for content in digests.tolist()]
    return np.argsort(np.array(keys, np.uint64), kind="stable")
