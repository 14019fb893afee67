"""Any number of labels per image, each with its own probability and threshold."""

from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, ClassVar, Self

import numpy as np

from flaxcnn.tasks.task import Array, Measure, Predictions, Task, mean_over

# A threshold chosen on fewer validation images than this follows their noise.
FEWEST_FOR_OWN_THRESHOLD = 10


@dataclass(frozen=True)
class Multilabel(Task):
    # The least probability at which each label is given. By default 0.5 for all.
    thresholds: tuple[float, ...] = ()

    name = "multilabel"
    multilabel = True
    needs_fit = True
    measures: ClassVar = {
        "map": Measure("mAP"),
        "micro_f1": Measure("micro-F1", is_percent=False),
        "macro_f1": Measure("macro-F1", is_percent=False),
    }
    side_measure = "exact_match", Measure("all labels right")
    class_measures: ClassVar = {
        **Task.class_measures,
        "average_precision": "AP",
        "threshold": "Threshold",
    }
    right_means = "getting all of an image's labels right"

    def __post_init__(self) -> None:
        object.__setattr__(self, "thresholds", tuple(self.thresholds or [0.5] * len(self.classes)))

    def keeping(self, is_kept: np.ndarray) -> Self:
        """The task of some of the labels."""
        classes, thresholds = compress(self.classes, is_kept), compress(self.thresholds, is_kept)
        return replace(self, classes=tuple(classes), thresholds=tuple(thresholds))

    def targets(self, labels: Array) -> Array:
        return labels.astype(np.float32)

    @staticmethod
    def loss(logits: Array, targets: Array) -> Array:
        """Summed over labels, so that learning rates carry over from classification."""
        import optax

        return optax.sigmoid_binary_cross_entropy(logits, targets).sum(axis=-1)

    @staticmethod
    def soft_targets(logits: Array) -> Array:
        import jax

        return jax.nn.sigmoid(logits)

    def counts(self, labels: np.ndarray) -> np.ndarray:
        return np.count_nonzero(labels, axis=0)

    def prior_logits(self, labels: np.ndarray) -> np.ndarray:
        return self.logits((self.counts(labels) + 0.5) / (len(labels) + 1))

    def initial_bias(self, labels: np.ndarray) -> np.ndarray:
        """Start at the labels' frequencies, or the first steps would only learn those."""
        return self.prior_logits(labels)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        # In float32, all large logits would tie at 1.
        return np.exp(-np.logaddexp(0, -logits.astype(np.float64) / self.temperature))

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        within = np.clip(probabilities, 1e-30, 1 - 1e-16)
        return (np.log(within) - np.log1p(-within)) * self.temperature

    def decide(self, logits: np.ndarray) -> np.ndarray:
        return (self.probabilities(logits) >= self.thresholds).astype(np.uint8)

    def margins(self, logits: np.ndarray) -> np.ndarray:
        return abs(logits - self._cuts).min(axis=1)

    def names(self, label: np.ndarray) -> tuple[str, ...]:
        return tuple(self.classes[index] for index in np.flatnonzero(label))

    def fit(self, logits: np.ndarray, labels: np.ndarray) -> Self:
        """Each label's best F1. Rare labels share the threshold with the best micro-F1."""
        probabilities = self.probabilities(logits)
        shared = _best_threshold(probabilities.ravel(), labels.ravel())
        thresholds = (
            _best_threshold(probabilities[:, index], labels[:, index])
            if count >= FEWEST_FOR_OWN_THRESHOLD
            else shared
            for index, count in enumerate(self.counts(labels))
        )
        return replace(self, thresholds=tuple(thresholds))

    def calibrated(self, logits: np.ndarray, labels: np.ndarray) -> Self:
        """The thresholds move with the probabilities."""
        task = super().calibrated(logits, labels)
        return replace(task, thresholds=tuple(task.probabilities(self._cuts).tolist()))

    def forecasts(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        return predictions["probabilities"].ravel(), predictions["labels"].ravel()

    def predictions(self, logits: np.ndarray, labels: np.ndarray) -> Predictions:
        probabilities, predicted = self.probabilities(logits), self.decide(logits)
        sureness, is_wrong = (
            np.where(predicted, probabilities, 1 - probabilities),
            predicted != labels,
        )
        # Of the surest wrong label or, where all are right, of the least sure one.
        confidence = np.where(
            is_wrong.any(axis=1), (sureness * is_wrong).max(axis=1), sureness.min(axis=1)
        )
        return {
            "labels": labels,
            "predicted": predicted,
            "confidence": confidence,
            "probabilities": probabilities,
            "thresholds": np.array(self.thresholds),
        }

    def score_predictions(self, predictions: Predictions) -> dict[str, Any]:
        labels, predicted = predictions["labels"], predictions["predicted"]
        support, claimed, hits = map(self.counts, (labels, predicted, labels & predicted))
        columns = zip(predictions["probabilities"].T, labels.T, strict=True)
        precisions = np.array([_average_precision(*column) for column in columns])
        return {
            "map": mean_over(precisions, support > 0),
            "micro_f1": float(2 * hits.sum() / max(support.sum() + claimed.sum(), 1)),
            "exact_match": float(self.is_right(predictions).mean()),
            **self.class_scores(
                support,
                claimed,
                hits,
                average_precision=precisions,
                threshold=predictions["thresholds"],
            ),
        }

    @property
    def _cuts(self) -> np.ndarray:
        """The thresholds as logits."""
        return self.logits(np.array(self.thresholds))


def _ranking(probabilities: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each distinct probability, falling, with the images and the hits at or above it."""
    order = np.argsort(-probabilities)
    ranked = probabilities[order]
    ends = np.flatnonzero(np.diff(ranked, append=-1))
    return ranked[ends], ends + 1, np.cumsum(labels[order], dtype=np.int64)[ends]


def _average_precision(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """As scikit-learn's, which takes a second to import and would be called in every epoch."""
    _, claimed, hits = _ranking(probabilities, labels)
    return float(np.diff(hits, prepend=0) @ (hits / claimed) / max(hits[-1], 1))


def _best_threshold(probabilities: np.ndarray, labels: np.ndarray) -> float:
    levels, claimed, hits = _ranking(probabilities, labels)
    if not hits[-1]:
        return 0.5
    best = np.argmax(hits / (claimed + hits[-1]))
    # Halfway to the next, so that rounding moves no image across.
    return float((levels[best] + np.append(levels, 0)[best + 1]) / 2)
