"""Find the images that are copies of one picture, from their thumbnails.

A copy may be re-encoded, resized, mirrored, brightened or slightly cropped. The coarse shading of
each image proposes a few neighbours, and `overlay` decides on each.
"""

import functools
from collections.abc import Iterator

import numpy as np

from flaxcnn import host
from flaxcnn.data import overlay, split
from flaxcnn.data.budget import in_threads
from flaxcnn.data.dataset import Images
from flaxcnn.data.images import THUMBNAIL_SHAPE

# Cosine waves per axis that describe an image's coarse shading.
_WAVES = 7
_SIDE = THUMBNAIL_SHAPE[0]
_ANGLES = np.pi * (np.arange(_SIDE) + 0.5) / _SIDE
# They fade towards the edges, which a crop changes most.
_COSINES = np.cos(np.arange(_WAVES)[:, None] * _ANGLES) * np.sin(_ANGLES)
# Lifts the finer waves, which photos have less of.
_EMPHASIS = np.sqrt(np.hypot(*np.mgrid[:_WAVES, :_WAVES])).clip(1).ravel()
# Mirroring changes the sign of the odd waves across.
_MIRROR = np.tile(np.resize(np.array([1, -1], np.float32), _WAVES), _WAVES)
# Each cell proposes this many neighbours of an image, if their descriptions have this cosine.
_PROPOSED, _LIKENESS = 8, 0.7
# How far the descriptions may differ once movement is allowed for: the nearest's, and the next's.
_DISTANCES = (0.3, 0.2)
# Images are compared within cells. There is one for this many, and each lies in its nearest few.
_IMAGES_PER_CELL, _CELLS_PER_IMAGE, _LARGEST_CELL = 128, 3, 1024
_AT_ONCE = 256


def find_groups(thumbnails: Images) -> np.ndarray:
    """A number for each image, which its copies share. The order of the images breaks ties."""
    with host.one_blas_thread():
        return _search(thumbnails)


