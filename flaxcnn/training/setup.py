"""From a config to the parts of a run, before anything compiles. Bad input is refused here."""

import dataclasses
import functools
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from flaxcnn import effects, files
from flaxcnn.config import IN_MEMORY, Config, ModelConfig
from flaxcnn.data.crops import Crops
from flaxcnn.data.dataset import NO_DIGESTS, Dataset, Images, Kept
from flaxcnn.data.load import load_dataset, with_validation
from flaxcnn.data.pictures import Pictures
from flaxcnn.data.pipeline import Order
from flaxcnn.data.sources import is_name
from flaxcnn.data.transforms import Transforms
from flaxcnn.errors import UserError, suggest
from flaxcnn.models import costs, registry
from flaxcnn.models.classifier import Classifier, Variables, pixel_statistics
from flaxcnn.models.fingerprint import fingerprint
from flaxcnn.models.initializers import drawn_on_host
from flaxcnn.models.layers import is_frozen
from flaxcnn.models.pretrained import Pretrained
from flaxcnn.models.spec import LARGEST_SMALL_IMAGE, ModelSpec
from flaxcnn.ops.lowering import CPU
from flaxcnn.runs import provenance
from flaxcnn.runs.folder import RUN_FORMAT, Run, TrainedOn
from flaxcnn.runtime.devices import Devices
from flaxcnn.tasks import Task, task_named
from flaxcnn.training import loss
from flaxcnn.training.batches import AugmentedBatches
from flaxcnn.training.custom import (
    NOTHING_CUSTOM,
    Custom,
    fingerprint_loss,
    fingerprint_optimizer,
    own_optimizer,
)
from flaxcnn.training.features import can_cache_features
from flaxcnn.training.optimizer import Optimizer, from_config
from flaxcnn.training.selection import Selection, chooses_an_epoch
from flaxcnn.training.state import Hyperparameters, TrainState
from flaxcnn.training.step import Step
from flaxcnn.training.teacher import Teacher

# Pixel statistics come from about this many values, spread over the training set.
VALUES_FOR_STATISTICS = 2**23
# Of the training images, where a run needs validation images apart from those that it scores.
VALIDATION_FRACTION = 0.1
# Every class gives at least one. Calibration alone is not worth more than this share.
MOST_SPARED = 0.15


