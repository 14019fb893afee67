"""Classification scores from labels and predictions, equal to scikit-learn's."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def class_scores(
    labels: np.ndarray, predicted: np.ndarray, classes: Sequence[str]
) -> dict[str, Any]:
    """Per-class precision, recall, F1 and support, with their macro averages.

    A class with no held-out image is not evaluated: its scores are None, and it is left out of
    the averages. Predicting it still counts against the true class.
    """
    support, claimed, hits = (
        np.bincount(ids, minlength=len(classes))
        for ids in (labels, predicted, labels[labels == predicted])
    )
    evaluated = support > 0
    scores = {
        "precision": hits / np.maximum(claimed, 1),
        "recall": hits / np.maximum(support, 1),
        "f1": 2 * hits / np.maximum(support + claimed, 1),
    }
    return {
        "macro_f1": float(scores["f1"][evaluated].mean()),
        "balanced_accuracy": float(scores["recall"][evaluated].mean()),
        "per_class": {
            name: {
                key: float(values[i]) if evaluated[i] else None for key, values in scores.items()
            }
            | {"support": int(support[i])}
            for i, name in enumerate(classes)
        },
        "not_evaluated": [name for i, name in enumerate(classes) if not evaluated[i]],
    }
