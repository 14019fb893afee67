"""Choose the size of the model's input."""

import contextlib
import math
import statistics

from flaxcnn.config import DataConfig
from flaxcnn.data.images import UnreadableImage, upright_shape
from flaxcnn.data.listing import Listing

# The median of this many headers is steady, and costs little on every start.
_HEADERS = 256
# The total stride of the ImageNet models.
_STRIDE = 32


def image_size(config: DataConfig, listing: Listing) -> tuple[int, int]:
    if isinstance(config.image_size, int):
        return config.image_size, config.image_size
    if config.image_size:
        return config.image_size
    if listing.shape:
        return listing.shape[:2]
    shapes = []
    keys = listing.keys[~listing.is_held_out]
    for key in keys[:: math.ceil(len(keys) / _HEADERS)]:
        # The scan that follows reports these.
        with contextlib.suppress(UnreadableImage):
            shapes.append(upright_shape(listing.originals.read(key)))
    if not shapes:
        return config.auto_size, config.auto_size
    height, width = (statistics.median_low(sides) for sides in zip(*shapes, strict=True))
    scale = config.auto_size / math.sqrt(height * width)
    if scale >= 1:
        return height, width
    step = min(_STRIDE, config.auto_size)
    height, width = (step * max(1, round(side * scale / step)) for side in (height, width))
    return height, width
