"""What a step changes, and the settings that it takes as values."""

import functools
from typing import Any, NamedTuple

import flax
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from flaxcnn.metrics import Metrics
from flaxcnn.models.classifier import Variables, pixel_statistics
from flaxcnn.training.job import Job
from flaxcnn.training.optimizer import make_optimizer


@flax.struct.dataclass
class TrainState:
    # Also the position in the data.
    step: jax.Array
    variables: Variables
    optimizer: Any
    # The moving average of `variables`, if there is one.
    average: Variables | None
    # Of the current epoch so far.
    metrics: Metrics
    # Of the latest step.
    learning_rate: jax.Array

    @property
    def evaluated(self) -> Variables:
        """The variables that are scored and saved."""
        return self.average or self.variables

    def head_on_host(self) -> Variables:
        """Enough of `evaluated` to classify features, for one process to use alone."""
        params = {"head": self.evaluated["params"]["head"]}
        return jax.device_get({"params": params, "pixels": self.evaluated["pixels"]})


class Settings(NamedTuple):
    """Traced, so that runs which differ only in these share one compilation."""

    seed: Any
    learning_rate: Any
    weight_decay: Any
    dropout: Any
    # Per class, for unequal classes: added to the logits, and multiplying the loss.
    logit_offsets: Any
    class_weights: Any

    @classmethod
    def of(cls, job: Job) -> "Settings":
        config = job.config
        counts = np.maximum(job.class_counts(job.dataset.train.labels), 1)
        prior = counts / counts.sum()
        adjusted = prior ** (
            config.train.imbalance_strength * (config.train.imbalance == "logit_adjustment")
        )
        weights = prior ** -(
            config.train.imbalance_strength * (config.train.imbalance == "class_weights")
        )
        return job.devices.replicate(
            cls(
                seed=np.uint32(config.seed),
                learning_rate=np.float32(config.optimizer.learning_rate),
                weight_decay=np.float32(config.optimizer.weight_decay),
                dropout=np.float32(job.spec.options.dropout or 0),
                logit_offsets=np.log(adjusted).astype(np.float32),
                class_weights=(weights / (weights @ prior)).astype(np.float32),
            )
        )


def _state_around(job: Job, variables: Variables) -> TrainState:
    optimizer = make_optimizer(job.config.optimizer, 0.0, 0.0)
    return TrainState(
        step=jnp.zeros((), jnp.int32),
        variables=variables,
        optimizer=optimizer.init(job.trainable(variables["params"])),
        average=jax.tree.map(jnp.copy, variables) if job.config.train.ema else None,
        metrics=Metrics.empty(),
        learning_rate=jnp.zeros(()),
    )


def state_shapes(job: Job) -> TrainState:
    return jax.eval_shape(functools.partial(_state_around, job), job.costs.shapes)


def initial_state(job: Job) -> TrainState:
    def initialize(seed: jax.Array, given: Variables) -> TrainState:
        # What `given` replaces is never computed.
        random = job.model.initialize(jax.random.key(seed))
        merged = traverse_util.flatten_dict(
            random, keep_empty_nodes=True
        ) | traverse_util.flatten_dict(given)
        return _state_around(job, traverse_util.unflatten_dict(merged))

    given = job.pretrained | {"pixels": pixel_statistics(job.spec)}
    return job.devices.jit(initialize, runs_once=True)(
        *job.devices.replicate((np.uint32(job.config.seed), given))
    )
