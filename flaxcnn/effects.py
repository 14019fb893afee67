"""Options that would do nothing. They are refused, so that no ablation tests a setting in vain."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from flaxcnn.config import Config, as_setting, options, recipe
from flaxcnn.errors import UserError
from flaxcnn.models import costs, registry
from flaxcnn.models.spec import ModelSpec


def refuse_unused(config: Config) -> None:
    """An unused option may keep its default, or the value that a shipped config gave it."""
    refuse_any(config, unused(config).items())


def refuse_any(config: Config, reasons: Iterable[tuple[str, str]]) -> None:
    """Refuse any of these options that the user has set."""
    for key, reason in reasons:
        if is_set(config, key):
            raise _no_effect(config, key, reason)


def refuse_replaced(config: Config, prefix: str) -> None:
    """Refuse the options, named by `prefix`, that an argument of `flaxcnn.train` replaces."""
    for key, _, _ in options(config):
        if key.startswith(prefix) and is_set(config, key):
            raise _no_effect(config, key, f"you gave your own {key.partition('.')[0]}")


def refuse_empty_warmup(config: Config, steps: int) -> None:
    if is_set(config, "optimizer.warmup") and round(config.optimizer.warmup * steps) == 0:
        raise _no_effect(config, "optimizer.warmup", f"it rounds to none of the {steps:,} steps")


def refuse_rounded_away(config: Config, spec: ModelSpec, measured: costs.Costs) -> None:
    """Blocks and channels come in whole numbers, so a multiplier may leave the model as it was."""
    # A quarter more or less changes any layer of 32 channels, which spares most runs a trace.
    for name in ("depth", "width") if abs(config.model.width - 1) < 0.25 else ("depth",):
        if is_set(config, f"model.{name}"):
            change: dict[str, Any] = {name: 1.0}
            whole = dataclasses.replace(spec, options=dataclasses.replace(spec.options, **change))
            if costs.measure(whole).layers == measured.layers:
                reason = f"{spec.options.name} rounds to the same layers as with 1"
                raise _no_effect(config, f"model.{name}", reason)


def notices(config: Config) -> list[str]:
    """Notices for the unused options that came from a shipped config, which are not refused."""
    reasons = unused(config)
    return [
        f"{as_setting(key, value)} has no effect, because {reasons[key]}."
        for key, field, value in options(config)
        if key in reasons and value != field.default
    ]


def effective_recipe(config: Config) -> dict[str, Any]:
    ignored = unused(config)
    return {key: value for key, value in recipe(config).items() if key not in ignored}


def unused(config: Config) -> dict[str, str]:
    """The reason for each option that cannot affect this run."""
    model = registry.unused_options(config.model)
    return dict(_unused_in_training(config)) | {f"model.{k}": why for k, why in model.items()}


def _unused_in_training(config: Config) -> Iterator[tuple[str, str]]:
    model = registry.with_defaults(config.model)
    if model.frozen:
        for key in (
            "model.frozen_layers",
            "model.stochastic_depth",
            "model.per_device_batch_norm",
            "optimizer.backbone_rate",
        ):
            yield key, "model.frozen is True"
    if model.pretrained:
        yield "model.identity_init", "the weights come from model.pretrained"
    if config.optimizer.name in ("adam", "adamw"):
        for key in ("optimizer.momentum", "optimizer.nesterov"):
            yield key, f"{config.optimizer.name} does not use it"
    elif config.optimizer.momentum == 0:
        yield "optimizer.nesterov", "optimizer.momentum is 0"
    if model.name in registry.BUILT_IN and model.dropout and round(model.dropout * 256) == 0:
        yield "model.dropout", "rates are rounded to 1/256"
    if set(config.train.resize_schedule) == {1}:
        yield "train.resize_schedule", "every size in it is the full one"
    if config.optimizer.schedule != "step":
        yield "optimizer.milestones", "optimizer.schedule is not 'step'"
    if not config.train.teacher:
        for key in ("train.teacher_weight", "train.teacher_temperature"):
            yield key, "train.teacher is not set"
    elif config.train.teacher_weight == 1:
        for key in ("train.label_smoothing", "train.imbalance"):
            yield key, "train.teacher_weight leaves the labels no share"
    if config.train.imbalance == "none":
        yield "train.imbalance_strength", "train.imbalance is 'none'"
    elif config.train.imbalance_strength == 0:
        yield "train.imbalance", "train.imbalance_strength is 0"
    if (config.train.patience or 0) + config.train.evaluate_every >= config.train.epochs:
        yield "train.patience", "train.epochs would end the run first"
    if config.train.epochs <= config.train.evaluate_every:
        for key in ("train.keep", "train.patience"):
            yield key, "only the last epoch is evaluated"
    if not config.augment.flip:
        yield "augment.alternate_flip", "augment.flip is False"
    if config.data.image_size is not None:
        yield "data.auto_size", "data.image_size is set"
    if config.data.folds is None:
        yield "data.fold", "data.folds is not set"
    else:
        yield "data.validation_fraction", "data.folds is set"


def is_set(config: Config, key: str) -> bool:
    """Whether the user has changed the option from its default."""
    field, value = next((field, value) for known, field, value in options(config) if known == key)
    return value != field.default and as_setting(key, value) not in config.inherited


def _no_effect(config: Config, key: str, reason: str) -> UserError:
    setting = next(as_setting(key, value) for known, _, value in options(config) if known == key)
    return UserError(f"{setting} would have no effect, because {reason}. Remove that setting.")