@dataclass(frozen=True)
class Setup:
    """Wires the parts together. The step, the loop and the callbacks are given only their own."""

    config: Config
    devices: Devices
    dataset: Dataset
    task: Task
    spec: ModelSpec
    costs: costs.Costs
    # The part of the variables that does not start at random.
    pretrained: Variables
    provenance: provenance.Provenance
    custom: Custom
    teacher: Teacher | None

    @classmethod
    def prepare(
        cls, config: Config, begun: Run | None = None, custom: Custom = NOTHING_CUSTOM
    ) -> "Setup":
        """A run that has `begun` keeps its split, whatever has become of its pretrained weights.

        A finished one needs neither those nor its teacher, so that its data can still be checked.
        """
        config = provenance.following_weights(config, begun)
        options, train = registry.with_defaults(config.model), config.train
        task_class = task_named(config.task)
        # A run that has begun, perhaps in a release that let these pass, must be able to finish.
        is_new = begun is None
        if is_new:
            effects.refuse_unused(config)
            if custom.optimizer is not None:
                effects.refuse_replaced(config, "optimizer.")
            # Shipped configs have no source, or a name such as "cifar10".
            if custom.data is not None and config.data.source and not is_name(config.data.source):
                effects.refuse_replaced(config, "data.source")
        devices = Devices.choose(
            config.precision, config.runtime, train.batch_size, train.accumulate
        )
        pretrained, start = _starting_weights(options, begun)
        if begun and begun.is_finished() and not files.local_path(train.teacher or ".").exists():
            teacher, split_seed = None, begun.record()["data"]["split_seed"]
        else:
            teacher = Teacher.named_in(config)
            split_seed = provenance.split_seed_for(config, teacher, pretrained)
        # A student's record also lists its teacher's images, which must not change its split.
        if begun and not train.teacher:
            seen = begun.trained_on()
        else:  # Without a fingerprint, the weights are the run's own, standing in for lost ones.
            seen = provenance.seen_by(pretrained if start or not begun else None)
        kept = begun.kept() if begun else None
        dataset = _load(config, custom, pretrained, split_seed, seen.digests, kept)
        task = task_class(dataset.classes)
        if teacher:
            teacher.require_suited(task, dataset)
            teacher.refuse_leak(config.data, dataset, split_seed)
            seen = seen.union(begun.trained_on() if begun else provenance.seen_by(teacher))
        if pretrained:
            inputs = pretrained.mean, pretrained.std, pretrained.small_stem
        else:
            is_small = min(dataset.framing.size) <= LARGEST_SMALL_IMAGE
            inputs = *_pixel_statistics(dataset.train.images), is_small
        spec = ModelSpec(options, dataset.classes, dataset.framing, *inputs)
        measured = costs.measure(spec)
        _check_combination(config, spec, measured)
        if is_new:
            effects.refuse_any(config, dataset.unused_options)
            effects.refuse_rounded_away(config, spec, measured)
        weights = pretrained.fitted_to(measured.shapes, spec.classes) if pretrained else {}
        source = (
            IN_MEMORY if custom.data is not None else provenance.recorded_source(config.data.source)
        )
        origin = provenance.Provenance(
            source,
            split_seed,
            seen.union(TrainedOn(dataset.train.digests)),
            provenance.count_repeats(source, dataset, pretrained),
            start,
            any(provenance.was_chosen_on(dataset, earlier) for earlier in (teacher, pretrained)),
        )
        setup = cls(
            config, devices, dataset, task, spec, measured, weights, origin, custom, teacher
        )
        if is_new:
            effects.refuse_empty_warmup(config, setup.total_steps)
        return setup

    @property
    def model(self) -> Classifier:
        groups = self.devices.count if self.config.model.per_device_batch_norm else 1
        return Classifier(self.spec, self.devices.dtype, self.devices.lowering, groups)

    @property
    def order(self) -> Order:
        return Order(len(self.dataset.train), self.config.train.batch_size, self.config.seed)

    @property
    def total_steps(self) -> int:
        return self.order.steps_per_epoch * self.config.train.epochs

    @property
    def caches_features(self) -> bool:
        return not self.transforms and can_cache_features(self.config, self.model)

    @property
    def selection(self) -> Selection:
        part = "val" if self.dataset.validation else "test"
        return Selection(self.config.train, f"{part}_{self.task.main_measure}")

    @property
    def calibrates_on(self) -> str | None:
        """The images that fit the temperature: "validation", "held_out" or none."""
        if self.config.train.calibrate == "off":
            return None
        if self.dataset.validation:
            return "validation"
        return None if self.dataset.is_test_set else "held_out"

    @property
    def transforms(self) -> Transforms | None:
        return (
            Transforms(self.custom.transforms, self.config.seed) if self.custom.transforms else None
        )

    @property
    def batches(self) -> AugmentedBatches:
        size, steps = self.spec.framing.size, self.order.steps_per_epoch
        on_device = self.config.augment
        if self.dataset.crops_originals:
            on_device = dataclasses.replace(on_device, resized_crop=None)
        return AugmentedBatches(self.task, on_device, size, steps)

    def crops(self, pictures: Pictures | None = None) -> Crops | None:
        """Those that the host takes. They are the same from cached `pictures` as from the files."""
        if not (self.dataset.crops_originals and (least_area := self.config.augment.resized_crop)):
            return None
        pictures = pictures or Pictures.of(self.dataset.train.images)
        return Crops(pictures, least_area, self.config.seed)

    @functools.cached_property
    def optimizer(self) -> Optimizer:
        if self.custom.optimizer is not None:
            return own_optimizer(self.custom.optimizer, self.total_steps)
        config = self.config
        return from_config(config.optimizer, self.order.steps_per_epoch, config.train.epochs)

    @property
    def step(self) -> Step:
        config, train = self.config, self.config.train
        # In any loop on a CPU, even one that JAX unrolls, the gradient of a stock convolution is
        # some 40 times slower.
        is_tuned = config.model.name in registry.BUILT_IN and self.devices.lowering >= CPU
        step_loss = loss.balanced(self.custom.loss or self.task.loss, train.label_smoothing)
        if self.teacher:
            step_loss = self.teacher.teaching(step_loss, self.task, self.devices)
        return Step(
            self.model.apply,
            step_loss,
            self.optimizer,
            metrics=self.task.step_metrics,
            trainable=functools.partial(_trainable, self.spec.options),
            ema=train.ema,
            accumulate=train.accumulate,
            may_loop=is_tuned or not self.devices.is_cpu,
        )

    @property
    def balance(self) -> loss.Balance:
        return loss.Balance.of(self.task, self.dataset.train.labels, self.config.train)

    def hyperparameters(self) -> Hyperparameters:
        teacher, balance = self.teacher, self.balance
        return Hyperparameters(
            seed=np.uint32(self.config.seed),
            learning_rate=np.float32(self.config.optimizer.learning_rate),
            weight_decay=np.float32(self.config.optimizer.weight_decay),
            dropout=np.float32(self.spec.options.dropout or 0),
            loss=teacher.lesson(self.config.train, balance) if teacher else balance,
        )

    def state_shapes(self) -> TrainState:
        return jax.eval_shape(self._state_around, self.costs.shapes)

    def initial_state(self) -> TrainState:
        def initialize(seed: jax.Array, *given: Variables) -> TrainState:
            # What `given` replaces is never computed.
            random = self.model.initialize(jax.random.key(seed))
            merged = traverse_util.flatten_dict(random, keep_empty_nodes=True)
            for tree in given:
                merged |= traverse_util.flatten_dict(tree)
            return self._state_around(traverse_util.unflatten_dict(merged))

        given = self.pretrained, {"pixels": pixel_statistics(self.spec)}, self._initial_bias()
        seed, drawn = np.uint32(self.config.seed), {}
        # A pretrained or registered model would save only its head's draw, for one more trace.
        if self.spec.options.name in registry.BUILT_IN and not self.pretrained:
            drawn = drawn_on_host(self.model.initialize, jax.random.key(seed))
        arguments = self.devices.replicate((seed, drawn, *given))
        return self.devices.jit(initialize, runs_once=True)(*arguments)

    def _state_around(self, variables: Variables) -> TrainState:
        state = self.step.initial_state(variables)
        if self.config.train.keep == "best":
            return dataclasses.replace(state, best=jax.tree.map(jax.numpy.copy, variables))
        return state

    def _initial_bias(self) -> Variables:
        bias = self.task.initial_bias(self.dataset.train.labels)
        if bias is None or not self.model.has_head or "head" in self.pretrained.get("params", {}):
            return {}
        bias = np.float32(bias) - self.balance.logit_offsets
        return {"params": {"head": {"output": {"bias": bias}}}}

    @functools.cached_property
    def custom_fingerprints(self) -> dict[str, Any]:
        """Digests of the caller's optimizer, loss and transforms. Making them also checks them."""
        found: dict[str, Any] = {}
        if self.custom.optimizer is not None:
            params = _trainable(self.spec.options, self.costs.shapes["params"])
            found["optimizer"] = fingerprint_optimizer(self.optimizer, params)
        if self.custom.loss:
            found["loss"] = fingerprint_loss(self.custom.loss, len(self.task.classes))
        if self.transforms:
            found["transforms"] = self.transforms.fingerprint(self.dataset.train)
        return found

    def record(self, name: str) -> dict[str, Any]:
        """The content of run.json."""
        trained = _trainable(self.spec.options, self.costs.shapes["params"])
        is_built_in = self.spec.options.name in registry.BUILT_IN
        return {
            "format_version": RUN_FORMAT,
            "name": name,
            "task": self.task.name,
            "data": self.provenance.describe_data(self.dataset, self.task),
            "model": {
                "name": self.spec.options.name,
                "parameters": self.costs.parameters,
                "trainable_parameters": sum(leaf.size for leaf in jax.tree.leaves(trained)),
                "macs": self.costs.macs,
                "depth": self.costs.depth,
            },
            "module": None if is_built_in else fingerprint(self.spec),
            "custom": self.custom_fingerprints,
            "pretrained_fingerprint": self.provenance.pretrained_fingerprint,
            "teacher": self.teacher and self.teacher.fingerprint,
            "environment": provenance.describe_environment(self.devices),
        }


