"""The training step. One definition serves one device or many hosts."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from flaxcnn.data.augment import Augmented, augment
from flaxcnn.metrics import Metrics
from flaxcnn.models.classifier import Variables
from flaxcnn.models.registry import BUILT_IN
from flaxcnn.ops.lowering import CPU
from flaxcnn.training.job import Job
from flaxcnn.training.optimizer import make_optimizer, schedule
from flaxcnn.training.state import Settings, TrainState

Batch = tuple[jax.Array, jax.Array]


def step_keys(seed: jax.Array, step: jax.Array | int) -> jax.Array:
    """The keys for augmentation and for dropout."""
    # The leading fold keeps these apart from the keys that initialise the weights.
    return jax.random.split(jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), 1), step))


@dataclass(frozen=True)
class Step:
    job: Job
    # The size that this stage of the run trains at.
    size: tuple[int, int]

    def _scan(self, function: Callable[[Any, Any], Any], carry: Any, parts: Any) -> tuple[Any, Any]:
        """`lax.scan`, written out where a loop is not needed or would be slow.

        In any loop on a CPU, even one that JAX unrolls, the gradient of a stock convolution is
        some 40 times slower.
        """
        length = len(jax.tree.leaves(parts)[0])
        is_tuned = self.job.spec.options.name in BUILT_IN and self.job.devices.lowering >= CPU
        if length > 1 and (is_tuned or not self.job.devices.is_cpu):
            return lax.scan(function, carry, parts)
        outputs = []
        for index in range(length):
            carry, output = function(carry, jax.tree.map(operator.itemgetter(index), parts))
            outputs.append(output)
        return carry, jax.tree.map(lambda *each: jnp.stack(each), *outputs)

    def run_block(
        self, state: TrainState, settings: Settings, resident: jax.Array | None, block: Batch
    ) -> tuple[TrainState, jax.Array]:
        """Take a step per batch of `block`. With `resident` inputs, it holds their indices."""

        def step(state: TrainState, batch: Batch) -> tuple[TrainState, jax.Array]:
            inputs, labels = batch
            return self(state, settings, inputs if resident is None else resident[inputs], labels)

        return self._scan(step, state, block)

    def __call__(
        self, state: TrainState, settings: Settings, inputs: jax.Array, labels: jax.Array
    ) -> tuple[TrainState, jax.Array]:
        config = self.job.config
        augment_key, dropout_key = step_keys(settings.seed, state.step)
        batch = self._augment(augment_key, inputs, labels, state.step)
        variables, gradients, metrics = self._accumulate(
            state.variables, settings, batch, dropout_key
        )

        factor = schedule(config.optimizer, self.job.order.steps_per_epoch, config.train.epochs)
        rate = settings.learning_rate * factor(state.step)
        optimizer = make_optimizer(config.optimizer, rate, settings.weight_decay)
        params = self.job.trainable(variables["params"])
        updates, optimizer_state = optimizer.update(gradients, state.optimizer, params)
        variables = _with_params(variables, optax.apply_updates(params, updates))

        average = state.average
        if average:
            # A short memory at first, or the random start would linger in the average.
            decay = jnp.minimum(config.train.ema, (1 + state.step) / (10 + state.step))
            average = jax.tree.map(
                lambda old, new: (old + (1 - decay) * (new - old)).astype(old.dtype),
                average,
                variables,
            )
        so_far = state.metrics.merge(metrics)
        state = TrainState(state.step + 1, variables, optimizer_state, average, so_far, rate)
        return state, metrics.loss.compute()

    def _augment(
        self, key: jax.Array, inputs: jax.Array, labels: jax.Array, step: jax.Array
    ) -> Augmented:
        if self.job.caches_features:
            return Augmented(inputs, labels, labels, jnp.ones(len(labels)))
        size, epoch = self.job.spec.framing.size, step // self.job.order.steps_per_epoch
        batch = augment(key, inputs, labels, self.job.config.augment, size, epoch)
        if self.size != size:
            shape = (len(inputs), *self.size, inputs.shape[-1])
            return batch._replace(images=jax.image.resize(batch.images, shape, "linear"))
        return batch

    def _accumulate(
        self, variables: Variables, settings: Settings, batch: Augmented, key: jax.Array
    ) -> tuple[Variables, Any, Metrics]:
        """The mean gradient over `train.accumulate` passes, with BatchNorm statistics updated."""
        passes = self.job.config.train.accumulate
        params = self.job.trainable(variables["params"])
        gradient = jax.grad(self._loss, has_aux=True)
        if passes == 1:
            gradients, (changed, metrics) = gradient(params, variables, settings, batch, key)
            return variables | changed, gradients, metrics

        def one_pass(carry: Any, part: tuple[Augmented, jax.Array]) -> tuple[Any, None]:
            variables, total, so_far = carry
            gradients, (changed, metrics) = gradient(params, variables, settings, *part)
            total = jax.tree.map(lambda sum_, term: sum_ + term / passes, total, gradients)
            return (variables | changed, total, so_far.merge(metrics)), None

        # Every pass takes every n-th image, so that it too is spread over all devices.
        parts = jax.tree.map(lambda x: x.reshape(-1, passes, *x.shape[1:]).swapaxes(0, 1), batch)
        start = variables, jax.tree.map(jnp.zeros_like, params), Metrics.empty()
        return self._scan(one_pass, start, (parts, jax.random.split(key, passes)))[0]

    def _loss(
        self,
        params: Any,
        variables: Variables,
        settings: Settings,
        batch: Augmented,
        key: jax.Array,
    ) -> tuple[jax.Array, tuple[Variables, Metrics]]:
        logits, changed = self.job.model.apply(
            _with_params(variables, params),
            batch.images,
            train=True,
            dropout=settings.dropout,
            rngs={"dropout": key},
            mutable=[name for name in variables if name not in ("params", "pixels")],
            method="classify" if self.job.caches_features else "__call__",
        )
        classes, share = logits.shape[-1], batch.weight[:, None]
        targets = share * jax.nn.one_hot(batch.labels, classes)
        targets += (1 - share) * jax.nn.one_hot(batch.other_labels, classes)
        weights = targets @ settings.class_weights
        # Towards the offsets' own distribution. A uniform one would lift rare classes above all.
        has_images = self.job.class_counts(self.job.dataset.train.labels) > 0
        spread = jax.nn.softmax(settings.logit_offsets, where=has_images)
        smoothing = self.job.config.train.label_smoothing
        targets = (1 - smoothing) * targets + smoothing * spread
        loss = weights * optax.softmax_cross_entropy(logits + settings.logit_offsets, targets)
        main_labels = jnp.where(batch.weight >= 0.5, batch.labels, batch.other_labels)
        metrics = Metrics.single_from_model_output(logits=logits, labels=main_labels, loss=loss)
        return loss.mean(), (dict(changed), metrics)


def _with_params(variables: Variables, params: dict[str, Any]) -> Variables:
    merged = {part: layers | params.get(part, {}) for part, layers in variables["params"].items()}
    return variables | {"params": merged}
