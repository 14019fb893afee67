"""Pointing out held-out images that the weights train on."""

import numpy as np

from flaxcnn.console import say
from flaxcnn.data import sources
from flaxcnn.data.dataset import NO_DIGESTS, Dataset
from flaxcnn.data.listing import some_of
from flaxcnn.models.pretrained import Pretrained


def count_repeats(source: str, data: Dataset, start: Pretrained | None) -> int:
    """Warns of those that it finds, and of any that it cannot know of."""
    if start and not start.trained_on.is_complete:
        say(
            f"There is no full record of the images that {start.name} trained on. Any of them "
            "that is held out now will flatter the score.",
            "yellow",
        )
    is_own = np.isin(data.test.digests, data.train.digests)
    is_earlier = np.isin(data.test.digests, start.trained_on.digests if start else NO_DIGESTS)
    # A published set's few duplicates are part of the benchmark; a user's files can be fixed.
    is_repeat = is_earlier & ~is_own if sources.is_name(source) else is_earlier | is_own
    if rows := np.flatnonzero(is_repeat).tolist():
        whose = f" of this run or of {start.name}" if start and is_earlier.any() else ""
        names = f": {some_of(data.test.names[row] for row in rows)}" if data.test.names else ""
        say(
            f"Warning: the {data.held_out} repeats {len(rows):,} of the training images{whose}, "
            f"which flatters the score{names}.",
            "yellow",
        )
    return len(rows)
