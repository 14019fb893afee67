"""From logits and labels to the figures of an evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxcnn.metrics import Metrics
from flaxcnn.scores import class_scores


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


@jax.jit
def _measure(logits: jax.Array, labels: jax.Array) -> Metrics:
    loss = -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1)
    return Metrics.single_from_model_output(logits=logits, labels=labels, loss=loss[:, 0])


@dataclass(frozen=True)
class Evaluation:
    logits: np.ndarray
    labels: np.ndarray
    classes: Sequence[str]

    def predictions(self) -> dict[str, np.ndarray]:
        return {
            "labels": self.labels,
            "predicted": self.logits.argmax(axis=1).astype(np.int32),
            "confidence": softmax(self.logits).max(axis=1),
        }

    def scores(self) -> dict[str, Any]:
        return {
            **_measure(self.logits, self.labels).means(),
            "examples": len(self.labels),
            "classes": list(self.classes),
            **class_scores(self.labels, self.logits.argmax(axis=1), self.classes),
        }
