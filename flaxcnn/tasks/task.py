"""The interface of a task.

`labels` are as a `Split` holds them, and `targets` are dense: one float per image and output.
Reports use tasks too, and must start quickly, so only the methods that need JAX import it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from flaxcnn.tasks import calibration

# A NumPy or a JAX array.
Array = Any
# The arrays of predictions.npz: at least "labels", "predicted" and "confidence".
Predictions = Mapping[str, np.ndarray]
# A decision is too close to call if the odds in its favour are less than 60 to 40.
CLOSE_LOG_ODDS = float(np.log(60 / 40))


class Measure(NamedTuple):
    title: str
    is_percent: bool = True


@dataclass(frozen=True)
class Task(ABC):
    """Any field after `classes` is fitted on validation images, and saved with the model."""

    classes: tuple[str, ...]
    # `probabilities` divides the logits by this.
    temperature: float = field(default=1.0, kw_only=True)

    name: ClassVar[str]
    # Whether labels are rows of 0 and 1, one column per class, or one class number per image.
    multilabel: ClassVar[bool] = False
    # Whether `fit` changes decisions, and so needs images other than those that are scored.
    needs_fit: ClassVar[bool] = False
    # Logged every epoch. The first ranks epochs and runs, and higher is better.
    measures: ClassVar[Mapping[str, Measure]]
    # One more, for final results.
    side_measure: ClassVar[tuple[str, Measure]]
    # The scores of each class, with their titles.
    class_measures: ClassVar[Mapping[str, str]] = {
        "precision": "Precision",
        "recall": "Recall",
        "f1": "F1",
    }
    # What a paired test counts as right, in words.
    right_means: ClassVar[str]
    # Functions of (logits, labels) with one value per image, which training steps average.
    step_metrics: ClassVar[Mapping[str, Callable[[Array, Array], Array]]] = {}

    @abstractmethod
    def targets(self, labels: Array) -> Array: ...

    @staticmethod
    @abstractmethod
    def loss(logits: Array, targets: Array) -> Array:
        """One value per image."""

    @staticmethod
    @abstractmethod
    def soft_targets(logits: Array) -> Array:
        """The targets for which these logits have the least `loss`."""

    @abstractmethod
    def counts(self, labels: np.ndarray) -> np.ndarray:
        """The number of images of each class."""

    @abstractmethod
    def prior_logits(self, labels: np.ndarray) -> np.ndarray:
        """The best logits for a model that cannot see the image."""

    @abstractmethod
    def probabilities(self, logits: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        """The inverse of `probabilities`."""

    @abstractmethod
    def decide(self, logits: np.ndarray) -> np.ndarray:
        """The predicted labels."""

    @abstractmethod
    def margins(self, logits: np.ndarray) -> np.ndarray:
        """How far each image's logits are from giving another decision."""

    @abstractmethod
    def names(self, label: np.ndarray) -> tuple[str, ...]:
        """The classes in one image's label."""

    @abstractmethod
    def predictions(self, logits: np.ndarray, labels: np.ndarray) -> Predictions: ...

    @abstractmethod
    def score_predictions(self, predictions: Predictions) -> dict[str, Any]:
        """The scores that need no logits, so that a report can give them from a run's files."""

    def forecasts(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities that the model stated, and whether each came true."""
        return predictions["confidence"], self.is_right(predictions)

    def initial_bias(self, labels: np.ndarray) -> np.ndarray | None:
        """For the output layer. None leaves it at zero."""
        return None

    def confusions(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray] | None:
        """True and predicted class numbers, if the task has a confusion matrix."""
        return None

    def fit(self, logits: np.ndarray, labels: np.ndarray) -> Self:
        """The task with its decision rule chosen on these validation images."""
        return self

    def calibrated(self, logits: np.ndarray, labels: np.ndarray) -> Self:
        """The task with the temperature that suits these validation images. No decision changes."""
        best = calibration.best_temperature(lambda t: self.losses(logits / t, labels).sum())
        return replace(self, temperature=best)

    def is_close_call(self, logits: np.ndarray) -> np.ndarray:
        return self.margins(logits) < CLOSE_LOG_ODDS * self.temperature

    @property
    def fitted(self) -> dict[str, Any]:
        """The fields that a saved model must hold."""
        unsaved = ["classes", "temperature"] if self.temperature == 1 else ["classes"]
        return {name: value for name, value in vars(self).items() if name not in unsaved}

    @property
    def telling_measures(self) -> Mapping[str, Measure]:
        """The `measures`, less any that is perfect for every model of these classes."""
        return self.measures

    @property
    def main_measure(self) -> str:
        return next(iter(self.measures))

    @property
    def main_title(self) -> str:
        return self.measures[self.main_measure].title

    def is_right(self, predictions: Predictions) -> np.ndarray:
        matches = predictions["labels"] == predictions["predicted"]
        return matches.reshape(len(matches), -1).all(axis=1)

    def losses(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        import jax

        return np.asarray(jax.jit(self.loss)(logits, self.targets(labels)), np.float64)

    def scores(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        values, predictions = (
            {"loss": self.losses(logits, labels)},
            self.predictions(logits, labels),
        )
        values |= {name: metric(logits, labels) for name, metric in self.step_metrics.items()}
        return {
            "task": self.name,
            **{name: float(np.asarray(each, np.float64).mean()) for name, each in values.items()},
            "examples": len(labels),
            "classes": list(self.classes),
            "calibration_error": calibration.calibration_error(*self.forecasts(predictions)),
            **self.score_predictions(predictions),
        }

    def class_scores(
        self, support: np.ndarray, claimed: np.ndarray, hits: np.ndarray, **more: np.ndarray
    ) -> dict[str, Any]:
        """Precision, recall and F1 from counts per class, equal to scikit-learn's.

        A class with no held-out image is not evaluated: its scores are None, and it is left out of
        the average.
        """
        evaluated = support > 0
        scores = {
            "precision": hits / np.maximum(claimed, 1),
            "recall": hits / np.maximum(support, 1),
            "f1": 2 * hits / np.maximum(support + claimed, 1),
            **more,
        }
        return {
            "macro_f1": mean_over(scores["f1"], evaluated),
            "per_class": {
                name: {
                    key: float(each[i]) if evaluated[i] else None for key, each in scores.items()
                }
                | {"support": int(support[i])}
                for i, name in enumerate(self.classes)
            },
            "not_evaluated": [name for i, name in enumerate(self.classes) if not evaluated[i]],
        }


def mean_over(values: np.ndarray, where: np.ndarray) -> float:
    return float(values[where].mean()) if where.any() else 0.0