def _search(thumbnails: Images) -> np.ndarray:
    count = thumbnails.shape[0]
    described = np.concatenate([_describe(thumbnails[rows]) for rows in _chunks(np.arange(count))])
    cells = list(_cells(described))
    groups, is_searching = np.arange(count), np.ones(count, bool)
    tried = np.zeros(0, np.int64)
    # A group that has grown looks again, now past its own members.
    while len(pairs := _neighbours(described, cells, groups, is_searching)):
        # Each pair as one number, whichever of the two proposed it.
        codes = (pairs[:, :2].min(axis=1) * count + pairs[:, :2].max(axis=1)) * 2 + pairs[:, 2]
        codes = np.setdiff1d(codes, tried)
        tried = np.concatenate([tried, codes])
        first, second = np.divmod(_copies_among(thumbnails, codes) // 2, count)
        groups = split.linked(count, groups[first], groups[second])[groups]
        is_searching = np.isin(groups, groups[first])
    return groups


def _chunks(items: np.ndarray, size: int = _AT_ONCE) -> Iterator[np.ndarray]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _describe(thumbnails: np.ndarray) -> np.ndarray:
    centred = thumbnails - thumbnails.mean(axis=(1, 2), keepdims=True)
    amounts = (_COSINES @ centred @ _COSINES.T).reshape(len(thumbnails), -1) * _EMPHASIS
    return (amounts / (np.linalg.norm(amounts, axis=1, keepdims=True) + 1)).astype(np.float32)


@functools.cache
def _movements() -> np.ndarray:
    """Times a description: how it changes as the image shifts or zooms along each axis."""
    moved = _COSINES, _COSINES * np.linspace(-1, 1, _SIDE)
    per_axis = [np.gradient(waves, axis=1) @ np.linalg.pinv(_COSINES) for waves in moved]
    same = np.eye(_WAVES)
    changes = [np.kron(*pair) for move in per_axis for pair in ((move, same), (same, move))]
    scaled = _EMPHASIS[:, None] * np.array(changes) / _EMPHASIS
    return np.concatenate(scaled).T.astype(np.float32)


def _distances(described: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Between the descriptions of each pair, less what a small movement explains."""
    first, second = described[pairs[:, 0]], described[pairs[:, 1]]
    second[pairs[:, 2] == 1] *= _MIRROR
    changes = ((first + second) / 2 @ _movements()).reshape(len(pairs), 4, -1)
    difference = (first - second)[..., None]
    damping = np.float32(1e-3) * np.eye(4, dtype=np.float32)
    movement = np.linalg.solve(changes @ changes.mT + damping, changes @ difference)
    return np.linalg.norm((difference - changes.mT @ movement)[..., 0], axis=1)


def _cells(described: np.ndarray) -> Iterator[np.ndarray]:
    """Overlapping sets of rows, such that alike images nearly always share one."""
    rows = np.flatnonzero(np.linalg.norm(described, axis=1) > _LIKENESS)
    if len(rows) <= _LARGEST_CELL:
        yield rows
        return
    centres = described[rows[::_IMAGES_PER_CELL]]
    even, odd = _MIRROR > 0, _MIRROR < 0
    even_centres, odd_centres = centres[:, even].T.copy(), centres[:, odd].T.copy()
    nearest = []
    for chunk in _chunks(described[rows]):
        likeness = np.abs(chunk[:, odd] @ odd_centres)
        likeness += chunk[:, even] @ even_centres
        nearest.append(_best(likeness, _CELLS_PER_IMAGE)[0])
    cell_of = np.concatenate(nearest).ravel()
    order = np.argsort(cell_of, kind="stable")
    starts = np.flatnonzero(np.diff(cell_of[order])) + 1
    for number, members in enumerate(np.split(rows[order // _CELLS_PER_IMAGE], starts)):
        # A crowded cell is cut along a direction of its own, so that its cost stays bounded.
        direction = described[rows[number], even] - described[members][:, even].mean(axis=0)
        members = members[np.argsort(described[members][:, even] @ direction, kind="stable")]
        yield from np.array_split(members, -(-len(members) // _LARGEST_CELL))


def _best(scores: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The columns of each row's highest scores, and those scores. Spoils `scores`."""
    rows, columns, values = np.arange(len(scores)), [], []
    for _ in range(count):
        columns.append(scores.argmax(axis=1))
        values.append(scores[rows, columns[-1]])
        scores[rows, columns[-1]] = -1
    return np.stack(columns, axis=1), np.stack(values, axis=1)


def _neighbours(
    described: np.ndarray, cells: list[np.ndarray], groups: np.ndarray, is_searching: np.ndarray
) -> np.ndarray:
    """Rows of (image, one of its nearest in another group, whether that is mirrored)."""

    def propose(cell: np.ndarray) -> np.ndarray:
        seekers = cell[is_searching[cell]]
        both_ways = np.concatenate([described[cell], described[cell] * _MIRROR])
        likeness = described[seekers] @ both_ways.T
        own_rows, own = np.divmod(np.flatnonzero(groups[seekers, None] == groups[cell]), len(cell))
        likeness[own_rows, own] = likeness[own_rows, own + len(cell)] = -1
        columns, values = _best(likeness, _PROPOSED)
        row, rank = np.nonzero(values >= _LIKENESS)
        is_mirrored, other = np.divmod(columns[row, rank], len(cell))
        return np.stack([seekers[row], cell[other], is_mirrored], axis=1)

    found = in_threads(propose, (cell for cell in cells if is_searching[cell].any()))
    # Several cells may propose the same pair.
    pairs = np.concatenate([np.zeros((0, 3), np.int64), *found])
    pairs = pairs[np.unique(pairs @ (2 * len(groups), 2, 1), return_index=True)[1]]
    if not len(pairs):
        return pairs
    measure = functools.partial(_distances, described)
    distance = np.concatenate(list(in_threads(measure, _chunks(pairs, 2048))))
    order = np.lexsort((distance, pairs[:, 0]))
    pairs, distance = pairs[order], distance[order]
    rank = np.arange(len(pairs)) - np.searchsorted(pairs[:, 0], pairs[:, 0])
    return pairs[distance <= np.array([*_DISTANCES, -1])[rank.clip(max=len(_DISTANCES))]]


def _copies_among(thumbnails: Images, codes: np.ndarray) -> np.ndarray:
    def confirmed(chunk: np.ndarray) -> np.ndarray:
        first, second = (thumbnails[rows] for rows in np.divmod(chunk // 2, thumbnails.shape[0]))
        second = np.where((chunk % 2 == 1)[:, None, None], second[..., ::-1], second)
        return chunk[overlay.are_copies(first, second)]

    return np.concatenate([codes[:0], *in_threads(confirmed, _chunks(codes))])
