"""Linear algebra in many small steps runs on one thread: a busy core would stall several."""

import numpy as np
import pytest
import threadpoolctl

from flaxcnn.data.images import THUMBNAIL_SHAPE
from flaxcnn.data.near_duplicates import find_groups
from flaxcnn.models.novelty import Novelty

BLAS = threadpoolctl.ThreadpoolController().select(user_api="blas")
RANDOM = np.random.default_rng(0)
FEATURES = RANDOM.normal(size=(40, 8))
COPIES = RANDOM.integers(0, 256, (4, *THUMBNAIL_SHAPE), np.uint8).repeat(2, axis=0)


def threads():
    return {library["num_threads"] for library in BLAS.info()}


@pytest.mark.skipif(not len(BLAS), reason="this BLAS has no setting for its threads")
@pytest.mark.parametrize(
    ("routine", "work"),
    [
        ("eigh", lambda: Novelty.fit(FEATURES, FEATURES)),
        ("solve", lambda: find_groups(COPIES)),
    ],
)
def test_one_thread_is_used_and_the_callers_count_is_restored(routine, work, monkeypatch):
    seen, real = set(), getattr(np.linalg, routine)
    monkeypatch.setattr(np.linalg, routine, lambda *given: seen.update(threads()) or real(*given))
    with BLAS.limit(limits=2):
        work()
        assert threads() == {2}
    assert seen == {1}