def _starting_weights(
    options: ModelConfig, begun: Run | None
) -> tuple[Pretrained | None, str | None]:
    """The weights in `model.pretrained`, and their fingerprint."""
    try:
        found = provenance.find_pretrained(options, resuming=begun is not None)
    except UserError:
        if not (begun and begun.is_finished()):
            raise
        # The run's own model takes images in the same form, and has the same split.
        own = dataclasses.replace(options, pretrained=str(begun.path))
        return provenance.find_pretrained(own, resuming=True), None
    return found, found.fingerprint if found else None


def _trainable(options: ModelConfig, params: dict[str, Any]) -> dict[str, Any]:
    backbone = {
        name: layer
        for name, layer in params["backbone"].items()
        if not options.frozen and not is_frozen(name, options.frozen_layers)
    }
    return params | {"backbone": backbone}


def _load(
    config: Config,
    custom: Custom,
    pretrained: Pretrained | None,
    split_seed: int,
    seen: np.ndarray,
    kept: Kept | None,
) -> Dataset:
    task, options = task_named(config.task), config.data
    form: dict[str, Any] = {"data": custom.data, "multilabel": task.multilabel, "kept": kept}
    form["resized_crop"] = bool(config.augment.resized_crop)
    if pretrained:  # In the form that the weights were trained on.
        size = options.image_size or pretrained.image_size
        options = dataclasses.replace(options, image_size=size)
        form |= {"channels": len(pretrained.mean), "interpolation": pretrained.interpolation}
        form |= {"enlarge": True, "seen": seen}
    dataset = load_dataset(options, split_seed, **form)
    # Images that the weights have trained on are a last resort. They cannot flatter the score.
    avoided = NO_DIGESTS if np.isin(dataset.train.digests, seen).all() else seen
    if task.needs_fit or (chooses_an_epoch(config.train) and dataset.is_test_set):
        return with_validation(dataset, VALIDATION_FRACTION, split_seed, avoided)
    if config.train.calibrate == "set_aside" and dataset.is_test_set:
        with suppress(UserError):  # There are none to spare.
            divided = with_validation(dataset, VALIDATION_FRACTION, split_seed, seen)
            if len(divided.train) >= (1 - MOST_SPARED) * len(dataset.train):
                return divided
    return dataset


