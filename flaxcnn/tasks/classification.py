"""One class per image."""

from functools import partial
from typing import Any, ClassVar

import numpy as np

from flaxcnn.tasks.task import Array, Measure, Predictions, Task, mean_over


def within_top(k: int, logits: Array, labels: Array) -> Array:
    xp = logits.__array_namespace__()
    true = xp.take_along_axis(logits, labels[:, None], axis=1)
    # Ties go to the lower index, as in argmax. Counting needs no sort.
    earlier = xp.arange(logits.shape[1]) < labels[:, None]
    ahead = xp.where(earlier, logits >= true, logits > true).sum(axis=1)
    return ((ahead < k) & xp.isfinite(true[:, 0])).astype(np.float32)


class Classification(Task):
    name = "classification"
    measures: ClassVar = {
        "top1": Measure("top-1"),
        "top5": Measure("top-5"),
        "macro_f1": Measure("macro-F1", is_percent=False),
    }
    side_measure = "balanced_accuracy", Measure("balanced accuracy")
    right_means = "top-1"
    step_metrics: ClassVar = {f"top{k}": partial(within_top, k) for k in (1, 5)}

    @property
    def telling_measures(self) -> dict[str, Measure]:
        return {
            k: each for k, each in self.measures.items() if k != "top5" or len(self.classes) > 5
        }

    def targets(self, labels: Array) -> Array:
        return (labels[:, None] == np.arange(len(self.classes))).astype(np.float32)

    @staticmethod
    def loss(logits: Array, targets: Array) -> Array:
        import jax

        return -(targets * jax.nn.log_softmax(logits)).sum(axis=-1)

    @staticmethod
    def soft_targets(logits: Array) -> Array:
        import jax

        return jax.nn.softmax(logits)

    def counts(self, labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels, minlength=len(self.classes))

    def prior_logits(self, labels: np.ndarray) -> np.ndarray:
        counts = np.maximum(self.counts(labels), 1)
        return np.log(counts / counts.sum())

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        powers = np.exp((logits - logits.max(axis=-1, keepdims=True)) / self.temperature)
        return powers / powers.sum(axis=-1, keepdims=True)

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        return np.log(probabilities + 1e-30) * self.temperature

    def decide(self, logits: np.ndarray) -> np.ndarray:
        return logits.argmax(axis=1).astype(np.int32)

    def margins(self, logits: np.ndarray) -> np.ndarray:
        second, first = np.partition(logits, -2, axis=1)[:, -2:].T
        return first - second

    def names(self, label: np.ndarray) -> tuple[str, ...]:
        return (self.classes[int(label)],)

    def predictions(self, logits: np.ndarray, labels: np.ndarray) -> Predictions:
        confidence = self.probabilities(logits).max(axis=1)
        return {"labels": labels, "predicted": self.decide(logits), "confidence": confidence}

    def score_predictions(self, predictions: Predictions) -> dict[str, Any]:
        labels, predicted = self.confusions(predictions)
        support, claimed, hits = map(self.counts, (labels, predicted, labels[labels == predicted]))
        return {
            "top1": float(np.mean(labels == predicted)),
            "balanced_accuracy": mean_over(hits / np.maximum(support, 1), support > 0),
            **self.class_scores(support, claimed, hits),
        }

    def confusions(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        return predictions["labels"], predictions["predicted"]