def _pixel_statistics(images: Images) -> tuple[tuple[float, ...], tuple[float, ...]]:
    count, height, width, channels = images.shape
    wanted = min(count, max(32, VALUES_FOR_STATISTICS // (height * width * channels)))
    sample = images[np.linspace(0, count - 1, wanted).astype(int)]
    planes = [np.bincount(sample[..., c].ravel(), minlength=256) for c in range(channels)]
    levels = np.arange(256) / 255
    mean = [np.average(levels, weights=plane) for plane in planes]
    std = [
        np.average((levels - m) ** 2, weights=p) ** 0.5 for m, p in zip(mean, planes, strict=True)
    ]
    # A constant channel must not be divided by zero.
    return tuple(round(float(m), 4) for m in mean), tuple(
        round(max(float(s), 0.01), 4) for s in std
    )


def _check_combination(config: Config, spec: ModelSpec, measured: costs.Costs) -> None:
    model, layers = Classifier(spec), measured.shapes["params"].get("backbone", {})
    if config.model.frozen_layers and config.model.name not in registry.BUILT_IN:
        raise UserError(
            "model.frozen_layers is for built-in models. Use model.frozen for your own."
        )
    for name in spec.options.frozen_layers:
        if not any(is_frozen(layer, (name,)) for layer in layers):
            raise UserError(
                f"model.frozen_layers: there is no layer {name!r}. {suggest(name, layers)}"
            )
    if config.model.frozen and not model.has_head:
        raise UserError(f"{config.model.name} has a head of its own, so it cannot be frozen.")
    if config.train.resize_schedule and (model.flattens or _has_one_size(spec, measured)):
        raise UserError(
            f"{config.model.name} takes one image size, so train.resize_schedule must be ()."
        )


def _has_one_size(spec: ModelSpec, measured: costs.Costs) -> bool:
    """Whether a registered module's weights depend on the image's size."""
    if spec.options.name in registry.BUILT_IN:
        return False
    height, width = spec.framing.size
    doubled = dataclasses.replace(spec.framing, size=(2 * height, 2 * width))
    return costs.measure(dataclasses.replace(spec, framing=doubled)).shapes != measured.shapes
